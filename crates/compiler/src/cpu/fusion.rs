//! Makes one step of several.

use demitasse_ops::roles::Epilogue;

use super::channel_copy::ChannelCopy;
use super::epilogue;
use super::steps::{Action, Schedule, Step, TensorId};

/// Makes each channel copy read past the copies before it, so that only the last of a chain copies anything.
///
/// A plain concatenation keeps its inputs, because they can be written in place and then nothing is copied at all.
pub(super) fn join_channel_copies(schedule: &mut Schedule) {
    let writers = schedule.writers();
    for position in 0..schedule.steps.len() {
        let Action::ChannelCopy(copy) = &schedule.steps[position].action else { continue };
        if schedule.concatenated_parts(copy).is_some() {
            continue;
        }
        let earlier = |&(id, channel): &(TensorId, usize)| match &schedule.steps[writers[id]?].action {
            Action::ChannelCopy(copy) => Some(copy.0[channel]),
            _ => None,
        };
        let origin = |&channel| std::iter::successors(Some(channel), earlier).last().unwrap_or(channel);
        let joined = ChannelCopy(copy.0.iter().map(origin).collect());
        let step = &mut schedule.steps[position];
        step.inputs = joined.inputs();
        step.action = Action::ChannelCopy(joined);
    }
}

/// Makes a step do `next` too, if it can.
fn extend_epilogue(action: &mut Action, next: &Epilogue) -> bool {
    let epilogue = match action {
        Action::Conv(_, epilogue) | Action::MatMul(_, epilogue) | Action::Pointwise(epilogue) => epilogue,
        _ => return false,
    };
    let Some(both) = epilogue.then(next) else { return false };
    *epilogue = both;
    true
}

/// Moves each element-wise step into the epilogue of the step that feeds it.
pub(super) fn fuse_epilogues(schedule: &mut Schedule) {
    let counts = schedule.reader_counts();
    let writers = schedule.writers();
    let mut steps: Vec<Option<Step>> = std::mem::take(&mut schedule.steps).into_iter().map(Some).collect();
    for position in 0..steps.len() {
        let (earlier, [Some(step), ..]) = steps.split_at_mut(position) else { continue };
        // Either operand of a sum will do. The later one's own input is likelier to be in the cache still.
        let mut operands: Vec<_> = step.inputs.iter().copied().filter(|&input| counts[input] == 1).collect();
        operands.sort_by_key(|&input| std::cmp::Reverse(writers[input]));
        for operand in operands {
            let (Action::Pointwise(next), Some(writer)) = (&step.action, writers[operand]) else { continue };
            let Some(mut fused) = earlier[writer].take_if(|writer| extend_epilogue(&mut writer.action, next)) else {
                continue;
            };
            // The fused step takes the later position, where the other operand of a sum is ready.
            fused.inputs.extend(step.inputs.iter().filter(|&&input| input != operand));
            fused.operators.append(&mut step.operators);
            fused.flops += step.flops;
            *step = Step { outputs: std::mem::take(&mut step.outputs), ..fused };
            break;
        }
    }
    schedule.steps = steps.into_iter().flatten().collect();
}

/// Moves each element-wise step that is left into the prologue of the dense convolution that is its only reader.
pub(super) fn fuse_prologues(schedule: &mut Schedule) {
    let counts = schedule.reader_counts();
    let writers = schedule.writers();
    let mut steps: Vec<Option<Step>> = std::mem::take(&mut schedule.steps).into_iter().map(Some).collect();
    for position in 0..steps.len() {
        let (earlier, [Some(step), ..]) = steps.split_at_mut(position) else { continue };
        let Action::Conv(conv, _) = &mut step.action else { continue };
        let image = step.inputs[0];
        let is_dense = conv.filter.groups == 1 && !conv.transposed && !conv.reads_channels_first;
        let Some(writer) = writers[image].filter(|_| is_dense && counts[image] == 1) else { continue };
        let can_join = |source: &mut Step| match &source.action {
            Action::Pointwise(own) => !own.has_addend,
            action => matches!(action, Action::Gate),
        };
        let Some(source) = earlier[writer].take_if(can_join) else { continue };
        conv.is_gated = matches!(source.action, Action::Gate);
        let mut prologue = if let Action::Pointwise(own) = source.action { own } else { Epilogue::default() };
        epilogue::complete(&mut prologue, conv.filter.inputs);
        conv.prologue = Some(prologue);
        step.inputs[0] = source.inputs[0];
        step.inputs.extend(source.inputs.get(1));
        step.operators.splice(0..0, source.operators);
        step.flops += source.flops;
    }
    schedule.steps = steps.into_iter().flatten().collect();
}
