//! The collectives' transport, which hands each operator to `caffe2.python._collectives` and so to `torch.distributed`.
#![allow(unsafe_code)]

use std::sync::Arc;

use demitasse_eager::Variable;
use demitasse_ops::{Collective, Transport};
use demitasse_runtime::{Error, Object, Result, Value, WorkspaceCall, fork};
use demitasse_tensor::sharing;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

use crate::blob::{Blob, current_value};
use crate::error::{OrRaise, from_exception};
use crate::gil::released;
use crate::tensor::Tensor;

/// A Python object in a blob: a store, a common world or a reduction under way.
struct Handle(Py<PyAny>);

impl Object for Handle {
    fn description(&self) -> &'static str {
        "a handle for communication"
    }
}

/// An input or output of a collective.
#[pyclass(frozen, module = "demitasse._native")]
pub struct Endpoint(Blob);

#[pymethods]
impl Endpoint {
    #[getter]
    fn name(&self) -> &str {
        &self.0.name
    }

    #[getter]
    fn blob(&self) -> Blob {
        Blob { name: self.0.name.clone(), blob: self.0.blob.clone() }
    }

    /// A tensor on the blob's own memory.
    fn tensor(&self, py: Python<'_>) -> PyResult<Tensor> {
        let alias = || {
            let mut value = self.0.blob.write();
            value.tensor(&self.0.name)?;
            // SAFETY: only Python programs hold this alias, and they share memory by NumPy's rules. Each kernel keeps
            // its inputs and outputs apart.
            Variable::new(unsafe { sharing::alias(value.make_tensor()) }?)
        };
        released(py, alias).map(Tensor::from).or_raise()
    }

    /// Copies in a tensor, unless it is the blob's memory already.
    fn write(&self, py: Python<'_>, tensor: &Tensor) -> PyResult<()> {
        let values = tensor.values();
        let is_there = self.0.blob.try_read().as_deref().and_then(Value::as_tensor).is_some_and(|held| {
            sharing::same_storage(held, &values)
                && (held.storage_offset(), held.shape()) == (values.storage_offset(), values.shape())
        });
        if is_there { Ok(()) } else { released(py, || self.0.blob.feed(values.deep_copy()?)).or_raise() }
    }

    fn handle(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        Ok(current_value(py, &self.0.blob)?.object::<Handle>(&self.0.name).or_raise()?.0.clone_ref(py))
    }

    fn hold(&self, py: Python<'_>, handle: Py<PyAny>) {
        py.detach(|| fork::busy(|| self.0.blob.set(Value::Object(Arc::new(Handle(handle))))));
    }
}

struct TorchDistributed;

impl Transport for TorchDistributed {
    fn run(&self, collective: Collective<'_>, call: &WorkspaceCall<'_>) -> Result<()> {
        let run = |py: Python<'_>| {
            call_kernel(py, collective, call).map(drop).map_err(|exception| {
                // As a plain message, an ordinary exception gains the operator's name and position.
                if exception.is_instance_of::<PyException>(py) {
                    Error::new(exception.value(py).to_string())
                } else {
                    from_exception(exception)
                }
            })
        };
        fork::idle(|| Python::try_attach(run)).unwrap_or_else(|| Err(Error::new("Python is shutting down")))
    }
}

fn endpoints(names: &[String], blobs: &[demitasse_runtime::Blob]) -> Vec<Endpoint> {
    names.iter().zip(blobs).map(|(name, blob)| Endpoint(Blob { name: name.clone(), blob: blob.clone() })).collect()
}

fn call_kernel<'py>(
    py: Python<'py>,
    collective: Collective<'_>,
    call: &WorkspaceCall<'_>,
) -> PyResult<Bound<'py, PyAny>> {
    let kernels = py.import("caffe2.python._collectives")?;
    let inputs = endpoints(&call.definition.input, call.inputs);
    let outputs = endpoints(&call.definition.output, call.outputs);
    match collective {
        Collective::OpenStore { path, prefix } => kernels.call_method1("open_store", (outputs, path, prefix)),
        Collective::StoreSet { key } => kernels.call_method1("store_set", (inputs, key)),
        Collective::StoreGet { key } => kernels.call_method1("store_get", (inputs, outputs, key)),
        Collective::StoreAdd { key, amount } => kernels.call_method1("store_add", (inputs, outputs, key, amount)),
        Collective::StoreWait { keys } => kernels.call_method1("store_wait", (inputs, keys)),
        Collective::CreateWorld { rank, size, timeout_ms, interface, transport } => {
            kernels.call_method1("create_world", (inputs, outputs, rank, size, timeout_ms, interface, transport))
        }
        Collective::CloneWorld => kernels.call_method1("clone_world", (inputs, outputs)),
        Collective::DestroyWorld => kernels.call_method1("destroy_world", (inputs,)),
        Collective::Barrier => kernels.call_method1("barrier", (inputs,)),
        Collective::Allreduce => kernels.call_method1("allreduce", (inputs, outputs)),
        Collective::StartAllreduce => kernels.call_method1("start_allreduce", (inputs, outputs)),
        Collective::FinishAllreduce => kernels.call_method1("finish_allreduce", (inputs, outputs)),
        Collective::Allgather => kernels.call_method1("allgather", (inputs, outputs)),
        Collective::ReduceScatter => kernels.call_method1("reduce_scatter", (inputs, outputs)),
        Collective::Broadcast { root } => kernels.call_method1("broadcast", (inputs, outputs, root)),
        Collective::GpusAllreduce => kernels.call_method1("gpus_allreduce", (inputs, outputs)),
        Collective::GpusAllgather => kernels.call_method1("gpus_allgather", (inputs, outputs)),
        Collective::GpusReduceScatter => kernels.call_method1("gpus_reduce_scatter", (inputs, outputs)),
        Collective::GpusBroadcast { root } => kernels.call_method1("gpus_broadcast", (inputs, outputs, root)),
        Collective::GpusReduce { root } => kernels.call_method1("gpus_reduce", (inputs, outputs, root)),
    }
}

pub fn install() {
    demitasse_ops::install_transport(&TorchDistributed);
}
