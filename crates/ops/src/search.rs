//! Looking values up in lists and tables.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use demitasse_proto::Argument;
use demitasse_runtime::Port::{In, InGrad, OutGrad};
use demitasse_runtime::{Arguments, Call, Registry, Result, ensure, fail};
use demitasse_tensor::{Bool, ByteString, DType, Dim, Element, Number, by_size};

use crate::indices::{Indices, checked_index};
use crate::inputs::{expect_count, rows_and_width};
use crate::picking::{pick_rows, with_front};

#[derive(Arguments)]
struct Find {
    #[default(-1)]
    missing_value: i64,
}

impl Find {
    fn run<T: Number + Eq + Hash>(&self, call: &Call<'_>) -> Result<()> {
        let (places, wanted) =
            (call.input::<T>(0)?.data.iter().zip(0..).collect::<HashMap<_, _>>(), call.input::<T>(1)?);
        let found = wanted.iter().map(|value| places.get(value).copied().unwrap_or(self.missing_value));
        call.output::<T>(0, wanted.shape)?.iter_mut().zip(found).for_each(|(y, place)| *y = T::from_i64(place));
        Ok(())
    }
}

#[derive(Arguments)]
struct IsMemberOf {
    value: Option<Argument>,
}

impl IsMemberOf {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        fn mark<T: Eq + Hash>(members: HashSet<&T>, x: &[T], y: &mut [Bool]) {
            y.iter_mut().zip(x).for_each(|(y, x)| *y = members.contains(x).into());
        }
        let (x, y, members) = (call.tensor(0)?, call.output(0, call.shape(0)?)?, || self.value.iter());
        match x.dtype() {
            DType::String => {
                mark(members().flat_map(|list| list.strings.iter().chain(&list.s)).collect(), x.as_slice()?, y)
            }
            dtype if dtype.is_float() => {
                return Err(call.wrong_dtype(0, &[DType::I32, DType::I64, DType::Bool, DType::String]));
            }
            _ => mark(
                members().flat_map(|list| list.ints.iter().chain(&list.i)).collect(),
                x.cast(DType::I64)?.as_slice()?,
                y,
            ),
        }
        Ok(())
    }
}

fn duplicates<T: Element + Eq + Hash>(call: &Call<'_>) -> Result<()> {
    let (values, mut seen) = (call.tensor(0)?.bits::<T>()?, HashSet::new());
    call.expect_shape(0, [values.len()])?;
    let repeats: Vec<i64> =
        (0..).zip(values).filter(|&(_, value)| !seen.insert(value)).map(|(place, _)| place).collect();
    call.output_vector(0, &repeats)
}

fn remove_rows(call: &Call<'_>) -> Result<()> {
    let mut is_kept = vec![true; rows_and_width(call, 0)?.0];
    // An empty list may have any type.
    if !call.tensor(1)?.is_empty() {
        Indices::below(call, 1, is_kept.len())?.iter().for_each(|row| is_kept[row] = false);
    }
    let kept = || (0..is_kept.len()).filter(|&row| is_kept[row]);
    pick_rows(call, (0, 1), (0, &[kept().count()]), kept().map(Some)).map(drop)
}

fn decode(call: &Call<'_>) -> Result<()> {
    let (table, count) = (call.input::<f32>(0)?, call.input_count() - 1);
    ensure!(call.output_count() == count, "it has {} outputs, but {count} tensors of codes", call.output_count());
    for output in 0..count {
        for (y, &code) in
            call.output::<f32>(output, call.shape(output + 1)?)?.iter_mut().zip(&*call.integers(output + 1)?)
        {
            *y = table[checked_index(code, table.len())?];
        }
    }
    Ok(())
}

fn decode_backward(call: &Call<'_>) -> Result<()> {
    let (dtable, count) = (call.output::<f32>(0, call.shape(0)?)?, call.input_count() / 2);
    dtable.fill(0.0);
    for input in 1..=count {
        let codes = call.integers(input)?;
        expect_count(call, input + count, codes.len())?;
        for (&code, dy) in codes.iter().zip(call.input::<f32>(input + count)?.data) {
            dtable[checked_index(code, dtable.len())?] += dy;
        }
    }
    Ok(())
}

