//! Eager functions that are not methods. The `demitasse` package gives them their public form.

use std::ffi::CString;

use demitasse_eager::{self as eager, Argument, Variable};
use demitasse_proto::{Message, OperatorDef};
use demitasse_runtime as runtime;
use demitasse_tensor::Tensor as Values;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyUserWarning;
use pyo3::prelude::*;

use crate::blob::{Blob, current_value};
use crate::dtype::{ElementType, PyDevice};
use crate::error::OrRaise;
use crate::gil::released;
use crate::operands::compute;
use crate::tensor::Tensor;

#[pyfunction]
pub fn zeros(shape: Vec<usize>, dtype: &ElementType, device: Option<&Bound<'_, PyAny>>) -> PyResult<Tensor> {
    let device = device.map(PyDevice::resolve).transpose()?.unwrap_or_default();
    let zeros = Variable::new(Values::empty(device, dtype.0, &shape).or_raise()?).or_raise()?;
    if device.is_gpu() {
        zeros.assign(&[], &eager::Operand::Scalar(eager::Scalar::Bool(false))).or_raise()?;
    }
    Ok(zeros.into())
}

#[pyfunction]
pub fn concatenate(py: Python<'_>, tensors: Vec<Bound<'_, Tensor>>, dim: isize) -> PyResult<Tensor> {
    let parts: Vec<_> = tensors.iter().map(|tensor| tensor.get().variable().clone()).collect();
    compute(py, parts.iter().map(Variable::element_count).sum(), || Variable::concatenate(&parts, dim))
        .map(Tensor::from)
}

/// Whether the operator works element by element.
#[pyfunction]
pub fn is_elementwise(name: &str) -> PyResult<bool> {
    Ok(crate::registry().get(name).or_raise()?.is_elementwise)
}

/// Starts or stops recording for gradients on this thread, and returns the old setting.
#[pyfunction]
pub fn set_recording(recording: bool) -> bool {
    eager::set_recording(recording)
}

/// Runs a serialized operator. A value that is no tensor, such as a counter, goes in and comes out as a `Blob`.
#[pyfunction]
pub fn call_operator(
    py: Python<'_>,
    definition: &[u8],
    inputs: Vec<Bound<'_, PyAny>>,
    output_count: Option<usize>,
) -> PyResult<Vec<Py<PyAny>>> {
    let argument = |input: &Bound<'_, PyAny>| match input.cast::<Blob>() {
        Ok(blob) => current_value(py, &blob.get().blob).map(Argument::Other),
        Err(_) => Ok(Argument::Variable(input.cast::<Tensor>()?.get().variable().clone())),
    };
    let inputs = inputs.iter().map(argument).collect::<PyResult<Vec<_>>>()?;
    let definition = OperatorDef::decode(definition).map_err(runtime::Error::from).or_raise()?;
    if !definition.arg.is_empty() {
        for warning in crate::registry().get(definition.kind()).or_raise()?.argument_warnings(&definition) {
            // Level 1 is the function in `demitasse.ops`, and level 2 its caller.
            PyErr::warn(py, &py.get_type::<PyUserWarning>(), &CString::new(warning)?, 2)?;
        }
    }
    let outputs = released(py, || eager::call(definition, &inputs, output_count)).or_raise()?;
    let object = |(position, output)| match output {
        Argument::Variable(variable) => Tensor::from(variable).into_py_any(py),
        Argument::Other(value) => {
            let blob = runtime::Blob::default();
            blob.set(value);
            Blob { name: format!("output {position}"), blob }.into_py_any(py)
        }
    };
    outputs.into_iter().enumerate().map(object).collect()
}
