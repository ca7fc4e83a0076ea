//! Dropout.

use demitasse_runtime::Port::{InGrad, Out, OutGrad};
use demitasse_runtime::{Arguments, Error, Registry, Result, ensure};
use demitasse_tensor::{Bool, DType, Tensor};
use rand::Rng;

use crate::support::roles::DeclareRoles;

/// The arguments of `Dropout`.
#[derive(Arguments)]
pub struct Dropout {
    #[default(0.5)]
    ratio: f32,
    /// Whether the operator only copies its input.
    #[default(false)]
    pub is_test: bool,
}

impl Dropout {
    fn scale(&self) -> Result<f32> {
        ensure!((0.0..1.0).contains(&self.ratio), "the ratio is {}, but must be at least 0 and below 1", self.ratio);
        Ok((1.0 - self.ratio).recip())
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<Dropout>("In training, zeroes each element with the chance `ratio`, and scales up the others.")
        .outputs("Y, mask?")
        .auxiliary_outputs()
        .identity_if(|op| op.is_test)
        .updates(&[(0, 0)])
        .impure()
        .shape(|op, facts| {
            facts.set_like(0, 0)?;
            if op.is_test { Ok(()) } else { facts.set(1, DType::Bool, facts.dims(0)?) }
        })
        .run(|op, call| {
            let scale = op.scale()?;
            if op.is_test {
                return call.update_tensor(0, 0).map(drop);
            }
            let mask = call.output::<Bool>(1, call.shape(0)?)?;
            let mut random = call.random();
            for (y, kept) in call.update::<f32>(0, 0)?.iter_mut().zip(mask) {
                *kept = (random.random::<f32>() >= op.ratio).into();
                *y *= scale * f32::from(kept.get());
            }
            Ok(())
        })
        .gradient(|gradient| {
            let count = if gradient.arguments::<Dropout>()?.is_test { 1 } else { 2 };
            gradient.add("DropoutGrad", &[OutGrad(0), Out(1)][..count], &[InGrad(0)]).map(drop)
        })
        .onnx(|op, form| {
            if op.is_test {
                form.set(0, form.input(0))
            } else {
                Err(Error::unsupported("it is in training mode").help("set is_test=1 before exporting"))
            }
        })
        .device(|op, form| {
            let x = form.input(0);
            if op.is_test {
                form.set(1, form.constant(Tensor::zeros(DType::Bool, &[0])?))?;
                return form.set(0, x);
            }
            let kept = x.apply("RandomUniformLike").compared("GreaterOrEqual", op.ratio);
            form.set(1, kept)?;
            form.set(0, x * kept * op.scale()?)
        })
        .example(|example| example.floats(&[3, 4]).with("is_test", true))
        .example(|example| example.floats(&[3, 4]).with("ratio", 0.3).outputs(2));

    ops.declare_as::<Dropout>("DropoutGrad", "Passes the gradient to the elements that were kept.")
        .inputs("dY, mask?")
        .device(|op, form| {
            form.set(0, if op.is_test { form.input(0) } else { form.input(0) * form.input(1) * op.scale()? })
        })
        .updates(&[(0, 0)])
        .shape_like(&[0])
        .run(|op, call| {
            let scale = op.scale()?;
            let dx = call.update::<f32>(0, 0)?;
            if !op.is_test {
                call.expect_shape(1, call.dims(0)?)?;
                dx.iter_mut()
                    .zip(call.input::<Bool>(1)?.iter())
                    .for_each(|(dx, kept)| *dx *= scale * f32::from(kept.get()));
            }
            Ok(())
        });
}
