//! Decides where each value lies.

use crate::graph::{Action, Graph, Id, Step};
use crate::route::Run;

/// How a value lies within another.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Nesting {
    /// It is all of the other, in another shape.
    Whole(Id),
    /// It is the other's channels from this one on.
    Channels(Id, usize),
}

/// Where a value's elements are. Pixel `p` starts at `offset + p * stride` in the buffer of the value `root`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Place {
    pub root: Id,
    pub offset: usize,
    pub stride: usize,
}

/// Nests values so that views, splits and concatenations copy nothing, and drops the steps that this leaves idle.
pub(crate) fn place(graph: &mut Graph) -> Vec<Place> {
    let mut must_be_dense = vec![false; graph.values.len()];
    for step in &graph.steps {
        let dense_inputs =
            if step.takes_strides() { usize::from(step.action.reads_planes()) } else { step.inputs.len() };
        step.inputs[..dense_inputs].iter().for_each(|&input| must_be_dense[input] = true);
    }
    graph.outputs.iter().for_each(|&output| must_be_dense[output] = true);

    let mut nestings = vec![None; graph.values.len()];
    graph.steps.retain(|step| {
        let Some(nesting) = as_nesting(step, &must_be_dense) else { return true };
        nestings[step.outputs[0]] = Some(nesting);
        false
    });

    // The last concatenation chooses first, so that a chain of ever wider ones shares the buffer of the widest.
    let writers = graph.writers();
    for step in graph.steps.iter().rev() {
        let Action::Route(route) = &step.action else { continue };
        let (parts, output) = (route.parts(graph).unwrap_or_default(), step.outputs[0]);
        if !must_be_dense[output] && nestings[output].is_none() {
            nestings[output] = common_nesting(&parts, &nestings);
        }
        for (part, offset) in parts {
            if !must_be_dense[part] && writers[part].is_some_and(|writer| graph.steps[writer].takes_strides()) {
                nestings[part].get_or_insert(Nesting::Channels(output, offset));
            }
        }
    }
    // A kernel cannot read the buffer that it writes, so there the result gets its own after all.
    for step in graph.steps.iter().filter(|step| !matches!(step.action, Action::Route(_))) {
        let root = |id| resolve(graph, &nestings, id).root;
        if let Some(&output) =
            step.outputs.first().filter(|&&output| step.inputs.iter().any(|&input| root(input) == root(output)))
        {
            nestings[output] = None;
        }
    }
    (0..graph.values.len()).map(|id| resolve(graph, &nestings, id)).collect()
}

/// Where a concatenation lies already, if a later one has put its parts side by side.
fn common_nesting(parts: &[(Id, usize)], nestings: &[Option<Nesting>]) -> Option<Nesting> {
    let Nesting::Channels(outer, start) = nestings[parts.first()?.0]? else { return None };
    let lines_up = |&(part, offset): &(Id, usize)| nestings[part] == Some(Nesting::Channels(outer, start + offset));
    parts.iter().all(lines_up).then_some(Nesting::Channels(outer, start))
}

fn as_nesting(step: &Step, must_be_dense: &[bool]) -> Option<Nesting> {
    match &step.action {
        Action::View => Some(Nesting::Whole(*step.inputs.first()?)),
        Action::Route(route) if !must_be_dense[step.outputs[0]] => match route.runs()[..] {
            [Run { from, .. }] => Some(Nesting::Channels(step.inputs[0], from)),
            _ => None,
        },
        _ => None,
    }
}

fn resolve(graph: &Graph, nestings: &[Option<Nesting>], id: Id) -> Place {
    let (mut root, mut offset, mut stride) = (id, 0, None);
    while let Some(nesting) = nestings[root] {
        match nesting {
            Nesting::Whole(outer) => (root, stride) = (outer, stride.or(Some(graph.channels(root)))),
            Nesting::Channels(outer, start) => (root, offset) = (outer, offset + start),
        }
    }
    Place { root, offset, stride: stride.unwrap_or(graph.channels(root)) }
}

/// The buffer of the arena that each root uses, and the number of buffers.
///
/// A freed buffer goes to the next value that fits it best, which keeps the working set small and warm. The model's
/// outputs have buffers of their own, since the caller takes those away.
pub(crate) fn assign_buffers(graph: &Graph, places: &[Place]) -> (Vec<Option<usize>>, usize) {
    let mut last_use = vec![0; graph.values.len()];
    for (position, step) in graph.steps.iter().enumerate() {
        step.inputs.iter().chain(&step.outputs).for_each(|&id| last_use[places[id].root] = position);
    }
    graph.outputs.iter().for_each(|&output| last_use[places[output].root] = usize::MAX);

    let (mut buffers, mut capacities, mut free) =
        (vec![None; graph.values.len()], Vec::<usize>::new(), Vec::<usize>::new());
    for (position, step) in graph.steps.iter().enumerate() {
        for root in step.outputs.iter().map(|&output| places[output].root) {
            let bytes = graph.values[root].bytes().unwrap_or(0);
            buffers[root].get_or_insert_with(|| {
                let misfit =
                    |&index: &usize| (capacities[free[index]] < bytes, capacities[free[index]].abs_diff(bytes));
                let reused = (0..free.len()).rev().filter(|_| last_use[root] != usize::MAX).min_by_key(misfit);
                let buffer = reused.map_or(capacities.len(), |index| free.remove(index));
                capacities.resize(capacities.len().max(buffer + 1), 0);
                capacities[buffer] = capacities[buffer].max(bytes);
                buffer
            });
        }
        let ending = step
            .inputs
            .iter()
            .chain(&step.outputs)
            .map(|&id| places[id].root)
            .filter(|&root| last_use[root] == position);
        for buffer in ending.filter_map(|root| buffers[root]) {
            if !free.contains(&buffer) {
                free.push(buffer);
            }
        }
    }
    (buffers, capacities.len())
}
