//! GPUs, by way of PyTorch. The code that needs its API is in `demitasse._cuda`.
#![allow(unsafe_code)]

use demitasse_onnx::{Lowered, Terminal};
use demitasse_runtime::device::{Engine, Function, Outcome};
use demitasse_runtime::onnx::{Graph, WireId};
use demitasse_runtime::{Fact, Registry, Result};
use demitasse_tensor::device::{self, Accelerator, Block};
use demitasse_tensor::{DType, Device, Tensor as Values, TensorError, sharing};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::lowered;
use crate::tensor::Tensor;
use crate::torch::with_python;

struct Torch;

/// A `torch.UntypedStorage`. Dropping it runs no code of the user's, so it need not wait until no blob is locked.
struct Storage(Py<PyAny>);

/// A storage with its GPU, its address and its size in bytes.
type BlockFields = (Py<PyAny>, u16, usize, usize);

pub fn install() {
    device::install(&Torch);
    demitasse_runtime::device::install(&Torch);
}

pub fn adapter(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import(intern!(py, "demitasse._cuda"))
}

fn block((storage, gpu, address, bytes): BlockFields) -> Block {
    Block { gpu, address, bytes, owner: Box::new(Storage(storage)) }
}

fn dtype_named(name: &str) -> PyResult<DType> {
    let dtype = DType::ALL.iter().find(|dtype| dtype.name() == name);
    dtype
        .copied()
        .ok_or_else(|| PyTypeError::new_err(format!("the torch tensor holds {name}, which no Demitasse tensor can")))
}

/// Describes a tensor so that the adapter can make a torch tensor on its memory. That one must not outlive the call.
fn describe<'py>(py: Python<'py>, values: &Values) -> PyResult<Bound<'py, PyAny>> {
    match sharing::foreign_owner(values).and_then(|owner| owner.downcast_ref::<Storage>()) {
        Some(Storage(storage)) => {
            (storage, values.dtype().name(), values.storage_offset(), values.shape(), values.strides().to_vec())
                .into_bound_py_any(py)
        }
        // SAFETY: the alias goes to PyTorch for one call, during which Rust takes no slice of the tensor.
        None => crate::dlpack::export(py, unsafe { sharing::lend(values) }, false, None),
    }
}

/// A torch tensor on the memory of a GPU tensor. Both may write that memory from now on.
#[pyfunction]
pub fn torch_view<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
    sharing::expose(&tensor.values());
    adapter(py)?.call_method1(intern!(py, "view"), (describe(py, &tensor.values())?,))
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
) -> PyResult<Tensor> {
    let whole = device::on_block(block(fields), dtype_named(dtype)?, &[0], true).or_raise()?;
    Tensor::holding(whole.as_strided(&shape, &strides, offset).or_raise()?)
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
            adapter.call_method1("copy", (describe(adapter.py(), target)?, describe(adapter.py(), &source)?)).map(drop)
        })
    }
}

fn call(py: Python<'_>, function: &Py<PyAny>, inputs: &[Values]) -> PyResult<Vec<Outcome>> {
    let inputs = inputs.iter().map(|input| match input.device() {
        Device::Cuda(_) => describe(py, input),
        Device::Cpu => describe(py, &input.deep_copy().or_raise()?),
    });
    let outcome = |result: Bound<'_, PyAny>| match result.extract() {
        Ok(input) => Ok(Outcome::Input(input)),
        Err(_) => {
            let (fields, dtype, shape): (BlockFields, String, Vec<usize>) = result.extract()?;
            device::on_block(block(fields), dtype_named(&dtype)?, &shape, false).map(Outcome::New).or_raise()
        }
    };
    let results: Vec<Bound<'_, PyAny>> =
        function.bind(py).call1((inputs.collect::<PyResult<Vec<_>>>()?,))?.extract()?;
    results.into_iter().map(outcome).collect()
}

impl Engine for Torch {
    fn registry(&self) -> &Registry {
        crate::registry()
    }

    fn require(&self, gpu: u16) -> Result<()> {
        with_python(|py| py.import("demitasse._gpus")?.call_method1("require", (gpu,)).map(drop))
    }

    fn compile(
        &self,
        gpu: u16,
        graph: Graph,
        inputs: &[(WireId, bool)],
        outputs: &[WireId],
    ) -> Result<Option<Box<Function>>> {
        let terminal = |&wire: &WireId| Terminal { name: "x".into(), wire, fact: Fact::default() };
        let (wires, on_host): (Vec<_>, Vec<_>) = inputs.iter().copied().unzip();
        let blobs = vec![None; graph.wires.len()];
        let lowered =
            Lowered::new(graph, blobs, wires.iter().map(terminal).collect(), outputs.iter().map(terminal).collect());
        let function: Option<Py<PyAny>> = with_python(|py| {
            let function = adapter(py)?.call_method1("compiled", (gpu, lowered::fields(py, &lowered)?, on_host))?;
            Ok((!function.is_none()).then(|| function.unbind()))
        })?;
        Ok(function.map(|function| {
            Box::new(move |inputs: &[Values]| with_python(|py| call(py, &function, inputs))) as Box<Function>
        }))
    }

    fn warn(&self, message: &str) -> Result<()> {
        with_python(|py| adapter(py)?.call_method1("warn", (message,)).map(drop))
    }
}
