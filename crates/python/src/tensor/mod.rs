//! `demitasse.Tensor` and `demitasse.nn.Parameter`. The methods stand in a file for each topic.

mod arithmetic;
mod global;
mod gradients;
mod memory;
mod views;

use demitasse_eager::Variable;
use demitasse_tensor::{DType, Device, Tensor as Values};
use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::array::array_for_reading;
use crate::dtype::{ElementType, PyDevice, dtype_object};
use crate::error::OrRaise;
use crate::operands::{axis, compute};
use crate::release::DroppedUnlocked;

/// An n-dimensional array that computes at once, shares memory with other frameworks, and can record gradients.
#[pyclass(frozen, subclass, weakref, module = "demitasse")]
pub struct Tensor(DroppedUnlocked<Variable>);

impl From<Variable> for Tensor {
    #[inline]
    fn from(variable: Variable) -> Self {
        Self(DroppedUnlocked::new(variable))
    }
}

impl Tensor {
    #[inline]
    pub fn holding(values: Values) -> PyResult<Self> {
        Variable::new(values).map(Self::from).or_raise()
    }

    #[inline]
    pub fn variable(&self) -> &Variable {
        &self.0
    }

    #[inline]
    pub fn values(&self) -> Values {
        self.0.values()
    }

    /// Makes a tensor by work that passes over this one's elements, without the GIL if they are many.
    fn derive(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Variable) -> demitasse_runtime::Result<Variable> + Send,
    ) -> PyResult<Self> {
        compute(py, self.0.element_count(), || work(&self.0)).map(Self::from)
    }

    fn moved(this: Bound<'_, Self>, device: Device) -> PyResult<Bound<'_, Self>> {
        if this.get().0.device() == device {
            return Ok(this);
        }
        Bound::new(this.py(), this.get().derive(this.py(), |variable| variable.to(device))?)
    }

    fn cast<'py>(this: Bound<'py, Self>, dtype: DType) -> PyResult<Bound<'py, Self>> {
        if this.get().0.dtype() == dtype {
            return Ok(this);
        }
        Bound::new(this.py(), this.get().derive(this.py(), |variable| variable.cast(dtype))?)
    }
}

#[pymethods]
impl Tensor {
    /// A float32 copy of `data`, or a tensor of zeros if the arguments are sizes.
    #[new]
    #[pyo3(signature = (*data))]
    fn new(data: &Bound<'_, PyTuple>) -> PyResult<Self> {
        let made = data.py().import("demitasse._creation")?.call_method1("construct", data)?;
        Ok(made.cast::<Self>()?.get().variable().clone().into())
    }

    /// The type of the elements.
    #[getter]
    fn dtype(&self, py: Python<'_>) -> PyResult<Py<ElementType>> {
        dtype_object(py, self.0.dtype())
    }

    /// The device that holds the memory.
    #[getter]
    fn device(&self) -> PyDevice {
        self.0.device().into()
    }

