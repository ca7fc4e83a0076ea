//! The operators' declared examples, for the tests that hold them against other frameworks.

use demitasse_proto::Message;
use numpy::PyUntypedArray;
use pyo3::prelude::*;

use crate::array::array_from_tensor;
use crate::error::OrRaise;

type Example<'py> = (Vec<u8>, Vec<Bound<'py, PyUntypedArray>>);

/// Whether the operator has an ONNX form, and each of its examples as a serialized operator and its inputs.
#[pyfunction]
pub fn operator_examples<'py>(py: Python<'py>, name: &str) -> PyResult<(bool, Vec<Example<'py>>)> {
    let declaration = crate::registry().get(name).or_raise()?;
    let examples = declaration.examples().map(|example| {
        let inputs = example.inputs.iter().map(|input| array_from_tensor(py, input)).collect::<PyResult<_>>()?;
        Ok((example.definition.encode(), inputs))
    });
    Ok((declaration.has_onnx(), examples.collect::<PyResult<_>>()?))
}
