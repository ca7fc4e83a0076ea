//! Runs a model whose operators need a workspace: those that alias blobs, run sub-nets or call Python.

use std::time::Instant;

use demitasse_graph::Dataflow;
use demitasse_proto::NetDef;
use demitasse_runtime::{Net, Result, Workspace};
use demitasse_tensor::Tensor;
use parking_lot::Mutex;

use crate::{Port, Timing};

/// One run at a time, since all runs share the blobs.
pub(crate) struct Interpreter(Mutex<(Workspace, Net)>);

impl Interpreter {
    /// `workspace` holds the weights.
    pub fn new(workspace: Workspace, flow: &Dataflow) -> Result<Self> {
        flow.sources.iter().for_each(|&source| drop(workspace.create_blob(&flow.names[source])));
        let op = flow.operators.iter().map(|operator| operator.definition().clone()).collect();
        let net = Net::new(&workspace, NetDef { op, ..NetDef::default() })?;
        Ok(Self(Mutex::new((workspace, net))))
    }

    pub fn run(
        &self,
        feeds: &[(&str, Tensor)],
        outputs: &[Port],
        mut timings: Option<&mut Vec<Timing>>,
    ) -> Result<Vec<Tensor>> {
        let (workspace, net) = &*self.0.lock();
        feeds.iter().try_for_each(|(name, tensor)| workspace.feed(name, tensor.deep_copy()?))?;
        net.run_with(|_, step| {
            let (start, definition) = (Instant::now(), step.operator().definition());
            step.run()?;
            if let Some(timings) = &mut timings {
                let (kind, output) = (definition.kind().into(), definition.output.first().cloned().unwrap_or_default());
                timings.push(Timing { kind, output, start, duration: start.elapsed(), flops: 0 });
            }
            Ok(())
        })?;
        outputs.iter().map(|output| workspace.fetch(&output.name)).collect()
    }
}
