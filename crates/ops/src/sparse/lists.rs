//! Picking, repeating, padding and cutting the lists of a batch.

use demitasse_runtime::Port::{In, InGrad, Named, Out, OutGrad};
use demitasse_runtime::{Arguments, Call, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Dims, Number};

use super::{Lengths, forms, runs_of, set_rows};
use crate::array::concat::Concat;
use crate::support::indices::Indices;
use crate::support::inputs::{expect_count, expect_vector, rows_and_width, rows_of};
use crate::support::ordering::largest;
use crate::support::picking::pick_rows;
use crate::support::rows::{output_runs, with_rows};

#[derive(Arguments)]
struct LengthsPad {
    target_length: usize,
    #[default(-1.0)]
    padding_value: f32,
}

impl LengthsPad {
    fn run<T: Number>(&self, call: &Call<'_>) -> Result<()> {
        let lengths = Lengths::covering(call, 1, 0)?;
        let data = call.input::<T>(0)?;
        let width = rows_and_width(call, 0)?.1;
        let output =
            call.output::<T>(0, with_rows(call.dims(0)?, lengths.count().saturating_mul(self.target_length))?)?;
        output.fill(T::from_f64(self.padding_value.into()));
        for (list, run) in lengths.runs().enumerate() {
            ensure!(
                run.len() <= self.target_length,
                "a length is {}, but target_length is {}",
                run.len(),
                self.target_length
            );
            let items = &data[run.start * width..run.end * width];
            output[list * self.target_length * width..][..items.len()].copy_from_slice(items);
        }
        Ok(())
    }
}

#[derive(Arguments)]
struct LengthsTopK {
    k: usize,
}

impl LengthsTopK {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        ensure!(self.k > 0, "k is 0, but must be positive");
        expect_vector(call, 0)?;
        let lengths = Lengths::covering(call, 1, 0)?;
        let data = call.input::<f32>(0)?;
        let shape = [lengths.count(), self.k];
        let values = call.output::<f32>(0, shape)?;
        let positions = call.output::<i32>(1, shape)?;
        for (list, run) in lengths.runs().enumerate() {
            let items = &data[run];
            let order = largest(items, self.k);
            for rank in 0..self.k {
                let at = list * self.k + rank;
                (values[at], positions[at]) = order.get(rank).map_or((0.0, -1), |&item| (items[item], item as i32));
            }
        }
        Ok(())
    }

    fn backward(&self, call: &Call<'_>) -> Result<()> {
        let lengths = Lengths::of(call, 0)?;
        [1, 2].into_iter().try_for_each(|input| expect_count(call, input, lengths.count().saturating_mul(self.k)))?;
        let positions = call.input::<i32>(1)?;
        let dy = call.input::<f32>(2)?;
        let dx = call.output::<f32>(0, [lengths.total()])?;
        dx.fill(0.0);
        for (list, run) in lengths.runs().enumerate() {
            for at in list * self.k..list * self.k + run.len().min(self.k) {
                let Some(slot) = dx[run.clone()].get_mut(positions[at] as usize) else {
                    fail!("{:?} holds {}, but the list has {} items", call.name(1), positions[at], run.len());
                };
                *slot = dy[at];
            }
        }
        Ok(())
    }
}

#[derive(Arguments)]
struct SplitByLengths {
    #[flatten]
    along: Concat,
    /// Whether the lengths are multiplied by the factor that makes them cover the axis.
    #[default(false)]
    use_scaling_lengths: bool,
}

