//! `Model`, which `demitasse.load` and `workspace.Predictor` wrap.

use std::path::PathBuf;

use demitasse::{Loader, Port};
use demitasse_formats::ModelFile;
use demitasse_kernels::Precision;
use demitasse_onnx::{Dialect, import_onnx};
use demitasse_proto::onnx::ModelProto;
use demitasse_proto::{Message, NetDef};
use demitasse_runtime::onnx::OPSET;
use demitasse_runtime::{Error, Sequence, Value};
use demitasse_tensor::Tensor as Values;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyRuntimeWarning, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyDict, PyList, PyTuple};

use crate::dtype::PyDevice;
use crate::error::OrRaise;
use crate::exchange::values_of;
use crate::gil::released;
use crate::release::DroppedUnlocked;
use crate::tensor::Tensor;
use crate::torch::Loan;
use crate::workspace::Workspace;
use crate::{lowered, onnx_file};

type PortFields = (String, Option<&'static str>, Option<Vec<Option<usize>>>);
pub type Feeds<'py> = Vec<(String, Bound<'py, PyAny>)>;
/// A path, with the file's content if that is in memory.
type File = (PathBuf, Option<PyBackedBytes>);

#[pyclass(frozen, module = "demitasse._native")]
pub struct Model(pub demitasse::Model);

fn loader(outputs: Option<Vec<String>>, threads: usize) -> Loader {
    outputs.into_iter().fold(Loader::new().threads(threads), Loader::outputs)
}

fn model_file((path, content): File) -> ModelFile {
    match content {
        Some(bytes) => ModelFile::unpacked(path, bytes.to_vec()),
        None => ModelFile::on_disk(path),
    }
}

fn fields(ports: &[Port]) -> Vec<PortFields> {
    ports.iter().map(|port| (port.name.clone(), port.dtype.map(|dtype| dtype.name()), port.shape.clone())).collect()
}

/// The caller's memory, for one run. The views are dropped before the loans end.
#[derive(Default)]
pub struct Inputs<'a> {
    pub views: Vec<(&'a str, Values)>,
    /// ONNX's sequences, and its optionals that hold nothing.
    containers: Vec<(&'a str, Value)>,
    loans: Vec<Loan>,
}

impl<'a> Inputs<'a> {
    fn borrow(&mut self, name: &str, value: &Bound<'_, PyAny>) -> PyResult<Values> {
        let (values, loan) = values_of(value, name)?;
        self.loans.extend(loan);
        Ok(values)
    }

    fn add(&mut self, name: &'a str, value: &Bound<'_, PyAny>, port: Option<&Port>) -> PyResult<()> {
        match port {
            Some(port) if port.is_optional && value.is_none() => self.containers.push((name, Value::Empty)),
            Some(&Port { is_sequence: true, dtype: Some(dtype), .. }) => {
                if !value.is_instance_of::<PyList>() && !value.is_instance_of::<PyTuple>() {
                    let found = value.get_type().name()?;
                    return Err(PyTypeError::new_err(format!(
                        "{name:?} is a {found}, but a list of tensors is wanted"
                    )));
                }
                let tensors = value.try_iter()?.map(|each| self.borrow(name, &each?)).collect::<PyResult<_>>()?;
                let sequence = Sequence::new(dtype, tensors).map_err(|error| error.within(format!("{name:?}")));
                self.containers.push((name, sequence.or_raise()?.into()));
            }
            _ => {
                let values = self.borrow(name, value)?;
                self.views.push((name, values));
            }
        }
        Ok(())
    }
}

/// An output as a tensor, a list of tensors, or `None` for an optional that holds nothing.
fn result<'py>(py: Python<'py>, value: Value, port: &Port) -> PyResult<Bound<'py, PyAny>> {
    match value.as_object::<Sequence>() {
        Some(sequence) => {
            let tensors = sequence.tensors().into_iter().map(Tensor::holding).collect::<PyResult<Vec<_>>>()?;
            tensors.into_bound_py_any(py)
        }
        None if port.is_optional && matches!(value, Value::Empty) => Ok(py.None().into_bound(py)),
        None => {
            let tensor = value.tensor(&port.name).or_raise()?.clone();
            drop(value);
            Tensor::holding(tensor)?.into_bound_py_any(py)
        }
    }
}

pub fn converted<'a>(feeds: &'a Feeds<'_>, ports: &[Port]) -> PyResult<DroppedUnlocked<Inputs<'a>>> {
    let mut inputs = Inputs::default();
    for (name, value) in feeds {
        inputs.add(name, value, ports.iter().find(|port| port.name == *name))?;
    }
    Ok(DroppedUnlocked::new(inputs))
}

/// Reads a precision, and warns if this processor lacks it. Python shows a warning once.
fn parse_precision(py: Python<'_>, name: &str) -> PyResult<Precision> {
    let precision: Precision = name.parse().map_err(PyValueError::new_err)?;
    if !precision.is_available() {
        let message = c"this processor cannot multiply in bfloat16, so the model runs in float32";
        PyErr::warn(py, &py.get_type::<PyRuntimeWarning>(), message, 1)?;
    }
    Ok(precision)
}

