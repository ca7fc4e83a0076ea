//! Dealing rows out to shards by the remainder of their keys, and collecting them again.

use demitasse_runtime::Port::{In, InGrad, Named, OutGrad};
use demitasse_runtime::{Arguments, Call, Example, Inference, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim, Extents};

use super::{Lengths, output_counts, output_ids};
use crate::support::indices::Indices;
use crate::support::inputs::{rows_and_width, rows_of};
use crate::support::picking::{pick_rows, with_front};
use crate::support::rows::copy_runs;

fn shard_of(key: i64, shards: usize) -> usize {
    key.rem_euclid(shards as i64) as usize
}

#[derive(Arguments)]
struct Partition {
    /// Whether the keys are divided by the number of shards, so that each shard's keys are dense.
    #[default(false)]
    pack_first_input: bool,
}

impl Partition {
    /// Deals the rows out. The keys are the input at `first`, and if that is 1, lengths come before them.
    fn run(&self, call: &Call<'_>, first: usize) -> Result<()> {
        let (inputs, outputs) = (call.input_count(), call.output_count());
        ensure!(outputs.is_multiple_of(inputs), "there are {outputs} outputs, but each shard needs {inputs}");
        let shards = outputs / inputs;
        let keys = call.integers(first)?;
        let shape = call.shape(first)?;
        let mut members = vec![Vec::new(); shards];
        keys.iter().enumerate().for_each(|(item, &key)| members[shard_of(key, shards)].push(item));
        for (shard, items) in members.iter().enumerate() {
            if first == 1 {
                let lengths = Lengths::of(call, 0)?;
                ensure!(lengths.total() == keys.len(), "{:?} must add up to the {} keys", call.name(0), keys.len());
                let before = |end: usize| items.partition_point(|&item| item < end);
                let shares = lengths.runs().map(|run| before(run.end) - before(run.start));
                output_counts(call, shard * inputs, lengths.count(), shares)?;
            }
            let divisor = if self.pack_first_input { shards as i64 } else { 1 };
            let own: Vec<_> = items.iter().map(|&item| keys[item].div_euclid(divisor)).collect();
            output_ids(call, shard * inputs + first, call.dtype(first)?, &own)?;
            for input in first + 1..inputs {
                let fits = call.shape(input)?.starts_with(shape);
                ensure!(
                    fits,
                    "{:?} is {}, but must start with the keys' {shape:?}",
                    call.name(input),
                    call.describe(input)
                );
                pick_rows(
                    call,
                    (input, shape.len()),
                    (shard * inputs + input, &[items.len()]),
                    items.iter().copied().map(Some),
                )?;
            }
        }
        Ok(())
    }
}

fn infer(facts: &mut Inference<'_>, first: usize) -> Result<()> {
    (0..facts.output_count()).try_for_each(|output| match output % facts.input_count() {
        input if input < first => facts.set(output, DType::I32, [rows_of(facts, 0)?]),
        input => {
            let dims = with_front(facts.dims(input)?, facts.dims(first)?.len(), &[Dim::UNKNOWN])?;
            facts.set(output, facts.dtype(input)?, dims)
        }
    })
}

fn gather_by_key(call: &Call<'_>) -> Result<()> {
    let keys = call.integers(0)?;
    let shards = (1..call.input_count()).map(|input| call.tensor(input)).collect::<Result<Vec<_>>>()?;
    let mut taken = vec![0; shards.len()];
    let next = |&key: &i64| {
        let shard = shard_of(key, shards.len());
        taken[shard] += 1;
        (shards[shard], taken[shard] - 1..taken[shard])
    };
    let runs: Vec<_> = keys.iter().map(next).collect();
    for (input, count) in (1..).zip(taken) {
        ensure!(
            rows_and_width(call, input)?.0 == count,
            "{:?} is {}, but has {count} keys",
            call.name(input),
            call.describe(input)
        );
    }
    let gathered = call.output_value(0)?.make_tensor();
    copy_runs(gathered, shards[0], runs.into_iter())?;
    Ok(gathered.reshape(&[call.shape(0)?, &shards[0].shape()[1..]].concat())?)
}

#[derive(Arguments)]
struct KeySplit {
    categorical_limit: usize,
}

impl KeySplit {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let limit = self.categorical_limit;
        let outputs = call.output_count();
        ensure!(limit == outputs, "categorical_limit is {limit}, but there are {outputs} outputs");
        let mut members = vec![Vec::new(); limit];
        Indices::below(call, 0, limit)?.iter().enumerate().for_each(|(item, key)| members[key].push(item));
        members.into_iter().enumerate().try_for_each(|(key, items)| output_counts(call, key, items.len(), items))
    }
}

pub(super) fn register(ops: &Registry) {
    let keyed = |example: Example| example.values(&[4], &[5i64, -2, 3, 4]).floats(&[4, 2]);

    ops.declare::<Partition>("For each shard in turn, its keys and its rows of each further input.")
        .inputs("keys, data?...")
        .outputs("shards...")
        .shape(|_, facts| infer(facts, 0))
        .run(|op, call| op.run(call, 0))
        .example(move |example| keyed(example).outputs(4).with("pack_first_input", true));

    ops.declare_as::<Partition>("LengthsPartition", "`Partition` for lists, whose lengths each shard gets first.")
        .inputs("lengths, keys, data?...")
        .outputs("shards...")
        .shape(|_, facts| infer(facts, 1))
        .run(|op, call| op.run(call, 1))
        .example(move |example| keyed(example.values(&[2], &[1, 3])).outputs(6));

    ops.declare_as::<()>("GatherByKey", "Undoes `Partition`: the shards' rows, in the order of the keys.")
        .inputs("keys, shards...")
        .shape(|(), facts| facts.set(0, facts.dtype(1)?, with_front(facts.dims(1)?, 1, facts.dims(0)?.dims())?))
        .run(|(), call| gather_by_key(call))
        .gradient(|gradient| {
            let keys = (1..gradient.input_count()).map(|shard| Ok(format!("_{}_keys", gradient.name(InGrad(shard))?)));
            let keys = keys.collect::<Result<Vec<_>>>()?;
            let outputs: Vec<_> = (1..).zip(&keys).flat_map(|(shard, keys)| [Named(keys), InGrad(shard)]).collect();
            gradient.add("Partition", &[In(0), OutGrad(0)], &outputs).map(drop)
        })
        .example(|example| example.values(&[3], &[5i64, -2, 3]).floats(&[1, 2]).floats(&[2, 2]));

    ops.declare::<KeySplit>("For each key below `categorical_limit`, the positions that have it.")
        .inputs("keys")
        .outputs("positions...")
        .no_gradient()
        .shape(|_, facts| (0..facts.output_count()).try_for_each(|key| facts.set(key, DType::I32, [Dim::UNKNOWN])))
        .run(KeySplit::run)
        .example(|example| example.values(&[4], &[2i64, 0, 2, 0]).with("categorical_limit", 3).outputs(3));
}
