//! A scale and a bias for each channel or feature: what is left of a batch norm that has been frozen.

use demitasse_kernels::{Channels, Scratch};
use demitasse_runtime::Port::{In, InGrad, OutGrad};
use demitasse_runtime::{Arguments, Call, GradientPorts, Registry, Result, ensure};
use demitasse_tensor::{Dim, Extents};

use super::{per_channel, scale_and_shift};
use crate::support::axes::{Order, resolve_axis, rows_from};
use crate::support::roles::{DeclareRoles, Epilogue, Image};
use crate::support::unary::source_and_target;
use demitasse_runtime::onnx::Form;

/// The arguments of `AffineChannel`.
#[derive(Arguments)]
pub struct AffineChannel {
    /// The position of the images' channels.
    #[default(Order::Nchw)]
    pub order: Order,
    #[default(false)]
    is_learnable: bool,
}

impl AffineChannel {
    fn as_epilogue(&self, image: &Image<'_>) -> Option<Epilogue> {
        if image.order != self.order {
            return None;
        }
        Epilogue::scale(image.per_channel(1)?).then(&Epilogue::shift(image.per_channel(2)?))
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let channels = self.order.channels(call.shape(0)?)?;
        let scale = per_channel(call, 1, channels.count())?;
        let bias = per_channel(call, 2, channels.count())?;
        let (x, y) = source_and_target(call.transform(0, 0)?);
        scale_and_shift(channels, x, scale, bias, y);
        Ok(())
    }

    fn frozen_backward_on_device(&self, form: &Form<'_>, dy: usize, scale: usize) -> Result<()> {
        form.set(0, form.input(dy) * self.order.per_channel(form.input(scale), form.dims(dy)?.len()))
    }

    fn run_backward(&self, call: &Call<'_>) -> Result<()> {
        let wanted = if self.is_learnable { (3, 3) } else { (2, 1) };
        let found = (call.input_count(), call.output_count());
        ensure!(found == wanted, "it has {found:?} inputs and outputs, but this is_learnable needs {wanted:?}");
        let channels = self.order.channels(call.shape(0)?)?;
        let last = call.input_count() - 1;
        let scale = per_channel(call, last, channels.count())?;
        let zeros = Scratch::filled(channels.count(), 0.0);
        let (dy, dx) = source_and_target(call.transform(0, 0)?);
        if self.is_learnable {
            call.expect_shape(1, call.shape(0)?)?;
            let dscale = call.output(1, call.shape(last)?)?;
            let dbias = call.output(2, call.shape(last)?)?;
            channels.gradient_sums(dy.unwrap_or(dx), &call.input(1)?, &zeros, dbias, dscale);
        }
        scale_and_shift(channels, dy, scale, &zeros, dx);
        Ok(())
    }
}

#[derive(Arguments)]
struct ElementwiseLinear {
    #[default(1)]
    axis: i64,
}

impl ElementwiseLinear {
    fn features(&self, call: &Call<'_>) -> Result<Channels> {
        let (rows, width) = rows_from(call.shape(0)?, self.axis)?;
        Order::Nhwc.channels(&[rows, width])
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let features = self.features(call)?;
        let scale = per_channel(call, 1, features.count())?;
        let bias = per_channel(call, 2, features.count())?;
        let (x, y) = source_and_target(call.transform(0, 0)?);
        scale_and_shift(features, x, scale, bias, y);
        Ok(())
    }

