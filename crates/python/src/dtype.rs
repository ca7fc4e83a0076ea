//! `demitasse.dtype` and `demitasse.device`.

use demitasse_tensor::{DType, Device};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::error::OrRaise;

/// The type of a tensor's elements. There is one object for each, such as `demitasse.float32`.
#[pyclass(frozen, name = "dtype", module = "demitasse")]
pub struct ElementType(pub DType);

/// The one Python object that stands for a type.
pub fn dtype_object(py: Python<'_>, dtype: DType) -> PyResult<Py<ElementType>> {
    static OBJECTS: PyOnceLock<Vec<Py<ElementType>>> = PyOnceLock::new();
    let objects =
        OBJECTS.get_or_try_init(py, || DType::ALL.iter().map(|&dtype| Py::new(py, ElementType(dtype))).collect())?;
    let object = objects.iter().find(|object| object.get().0 == dtype);
    object.map(|object| object.clone_ref(py)).ok_or_else(|| PyTypeError::new_err(format!("{dtype} has no dtype")))
}

pub fn add_all(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let name = |dtype: DType| if dtype == DType::Bool { "bool_" } else { dtype.name() };
    DType::ALL.iter().try_for_each(|&dtype| module.add(name(dtype), dtype_object(module.py(), dtype)?))
}

#[pymethods]
impl ElementType {
    #[getter]
    fn is_floating_point(&self) -> bool {
        self.0.is_float()
    }

    /// Bytes per element.
    #[getter]
    fn itemsize(&self) -> usize {
        self.0.size()
    }

    fn __repr__(&self) -> String {
        format!("demitasse.{}", self.0)
    }

    /// The name by which a pickle finds this very object again.
    fn __reduce__(&self) -> &'static str {
        self.0.name()
    }
}

/// Where a tensor lies: `"cpu"`, `"cuda"` or `"cuda:1"`.
#[pyclass(frozen, eq, hash, name = "device", module = "demitasse")]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PyDevice {
    #[pyo3(get, name = "type")]
    kind: &'static str,
    #[pyo3(get)]
    index: Option<u32>,
}

impl From<Device> for PyDevice {
    fn from(device: Device) -> Self {
        Self { kind: if device.is_gpu() { "cuda" } else { "cpu" }, index: device.gpu().map(u32::from) }
    }
}

impl PyDevice {
    const CPU: Self = Self { kind: "cpu", index: None };

    /// The device that such an object, or its name, stands for. It must exist.
    pub fn resolve(device: &Bound<'_, PyAny>) -> PyResult<Device> {
        let gpu = match Self::new(device, None)? {
            Self::CPU => return Ok(Device::Cpu),
            Self { index: Some(index), .. } => u16::try_from(index).unwrap_or(u16::MAX),
            _ => device.py().import("demitasse._gpus")?.call_method0("current")?.extract()?,
        };
        let device = Device::Cuda(gpu);
        demitasse_runtime::device::require(device).or_raise()?;
        Ok(device)
    }
}

#[pymethods]
impl PyDevice {
    #[new]
    #[pyo3(signature = (r#type, index = None))]
    fn new(r#type: &Bound<'_, PyAny>, index: Option<u32>) -> PyResult<Self> {
        let name = r#type.str()?.to_string();
        let refuse =
            || PyValueError::new_err(format!("{name:?} is no device; they are named as \"cpu\" or \"cuda:1\""));
        let (kind, index) = match name.split_once(':') {
            Some((kind, number)) if index.is_none() => (kind, Some(number.parse().map_err(|_| refuse())?)),
            _ => (name.as_str(), index),
        };
        match (kind, index) {
            ("cpu", None | Some(0)) => Ok(Self::CPU),
            ("cuda", _) => Ok(Self { kind: "cuda", index }),
            _ => Err(refuse()),
        }
    }

    fn __str__(&self) -> String {
        self.index.map_or_else(|| self.kind.into(), |index| format!("{}:{index}", self.kind))
    }

    fn __repr__(&self) -> String {
        format!("demitasse.device('{}')", self.__str__())
    }

    fn __getnewargs__(&self) -> (String,) {
        (self.__str__(),)
    }
}
