//! Operators that pass a value on, as it is or as another type.

use demitasse_proto::Argument;
use demitasse_runtime::Port::{In, InGrad, Named, OutGrad};
use demitasse_runtime::{Arguments, Call, Declare, Fact, Grad, Gradient, Registry, Result, data_type, fail};
use demitasse_tensor::{ByteString, DType, Extents, Number, f16};

#[derive(Arguments)]
struct Cast {
    #[default(DType::F32)]
    to: DType,
    from_type: Option<DType>,
}

#[derive(Arguments)]
struct FloatToHalf {
    #[default(false)]
    clip: bool,
}

fn identity<'r>(ops: &'r Registry, name: &str, doc: &'static str) -> Declare<'r, ()> {
    ops.declare_as::<()>(name, doc)
        .only_reshapes()
        .shape_like(&[0])
        .run(|_, call| call.update_tensor(0, 0).map(drop))
        .onnx(|_, form| form.set(0, form.input(0)))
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
        _ => return Ok(output.convert_from(input)?),
    };
    output.as_mut_slice::<ByteString>()?.iter_mut().zip(texts).for_each(|(slot, text)| *slot = text.into());
    Ok(())
}

/// A copy back to where the input came from, of a dense gradient or of both halves of a sparse one.
fn copy_back(gradient: &mut Gradient<'_>, kind: &str) -> Result<()> {
    let Grad::Sparse { indices, values } = gradient.output_grad(0) else {
        return gradient.add(kind, &[OutGrad(0)], &[InGrad(0)]).map(drop);
    };
    let input = gradient.name(In(0))?;
    let copies = [format!("{input}_grad_indices"), format!("{input}_grad_values")];
    gradient.add(kind, &[Named(indices)], &[Named(&copies[0])])?;
    gradient.add(kind, &[Named(values)], &[Named(&copies[1])])?;
    let [indices, values] = copies;
    gradient.set_input_grad(0, Grad::Sparse { indices, values });
    Ok(())
}

pub(crate) fn register(ops: &Registry) {
    ops.declare_as::<()>("Free", "Releases the memory of blobs, which it is given as both inputs and outputs.")
        .inputs("X...")
        .outputs("X...")
        .updates_if(|input, output| input == output)
        .impure()
        .any_device()
        .run(|(), call| {
            (0..call.output_count())
                .try_for_each(|output| call.output_value(output).map(|value| *value = demitasse_runtime::Value::Empty))
        });

    let vector = |example: demitasse_runtime::Example| example.floats(&[3]);
    identity(ops, "Copy", "A copy.")
        .any_device()
        .gradient(|gradient| gradient.add("CopyOnDeviceLike", &[OutGrad(0), In(0)], &[InGrad(0)]).map(drop))
        .example(vector);
    identity(ops, "CopyOnDeviceLike", "A copy on the device of `like`.")
        .any_device()
        .inputs("X, like")
        .example(move |example| vector(vector(example)));
    identity(ops, "CopyCPUToGPU", "A copy on the operator's GPU.")
        .on_host(&[0], &[])
        .gradient(|gradient| copy_back(gradient, "CopyGPUToCPU"))
        .example(vector);
    identity(ops, "CopyGPUToCPU", "A copy on the CPU.")
        .any_device()
        .on_host(&[], &[0])
        .gradient(|gradient| copy_back(gradient, "CopyCPUToGPU"))
        .example(vector);
    identity(ops, "CopyFromCPUInput", "A copy on the operator's device.").on_host(&[0], &[]).example(vector);
    identity(ops, "EnsureCPUOutput", "A copy on the CPU, from any device.")
        .any_device()
        .on_host(&[], &[0])
        .no_gradient()
        .example(vector);
    identity(ops, "AliasWithName", "A copy. Exporters use its argument `name` to label the blob.")
        .example(move |example| vector(example).with("name", "label"));
    identity(ops, "NegateGradient", "A copy whose gradient changes its sign.")
        .gradient(|gradient| gradient.add("Negative", &[OutGrad(0)], &[InGrad(0)]).map(drop))
        .example(move |example| vector(example).not_differentiable());
    identity(ops, "CopyRowsToTensorGradient", "A copy. Nets that Caffe2 differentiated have it.").example(vector);
    ops.declare_as::<()>("DataCouple", "Hands its first inputs on. It orders operators in runtimes that reorder them.")
        .alias("AsyncNetBarrier")
        .inputs("X...")
        .outputs("X...")
        .updates_if(|input, output| input == output)
        .run(|(), call| (0..call.output_count()).try_for_each(|index| call.update_tensor(index, index).map(drop)))
        .shape(|(), facts| (0..facts.output_count()).try_for_each(|index| facts.set_like(index, index)))
        .no_gradient()
        .onnx(|(), form| (0..form.output_count()).try_for_each(|index| form.set(index, form.input(index))))
        .example(move |example| vector(vector(example)));
    identity(ops, "StopGradient", "A copy through which no gradient flows.").no_gradient().example(vector);
    ops.declare_as::<()>("ZeroGradient", "Does nothing, and gives its input a gradient of zeros.")
        .outputs("")
        .any_device()
        .run(|_, _| Ok(()))
        .gradient(|gradient| gradient.add("ConstantFill", &[In(0)], &[InGrad(0)]).map(drop))
        .example(move |example| vector(example).not_differentiable());
    identity(ops, "EnsureDense", "A copy whose gradient is made dense.")
        .gradient(|gradient| match gradient.output_grad(0) {
            Grad::Sparse { indices, values } => {
                gradient.add("SparseToDense", &[Named(indices), Named(values), In(0)], &[InGrad(0)]).map(drop)
            }
            other => {
                gradient.set_input_grad(0, other.clone());
                Ok(())
            }
        })
        .example(vector);

    conversion(ops, "Cast", "Converts the elements to the type `to`, as C would.", |op: &Cast| op.to)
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

    conversion(ops, "HalfToFloat", "Converts float16 to float32.", |_: &()| DType::F32)
        .gradient(|gradient| gradient.add("FloatToHalf", &[OutGrad(0)], &[InGrad(0)]).map(drop))
        .example(|example| example.floats(&[4]).cast(DType::F16));

    conversion(ops, "FloatToHalf", "Converts float32 to float16; `clip` keeps it finite.", |_: &FloatToHalf| {
        DType::F16
    })
    .run(|op, call| {
        let (input, limit) = (call.input::<f32>(0)?, if op.clip { f16::MAX.to_f32() } else { f32::INFINITY });
        let output = call.output::<f16>(0, input.shape)?;
        output.iter_mut().zip(input.iter()).for_each(|(y, x)| *y = f16::from_f32(x.clamp(-limit, limit)));
        Ok(())
    })
    .gradient(|gradient| gradient.add("HalfToFloat", &[OutGrad(0)], &[InGrad(0)]).map(drop))
    .onnx(|op, form| {
        let (x, limit) = (form.input(0), Number::to_f64(f16::MAX));
        let x = if op.clip { form.node("Clip", [x, form.scalar(-limit)?, form.scalar(limit)?]) } else { x };
        form.set(0, x.cast(DType::F16))
    })
    .example(|example| example.values(&[2], &[1e6f32, -0.3]).with("clip", true));
}
