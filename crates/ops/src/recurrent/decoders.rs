//! From scores at each step to the likeliest labels: CTC and Viterbi.

use std::collections::HashMap;

use demitasse_runtime::{Arguments, Call, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, filled_vec};

use crate::support::indices::Indices;
use crate::support::inputs::{expect_count, rows_of};

/// The label that stands between a CTC model's outputs.
const BLANK: i32 = 0;

/// The position of the first of the largest values.
fn best(scores: impl IntoIterator<Item = f32>) -> (usize, f32) {
    let pick = |best: (usize, f32), next: (usize, f32)| if next.1 > best.1 { next } else { best };
    scores.into_iter().enumerate().reduce(pick).unwrap_or_default()
}

/// For each sequence of the batch, its scores at each step.
fn sequences<'a>(call: &Call<'a>) -> Result<Vec<Vec<&'a [f32]>>> {
    let scores = call.input::<f32>(0)?;
    let &[steps, batch, labels] = scores.shape else {
        fail!("{:?} is {}, but [steps, batch, labels] is wanted", call.name(0), call.describe(0))
    };
    let mut lengths = vec![steps; batch];
    if call.input_count() > 1 {
        expect_count(call, 1, batch)?;
        lengths = Indices::below(call, 1, steps + 1)?.iter().collect();
    }
    let row = |step: usize, sequence: usize| &scores.data[(step * batch + sequence) * labels..][..labels];
    Ok(lengths
        .iter()
        .enumerate()
        .map(|(sequence, &length)| (0..length).map(|step| row(step, sequence)).collect())
        .collect())
}

fn write_labels(call: &Call<'_>, found: &[Vec<i32>]) -> Result<()> {
    let lengths = call.output::<i32>(0, [found.len()])?;
    lengths.iter_mut().zip(found).for_each(|(length, labels)| *length = labels.len() as i32);
    call.output_vector(1, &found.concat())
}

#[derive(Arguments)]
struct CTCGreedyDecoder {
    #[default(true)]
    merge_repeated: bool,
}

impl CTCGreedyDecoder {
    fn decode(&self, steps: &[&[f32]]) -> Vec<i32> {
        let mut labels: Vec<_> = steps.iter().map(|scores| best(scores.iter().copied()).0 as i32).collect();
        labels.dedup_by(|label, before| self.merge_repeated && label == before);
        labels.retain(|&label| label != BLANK);
        labels
    }
}

#[derive(Arguments)]
struct CTCBeamSearchDecoder {
    #[default(10)]
    beam_width: usize,
    #[default(1)]
    num_candidates: usize,
    #[default(0.001)]
    prune_threshold: f32,
}

/// The probability of the paths that spell a prefix, by whether they end in a blank.
#[derive(Clone, Copy, Default)]
struct Mass {
    blank: f64,
    label: f64,
}

impl Mass {
    fn total(self) -> f64 {
        self.blank + self.label
    }
}

/// A prefix as the one before it and its last label. Prefixes that have been in the beam have a number.
type Prefix = (usize, i32);

impl CTCBeamSearchDecoder {
    /// The prefixes left in the beam, the likeliest first.
    fn search(&self, steps: &[&[f32]]) -> Vec<(Vec<i32>, f64)> {
        const EMPTY: Prefix = (0, BLANK);
        let mut prefixes = vec![EMPTY];
        let mut numbers = HashMap::from([(EMPTY, 0)]);
        let mut beam = vec![0];
        let mut masses = HashMap::from([(EMPTY, Mass { blank: 1.0, label: 0.0 })]);
        for scores in steps {
            let mut next = HashMap::<Prefix, Mass>::new();
            let likely = || (0..).zip(*scores).filter(|&(_, &score)| score > self.prune_threshold);
            for (&number, (label, &score)) in beam.iter().flat_map(|number| likely().map(move |label| (number, label)))
            {
                let prefix = prefixes[number];
                let longer = (number, label);
                let score = f64::from(score);
                let mass = masses[&prefix];
                if label == BLANK {
                    next.entry(prefix).or_default().blank += score * mass.total();
                    continue;
                }
                let repeats = label == prefix.1;
                if repeats {
                    next.entry(prefix).or_default().label += score * mass.label;
                }
                let extended = next.entry(longer).or_default();
                extended.label += score * if repeats { mass.blank } else { mass.total() };
                // A prefix that was pruned a step ago comes back with the paths that it had then.
                if let Some(pruned) = masses.get(&longer)
                    && !numbers.get(&longer).is_some_and(|known| beam.contains(known))
                {
                    extended.blank += f64::from(scores[0]) * pruned.total();
                    extended.label += score * pruned.label;
                }
            }
            let mut ranked: Vec<_> =
                next.iter().map(|(&prefix, mass)| (prefix, mass.total())).filter(|entry| entry.1 > 0.0).collect();
            ranked.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
            beam.clear();
            for &(prefix, _) in ranked.iter().take(self.beam_width) {
                beam.push(*numbers.entry(prefix).or_insert_with(|| {
                    prefixes.push(prefix);
                    prefixes.len() - 1
                }));
            }
            masses = next;
        }
        let spell = |number: usize| {
            let ancestors = std::iter::successors(Some(prefixes[number]), |prefix| Some(prefixes[prefix.0]));
            let mut labels: Vec<_> = ancestors.take_while(|&prefix| prefix != EMPTY).map(|prefix| prefix.1).collect();
            labels.reverse();
            labels
        };
        beam.into_iter().map(|number| (spell(number), masses[&prefixes[number]].total())).collect()
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (count, width) = (self.num_candidates, self.beam_width);
        ensure!(count <= width, "num_candidates is {count}, but the beam holds only {width}");
        let sequences = sequences(call)?;
        let total = sequences.len().saturating_mul(count);
        let mut found = filled_vec(total, Vec::new())?;
        let mut probabilities = filled_vec(total, 0f32)?;
        for (sequence, steps) in sequences.iter().enumerate() {
            for (place, (labels, probability)) in (sequence * count..).zip(self.search(steps)).take(count) {
                found[place] = labels;
                probabilities[place] = probability as f32;
            }
        }
        call.optional_output(2, [found.len()])?.into_iter().for_each(|output| output.copy_from_slice(&probabilities));
        write_labels(call, &found)
    }
}