#[pymethods]
impl Model {
    /// Returns the model, and what its file says of itself if that is an ONNX file.
    #[staticmethod]
    fn load<'py>(
        files: (Vec<File>, Vec<File>),
        outputs: Option<Vec<String>>,
        threads: usize,
        trusted: bool,
        device: &Bound<'py, PyAny>,
        precision: &str,
    ) -> PyResult<(Self, Option<Bound<'py, PyDict>>)> {
        let py = device.py();
        let loader = loader(outputs, threads).device(PyDevice::resolve(device)?).trusted(trusted);
        let loader = loader.precision(parse_precision(py, precision)?);
        let [named, nearby] = [files.0, files.1].map(|files| files.into_iter().map(model_file).collect());
        let (model, onnx) = released(py, move || loader.load_files(named, nearby)).or_raise()?;
        Ok((Self(model), onnx.map(|file| onnx_file::fields(py, &file)).transpose()?))
    }

    #[staticmethod]
    #[pyo3(signature = (init, predict, outputs, outer = None, device = None))]
    fn from_bytes(
        py: Python<'_>,
        init: &[u8],
        predict: &[u8],
        outputs: Option<Vec<String>>,
        outer: Option<&Workspace>,
        device: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let device = device.map(PyDevice::resolve).transpose()?.unwrap_or_default();
        let loader =
            loader(outputs, 0).device(device).trusted(true).outer_workspace(outer.map(|outer| outer.0.clone()));
        released(py, move || loader.load_bytes(init, predict)).map(Self).or_raise()
    }

    #[staticmethod]
    fn from_onnx(py: Python<'_>, model: &[u8], device: &Bound<'_, PyAny>) -> PyResult<Self> {
        let device = PyDevice::resolve(device)?;
        let external =
            |location: &str, _, _, _: &[usize]| Err(Error::new(format!("its data in {location:?} is not loaded")));
        let open = || Loader::new().device(device).open_imported(import_onnx(ModelProto::decode(model)?, &external)?);
        released(py, open).map(Self).or_raise()
    }

    fn inputs(&self) -> Vec<PortFields> {
        fields(self.0.inputs())
    }

    fn outputs(&self) -> Vec<PortFields> {
        fields(self.0.outputs())
    }

    /// For each input and output by name, whether it is a sequence and whether it is an optional.
    fn containers(&self) -> Vec<(&str, (bool, bool))> {
        let ports = self.0.inputs().iter().chain(self.0.outputs());
        ports.map(|port| (port.name.as_str(), (port.is_sequence, port.is_optional))).collect()
    }

    /// The scale and the zero point of each output that is a quantised blob.
    fn quantizations(&self) -> Vec<(&str, (f32, i32))> {
        let quantized = self.0.outputs().iter().filter_map(|port| Some((port.name.as_str(), port.quantization?)));
        quantized.map(|(name, quantization)| (name, (quantization.scale, quantization.zero_point))).collect()
    }

    /// The blobs that can be fed, weights included.
    fn feedable_blobs(&self) -> Vec<&str> {
        self.0.compiled().feedable_blobs().collect()
    }

    fn run<'py>(&self, py: Python<'py>, feeds: Feeds<'_>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let inputs = converted(&feeds, self.0.inputs())?;
        // A model holds its locks from one operator to the next, so a fork has to wait for the whole run.
        let run = || {
            demitasse_runtime::fork::busy(|| {
                self.0.compiled().run_with_containers(&inputs.views, &inputs.containers, None)
            })
        };
        let outputs = released(py, run).or_raise()?;
        outputs.into_iter().zip(self.0.outputs()).map(|(value, port)| result(py, value, port)).collect()
    }

    fn to_onnx(&self, py: Python<'_>, path: PathBuf, examples: Feeds<'_>, opset: i64) -> PyResult<()> {
        let examples = converted(&examples, self.0.inputs())?;
        released(py, || self.0.to_onnx_with_opset(path, examples.views.iter().cloned(), opset)).or_raise()
    }

    fn onnx_bytes(&self, py: Python<'_>, examples: Feeds<'_>) -> PyResult<Vec<u8>> {
        let examples = converted(&examples, self.0.inputs())?;
        released(py, || Ok(self.0.compiled().lower(&examples.views, Dialect::Onnx(OPSET))?.to_onnx(None)?.0.encode()))
            .or_raise()
    }

    fn lower<'py>(&self, py: Python<'py>, examples: Feeds<'_>) -> PyResult<Bound<'py, PyAny>> {
        let examples = converted(&examples, self.0.inputs())?;
        lowered::fields(py, &released(py, || self.0.compiled().lower(&examples.views, Dialect::Torch)).or_raise()?)
    }

    /// The init net and the predict net, serialized.
    fn nets(&self, py: Python<'_>) -> PyResult<(Vec<u8>, Vec<u8>)> {
        let model = self.0.compiled();
        released(py, || Ok((model.init_net()?.encode(), model.predict_net()?.encode()))).or_raise()
    }

    /// [`Self::nets`] for a copy of the model, in which an input that is not fed has the same value as here, or none.
    fn nets_for_copy(&self, py: Python<'_>) -> PyResult<(Vec<u8>, Vec<u8>)> {
        let model = self.0.compiled();
        released(py, || Ok((model.init_net_for_copy()?.encode(), model.predict_net()?.encode()))).or_raise()
    }

    /// A copy of the weight of that name as it is now, or `None` if the blob is no weight that can be fed.
    fn weight(&self, py: Python<'_>, name: &str) -> PyResult<Option<Tensor>> {
        released(py, || self.0.compiled().weight(name)).or_raise()?.map(Tensor::holding).transpose()
    }

    /// Gives weights new values, as feeding them to a run does.
    fn set_weights(&self, py: Python<'_>, feeds: Feeds<'_>) -> PyResult<()> {
        let weights = converted(&feeds, &[])?;
        released(py, || self.0.compiled().set_weights(&weights.views)).or_raise()
    }
}

/// The types of ONNX node that can be imported.
#[pyfunction]
pub fn importable_operators() -> Vec<&'static str> {
    demitasse_onnx::importable_operators()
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
    py.detach(|| demitasse::cli::main(arguments, Some(&lowered::Interpreter)))
}
