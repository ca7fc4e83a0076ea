//! The CPU back end. `linear` packs a graph's fully connected layers, once for all shapes. A stage is then planned in
//! these passes:
//!
//! 1. `layout` turns each node into a step, with the channels last wherever a fast step wants them so.
//! 2. `fusion` joins chains of channel copies, and moves element-wise steps into the epilogues of those before them,
//!    or else into the prologue of the convolution after them.
//! 3. `packing` gives each convolution its weights in the format of its kernel.
//! 4. `strips` joins steps whose large images can pass between them a few lines at a time.
//! 5. `buffers` lets tensors lie inside one another, and shares buffers between those that do not live together.
//!
//! Only convolutions gain from a plan for each shape. Other nodes get one plan, whose steps find their shapes as they run.

mod buffers;
mod channel_copy;
mod epilogue;
mod execute;
mod fusion;
mod images;
mod layout;
mod linear;
mod packing;
mod plan;
mod steps;
mod strips;

use demitasse_ir::Node;
use demitasse_kernels::Precision;
use demitasse_ops::roles::Roles;
use demitasse_runtime::Result;

pub(crate) use self::linear::{Layer, PackedWeight, pack_layers};
use self::packing::PackedWeights;
use self::plan::Plan;
use crate::backend::{Backend, Executable, Stage};

pub(crate) struct Cpu {
    weights: PackedWeights,
}

impl Cpu {
    pub fn new(precision: Precision) -> Self {
        Self { weights: PackedWeights::new(precision) }
    }
}

impl Backend for Cpu {
    fn name(&self) -> &'static str {
        "cpu"
    }

    fn needs_shapes(&self, node: &Node) -> bool {
        node.operator.convolves()
    }

    fn compile(&self, stage: &Stage<'_>) -> Result<Box<dyn Executable>> {
        let mut schedule = layout::lay_out(stage)?;
        fusion::join_channel_copies(&mut schedule);
        schedule.remove_dead_steps();
        fusion::fuse_epilogues(&mut schedule);
        fusion::fuse_prologues(&mut schedule);
        self.weights.pack_all(&mut schedule)?;
        strips::join(&mut schedule);
        Ok(Box::new(Plan::new(schedule)))
    }
}