    fn run_backward(&self, call: &Call<'_>) -> Result<()> {
        let features = self.features(call)?;
        let dy = call.input::<f32>(0)?;
        let scale = per_channel(call, 2, features.count())?;
        let zeros = Scratch::filled(features.count(), 0.0);
        call.expect_shape(1, dy.shape)?;
        let dscale = call.output(1, call.shape(2)?)?;
        let dbias = call.output(2, call.shape(2)?)?;
        features.gradient_sums(&dy, &call.input(1)?, &zeros, dbias, dscale);
        scale_and_shift(features, Some(&dy), scale, &zeros, call.output(0, dy.shape)?);
        Ok(())
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<ElementwiseLinear>("`X * scale + bias`, with one of each for every position from `axis` on.")
        .inputs("X, scale, bias")
        .updates(&[(0, 0)])
        .run(ElementwiseLinear::run)
        .shape_like(&[0])
        .gradient_operator(&[OutGrad(0), In(0), In(1)], &[InGrad(0), InGrad(1), InGrad(2)])
        .onnx(|op, form| {
            let rank = form.dims(0)?.len();
            let shape = form.input(0).sizes(resolve_axis(op.axis, rank)?..rank);
            let [scale, bias] = [1, 2].map(|input| form.input(input).reshape_to(shape));
            form.set(0, form.input(0).combine("Mul", scale).combine("Add", bias))
        })
        .example(|e| e.floats(&[2, 3, 2]).floats(&[6]).floats(&[6]));
    ops.declare_as::<ElementwiseLinear>("ElementwiseLinearGradient", "The gradient of `ElementwiseLinear`.")
        .inputs("dY, X, scale")
        .outputs("dX, dscale, dbias")
        .run(ElementwiseLinear::run_backward)
        .shape_like(&[0, 2, 2]);

    let declare = |name: &str| {
        ops.declare_as::<AffineChannel>(name, "Multiplies each channel by its scale, and adds its bias.")
            .inputs("X, scale, bias")
            .updates(&[(0, 0)])
            .weights(&[1, 2])
            .keeps_channels()
            .run(AffineChannel::run)
            .epilogue(AffineChannel::as_epilogue)
            .shape_like(&[0])
            .flops(|_, facts| Ok(Dim::from(2) * facts.dims(0)?.volume()))
            .onnx(|op, form| {
                let rank = form.dims(0)?.len();
                let [scale, bias] = [1, 2].map(|input| op.order.per_channel(form.input(input), rank));
                form.set(0, form.input(0).combine("Mul", scale).combine("Add", bias))
            })
            .device(|op, form| {
                let rank = form.dims(0)?.len();
                let [scale, bias] = [1, 2].map(|input| op.order.per_channel(form.input(input), rank));
                form.set(0, form.node("MultiplyAdd", [form.input(0), scale, bias]))
            })
            .example(|e| e.floats(&[2, 3, 2, 2]).floats(&[3]).floats(&[3]))
    };
    declare("AffineChannel")
        .varying_gradient_operator(
            |op, _| {
                if op.is_learnable {
                    GradientPorts::new([OutGrad(0), In(0), In(1)], (0..3).map(InGrad))
                } else {
                    GradientPorts::new([OutGrad(0), In(1)], [InGrad(0)])
                }
            },
            |_| 3,
        )
        .example(|e| e.floats(&[2, 2, 3]).floats(&[3]).floats(&[3]).with("order", "NHWC").with("is_learnable", 1));
    ops.declare_as::<AffineChannel>("AffineChannelGradient", "The gradient of `AffineChannel`.")
        .inputs("dY, X?, scale")
        .outputs("dX, dscale?, dbias?")
        .updates(&[(0, 0)])
        .run(AffineChannel::run_backward)
        .device(|op, form| {
            ensure!(!op.is_learnable, "the forward form is differentiated");
            op.frozen_backward_on_device(form, 0, 1)
        })
        .shape_like(&[0, 2, 2]);

    // `AffineNd` is the video models' name for `AffineChannel`. Its gradient operator takes its inputs the other way
    // round.
    declare("AffineNd").gradient_operator(&[In(1), OutGrad(0)], &[InGrad(0)]);
    ops.declare_as::<AffineChannel>("AffineNdGradient", "The gradient of `AffineNd` by its input.")
        .inputs("scale, dY")
        .updates(&[(1, 0)])
        .run(|op, call| {
            let channels = op.order.channels(call.shape(1)?)?;
            let scale = per_channel(call, 0, channels.count())?;
            let (dy, dx) = source_and_target(call.transform(1, 0)?);
            scale_and_shift(channels, dy, scale, &Scratch::filled(channels.count(), 0.0), dx);
            Ok(())
        })
        .device(|op, form| op.frozen_backward_on_device(form, 1, 0))
        .shape_like(&[1]);
}
