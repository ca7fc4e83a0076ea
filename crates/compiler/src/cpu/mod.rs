//! The CPU back end. It plans a stage in these passes:
//!
//! 1. `layout` turns each node into a step, with the channels last wherever a fast step wants them so.
//! 2. `fusion` joins chains of channel copies, and moves element-wise steps into the epilogues of those before them.
//! 3. `packing` gives each convolution and matrix product its weights in the format of its kernel.
//! 4. `strips` joins steps whose large images can pass between them a few lines at a time.
//! 5. `buffers` lets tensors lie inside one another, and shares buffers between those that do not live together.

mod buffers;
mod channel_copy;
mod epilogue;
mod execute;
mod fusion;
mod images;
mod layout;
mod packing;
mod plan;
mod steps;
mod strips;

use demitasse_runtime::Result;

use self::packing::PackedWeights;
use self::plan::Plan;
use crate::backend::{Backend, Executable, Stage};

#[derive(Default)]
pub(crate) struct Cpu {
    weights: PackedWeights,
}

impl Backend for Cpu {
    fn name(&self) -> &'static str {
        "cpu"
    }

    fn compile(&self, stage: &Stage<'_>) -> Result<Box<dyn Executable>> {
        let mut schedule = layout::lay_out(stage)?;
        fusion::join_channel_copies(&mut schedule);
        schedule.remove_dead_steps();
        fusion::fuse_epilogues(&mut schedule);
        self.weights.pack_all(&mut schedule)?;
        strips::join(&mut schedule);
        Ok(Box::new(Plan::new(schedule)))
    }
}