fn steps_and_labels(call: &Call<'_>) -> Result<(usize, usize)> {
    match *call.shape(0)? {
        [steps, labels] if labels > 0 => Ok((steps, labels)),
        _ => fail!("{:?} is {}, but [steps, labels] is wanted", call.name(0), call.describe(0)),
    }
}

fn viterbi(call: &Call<'_>) -> Result<()> {
    let (steps, labels) = steps_and_labels(call)?;
    call.expect_shape(1, [labels, labels])?;
    let scores = call.input::<f32>(0)?;
    let transitions = call.input::<f32>(1)?;
    let path = call.output::<i32>(0, [steps])?;
    let mut rows = scores.chunks(labels);
    let mut origins = Vec::new();
    let mut totals = rows.next().unwrap_or_default().to_vec();
    for row in rows {
        let reach = |to: usize| best(totals.iter().zip(transitions[to..].iter().step_by(labels)).map(|(a, b)| a + b));
        let (from, reached): (Vec<_>, Vec<_>) = (0..labels).map(reach).unzip();
        totals = reached.iter().zip(row).map(|(a, b)| a + b).collect();
        origins.push(from);
    }
    let mut label = best(totals).0;
    for place in path.iter_mut().rev() {
        *place = label as i32;
        label = origins.pop().map_or(0, |from| from[label]);
    }
    Ok(())
}

fn swap_best_path(call: &Call<'_>) -> Result<()> {
    let (steps, labels) = steps_and_labels(call)?;
    expect_count(call, 1, steps)?;
    let path = Indices::below(call, 1, labels)?;
    for (row, label) in call.update::<f32>(0, 0)?.chunks_mut(labels).zip(path.iter()) {
        row.swap(label, best(row.iter().copied()).0);
    }
    Ok(())
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<CTCGreedyDecoder>("The best label at each step, without blanks (label 0) and repetitions.")
        .inputs("scores, lengths?")
        .outputs("lengths, labels")
        .run(|op, call| write_labels(call, &sequences(call)?.iter().map(|steps| op.decode(steps)).collect::<Vec<_>>()))
        .shape(|_, facts| {
            facts.set(1, DType::I32, [Dim::UNKNOWN])?;
            facts.set(0, DType::I32, [facts.dims(0)?.get(1).copied().unwrap_or(Dim::UNKNOWN)])
        })
        .example(|e| e.floats(&[4, 2, 3]).values(&[2], &[4, 2]));

    ops.declare::<CTCBeamSearchDecoder>(
        "The likeliest labellings of each sequence, by prefix beam search. Label 0 is the blank.",
    )
    .inputs("probabilities, lengths?")
    .outputs("lengths, labels, probabilities?")
    .run(CTCBeamSearchDecoder::run)
    .shape(|_, facts| {
        let mut types = [DType::I32, DType::I32, DType::F32].into_iter().enumerate();
        types.try_for_each(|(output, dtype)| facts.set(output, dtype, [Dim::UNKNOWN]))
    })
    .example(|e| e.between(&[4, 2, 3], 0.0, 1.0).values(&[2], &[4, 2]).with("num_candidates", 2).outputs(3));

    ops.declare_as::<()>("ViterbiPath", "The labels whose scores and transitions have the largest sum.")
        .inputs("scores, transitions")
        .outputs("path")
        .run(|(), call| viterbi(call))
        .shape(|(), facts| facts.set(0, DType::I32, [rows_of(facts, 0)?]))
        .example(|e| e.floats(&[4, 3]).floats(&[3, 3]));

    ops.declare_as::<()>("SwapBestPath", "Swaps the best score of each step with that of the path's label.")
        .inputs("scores, path")
        .updates(&[(0, 0)])
        .run(|(), call| swap_best_path(call))
        .shape_like(&[0])
        .example(|e| e.floats(&[2, 3]).values(&[2], &[2, 0]));
}
