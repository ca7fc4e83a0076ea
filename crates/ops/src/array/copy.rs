//! Operators that pass a value on unchanged.

use demitasse_runtime::Port::{In, InGrad, Named, OutGrad};
use demitasse_runtime::{Declare, Grad, Gradient, Registry, Result};

use crate::support::roles::DeclareRoles;

fn identity<'r>(ops: &'r Registry, name: &str, doc: &'static str) -> Declare<'r, ()> {
    ops.declare_as::<()>(name, doc)
        .only_reshapes()
        .shape_like(&[0])
        .run(|_, call| call.update_tensor(0, 0).map(drop))
        .onnx(|_, form| form.set(0, form.input(0)))
}

/// Adds the operators that copy a gradient back to the input's device: one if it is dense, and two if it is sparse.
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

pub(super) fn register(ops: &Registry) {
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
        .identity_if(|_| true)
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
    identity(ops, "StopGradient", "A copy through which no gradient flows.")
        .identity_if(|_| true)
        .no_gradient()
        .example(vector);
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
}
