//! Max pooling that also gives the position of each maximum.

use demitasse_runtime::Port::{In, InGrad, Out, OutGrad};
use demitasse_runtime::{Call, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim, Dims};

use crate::nn::patches::{Patches, Unfolding};
use crate::support::axes::Order;
use crate::support::indices::checked_index;
use crate::support::ordering::is_new_maximum;

impl Unfolding {
    /// The shape of a pooling's result, which has the images' own channels.
    fn pooled_dims(&self, images: &[Dim]) -> Result<Dims> {
        self.output_dims(images, Some(self.window.order.split(images)?.1))
    }

    fn largest(&self, call: &Call<'_>) -> Result<()> {
        let x = call.input::<f32>(0)?;
        let patches = self.patches(call.shape(0)?)?;
        let dims = self.pooled_dims(call.dims(0)?)?;
        ensure!(patches.order == Order::Nchw, "the order must be NCHW");
        let y = call.output::<f32>(0, &dims)?;
        let pixels = patches.window.input_pixels();
        let count = patches.count();
        let plane = Patches { channels: 1, ..patches };
        for (at, (y, index)) in y.iter_mut().zip(call.output::<i32>(1, &dims)?).enumerate() {
            let x = &x[at / count * pixels..];
            *y = f32::MIN;
            *index = -1;
            plane.visit(at % count, |_, pixel| {
                if *index < 0 || is_new_maximum(x[pixel], *y) {
                    *y = x[pixel];
                    *index = pixel as i32;
                }
            });
        }
        Ok(())
    }

    fn largest_backward(&self, call: &Call<'_>) -> Result<()> {
        (1..3).try_for_each(|input| call.expect_shape(input, self.pooled_dims(call.dims(0)?)?))?;
        let window = self.patches(call.shape(0)?)?.window;
        let dx = call.output::<f32>(0, call.shape(0)?)?;
        let dy = call.input::<f32>(1)?;
        let pixels = window.input_pixels();
        dx.fill(0.0);
        for (at, &index) in call.integers(2)?.iter().enumerate().filter(|(_, index)| **index != -1) {
            dx[at / window.output_pixels() * pixels + checked_index(index, pixels)?] += dy[at];
        }
        Ok(())
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<Unfolding>(
        "MaxPoolWithIndex",
        "`MaxPool`, and the number of the pixel that each maximum comes from.",
    )
    .outputs("Y, indices")
    .run(Unfolding::largest)
    .shape(|op, facts| {
        let dims = op.pooled_dims(facts.dims(0)?)?;
        facts.set(0, DType::F32, &dims).and(facts.set(1, DType::I32, &dims))
    })
    .gradient_operator(&[In(0), OutGrad(0), Out(1)], &[InGrad(0)])
    .example(|e| e.floats(&[2, 2, 4, 3]).with("kernel", 2).with("pad", 1).with("stride", 2));
    ops.declare_as::<Unfolding>(
        "MaxPoolWithIndexGradient",
        "Adds each gradient to the pixel that its maximum came from.",
    )
    .inputs("X, dY, indices")
    .run(Unfolding::largest_backward)
    .shape_like(&[0]);
}