    /// The size of each dimension.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.values().shape())
    }

    /// The number of dimensions.
    #[getter]
    fn ndim(&self) -> usize {
        self.values().rank()
    }

    /// The number of dimensions.
    fn dim(&self) -> usize {
        self.ndim()
    }

    /// The number of elements.
    fn numel(&self) -> usize {
        self.0.element_count()
    }

    /// The size of one dimension, or of each.
    #[pyo3(signature = (dim = None))]
    fn size<'py>(&self, py: Python<'py>, dim: Option<isize>) -> PyResult<Bound<'py, PyAny>> {
        one_or_all(self.shape(py)?, dim)
    }

    /// The distance, in elements, between neighbours along one dimension, or along each.
    #[pyo3(signature = (dim = None))]
    fn stride<'py>(&self, py: Python<'py>, dim: Option<isize>) -> PyResult<Bound<'py, PyAny>> {
        one_or_all(PyTuple::new(py, self.values().strides())?, dim)
    }

    /// The index of the first element in the underlying memory.
    fn storage_offset(&self) -> usize {
        self.values().storage_offset()
    }

    /// Whether the elements lie side by side in row-major order.
    fn is_contiguous(&self) -> bool {
        self.values().is_contiguous()
    }

    /// This tensor if it is contiguous, or else a copy.
    fn contiguous(this: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        if this.get().is_contiguous() { Ok(this) } else { Bound::new(this.py(), this.get().copy(this.py())?) }
    }

    /// A contiguous copy, through which gradients flow.
    #[pyo3(name = "clone")]
    fn copy(&self, py: Python<'_>) -> PyResult<Self> {
        self.derive(py, Variable::copy)
    }

    /// This tensor on a device, in a type, or like another tensor. It is copied only if need be, or with `copy`.
    #[pyo3(signature = (*targets, dtype = None, device = None, copy = false))]
    fn to<'py>(
        this: Bound<'py, Self>,
        targets: &Bound<'py, PyTuple>,
        dtype: Option<&ElementType>,
        device: Option<&Bound<'py, PyAny>>,
        copy: bool,
    ) -> PyResult<Bound<'py, Self>> {
        let mut dtype = dtype.map(|dtype| dtype.0);
        let own = this.get().0.dtype();
        let mut wanted = device.map(PyDevice::resolve).transpose()?;
        for target in targets {
            let named = if let Ok(like) = target.cast::<Self>() {
                wanted = Some(like.get().0.device());
                like.get().0.dtype()
            } else if let Ok(named) = target.cast::<ElementType>() {
                named.get().0
            } else {
                wanted = Some(PyDevice::resolve(&target)?);
                continue;
            };
            if dtype.replace(named).is_some() {
                return Err(PyTypeError::new_err("two dtypes are given"));
            }
        }
        if let Some(device) = wanted
            && device != this.get().0.device()
        {
            return Self::cast(Self::moved(this, device)?, dtype.unwrap_or(own));
        }
        match dtype.unwrap_or(own) {
            dtype if copy && dtype == own => Bound::new(this.py(), this.get().copy(this.py())?),
            dtype => Self::cast(this, dtype),
        }
    }

    /// This tensor on the CPU.
    fn cpu(this: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        Self::moved(this, Device::Cpu)
    }

    /// This tensor on the GPU of that index, or on the current one.
    #[pyo3(signature = (index = None))]
    fn cuda(this: Bound<'_, Self>, index: Option<u16>) -> PyResult<Bound<'_, Self>> {
        let name = index.map_or_else(|| "cuda".into(), |index| format!("cuda:{index}"));
        let device = PyDevice::resolve(name.into_pyobject(this.py())?.as_any())?;
        Self::moved(this, device)
    }

    /// Whether the tensor is on a GPU.
    #[getter]
    fn is_cuda(&self) -> bool {
        self.0.device().is_gpu()
    }

    /// `to(float32)`.
    fn float(this: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        Self::cast(this, DType::F32)
    }

    /// `to(float64)`.
    fn double(this: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        Self::cast(this, DType::F64)
    }

    /// `to(int64)`.
    fn long(this: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        Self::cast(this, DType::I64)
    }

    /// The only element, as a Python number.
    fn item<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        match self.values() {
            values if values.len() == 1 => array_for_reading(py, values)?.call_method0("item"),
            values => Err(PyRuntimeError::new_err(format!("the tensor is {values}, but one element is wanted"))),
        }
    }

    /// The elements, as nested lists.
    fn tolist<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        array_for_reading(py, self.values())?.call_method0("tolist")
    }

    fn __bool__(&self, py: Python<'_>) -> PyResult<bool> {
        self.item(py)?.is_truthy()
    }

    fn __float__(&self, py: Python<'_>) -> PyResult<f64> {
        self.item(py)?.extract()
    }

    fn __int__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.item(py)?.call_method0("__int__")
    }

    fn __index__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        match self.values() {
            values if values.dtype().is_integer() && values.rank() == 0 => self.item(py),
            values => Err(PyTypeError::new_err(format!("the tensor is {values}, but an index is one integer"))),
        }
    }

    fn __len__(&self) -> PyResult<usize> {
        self.values().shape().first().copied().ok_or_else(|| PyTypeError::new_err("the tensor has no dimensions"))
    }

    fn __hash__(&self) -> usize {
        std::ptr::from_ref(self).addr() / align_of::<Self>()
    }

    fn __repr__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        this.py().import("demitasse._arrays")?.call_method1("describe", (this,))
    }

    fn __format__<'py>(this: &Bound<'py, Self>, specification: &str) -> PyResult<Bound<'py, PyAny>> {
        match specification {
            "" if this.get().ndim() > 0 => Self::__repr__(this),
            _ => this.get().item(this.py())?.call_method1("__format__", (specification,)),
        }
    }

    fn __reduce__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        this.py().import("demitasse._pickling")?.call_method1("by_value", (this,))
    }
}

fn one_or_all(numbers: Bound<'_, PyTuple>, dim: Option<isize>) -> PyResult<Bound<'_, PyAny>> {
    match dim {
        Some(dim) => numbers.get_item(axis(dim, numbers.len())?),
        None => Ok(numbers.into_any()),
    }
}

/// A leaf on the memory of `data` that requires grad by default.
#[pyclass(frozen, subclass, extends = Tensor, module = "demitasse.nn")]
pub struct Parameter;

#[pymethods]
impl Parameter {
    #[new]
    #[pyo3(signature = (data, requires_grad = true))]
    fn new(data: &Tensor, requires_grad: bool) -> PyResult<PyClassInitializer<Self>> {
        let leaf = data.0.detach();
        leaf.set_requires_grad(requires_grad).or_raise()?;
        Ok(PyClassInitializer::from(Tensor::from(leaf)).add_subclass(Self))
    }
}
