//! GPUs, by way of PyTorch. The code that needs its API is in `demitasse._cuda`.
#![allow(unsafe_code)]

mod engine;

use std::sync::OnceLock;

use demitasse_tensor::device::{self, Accelerator, Block};
use demitasse_tensor::{DType, Device, Shape, Tensor as Values, TensorError, sharing};
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::error::OrRaise;
use crate::tensor::Tensor;
use crate::torch::with_python;

struct Torch;

/// The owner of a GPU's memory. Dropping it runs no code of the user's, so it need not wait until no blob is locked.
struct Storage {
    /// A torch tensor on the memory, which only we hold.
    holder: Py<PyAny>,
    /// A torch tensor at the start of the memory, with its type and shape. Making one for each call would cost more
    /// than most of PyTorch's calls do.
    view: OnceLock<(Py<PyAny>, DType, Shape)>,
}

/// A tensor that holds a storage, with the storage's GPU, its address and its size in bytes.
type BlockFields = (Py<PyAny>, u16, usize, usize);

pub fn install() {
    device::install(&Torch);
    demitasse_runtime::device::install(&Torch);
}

pub fn adapter(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    Ok(MODULE.get_or_try_init(py, || py.import("demitasse._cuda").map(Bound::unbind))?.bind(py).clone())
}

fn block((holder, gpu, address, bytes): BlockFields) -> Block {
    Block { gpu, address, bytes, owner: Box::new(Storage { holder, view: OnceLock::new() }) }
}

/// Takes over a contiguous torch tensor that starts a storage which nothing else views.
fn adopt_result(tensor: Bound<'_, PyAny>, gpu: u16, address: usize, dtype: DType, shape: &[usize]) -> PyResult<Values> {
    let holder = tensor.clone().unbind();
    let owner = Box::new(Storage { holder, view: (tensor.unbind(), dtype, Shape::from_slice(shape)).into() });
    let bytes = shape.iter().product::<usize>() * dtype.size();
    device::on_block(Block { gpu, address, bytes, owner }, dtype, shape, false).or_raise()
}

fn dtype_named(name: &str) -> PyResult<DType> {
    let dtype = DType::ALL.iter().find(|dtype| dtype.name() == name);
    dtype
        .copied()
        .ok_or_else(|| PyTypeError::new_err(format!("the torch tensor holds {name}, which no Demitasse tensor can")))
}

fn storage_of(values: &Values) -> Option<&Storage> {
    let owner = sharing::foreign_owner(values)?;
    // A read-only view is owned by the tensor that it protects.
    owner.downcast_ref().or_else(|| storage_of(owner.downcast_ref()?))
}

/// A new torch tensor on the memory of a GPU tensor.
fn new_view<'py>(py: Python<'py>, storage: &Storage, values: &Values) -> PyResult<Bound<'py, PyAny>> {
    let layout = (values.storage_offset(), values.shape(), values.strides().to_vec());
    adapter(py)?.call_method1(intern!(py, "view"), (&storage.holder, values.dtype().name(), layout))
}

/// A torch tensor on the memory of a tensor. It must not outlive the call that it is made for.
fn torch_tensor<'py>(py: Python<'py>, values: &Values) -> PyResult<Bound<'py, PyAny>> {
    let Some(storage) = storage_of(values) else {
        // SAFETY: the alias goes to PyTorch for one call, during which Rust takes no slice of the tensor.
        let capsule = crate::dlpack::export(py, unsafe { sharing::lend(values) }, false, None)?;
        return adapter(py)?.call_method1(intern!(py, "from_dlpack"), (capsule,));
    };
    // Others may shrink a storage that is exposed, which a new view checks.
    if sharing::is_exposed(values) || !values.is_contiguous() || values.storage_offset() != 0 {
        return new_view(py, storage, values);
    }
    match storage.view.get() {
        Some((view, dtype, shape)) if (*dtype, &shape[..]) == (values.dtype(), values.shape()) => {
            Ok(view.bind(py).clone())
        }
        _ => {
            let view = new_view(py, storage, values)?;
            storage.view.get_or_init(|| (view.clone().unbind(), values.dtype(), values.shape().into()));
            Ok(view)
        }
    }
}

/// A torch tensor on the memory of a GPU tensor. Both may write that memory from now on.
pub fn expose<'py>(py: Python<'py>, values: &Values) -> PyResult<Bound<'py, PyAny>> {
    if sharing::is_read_only(values) {
        return Err(PyBufferError::new_err("the tensor is read-only, which PyTorch would ignore; copy it first"));
    }
    let (Some(storage), Device::Cuda(gpu)) = (storage_of(values), values.device()) else {
        return Err(PyTypeError::new_err("the tensor lies on the CPU, but one on a GPU is wanted"));
    };
    sharing::expose(values);
    adapter(py)?.call_method1(intern!(py, "exposed"), (new_view(py, storage, values)?, gpu))
}

/// [`expose`], for Python.
#[pyfunction]
pub fn torch_view<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
    expose(py, &tensor.values())
}

/// How often an operator has run on the CPU between two copies.
#[pyfunction]
pub fn fallback_count() -> usize {
    demitasse_runtime::device::fallback_count()
}

/// Whether the operator can run on a GPU.
#[pyfunction]
pub fn has_lowering(name: &str) -> PyResult<bool> {
    Ok(demitasse_runtime::device::has_lowering(crate::registry(), &*crate::registry().get(name).or_raise()?))
}

/// A tensor on a torch storage that lies on a GPU.
#[pyfunction]
pub fn on_gpu_storage(
    fields: BlockFields,
    dtype: &str,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<isize>,
    is_read_only: bool,
) -> PyResult<Tensor> {
    let whole = device::on_block(block(fields), dtype_named(dtype)?, &[0], true).or_raise()?;
    let values = whole.as_strided(&shape, &strides, offset).or_raise()?;
    Tensor::holding(if is_read_only { sharing::protect(values) } else { values })
}

fn on_device<T>(work: impl FnOnce(Bound<'_, PyModule>) -> PyResult<T>) -> Result<T, TensorError> {
    with_python(|py| work(adapter(py)?)).map_err(|error| TensorError::Device(error.to_string()))
}

impl Accelerator for Torch {
    fn allocate(&self, gpu: u16, bytes: usize) -> Result<Block, TensorError> {
        on_device(|adapter| adapter.call_method1("allocate", (gpu, bytes))?.extract().map(block))
    }

    fn copy(&self, target: &Values, source: &Values) -> Result<(), TensorError> {
        if target.is_empty() {
            return Ok(());
        }
        // PyTorch has no negative strides.
        let source = if source.device().is_cpu() { source.contiguous()? } else { source.clone() };
        if target.device().is_cpu() && !target.is_contiguous() {
            // SAFETY: whoever asks for a copy into `target` has it to itself, and holds no slice of it.
            return unsafe { sharing::assign(target, &source.to(Device::Cpu)?.cast(target.dtype())?) };
        }
        on_device(|adapter| {
            let py = adapter.py();
            let directions = (target.device().is_gpu(), source.device().is_gpu());
            let arguments = (torch_tensor(py, target)?, torch_tensor(py, &source)?, directions);
            adapter.call_method1(intern!(py, "copy"), arguments).map(drop)
        })
    }
}
