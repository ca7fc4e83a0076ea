//! The operators between processes and between GPUs. Their kernels are in `caffe2.python._collectives`, since the
//! transport is `torch.distributed`.

use std::sync::Arc;

use demitasse_eager::Variable;
use demitasse_runtime::{Arguments, Declare, Error, Object, Registry, Value};
use demitasse_tensor::sharing;
use pyo3::call::PyCallArgs;
use pyo3::prelude::*;

use crate::blob::{Blob, current_value};
use crate::error::OrRaise;
use crate::gil::released;
use crate::tensor::Tensor;

/// A store, a common world or a reduction under way.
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
            Variable::new(sharing::alias(value.make_tensor())?)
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
        py.detach(|| self.0.blob.set(Value::Object(Arc::new(Handle(handle)))));
    }
}

#[derive(Arguments)]
struct FileStore {
    /// A folder that all processes see.
    path: String,
    #[default(String::new())]
    prefix: String,
}

#[derive(Arguments)]
struct Key {
    /// The key, if it is not the blob's name.
    blob_name: Option<String>,
}

#[derive(Arguments)]
struct Counter {
    blob_name: String,
    #[default(1)]
    add_value: i64,
}

#[derive(Arguments)]
struct Keys {
    blob_names: Vec<String>,
}

#[derive(Arguments)]
struct World {
    rank: Option<usize>,
    size: Option<usize>,
    timeout_ms: Option<usize>,
    interface: Option<String>,
    transport: Option<String>,
}

#[derive(Arguments)]
struct Rooted {
    #[default(0)]
    root: usize,
}

/// Declares an operator whose kernel is `function(inputs, outputs, *arguments)`.
fn declare<'r, A: Arguments, T: for<'py> PyCallArgs<'py>>(
    operators: &'r Registry,
    (name, function): (&'static str, &'static str),
    doc: &'static str,
    arguments: impl Fn(&A, Vec<Endpoint>, Vec<Endpoint>) -> T + Send + Sync + 'static,
) -> Declare<'r, A> {
    operators.declare_as::<A>(name, doc).impure().any_device().run_in_workspace(move |operator, call| {
        let endpoints = |names: &[String], blobs: &[demitasse_runtime::Blob]| {
            let pairs = names.iter().cloned().zip(blobs.iter().cloned());
            pairs.map(|(name, blob)| Endpoint(Blob { name, blob })).collect()
        };
        let inputs = endpoints(&call.definition.input, call.inputs);
        let arguments = arguments(operator, inputs, endpoints(&call.definition.output, call.outputs));
        let outcome = Python::try_attach(|py| {
            let outcome =
                py.import("caffe2.python._collectives").and_then(|kernels| kernels.call_method1(function, arguments));
            outcome.map(drop).map_err(|error| match error.is_instance_of::<pyo3::exceptions::PyException>(py) {
                // As a plain message, it gains the operator's name and position.
                true => Error::new(error.value(py).to_string()),
                false => crate::error::from_exception(error),
            })
        });
        outcome.unwrap_or_else(|| Err(Error::new("Python is shutting down")))
    })
}

pub fn register(ops: &Registry) {
    let plain = |names, doc| declare(ops, names, doc, |(): &(), inputs, outputs| (inputs, outputs));
    let rooted = |names, doc| declare(ops, names, doc, |op: &Rooted, inputs, outputs| (inputs, outputs, op.root));
    let keyed = |names, doc| declare(ops, names, doc, |op: &Key, ins, outs| (ins, outs, op.blob_name.clone()));

    declare(
        ops,
        ("FileStoreHandlerCreate", "open_store"),
        "A store of keys and values that processes share through a folder.",
        |op: &FileStore, _, outputs| (outputs, op.path.clone(), op.prefix.clone()),
    )
    .inputs("")
    .outputs("store")
    .needs_trust();
    keyed(("StoreSet", "store_set"), "Puts a blob into a store.").inputs("store, X").outputs("").needs_trust();
    keyed(("StoreGet", "store_get"), "Waits for a blob in a store, and reads it.").inputs("store").needs_trust();
    declare(
        ops,
        ("StoreAdd", "store_add"),
        "Adds to a counter in a store, and gives its new value.",
        |op: &Counter, inputs, outputs| (inputs, outputs, op.blob_name.clone(), op.add_value),
    )
    .inputs("store")
    .needs_trust();
    declare(ops, ("StoreWait", "store_wait"), "Waits until a store has all the keys.", |op: &Keys, inputs, _| {
        (inputs, op.blob_names.clone())
    })
    .inputs("store, names?")
    .outputs("")
    .needs_trust();

    declare(
        ops,
        ("CreateCommonWorld", "create_world"),
        "Connects the processes that share a store, or else those that `torchrun` has started.",
        |op: &World, inputs, outputs| {
            (inputs, outputs, op.rank, op.size, op.timeout_ms, op.interface.clone(), op.transport.clone())
        },
    )
    .inputs("store?")
    .outputs("world")
    .needs_trust();
    for (names, inputs, outputs, doc) in [
        (("CloneCommonWorld", "clone_world"), "world", "clone", "Connects the same processes a second time."),
        (("DestroyCommonWorld", "destroy_world"), "world", "world", "Closes the connections."),
        (("Barrier", "barrier"), "world", "", "Waits until every rank has come here."),
        (("Allreduce", "allreduce"), "world, X...", "X...", "Gives each output the sum of all ranks' inputs."),
        (("AllreduceStart", "start_allreduce"), "world, X", "pending", "Starts an `Allreduce` of X, in place."),
        (("AllreduceFinish", "finish_allreduce"), "pending, X", "X", "Waits for the end of an `AllreduceStart`."),
        (("Allgather", "allgather"), "world, X...", "Y", "All ranks' inputs, in order, as one vector."),
        (
            ("ReduceScatter", "reduce_scatter"),
            "world, X..., counts",
            "X...",
            "`Allreduce`, after which each rank's share of the sum, as `counts` lists them, stands at the front.",
        ),
    ] {
        plain(names, doc).inputs(inputs).outputs(outputs).needs_trust();
    }
    rooted(("Broadcast", "broadcast"), "Gives each output the first input of the rank `root`.")
        .inputs("world, X...")
        .outputs("X...")
        .needs_trust();

    for (names, doc) in [
        (("NCCLAllreduce", "gpus_allreduce"), "Gives each GPU of this process the sum of the inputs."),
        (("NCCLAllGather", "gpus_allgather"), "Gives each GPU of this process the inputs, stacked."),
        (("NCCLReduceScatter", "gpus_reduce_scatter"), "Gives each GPU of this process one row of the inputs' sum."),
    ] {
        plain(names, doc).inputs("X...").outputs("Y...");
    }
    rooted(("NCCLBroadcast", "gpus_broadcast"), "Gives each GPU of this process the input `root`.")
        .inputs("X...")
        .outputs("Y...");
    rooted(("NCCLReduce", "gpus_reduce"), "The sum of the inputs, on the GPU of the input `root`.").inputs("X...");

    ops.leave_out(&["RedisStoreHandlerCreate"], "start the ranks with torchrun, or use FileStoreHandlerCreate");
    ops.leave_out(&["Reduce", "SendTensor", "ReceiveTensor"], "it belonged to MPI; use Allreduce or Broadcast");
}
