//! `Model`, which `demitasse.load` and `workspace.Predictor` wrap.

use std::path::PathBuf;

use demitasse::{Loader, Port};
use demitasse_proto::NetDef;
use demitasse_tensor::Tensor as Values;
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::exchange::values_of;
use crate::gil::released;
use crate::release::Safely;
use crate::tensor::Tensor;
use crate::torch::Loan;

type PortFields = (String, Option<&'static str>, Option<Vec<Option<usize>>>);
type Feeds<'py> = Vec<(String, Bound<'py, PyAny>)>;

#[pyclass(frozen, module = "demitasse._native")]
pub struct Model(demitasse::Model);

fn loader(outputs: Option<Vec<String>>, threads: usize) -> Loader {
    outputs.into_iter().fold(Loader::new().threads(threads), Loader::outputs)
}

fn fields(ports: &[Port]) -> Vec<PortFields> {
    ports.iter().map(|port| (port.name.clone(), port.dtype.map(|dtype| dtype.name()), port.shape.clone())).collect()
}

/// The caller's memory, for one run. The views are dropped before the loans end.
#[derive(Default)]
struct Inputs<'a> {
    views: Vec<(&'a str, Values)>,
    loans: Vec<Loan>,
}

fn converted<'a>(feeds: &'a Feeds<'_>) -> PyResult<Safely<Inputs<'a>>> {
    let mut inputs = Inputs::default();
    for (name, value) in feeds {
        let (values, loan) = values_of(value, name)?;
        inputs.views.push((name, values));
        inputs.loans.extend(loan);
    }
    Ok(Safely::new(inputs))
}

#[pymethods]
impl Model {
    #[staticmethod]
    fn load(
        py: Python<'_>,
        paths: Vec<PathBuf>,
        outputs: Option<Vec<String>>,
        threads: usize,
        trusted: bool,
    ) -> PyResult<Self> {
        released(py, || loader(outputs, threads).trusted(trusted).load(paths)).map(Self).or_raise()
    }

    #[staticmethod]
    fn from_bytes(py: Python<'_>, init: &[u8], predict: &[u8], outputs: Option<Vec<String>>) -> PyResult<Self> {
        released(py, || loader(outputs, 0).trusted(true).load_bytes(init, predict)).map(Self).or_raise()
    }

    fn inputs(&self) -> Vec<PortFields> {
        fields(self.0.inputs())
    }

    fn outputs(&self) -> Vec<PortFields> {
        fields(self.0.outputs())
    }

    fn run(&self, py: Python<'_>, feeds: Feeds<'_>) -> PyResult<Vec<Tensor>> {
        let inputs = converted(&feeds)?;
        let outputs = released(py, || self.0.run(inputs.views.iter().cloned())).or_raise()?;
        outputs.into_iter().map(|(_, values)| Tensor::holding(values)).collect()
    }

    fn to_onnx(&self, py: Python<'_>, path: PathBuf, examples: Feeds<'_>) -> PyResult<()> {
        let examples = converted(&examples)?;
        released(py, || self.0.to_onnx(path, examples.views.iter().cloned())).or_raise()
    }
}

/// The `external_input` and `external_output` of a serialized net, found without decoding its operators.
#[pyfunction]
pub fn external_blobs(net: &[u8]) -> PyResult<(Vec<String>, Vec<String>)> {
    let (header, _) = NetDef::decode_streaming(net).or_raise()?;
    Ok((header.external_input, header.external_output))
}

/// Runs the `demitasse` command, and returns its exit code.
#[pyfunction]
pub fn command(py: Python<'_>, arguments: Vec<std::ffi::OsString>) -> u8 {
    py.detach(|| demitasse::cli::main(arguments))
}
