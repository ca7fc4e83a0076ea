//! Joins convolutions and poolings into chains, where the images between them would otherwise leave the cache.

use demitasse_kernels::{Link, Work, chain_pays};
use smallvec::SmallVec;

use crate::execute::Source;
use crate::graph::{Action, Graph, Step};

/// The kernels of these actions, if each has one that can be a link. The addend is the last one's.
pub(crate) fn links<'a>(actions: &'a [(Action, usize)], addend: Option<Source<'a>>) -> Option<SmallVec<[Link<'a>; 4]>> {
    let addends = (1..=actions.len()).map(|count| addend.filter(|_| count == actions.len()));
    actions.iter().zip(addends).map(|((action, channels), addend)| link(action, *channels, addend)).collect()
}

fn link<'a>(action: &'a Action, channels: usize, addend: Option<Source<'a>>) -> Option<Link<'a>> {
    let (window, work) = match action {
        Action::Conv(conv, tail) => (&conv.window, Work::Conv(conv.packed.as_ref()?, tail.epilogue(addend))),
        Action::Pool(kind, window) => (&**window, Work::Pool(*kind)),
        _ => return None,
    };
    Some(Link { window, channels, work })
}

pub(crate) fn join(graph: &mut Graph) {
    let (counts, writers) = (graph.use_counts(), graph.writers());
    let mut steps: Vec<Option<Step>> = std::mem::take(&mut graph.steps).into_iter().map(Some).collect();
    for position in 0..steps.len() {
        let (earlier, [Some(step), ..]) = steps.split_at_mut(position) else { continue };
        let Some(writer) = step.inputs.first().and_then(|&input| writers[input].filter(|_| counts[input] == 1)) else {
            continue;
        };
        let Some(source) = earlier[writer].take_if(|source| can_feed(graph, source, step)) else { continue };
        let mut actions = match source.action {
            Action::Chain(actions) => actions,
            action => vec![(action, graph.channels(source.outputs[0]))],
        };
        actions.push((std::mem::replace(&mut step.action, Action::View), graph.channels(step.outputs[0])));
        (step.action, step.inputs[0]) = (Action::Chain(actions), source.inputs[0]);
        step.operators.splice(0..0, source.operators);
        step.flops += source.flops;
    }
    graph.steps = steps.into_iter().flatten().collect();
}

fn can_feed(graph: &Graph, source: &Step, step: &Step) -> bool {
    let [first, last] = [source, step].map(|step| link(&step.action, graph.channels(*step.outputs.first()?), None));
    let earlier = match &source.action {
        Action::Chain(actions) => links(actions, None),
        _ => first.map(|link| [link].into_iter().collect()),
    };
    let (Some(mut all), Some(last)) = (earlier, last) else { return false };
    all.push(last);
    source.inputs.len() == 1 && !step.action.reads_planes() && chain_pays(&all)
}