impl SplitByLengths {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let data = call.tensor(0)?;
        let lengths = Vec::from_iter(Lengths::of(call, 1)?.iter());
        let parts = call.output_count();
        let axis = self.along.axis(data.rank())?;
        let size = data.shape()[axis];
        let total = lengths.iter().sum::<usize>();
        let scale = if self.use_scaling_lengths { size / total.max(1) } else { 1 };
        ensure!(total * scale == size, "{:?} adds up to {total}, but the axis has the size {size}", call.name(1));
        ensure!(lengths.len().is_multiple_of(parts), "{} lengths cannot be shared by {parts} outputs", lengths.len());
        let share = lengths.len() / parts;
        let sizes = (0..parts).map(|part| scale * lengths[part * share..][..share].iter().sum::<usize>());
        runs_of(sizes).enumerate().try_for_each(|(part, run)| {
            Ok(call.output_value(part)?.make_tensor().copy_from(&data.narrow(axis, run.start, run.len())?)?)
        })
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<()>("LengthsGather", "The items of the lists that `indices` picks.")
        .inputs("items, lengths, indices")
        .no_gradient()
        .shape(|(), facts| set_rows(facts, 0, 0, Dim::UNKNOWN))
        .run(|(), call| {
            let runs = Vec::from_iter(Lengths::covering(call, 1, 0)?.runs());
            output_runs(
                call,
                0,
                call.tensor(0)?,
                Indices::below(call, 2, runs.len())?.iter().map(|list| runs[list].clone()),
            )
        })
        .example(|example| example.floats(&[5, 2]).values(&[3], &[2, 0, 3]).values(&[4], &[2i64, 1, 0, 2]));

    ops.declare_as::<()>("LengthsTile", "Repeats each row as often as its length says.")
        .inputs("data, lengths")
        .shape(|(), facts| set_rows(facts, 0, 0, Dim::UNKNOWN))
        .run(|(), call| {
            expect_count(call, 1, rows_and_width(call, 0)?.0)?;
            let lengths = Lengths::of(call, 1)?;
            pick_rows(call, (0, 1), (0, &[lengths.total()]), lengths.owners().map(Some)).map(drop)
        })
        .gradient(|gradient| gradient.add("LengthsSum", &[OutGrad(0), In(1)], &[InGrad(0)]).map(drop))
        .onnx(|(), form| form.set(0, form.input(0).combine("Gather", forms::owners(form, form.input(1)))))
        .example(|example| example.floats(&[3, 2]).values(&[3], &[2, 0, 3]));

    ops.declare::<LengthsPad>("Makes every list `target_length` long, with `padding_value` after its items.")
        .inputs("data, lengths")
        .shape(|op, facts| set_rows(facts, 0, 0, rows_of(facts, 1)?.map(|count| count.checked_mul(op.target_length))))
        .run(|op, call| by_dtype!(call, 0, T => op.run::<T>(call)))
        .example(|example| example.floats(&[3, 2]).values(&[3], &[2, 0, 1]).with("target_length", 3));

    ops.declare::<LengthsTopK>("The `k` largest items of each list and their positions, padded with 0 and -1.")
        .inputs("data, lengths")
        .outputs("values, positions")
        .shape(|op, facts| {
            let shape = [rows_of(facts, 1)?, op.k.into()];
            facts.set(0, DType::F32, shape).and_then(|()| facts.set(1, DType::I32, shape))
        })
        .run(LengthsTopK::run)
        .gradient_operator(&[In(1), Out(1), OutGrad(0)], &[InGrad(0)])
        .example(|example| example.floats(&[5]).values(&[3], &[4, 0, 1]).with("k", 2));
    ops.declare_as::<LengthsTopK>("LengthsTopKGradient", "Gives each gradient to the item that was picked.")
        .inputs("lengths, positions, dY")
        .outputs("dData")
        .shape(|_, facts| facts.set(0, DType::F32, [Dim::UNKNOWN]))
        .run(LengthsTopK::backward);

    ops.declare::<SplitByLengths>("`Split`, where each output takes an equal number of the lengths.")
        .inputs("data, lengths")
        .outputs("parts...")
        .on_host(&[1], &[])
        .shape(|op, facts| {
            let mut dims = Dims::from(facts.dims(0)?);
            let axis = op.along.axis(dims.len())?;
            dims[axis] = Dim::UNKNOWN;
            (0..facts.output_count()).try_for_each(|part| facts.set(part, facts.dtype(0)?, dims.clone()))
        })
        .run(SplitByLengths::run)
        .gradient(|gradient| {
            let parts = Vec::from_iter((0..gradient.output_count()).map(OutGrad));
            let sizes = gradient.name(InGrad(0))?;
            gradient.add("Concat", &parts, &[InGrad(0), Named(&format!("_{sizes}_dims"))]).map(drop)
        })
        .example(|example| example.floats(&[2, 5]).values(&[4], &[1, 2, 0, 2]).outputs(2).not_differentiable())
        .example(|example| {
            example.floats(&[6]).values(&[2], &[1, 2]).with("axis", 0).with("use_scaling_lengths", true)
        });
}
