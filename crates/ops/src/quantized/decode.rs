//! Decoding weights that are stored as codes or as bytes.

use demitasse_runtime::Port::{In, InGrad, OutGrad};
use demitasse_runtime::{Arguments, Call, GradientPorts, Registry, Result, ensure, fail};
use demitasse_tensor::{ByteString, DType};

use crate::support::indices::checked_index;
use crate::support::inputs::expect_count;

fn decode(call: &Call<'_>) -> Result<()> {
    let table = call.input::<f32>(0)?;
    let count = call.input_count() - 1;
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
    let dtable = call.output::<f32>(0, call.shape(0)?)?;
    let count = call.input_count() / 2;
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

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<()>("QuantDecode", "Looks each code of each tensor up in a table.")
        .inputs("table, codes...")
        .outputs("decoded...")
        .run(|(), call| decode(call))
        .shape(|(), facts| {
            (1..facts.input_count()).try_for_each(|input| facts.set(input - 1, DType::F32, facts.dims(input)?))
        })
        .varying_gradient_operator(
            |_, count| GradientPorts::new((0..count).map(In).chain((0..count - 1).map(OutGrad)), [InGrad(0)]),
            |gradient| gradient.input.len() / 2 + 1,
        )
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