#[derive(Arguments)]
struct ByteWeightDequant {
    #[default(-3.0)]
    min: f32,
    #[default(3.0)]
    max: f32,
    shape: Vec<usize>,
}

impl ByteWeightDequant {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let bytes = match call.tensor(0)?.as_slice::<ByteString>() {
            Ok([string]) => string,
            _ => call.input::<u8>(0)?.data,
        };
        let y = call.output::<f32>(0, &self.shape)?;
        if bytes.len() != y.len() {
            fail!("{:?} has {} bytes, but the shape is {:?}", call.name(0), bytes.len(), self.shape);
        }
        y.iter_mut()
            .zip(bytes)
            .for_each(|(y, &byte)| *y = f32::from(byte) * ((self.max - self.min) / 255.0) + self.min);
        Ok(())
    }
}

pub(crate) fn register(ops: &Registry) {
    ops.declare::<Find>("The last position of each wanted value in a list, or `missing_value`.")
        .inputs("list, wanted")
        .run(|op, call| by_dtype!(call, 0, [i32, i64], T => op.run::<T>(call)))
        .shape_like(&[1])
        .no_gradient()
        .example(|e| e.values(&[3], &[4, 7, 4]).values(&[2], &[4, 5]));

    ops.declare::<IsMemberOf>("Where the value is one of those in the argument `value`.")
        .run(IsMemberOf::run)
        .shape(|_, facts| facts.set(0, DType::Bool, facts.dims(0)?))
        .no_gradient()
        .example(|e| e.values(&[3], &[4, 7, 4]).with("value", [7, 9]));

    ops.declare_as::<()>("FindDuplicateElements", "The positions of the values that have come before.")
        .run(|(), call| by_size!(call.dtype(0)?, T => duplicates::<T>(call)))
        .shape(|(), facts| facts.set(0, DType::I64, [Dim::UNKNOWN]))
        .no_gradient()
        .example(|e| e.values(&[3], &[4, 7, 4]));

    ops.declare_as::<()>("RemoveDataBlocks", "All rows but those that are listed.")
        .inputs("data, indices")
        .run(|(), call| remove_rows(call))
        .shape(|(), facts| facts.set(0, facts.dtype(0)?, with_front(facts.dims(0)?, 1, &[Dim::UNKNOWN])?))
        .no_gradient()
        .example(|e| e.floats(&[3, 2]).values(&[2], &[1, 1]));

    ops.declare_as::<()>("QuantDecode", "Looks each code of each tensor up in a table.")
        .inputs("table, codes...")
        .outputs("decoded...")
        .run(|(), call| decode(call))
        .shape(|(), facts| {
            (1..facts.input_count()).try_for_each(|input| facts.set(input - 1, DType::F32, facts.dims(input)?))
        })
        .gradient(|gradient| {
            let inputs: Vec<_> =
                (0..gradient.input_count()).map(In).chain((0..gradient.output_count()).map(OutGrad)).collect();
            gradient.add("QuantDecodeGradient", &inputs, &[InGrad(0)]).map(drop)
        })
        .onnx(|(), form| {
            let decoded = |input| form.input(0).reshape([-1]).combine("Gather", form.input(input).cast(DType::I64));
            (1..form.input_count()).try_for_each(|input| form.set(input - 1, decoded(input)))
        })
        .example(|e| e.floats(&[3]).values(&[2, 2], &[2, 0, 2, 1]));
    ops.declare_as::<()>("QuantDecodeGradient", "The gradient of the table.")
        .inputs("table, codes..., ddecoded...")
        .run(|(), call| decode_backward(call))
        .shape_like(&[0]);

    ops.declare::<ByteWeightDequant>("Spreads bytes, or the bytes of one string, evenly from `min` to `max`.")
        .run(ByteWeightDequant::run)
        .shape(|op, facts| facts.set(0, DType::F32, &op.shape))
        .example(|e| e.values(&[4], &[0u8, 9, 200, 255]).with("shape", [2, 2]));
}
