//! The operators between processes and between GPUs.
//!
//! They are declared here, and a [`Transport`] does their work. The Python package installs one that uses PyTorch.

mod gpus;
mod store;
mod world;

use std::sync::OnceLock;

use demitasse_runtime::{Arguments, Declare, Error, Registry, Result, WorkspaceCall};

/// What an operator asks of the transport, with its parsed arguments. The operator's declaration says what it means.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Collective<'a> {
    OpenStore {
        path: &'a str,
        prefix: &'a str,
    },
    StoreSet {
        key: Option<&'a str>,
    },
    StoreGet {
        key: Option<&'a str>,
    },
    StoreAdd {
        key: &'a str,
        amount: i64,
    },
    StoreWait {
        keys: &'a [String],
    },
    CreateWorld {
        rank: Option<usize>,
        size: Option<usize>,
        timeout_ms: Option<usize>,
        interface: Option<&'a str>,
        transport: Option<&'a str>,
    },
    CloneWorld,
    DestroyWorld,
    Barrier,
    Allreduce,
    StartAllreduce,
    FinishAllreduce,
    Allgather,
    ReduceScatter,
    Broadcast {
        root: usize,
    },
    GpusAllreduce,
    GpusAllgather,
    GpusReduceScatter,
    GpusBroadcast {
        root: usize,
    },
    GpusReduce {
        root: usize,
    },
}

/// Moves tensors between processes and between GPUs.
pub trait Transport: Sync {
    /// Does the work of one operator on its blobs.
    fn run(&self, collective: Collective<'_>, call: &WorkspaceCall<'_>) -> Result<()>;
}

static TRANSPORT: OnceLock<&dyn Transport> = OnceLock::new();

/// Sets the transport of this process. Only the first call counts.
pub fn install_transport(transport: &'static dyn Transport) {
    TRANSPORT.get_or_init(|| transport);
}

#[derive(Arguments)]
struct Root {
    #[default(0)]
    root: usize,
}

/// Declares an operator whose kernel asks the transport for `collective`.
fn declare<'r, A: Arguments>(
    ops: &'r Registry,
    name: &'static str,
    doc: &'static str,
    collective: fn(&A) -> Collective<'_>,
) -> Declare<'r, A> {
    ops.declare_as::<A>(name, doc).impure().any_device().run_in_workspace(move |op, call| match TRANSPORT.get() {
        Some(transport) => transport.run(collective(op), call),
        None => Err(Error::unsupported("collectives need PyTorch").help("run the net from the Python package")),
    })
}

pub(crate) fn register(ops: &Registry) {
    gpus::register(ops);
    store::register(ops);
    world::register(ops);
}
