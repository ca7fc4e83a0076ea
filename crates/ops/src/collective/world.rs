//! Common worlds, which are the connections between processes, and the collectives on them.

use demitasse_runtime::{Arguments, Registry};

use super::{Collective, Root, declare};

#[derive(Arguments)]
struct World {
    rank: Option<usize>,
    size: Option<usize>,
    timeout_ms: Option<usize>,
    interface: Option<String>,
    transport: Option<String>,
}

pub(super) fn register(ops: &Registry) {
    let doc = "Connects the processes that share a store, or else those that `torchrun` has started.";
    declare::<World>(ops, "CreateCommonWorld", doc, |op| Collective::CreateWorld {
        rank: op.rank,
        size: op.size,
        timeout_ms: op.timeout_ms,
        interface: op.interface.as_deref(),
        transport: op.transport.as_deref(),
    })
    .inputs("store?")
    .outputs("world")
    .needs_trust();

    let doc = "Connects the same processes a second time.";
    declare::<()>(ops, "CloneCommonWorld", doc, |()| Collective::CloneWorld)
        .inputs("world")
        .outputs("clone")
        .needs_trust();

    let doc = "Closes the connections.";
    declare::<()>(ops, "DestroyCommonWorld", doc, |()| Collective::DestroyWorld)
        .inputs("world")
        .outputs("world")
        .needs_trust();

    let doc = "Waits until every rank has come here.";
    declare::<()>(ops, "Barrier", doc, |()| Collective::Barrier).inputs("world").outputs("").needs_trust();

    let doc = "Gives each output the sum of all ranks' inputs.";
    declare::<()>(ops, "Allreduce", doc, |()| Collective::Allreduce)
        .inputs("world, X...")
        .outputs("X...")
        .needs_trust();

    let doc = "Starts an `Allreduce` of X, in place.";
    declare::<()>(ops, "AllreduceStart", doc, |()| Collective::StartAllreduce)
        .inputs("world, X")
        .outputs("pending")
        .needs_trust();

    let doc = "Waits for the end of an `AllreduceStart`.";
    declare::<()>(ops, "AllreduceFinish", doc, |()| Collective::FinishAllreduce)
        .inputs("pending, X")
        .outputs("X")
        .needs_trust();

    let doc = "All ranks' inputs, in order, as one vector.";
    declare::<()>(ops, "Allgather", doc, |()| Collective::Allgather).inputs("world, X...").outputs("Y").needs_trust();

    let doc = "`Allreduce`, after which each rank's share of the sum, as `counts` lists them, stands at the front.";
    declare::<()>(ops, "ReduceScatter", doc, |()| Collective::ReduceScatter)
        .inputs("world, X..., counts")
        .outputs("X...")
        .needs_trust();

    let doc = "Gives each output the first input of the rank `root`.";
    declare::<Root>(ops, "Broadcast", doc, |op| Collective::Broadcast { root: op.root })
        .inputs("world, X...")
        .outputs("X...")
        .needs_trust();

    ops.leave_out(&["Reduce", "SendTensor", "ReceiveTensor"], "it belonged to MPI; use Allreduce or Broadcast");
}
