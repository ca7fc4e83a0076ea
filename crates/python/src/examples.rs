//! The operators' declared examples and traits, for the reference and for holding them against other frameworks.

use demitasse_kernels::{with_smallest_tasks, with_threads};
use demitasse_proto::Message;
use demitasse_runtime::Grad;
use numpy::PyUntypedArray;
use pyo3::prelude::*;

use crate::array::array_from_tensor;
use crate::error::OrRaise;

type Example<'py> = (Vec<u8>, Vec<Bound<'py, PyUntypedArray>>);

/// Whether the operator has an ONNX form, and each of its examples as a serialized operator and its inputs.
#[pyfunction]
pub fn operator_examples<'py>(py: Python<'py>, name: &str) -> PyResult<(bool, Vec<Example<'py>>)> {
    let declaration = crate::registry().get(name).or_raise()?;
    let examples = declaration.examples().map(|example| to_python(py, &example));
    Ok((declaration.has_onnx(), examples.collect::<PyResult<_>>()?))
}

/// The operator's examples, grown past the kernels' tiles and thresholds. Those that cannot grow are left out.
#[pyfunction]
pub fn enlarged_examples<'py>(py: Python<'py>, name: &str) -> PyResult<Vec<Example<'py>>> {
    let declaration = crate::registry().get(name).or_raise()?;
    let examples = declaration.examples().filter_map(|example| example.enlarged(crate::registry()));
    examples.map(|example| to_python(py, &example)).collect()
}

fn to_python<'py>(py: Python<'py>, example: &demitasse_runtime::Example) -> PyResult<Example<'py>> {
    let inputs = example.inputs.iter().map(|input| array_from_tensor(py, input)).collect::<PyResult<_>>()?;
    Ok((example.definition.encode(), inputs))
}

/// Calls `function` with even the cheapest kernels shared between this many threads.
#[pyfunction]
pub fn call_on_smallest_tasks<'py>(threads: usize, function: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    with_threads(threads, || with_smallest_tasks(|| function.call0()))
}

/// Whether the operator's outputs follow from its inputs alone, and whether a gradient flows through an example of it.
#[pyfunction]
pub fn operator_traits(name: &str) -> PyResult<(bool, bool)> {
    let declaration = crate::registry().get(name).or_raise()?;
    let has_gradient = declaration.examples().any(|example| {
        let outputs = Vec::from_iter(example.definition.output.iter().map(|name| Grad::Dense(format!("{name}_grad"))));
        let backward = declaration.differentiate(&example.definition, &outputs);
        backward.is_ok_and(|(_, inputs)| inputs.iter().any(|grad| *grad != Grad::None))
    });
    Ok((declaration.is_pure, has_gradient))
}

/// The operators of Caffe2 that are left out, each with what to use instead.
#[pyfunction]
pub fn operators_left_out() -> Vec<(&'static str, &'static str)> {
    crate::registry().left_out()
}
