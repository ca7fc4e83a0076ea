//! Lowered nets, as the Python code that turns them into PyTorch's calls reads them.

use std::path::Path;

use demitasse_onnx::{Lowered, Terminal};
use demitasse_runtime::Result;
use demitasse_runtime::onnx::{Attribute, Node};
use demitasse_tensor::Tensor as Values;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::error::from_exception;
use crate::tensor::Tensor;

fn nodes<'py>(py: Python<'py>, listed: &[Node]) -> PyResult<Bound<'py, PyAny>> {
    let node = |node: &Node| {
        let attributes = PyDict::new(py);
        for (name, value) in &node.attributes {
            let value = match value {
                Attribute::Int(value) => value.into_bound_py_any(py),
                Attribute::Float(value) => value.into_bound_py_any(py),
                Attribute::Text(value) => value.into_bound_py_any(py),
                Attribute::Ints(values) => values.into_bound_py_any(py),
                Attribute::Floats(values) => values.into_bound_py_any(py),
                Attribute::Tensor(values) => Tensor::holding(values.clone())?.into_bound_py_any(py),
                Attribute::Texts(values) => values.into_bound_py_any(py),
                Attribute::Branch(inner, outputs) => (nodes(py, inner)?, outputs).into_bound_py_any(py),
                Attribute::Body(inner, outputs, inputs) => (nodes(py, inner)?, outputs, inputs).into_bound_py_any(py),
                Attribute::Type(fact) => fact.to_string().into_bound_py_any(py),
            };
            attributes.set_item(name, value?)?;
        }
        (&node.kind, &node.inputs, &node.outputs, attributes).into_bound_py_any(py)
    };
    listed.iter().map(node).collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
}

/// The fields of `demitasse._lowering.Lowered`.
pub fn fields<'py>(py: Python<'py>, lowered: &Lowered) -> PyResult<Bound<'py, PyAny>> {
    let constant = |(wire, values): &(usize, Values)| Ok((*wire, Tensor::holding(values.clone())?));
    let constants = lowered.constants.iter().map(constant).collect::<PyResult<Vec<_>>>()?;
    let terminals = |listed: &[Terminal]| listed.iter().map(|end| (end.name.clone(), end.wire)).collect::<Vec<_>>();
    (nodes(py, &lowered.nodes)?, constants, &lowered.blobs, terminals(&lowered.inputs), terminals(&lowered.outputs))
        .into_bound_py_any(py)
}

/// Lends the command what only Python has.
pub struct Interpreter;

fn ask<T>(function: &str, question: impl FnOnce(Bound<'_, PyAny>) -> PyResult<T>) -> Result<T> {
    Python::attach(|py| question(py.import("demitasse._converting")?.getattr(function)?)).map_err(from_exception)
}

fn run(function: &str, path: &Path, inputs: &[(&str, Values)]) -> Result<Option<Vec<Values>>> {
    ask(function, |function| {
        let inputs = inputs.iter().map(|(name, values)| Ok((*name, Tensor::holding(values.clone())?)));
        let results: Option<Vec<Py<Tensor>>> =
            function.call1((path, inputs.collect::<PyResult<Vec<_>>>()?))?.extract()?;
        Ok(results.map(|results| results.iter().map(|result| result.get().values()).collect()))
    })
}

impl demitasse::cli::Python for Interpreter {
    fn torch_source(&self, lowered: &Lowered) -> Result<(String, Vec<(String, Values)>)> {
        ask("torch_source", |function| {
            let (source, weights): (String, Vec<(String, Py<Tensor>)>) =
                function.call1((fields(function.py(), lowered)?,))?.extract()?;
            Ok((source, weights.into_iter().map(|(name, tensor)| (name, tensor.get().values())).collect()))
        })
    }

    fn run_torch(&self, path: &Path, inputs: &[(&str, Values)]) -> Result<Vec<Values>> {
        run("run_torch", path, inputs).map(Option::unwrap_or_default)
    }

    fn run_onnx(&self, path: &Path, inputs: &[(&str, Values)]) -> Result<Option<Vec<Values>>> {
        run("run_onnx", path, inputs)
    }
}
