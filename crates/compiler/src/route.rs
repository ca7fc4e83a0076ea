//! Concatenation, splitting and shuffling, which all just pick channels from some images.

use demitasse_kernels::parallel_chunks_mut;

use crate::execute::{Source, Target};
use crate::graph::{Action, Graph, Id};

/// For each channel of the output, a value and one of its channels.
#[derive(Clone)]
pub(crate) struct Route(pub Vec<(Id, usize)>);

/// Consecutive channels of one input, which go to evenly spaced channels of the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Run {
    pub input: usize,
    pub from: usize,
    pub to: usize,
    pub step: usize,
    pub length: usize,
}

impl Route {
    /// The values that it reads, each once.
    pub fn inputs(&self) -> Vec<Id> {
        let mut inputs: Vec<_> = self.0.iter().map(|&(id, _)| id).collect();
        inputs.sort_unstable();
        inputs.dedup();
        inputs
    }

    pub fn runs(&self) -> Vec<Run> {
        let (inputs, mut runs) = (self.inputs(), Vec::<Run>::new());
        let mut open = vec![None::<usize>; inputs.len()];
        for (to, &(id, from)) in self.0.iter().enumerate() {
            let input = inputs.partition_point(|&other| other < id);
            match open[input].map(|run| &mut runs[run]).filter(|run| run.from + run.length == from) {
                Some(run) if run.length == 1 => (run.step, run.length) = (to - run.to, 2),
                Some(run) if run.to + run.length * run.step == to => run.length += 1,
                _ => {
                    open[input] = Some(runs.len());
                    runs.push(Run { input, from, to, step: 1, length: 1 });
                }
            }
        }
        runs
    }

    /// If it only joins whole values, each of them with the channel at which it starts.
    pub fn parts(&self, graph: &Graph) -> Option<Vec<(Id, usize)>> {
        let inputs = self.inputs();
        let whole = |run: Run| {
            (run.step == 1 && run.length == graph.channels(inputs[run.input])).then_some((inputs[run.input], run.to))
        };
        self.runs().into_iter().map(whole).collect()
    }
}

/// Makes each route read past the routes before it, so that only the last of a chain copies anything.
///
/// A plain concatenation keeps its inputs, because they can be written in place and then nothing is copied at all.
pub(crate) fn compose(graph: &mut Graph) {
    let writers = graph.writers();
    for position in 0..graph.steps.len() {
        let Action::Route(route) = &graph.steps[position].action else { continue };
        if route.parts(graph).is_some() {
            continue;
        }
        let earlier = |&(id, channel): &(Id, usize)| match &graph.steps[writers[id]?].action {
            Action::Route(route) => Some(route.0[channel]),
            _ => None,
        };
        let origins = route.0.iter().map(|&lane| std::iter::successors(Some(lane), earlier).last().unwrap_or(lane));
        let (route, step) = (Route(origins.collect()), &mut graph.steps[position]);
        (step.inputs, step.action) = (route.inputs(), Action::Route(route));
    }
}

/// An input of a route.
#[derive(Clone, Copy)]
pub(crate) enum Feed<'a> {
    Apart(Source<'a>),
    /// It lies in the target's own buffer, from this channel on.
    Within(usize),
}

pub(crate) fn copy(runs: &[Run], feeds: &[Feed<'_>], target: Target<'_>) {
    /// Few enough pixels that the target stays in the first-level cache while one run after another fills it.
    const BLOCK: usize = 16;
    let Target { pixels, offset, channels, stride } = target;
    parallel_chunks_mut(pixels, stride, 4 * channels, |range, pixels| {
        for (first, block) in range.step_by(BLOCK).zip(pixels.chunks_mut(BLOCK * stride)) {
            let mut runs = runs.iter().peekable();
            while let Some(&Run { input, from, to, step, length }) = runs.next() {
                let partner =
                    runs.peek().filter(|next| (step, next.step, next.to, next.length) == (2, 2, to + 1, length));
                let (rows, to) = ((first..).zip(block.chunks_exact_mut(stride)), offset + to);
                if let (Feed::Apart(even), Some((Feed::Apart(odd), odd_from))) =
                    (feeds[input], partner.map(|next| (feeds[next.input], next.from)))
                {
                    rows.for_each(|(pixel, row)| {
                        interleave(
                            &even.pixel(pixel)[from..],
                            &odd.pixel(pixel)[odd_from..],
                            &mut row[to..][..2 * length],
                        )
                    });
                    runs.next();
                    continue;
                }
                match feeds[input] {
                    Feed::Apart(source) if step == 1 => {
                        rows.for_each(|(pixel, row)| {
                            row[to..][..length].copy_from_slice(&source.pixel(pixel)[from..][..length])
                        });
                    }
                    Feed::Apart(source) => rows.for_each(|(pixel, row)| {
                        let values = &source.pixel(pixel)[from..][..length];
                        values.iter().enumerate().for_each(|(index, &value)| row[to + index * step] = value);
                    }),
                    Feed::Within(start) => {
                        rows.for_each(|(_, row)| {
                            (0..length).for_each(|index| row[to + index * step] = row[start + from + index])
                        });
                    }
                }
            }
        }
    });
}

/// A shuffle of two groups, in a form that the compiler vectorises.
fn interleave(even: &[f32], odd: &[f32], target: &mut [f32]) {
    for (pair, (&even, &odd)) in target.as_chunks_mut().0.iter_mut().zip(even.iter().zip(odd)) {
        *pair = [even, odd];
    }
}
