//! The rectifier with learned slopes.

use demitasse_kernels::{parallel_chunks_mut, vectorized};
use demitasse_runtime::Port::{In, InGrad, Out, OutGrad};
use demitasse_runtime::{Arguments, Call, Registry, Result, ensure};
use demitasse_tensor::{Dim, Dims, Extents};

use crate::support::axes::Order;
use crate::support::broadcast::Walk;
use crate::support::ordering::minimum;
use crate::support::roles::{Activation, DeclareRoles, Epilogue, Image};

/// The arguments of `PRelu`.
#[derive(Arguments)]
#[allow(missing_docs)]
pub struct PRelu {
    #[default(Order::Nchw)]
    pub order: Order,
}

impl PRelu {
    /// The slopes' shape, lined up with the input's.
    fn aligned(&self, x: &[Dim], slopes: Dim) -> Result<Dims> {
        let mut aligned = Dims::from_elem(Dim::ONE, x.len());
        let axis = self.order.channel_axis(x.len());
        if slopes != 1 {
            let fits = x.get(axis).is_some_and(|channels| channels.may_equal(slopes));
            ensure!(fits, "there are {slopes} slopes, but one is wanted, or one for each channel of {x:?}");
            aligned[axis] = slopes;
        }
        Ok(aligned)
    }

    fn as_epilogue(&self, image: &Image<'_>) -> Option<Epilogue> {
        if image.position != 0 || image.order != self.order {
            return None;
        }
        let slopes = match image.operands.constant(1)? {
            &[slope] => vec![slope; image.channels()],
            _ => image.per_channel(1)?,
        };
        Some(Epilogue::activation(Activation::Slopes(slopes)))
    }

    fn walk(&self, call: &Call<'_>, x: usize) -> Result<Walk<1>> {
        Ok(Walk::new(call.dims(x)?, [&self.aligned(call.dims(x)?, call.dims(x + 1)?.volume())?]))
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<PRelu>("Keeps positive values, and scales the others by one slope or by their channel's.")
        .inputs("X, slope")
        .weights(&[1])
        .epilogue(PRelu::as_epilogue)
        .updates(&[(0, 0)])
        .shape_like(&[0])
        .flops(|_, facts| Ok(facts.dims(0)?.volume()))
        .run(|op, call| {
            let walk = op.walk(call, 0)?;
            let slopes = call.input::<f32>(1)?;
            let rectify = |y: &mut f32, slope: f32| *y = if *y > 0.0 { *y } else { slope * *y };
            parallel_chunks_mut(call.update::<f32>(0, 0)?, 1, 2, |range, y| {
                let first = range.start;
                walk.runs(range, |run, [within]| {
                    let y = y[run.start - first..run.end - first].iter_mut();
                    vectorized(
                        #[inline(always)]
                        || match &slopes[within] {
                            &[slope] => y.for_each(|y| rectify(y, slope)),
                            slopes => y.zip(slopes).for_each(|(y, &slope)| rectify(y, slope)),
                        },
                    );
                });
            });
            Ok(())
        })
        .gradient_operator(&[Out(0), OutGrad(0), In(0), In(1)], &[InGrad(0), InGrad(1)])
        .onnx(|op, form| {
            let rank = form.dims(0)?.len();
            let shape =
                (op.order.channel_axis(rank)..rank).enumerate().map(|(position, _)| if position == 0 { -1 } else { 1 });
            form.set(0, form.input(0).combine("PRelu", form.input(1).reshape(shape)))
        })
        .example(|example| example.floats(&[2, 3, 2, 2]).floats(&[3]))
        .example(|example| example.floats(&[1, 2, 2, 3]).floats(&[3]).with("order", "NHWC"))
        .example(|example| example.floats(&[2, 3]).floats(&[1]));

    ops.declare_as::<PRelu>("PReluGradient", "The gradients of the input and of the slopes.")
        .inputs("Y, dY, X, slope")
        .outputs("dX, dslope")
        .shape_like(&[2, 3])
        .run(|op, call| {
            let dy = call.input::<f32>(1)?;
            let x = call.input::<f32>(2)?;
            let slopes = call.input::<f32>(3)?;
            call.expect_shape(1, x.shape)?;
            let dx = call.output::<f32>(0, x.shape)?;
            let dslopes = call.output::<f32>(1, slopes.shape)?;
            dslopes.fill(0.0);
            op.walk(call, 2)?.runs(0..x.len(), |run, [within]| {
                for (index, channel) in run.zip(within.cycle()) {
                    dx[index] = if x[index] > 0.0 { dy[index] } else { dy[index] * slopes[channel] };
                    dslopes[channel] += dy[index] * minimum(x[index], 0.0);
                }
            });
            Ok(())
        });
}
