//! The collectives between the GPUs of one process. Each GPU has one input and one output.

use demitasse_runtime::Registry;

use super::{Collective, Root, declare};

pub(super) fn register(ops: &Registry) {
    let doc = "Gives each GPU of this process the sum of the inputs.";
    declare::<()>(ops, "NCCLAllreduce", doc, |()| Collective::GpusAllreduce).inputs("X...").outputs("Y...");

    let doc = "Gives each GPU of this process the inputs, stacked.";
    declare::<()>(ops, "NCCLAllGather", doc, |()| Collective::GpusAllgather).inputs("X...").outputs("Y...");

    let doc = "Gives each GPU of this process one row of the inputs' sum.";
    declare::<()>(ops, "NCCLReduceScatter", doc, |()| Collective::GpusReduceScatter).inputs("X...").outputs("Y...");

    let doc = "Gives each GPU of this process the input `root`.";
    declare::<Root>(ops, "NCCLBroadcast", doc, |op| Collective::GpusBroadcast { root: op.root })
        .inputs("X...")
        .outputs("Y...");

    let doc = "The sum of the inputs, on the GPU of the input `root`.";
    declare::<Root>(ops, "NCCLReduce", doc, |op| Collective::GpusReduce { root: op.root }).inputs("X...");
}
