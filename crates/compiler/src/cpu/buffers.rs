//! Decides where each tensor lies.

use demitasse_runtime::Fact;
use demitasse_tensor::DType;

use super::channel_copy::Span;
use super::steps::{Action, Schedule, Step, TensorId};

/// How a tensor lies within another.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Nesting {
    /// It is all of the other, in another shape.
    Whole(TensorId),
    /// It is the other's channels from this one on.
    Channels(TensorId, usize),
}

/// Where a tensor's elements are. Pixel `p` starts at `offset + p * stride` in the buffer of the tensor `root`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Location {
    pub root: TensorId,
    pub offset: usize,
    pub stride: usize,
}

impl Location {
    /// Where the channels from this one on are.
    pub fn at_channel(self, channel: usize) -> Self {
        Self { offset: self.offset + channel, ..self }
    }
}

/// Nests tensors so that views, splits and concatenations copy nothing, and drops the steps that this leaves idle.
pub(super) fn locate(schedule: &mut Schedule) -> Vec<Location> {
    let mut must_be_dense = vec![false; schedule.tensors.len()];
    for step in &schedule.steps {
        let dense_inputs = if step.action.takes_strides() {
            usize::from(step.action.reads_channels_first())
        } else {
            step.inputs.len()
        };
        step.inputs[..dense_inputs].iter().for_each(|&input| must_be_dense[input] = true);
        step.gate().into_iter().for_each(|gate| must_be_dense[gate] = true);
    }
    schedule.outputs.iter().for_each(|&output| must_be_dense[output] = true);

    let mut nestings = vec![None; schedule.tensors.len()];
    schedule.steps.retain(|step| {
        let Some(nesting) = as_nesting(step, &must_be_dense) else { return true };
        nestings[step.outputs[0]] = Some(nesting);
        false
    });

    // The last concatenation chooses first, so that a chain of ever wider ones shares the buffer of the widest.
    let writers = schedule.writers();
    for step in schedule.steps.iter().rev() {
        let Action::ChannelCopy(copy) = &step.action else { continue };
        let parts = schedule.concatenated_parts(copy).unwrap_or_default();
        let output = step.outputs[0];
        if !must_be_dense[output] && nestings[output].is_none() {
            nestings[output] = common_nesting(&parts, &nestings);
        }
        for (part, offset) in parts {
            if !must_be_dense[part] && writers[part].is_some_and(|writer| schedule.steps[writer].action.takes_strides())
            {
                nestings[part].get_or_insert(Nesting::Channels(output, offset));
            }
        }
    }
    // A kernel cannot read the buffer that it writes, so there the result gets its own after all.
    for step in schedule.steps.iter().filter(|step| !matches!(step.action, Action::ChannelCopy(_))) {
        let root = |id| resolve(schedule, &nestings, id).root;
        if let Some(&output) =
            step.outputs.first().filter(|&&output| step.inputs.iter().any(|&input| root(input) == root(output)))
        {
            nestings[output] = None;
        }
    }
    (0..schedule.tensors.len()).map(|id| resolve(schedule, &nestings, id)).collect()
}

/// Where a concatenation lies already, if a later one has put its parts side by side.
fn common_nesting(parts: &[(TensorId, usize)], nestings: &[Option<Nesting>]) -> Option<Nesting> {
    let Nesting::Channels(outer, start) = nestings[parts.first()?.0]? else { return None };
    let lines_up =
        |&(part, offset): &(TensorId, usize)| nestings[part] == Some(Nesting::Channels(outer, start + offset));
    parts.iter().all(lines_up).then_some(Nesting::Channels(outer, start))
}

fn as_nesting(step: &Step, must_be_dense: &[bool]) -> Option<Nesting> {
    match &step.action {
        Action::View => Some(Nesting::Whole(*step.inputs.first()?)),
        Action::ChannelCopy(copy) if !must_be_dense[step.outputs[0]] => match copy.spans()[..] {
            [Span { from, .. }] => Some(Nesting::Channels(step.inputs[0], from)),
            _ => None,
        },
        _ => None,
    }
}

fn resolve(schedule: &Schedule, nestings: &[Option<Nesting>], id: TensorId) -> Location {
    let (mut root, mut offset, mut stride) = (id, 0, None);
    while let Some(nesting) = nestings[root] {
        match nesting {
            Nesting::Whole(outer) => (root, stride) = (outer, stride.or(Some(schedule.channels(root)))),
            Nesting::Channels(outer, start) => (root, offset) = (outer, offset + start),
        }
    }
    Location { root, offset, stride: stride.unwrap_or(schedule.channels(root)) }
}

/// For each root, the position of the last step that needs its memory.
pub(super) fn last_uses(schedule: &Schedule, locations: &[Location]) -> Vec<usize> {
    let mut last_use = vec![0; schedule.tensors.len()];
    for (position, step) in schedule.steps.iter().enumerate() {
        step.inputs.iter().chain(&step.outputs).for_each(|&id| last_use[locations[id].root] = position);
    }
    schedule.outputs.iter().for_each(|&output| last_use[locations[output].root] = usize::MAX);
    for step in schedule.steps.iter().rev().filter(|step| step.action.borrows()) {
        let [lender, borrower] = [step.inputs[0], step.outputs[0]].map(|id| locations[id].root);
        last_use[lender] = last_use[lender].max(last_use[borrower]);
    }
    last_use
}

/// A tensor's size in bytes, with a guess for each size that is not known.
fn likely_bytes(fact: &Fact) -> usize {
    const LIKELY_SIZE: usize = 64;
    let sizes = fact.dims.iter().flatten().map(|size| size.known().unwrap_or(LIKELY_SIZE));
    sizes.fold(fact.dtype.map_or(4, DType::size), usize::saturating_mul)
}

/// The buffer that each root uses, and the number of buffers. A tensor that borrows another's memory gets none.
///
/// A freed buffer goes to the next tensor that fits it best, which keeps the working set small and warm. The stage's
/// outputs have buffers of their own, since the caller takes those away.
pub(super) fn assign(schedule: &Schedule, locations: &[Location], last_use: &[usize]) -> (Vec<Option<usize>>, usize) {
    let mut ending = vec![Vec::new(); schedule.steps.len()];
    let mut buffers = vec![None; schedule.tensors.len()];
    let mut capacities = Vec::<usize>::new();
    let mut free = Vec::<usize>::new();
    for (position, step) in schedule.steps.iter().enumerate() {
        for root in step.outputs[usize::from(step.action.borrows())..].iter().map(|&output| locations[output].root) {
            if buffers[root].is_some() {
                continue;
            }
            let bytes = likely_bytes(&schedule.tensors[root]);
            let misfit = |&index: &usize| (capacities[free[index]] < bytes, capacities[free[index]].abs_diff(bytes));
            let is_output = last_use[root] == usize::MAX;
            let reused = if is_output { None } else { (0..free.len()).rev().min_by_key(misfit) };
            let buffer = reused.map_or(capacities.len(), |index| free.remove(index));
            capacities.resize(capacities.len().max(buffer + 1), 0);
            capacities[buffer] = capacities[buffer].max(bytes);
            buffers[root] = Some(buffer);
            if !is_output {
                ending[last_use[root]].push(buffer);
            }
        }
        free.append(&mut ending[position]);
    }
    (buffers, capacities.len())
}
