//! The steps that a plan runs, and the values between them.

use std::sync::Arc;

use demitasse_kernels::{Filter, PackedConv, Pooling, Window};
use demitasse_runtime::{Fact, Operator};
use demitasse_tensor::{Extents, Tensor};

use crate::route::Route;
use crate::tail::Tail;

/// Numbers a value of a [`Graph`].
pub(crate) type Id = usize;

/// What a step does. All but the first three work on float32 images with the channels last.
pub(crate) enum Action {
    /// Runs the ordinary kernel of the step's operator.
    Operator,
    /// The output is the input in another shape.
    View,
    /// Transposes each of a batch of matrices.
    Transpose {
        rows: usize,
        columns: usize,
    },
    /// A second input is added to the result.
    Conv(Box<Conv>, Tail),
    /// Applies only the tail. A second input is added to the result.
    Pointwise(Tail),
    Pool(Pooling, Box<Window>),
    Route(Route),
    /// Convolutions and poolings that are run in strips, each with the channels that it writes. A second input is
    /// added to the last one's result.
    Chain(Vec<(Action, usize)>),
}

pub(crate) struct Conv {
    pub weights: Tensor,
    pub filter: Filter,
    pub window: Window,
    pub transposed: bool,
    /// Whether the first input has the channels first, which the kernel converts as it goes.
    pub planar_input: bool,
    /// Set once fusion has settled the scale.
    pub packed: Option<Arc<PackedConv>>,
}

pub(crate) struct Step {
    pub action: Action,
    pub inputs: Vec<Id>,
    pub outputs: Vec<Id>,
    /// The operators that it stands for, at least one.
    pub operators: Vec<Arc<Operator>>,
    pub flops: usize,
}

impl Action {
    /// Whether the first input has the channels first.
    pub fn reads_planes(&self) -> bool {
        match self {
            Self::Conv(conv, _) => conv.planar_input,
            Self::Chain(links) => links[0].0.reads_planes(),
            _ => false,
        }
    }
}

impl Step {
    /// Whether it can read and write images that are some of the channels of wider ones.
    pub fn takes_strides(&self) -> bool {
        !matches!(self.action, Action::Operator | Action::View | Action::Transpose { .. })
    }

    pub fn tail_mut(&mut self) -> Option<&mut Tail> {
        match &mut self.action {
            Action::Conv(_, tail) | Action::Pointwise(tail) => Some(tail),
            _ => None,
        }
    }
}

#[derive(Default)]
pub(crate) struct Graph {
    /// Each value as it lies in memory.
    pub values: Vec<Fact>,
    pub steps: Vec<Step>,
    pub inputs: Vec<Id>,
    pub outputs: Vec<Id>,
}

impl Graph {
    pub fn add_value(&mut self, fact: Fact) -> Id {
        self.values.push(fact);
        self.values.len() - 1
    }

    pub fn shape(&self, id: Id) -> Option<&[usize]> {
        self.values[id].dims.as_ref()?.sizes()
    }

    /// The size of the last axis.
    pub fn channels(&self, id: Id) -> usize {
        self.shape(id).and_then(<[usize]>::last).copied().unwrap_or(1)
    }

    /// The number of images that a step writes.
    pub fn batch(&self, step: &Step) -> usize {
        step.outputs.first().and_then(|&output| self.shape(output)?.first().copied()).unwrap_or(1)
    }

    /// The position of the step that writes each value.
    pub fn writers(&self) -> Vec<Option<usize>> {
        let mut writers = vec![None; self.values.len()];
        for (position, step) in self.steps.iter().enumerate() {
            step.outputs.iter().for_each(|&output| writers[output] = Some(position));
        }
        writers
    }

    /// How often each value is read, by steps and by the caller.
    pub fn use_counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.values.len()];
        self.steps.iter().flat_map(|step| &step.inputs).chain(&self.outputs).for_each(|&id| counts[id] += 1);
        counts
    }

    /// Drops the steps whose outputs nothing reads. A step without outputs is there for its effect.
    pub fn remove_dead_steps(&mut self) {
        let mut counts = self.use_counts();
        self.steps.reverse();
        self.steps.retain(|step| {
            let is_live = step.outputs.is_empty() || step.outputs.iter().any(|&output| counts[output] > 0);
            step.inputs.iter().filter(|_| !is_live).for_each(|&input| counts[input] -= 1);
            is_live
        });
        self.steps.reverse();
    }
}
