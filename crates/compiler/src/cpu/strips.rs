//! Joins convolutions and poolings into steps that run a few lines at a time, where the images between
//! them would otherwise leave the cache.

use demitasse_kernels::{Link, Work, chain_pays};
use smallvec::SmallVec;

use super::epilogue;
use super::images::Pixels;
use super::steps::{Action, Schedule, Step};

/// The kernels of these actions, if each has one that can be a link. The addend is the last one's.
pub(super) fn links<'a>(actions: &'a [(Action, usize)], addend: Option<Pixels<'a>>) -> Option<SmallVec<[Link<'a>; 4]>> {
    let addends = (1..=actions.len()).map(|count| if count == actions.len() { addend } else { None });
    actions.iter().zip(addends).map(|((action, channels), addend)| link(action, *channels, addend)).collect()
}

fn link<'a>(action: &'a Action, channels: usize, addend: Option<Pixels<'a>>) -> Option<Link<'a>> {
    let (window, work) = match action {
        Action::Conv(conv, own) if conv.prologue.is_none() => {
            (&conv.window, Work::Conv(conv.packed.as_ref()?, epilogue::for_kernel(own, addend)))
        }
        Action::Pool(kind, window) => (&**window, Work::Pool(*kind)),
        _ => return None,
    };
    Some(Link { window, channels, work })
}

pub(super) fn join(schedule: &mut Schedule) {
    let counts = schedule.reader_counts();
    let writers = schedule.writers();
    let mut steps: Vec<Option<Step>> = std::mem::take(&mut schedule.steps).into_iter().map(Some).collect();
    for position in 0..steps.len() {
        let (earlier, [Some(step), ..]) = steps.split_at_mut(position) else { continue };
        let Some(writer) = step.inputs.first().filter(|&&input| counts[input] == 1).and_then(|&input| writers[input])
        else {
            continue;
        };
        let Some(source) = earlier[writer].take_if(|source| can_feed(schedule, source, step)) else { continue };
        let mut actions = match source.action {
            Action::Strips(actions) => actions,
            action => vec![(action, schedule.channels(source.outputs[0]))],
        };
        actions.push((std::mem::replace(&mut step.action, Action::View), schedule.channels(step.outputs[0])));
        step.action = Action::Strips(actions);
        step.inputs[0] = source.inputs[0];
        step.operators.splice(0..0, source.operators);
        step.flops += source.flops;
    }
    schedule.steps = steps.into_iter().flatten().collect();
}

/// Whether `step` gains from running in strips with `source`, which writes its input.
fn can_feed(schedule: &Schedule, source: &Step, step: &Step) -> bool {
    let [first, last] = [source, step].map(|step| link(&step.action, schedule.channels(*step.outputs.first()?), None));
    let earlier = match &source.action {
        Action::Strips(actions) => links(actions, None),
        _ => first.map(|link| [link].into_iter().collect()),
    };
    let (Some(mut all), Some(last)) = (earlier, last) else { return false };
    all.push(last);
    source.inputs.len() == 1 && !step.action.reads_channels_first() && chain_pays(&all)
}
