//! Converting elements to another type.

use demitasse_kernels::{parallel_chunks_mut, vectorized};
use demitasse_proto::Argument;
use demitasse_runtime::Port::{InGrad, OutGrad};
use demitasse_runtime::{Arguments, Call, Declare, Fact, FromArgument, Registry, Result, data_type, ensure, fail};
use demitasse_tensor::{Bool, ByteString, DType, Element, Extents, Number, Tensor, bf16, f16};
use half::slice::HalfFloatSliceExt;

use crate::support::roles::DeclareRoles;

#[derive(Arguments)]
struct Cast {
    #[default(DType::F32)]
    to: DType,
    from_type: Option<DType>,
}

#[derive(Arguments)]
struct OnnxCast {
    to: OnnxType,
}

/// A type by its number in ONNX, which has types that Caffe2 lacks.
struct OnnxType(DType);

impl FromArgument for OnnxType {
    const KIND: &'static str = "one of ONNX's types";

    fn read(argument: &Argument) -> Option<Self> {
        data_type::from_onnx(i32::read(argument)?).map(Self)
    }
}

#[derive(Arguments)]
struct FloatToHalf {
    #[default(false)]
    clip: bool,
}

fn conversion<'r, A: Arguments>(
    ops: &'r Registry,
    name: &str,
    doc: &'static str,
    target: fn(&A) -> DType,
) -> Declare<'r, A> {
    ops.declare_as::<A>(name, doc)
        .shape(move |op, facts| {
            facts.set_fact(0, Fact { dtype: Some(target(op)), dims: facts.input(0)?.dims.clone(), ..Fact::default() })
        })
        .run(move |op, call| cast(call, target(op)))
        .onnx(move |op, form| form.set(0, form.input(0).cast(target(op))))
}

fn cast(call: &Call<'_>, dtype: DType) -> Result<()> {
    let input = call.tensor(0)?;
    let output = call.output_tensor(0, dtype, input.shape().dims())?;
    let texts: Vec<String> = match (input.dtype(), dtype) {
        (from, to) if from == to => return Ok(output.copy_from(input)?),
        (from, DType::String) if from.is_float() => {
            input.to_f64s()?.iter().map(|value| format!("{value:.6}")).collect()
        }
        (_, DType::String) => input.cast(DType::I64)?.as_slice::<i64>()?.iter().map(i64::to_string).collect(),
        (DType::String, _) => fail!("{:?} holds strings, which cannot be cast to {dtype}", call.name(0)),
        _ => return convert(input, output),
    };
    output.as_mut_slice::<ByteString>()?.iter_mut().zip(texts).for_each(|(slot, text)| *slot = text.into());
    Ok(())
}

