//! The steps that a plan runs, and the tensors between them.

use std::sync::Arc;

use demitasse_ir::ValueId;
use demitasse_kernels::{Filter, PackedConv, PackedMatrix, Pooling, Window};
use demitasse_ops::roles::Epilogue;
use demitasse_runtime::{Fact, Operator};
use demitasse_tensor::{Extents, Tensor};

use super::channel_copy::ChannelCopy;
use super::linear::Layer;
use crate::outline::StepOutline;

/// Numbers a tensor of a [`Schedule`]: a value of the graph in one layout.
pub(super) type TensorId = usize;

/// What a step does. Those from `Conv` on work on float32 images with the channels last.
///
/// A step with an epilogue adds its second input, if it has one, to its result.
pub(super) enum Action {
    /// Runs the ordinary kernel of the step's operator.
    Operator,
    /// [`Self::Operator`] for the product of an image and a factor for each of its channels, which is the second input.
    Gate,
    /// Runs an operator that only reshapes, on a tensor that shares the input's memory.
    Reshape,
    /// Gives the operator's result as a [`Rearranged`](demitasse_ops::Rearranged) view of the input.
    Rearrange,
    /// Runs an operator that reads only the shape of such a view.
    Measure,
    /// The output is the input in another shape, which is known.
    View,
    /// Transposes each of a batch of matrices.
    Transpose {
        rows: usize,
        columns: usize,
    },
    Conv(Box<Conv>, Epilogue),
    MatMul(Arc<PackedMatrix>, Epilogue),
    /// Applies only the epilogue.
    Pointwise(Epilogue),
    Pool(Pooling, Box<Window>),
    ChannelCopy(ChannelCopy),
    /// Convolutions and poolings that run a few lines at a time, each with the number of channels that it writes.
    Strips(Vec<(Action, usize)>),
}

pub(super) struct Conv {
    /// The value that its node writes, by which its packed weights are found again.
    pub key: ValueId,
    pub weights: Tensor,
    pub filter: Filter,
    pub window: Window,
    pub transposed: bool,
    /// Whether the first input has the channels first, which the kernel converts as it goes.
    pub reads_channels_first: bool,
    /// What is applied to the input first.
    pub prologue: Option<Epilogue>,
    /// Whether the step's last input takes the place of the prologue's scale.
    pub is_gated: bool,
    /// Set once fusion has settled the scale.
    pub packed: Option<Arc<PackedConv>>,
}

impl Action {
    /// Whether the first input has the channels first.
    pub fn reads_channels_first(&self) -> bool {
        match self {
            Self::Conv(conv, _) => conv.reads_channels_first,
            Self::Strips(links) => links[0].0.reads_channels_first(),
            _ => false,
        }
    }

    /// Whether it can read and write images that are some of the channels of wider ones.
    pub fn takes_strides(&self) -> bool {
        use Action::{ChannelCopy, Conv, MatMul, Pointwise, Pool, Strips};
        matches!(self, Conv(..) | MatMul(..) | Pointwise(_) | Pool(..) | ChannelCopy(_) | Strips(_))
    }

    /// Whether its first output shares the memory of its first input, which must live as long.
    pub fn borrows(&self) -> bool {
        matches!(self, Self::Reshape | Self::Rearrange)
    }

    fn name(&self) -> &'static str {
        match self {
            Self::Operator | Self::Gate | Self::Measure => "operator",
            Self::View | Self::Reshape | Self::Rearrange => "view",
            Self::Transpose { .. } => "change of layout",
            Self::Conv(..) => "convolution",
            Self::MatMul(..) => "matrix product",
            Self::Pointwise(_) => "element-wise",
            Self::Pool(..) => "pooling",
            Self::ChannelCopy(_) => "channel copy",
            Self::Strips(_) => "strips",
        }
    }
}

pub(super) struct Step {
    pub action: Action,
    pub inputs: Vec<TensorId>,
    pub outputs: Vec<TensorId>,
    /// The operators that it stands for. A change of layout has none.
    pub operators: Vec<Arc<Operator>>,
    pub flops: usize,
    /// Whether it runs even if nothing reads its outputs.
    pub has_effects: bool,
}

impl Step {
    pub fn outline(&self) -> StepOutline {
        let is_layer = matches!(&self.operators[..], [only] if Layer::of(only).is_some());
        let action = if is_layer { "matrix product" } else { self.action.name() };
        StepOutline::new(action, self.operators.iter().map(Arc::as_ref))
    }

    /// The input that takes the place of a prologue's scale.
    pub fn gate(&self) -> Option<TensorId> {
        let is_gated = matches!(&self.action, Action::Conv(conv, _) if conv.is_gated);
        if is_gated { self.inputs.last().copied() } else { None }
    }

    /// The input that an epilogue adds.
    pub fn addend(&self) -> Option<TensorId> {
        self.inputs[..self.inputs.len() - usize::from(self.gate().is_some())].get(1).copied()
    }
}

/// Steps in the order that they run.
#[derive(Default)]
pub(super) struct Schedule {
    /// Each tensor as it lies in memory.
    pub tensors: Vec<Fact>,
    pub steps: Vec<Step>,
    pub inputs: Vec<TensorId>,
    pub outputs: Vec<TensorId>,
}

impl Schedule {
    pub fn add_tensor(&mut self, fact: Fact) -> TensorId {
        self.tensors.push(fact);
        self.tensors.len() - 1
    }

    pub fn shape(&self, id: TensorId) -> Option<&[usize]> {
        self.tensors[id].dims.as_ref()?.sizes()
    }

    /// The size of a tensor's last axis.
    pub fn channels(&self, id: TensorId) -> usize {
        self.shape(id).and_then(<[usize]>::last).copied().unwrap_or(1)
    }

    /// The number of images that a step writes.
    pub fn batch(&self, step: &Step) -> usize {
        step.outputs.first().and_then(|&output| self.shape(output)?.first().copied()).unwrap_or(1)
    }

    /// If a copy only joins whole tensors, each of them with the channel at which it starts.
    pub fn concatenated_parts(&self, copy: &ChannelCopy) -> Option<Vec<(TensorId, usize)>> {
        let inputs = copy.inputs();
        let mut parts = Vec::new();
        for span in copy.spans() {
            if span.step != 1 || span.length != self.channels(inputs[span.input]) {
                return None;
            }
            parts.push((inputs[span.input], span.to));
        }
        Some(parts)
    }

    /// The position of the step that writes each tensor.
    pub fn writers(&self) -> Vec<Option<usize>> {
        let mut writers = vec![None; self.tensors.len()];
        for (position, step) in self.steps.iter().enumerate() {
            step.outputs.iter().for_each(|&output| writers[output] = Some(position));
        }
        writers
    }

    /// How often each tensor is read, by steps and by the caller.
    pub fn reader_counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.tensors.len()];
        self.steps.iter().flat_map(|step| &step.inputs).chain(&self.outputs).for_each(|&id| counts[id] += 1);
        counts
    }

    /// Drops the steps that have lost their readers, as a channel copy does when the next one reads past it.
    pub fn remove_dead_steps(&mut self) {
        let mut counts = self.reader_counts();
        for step in std::mem::take(&mut self.steps).into_iter().rev() {
            if step.has_effects || step.outputs.iter().any(|&output| counts[output] > 0) {
                self.steps.push(step);
            } else {
                step.inputs.iter().for_each(|&input| counts[input] -= 1);
            }
        }
        self.steps.reverse();
    }
}