/// Converts numbers. The pairs of types that models use most have loops of their own, on all threads.
fn convert(input: &Tensor, output: &mut Tensor) -> Result<()> {
    macro_rules! each {
        ($($from:ty => $to:ty: $function:expr;)*) => {$(
            if (input.dtype(), output.dtype()) == (<$from>::DTYPE, <$to>::DTYPE) {
                return convert_with(input, output, |x: &[$from], y: &mut [$to]| {
                    vectorized(#[inline(always)] || y.iter_mut().zip(x).for_each(|(y, &x)| *y = $function(x)))
                });
            }
        )*};
    }
    each! {
        Bool => f32: |x: Bool| f32::from(u8::from(x.get()));
        u8 => f32: f32::from;
        i8 => f32: f32::from;
        i32 => f32: |x| x as f32;
        i64 => f32: |x| x as f32;
        f64 => f32: |x| x as f32;
        bf16 => f32: |x: bf16| f32::from_bits(u32::from(x.to_bits()) << 16);
        f32 => f64: f64::from;
        f32 => bf16: bf16::from_f32;
        f32 => Bool: |x| Bool::from(x != 0.0);
        f32 => u8: |x| u8::from_f64(f64::from(x));
        f32 => i32: |x| i32::from_f64(f64::from(x));
        f32 => i64: |x| i64::from_f64(f64::from(x));
        i32 => i64: i64::from;
        i64 => i32: |x| x as i32;
        i64 => Bool: |x| Bool::from(x != 0);
    }
    match (input.dtype(), output.dtype()) {
        (DType::F16, DType::F32) => convert_with(input, output, |x: &[f16], y| x.convert_to_f32_slice(y)),
        (DType::F32, DType::F16) => convert_with(input, output, |x, y: &mut [f16]| y.convert_from_f32_slice(x)),
        _ => Ok(output.convert_from(input)?),
    }
}

fn convert_with<T: Element, U: Element>(
    input: &Tensor,
    output: &mut Tensor,
    function: fn(&[T], &mut [U]),
) -> Result<()> {
    let x = input.as_slice::<T>()?;
    parallel_chunks_mut(output.as_mut_slice::<U>()?, 1, 1, |range, y| function(&x[range], y));
    Ok(())
}

fn expect_same_size(from: DType, to: DType) -> Result<()> {
    let fits = from.size() == to.size() && ![from, to].contains(&DType::String);
    ensure!(fits, "the bits of {from} cannot be read as {to}");
    Ok(())
}

pub(super) fn register(ops: &Registry) {
    conversion(ops, "Cast", "Converts the elements to the type `to`, as C would.", |op: &Cast| op.to)
        .converts()
        .gradient(|gradient| {
            let Cast { to, from_type: Some(from) } = gradient.arguments()? else {
                fail!("its gradient needs the argument \"from_type\", the type of the input");
            };
            let arguments = [("to", from), ("from_type", to)]
                .map(|(name, dtype)| Argument::new(name, data_type::to_caffe2(dtype).unwrap_or(0)));
            gradient.omit_arguments().add("Cast", &[OutGrad(0)], &[InGrad(0)])?.arg.extend(arguments);
            Ok(())
        })
        .example(|example| example.floats(&[4]).with("to", 2))
        .example(|example| example.floats(&[4]).with("to", "float").with("from_type", "float"));

    conversion(ops, "onnx::Cast", "`Cast`, with ONNX's number for the type.", |op: &OnnxCast| op.to.0)
        .converts()
        .example(|example| example.between(&[3], 0.0, 9.0).with("to", data_type::to_onnx(DType::U32)));

    ops.declare_as::<OnnxCast>("onnx::BitCast", "Reads the bits of each element as another type of the same size.")
        .shape(|op, facts| {
            facts.set_fact(0, Fact { dtype: Some(op.to.0), dims: facts.input(0)?.dims.clone(), ..Fact::default() })?;
            expect_same_size(facts.dtype(0)?, op.to.0)
        })
        .run(|op, call| {
            let input = call.tensor(0)?;
            expect_same_size(input.dtype(), op.to.0)?;
            call.output_tensor(0, op.to.0, input.shape())?.as_mut_bytes()?.copy_from_slice(input.as_bytes()?);
            Ok(())
        })
        .onnx_since(26, |op, form| form.set(0, form.input(0).apply("BitCast").with("to", op.to.0)))
        .example(|example| example.floats(&[3]).with("to", data_type::to_onnx(DType::I32)));

    conversion(ops, "HalfToFloat", "Converts float16 to float32.", |_: &()| DType::F32)
        .gradient(|gradient| gradient.add("FloatToHalf", &[OutGrad(0)], &[InGrad(0)]).map(drop))
        .example(|example| example.floats(&[4]).cast(DType::F16));

    conversion(ops, "FloatToHalf", "Converts float32 to float16; `clip` keeps it finite.", |_: &FloatToHalf| {
        DType::F16
    })
    .run(|op, call| {
        let input = call.input::<f32>(0)?;
        let limit = if op.clip { f16::MAX.to_f32() } else { f32::INFINITY };
        let output = call.output::<f16>(0, input.shape)?;
        output.iter_mut().zip(input.iter()).for_each(|(y, x)| *y = f16::from_f32(x.clamp(-limit, limit)));
        Ok(())
    })
    .gradient(|gradient| gradient.add("HalfToFloat", &[OutGrad(0)], &[InGrad(0)]).map(drop))
    .onnx(|op, form| {
        let x = form.input(0);
        let limit = Number::to_f64(f16::MAX);
        let x = if op.clip { form.node("Clip", [x, form.scalar(-limit)?, form.scalar(limit)?]) } else { x };
        form.set(0, x.cast(DType::F16))
    })
    .example(|example| example.values(&[2], &[1e6f32, -0.3]).with("clip", true));
}
