//! The statistics that normalisations are built from.

use demitasse_kernels::Scratch;
use demitasse_runtime::Port::{In, InGrad, Out, OutGrad};
use demitasse_runtime::{Arguments, Call, Inference, Registry, Result};
use demitasse_tensor::{DType, Extents, Number};

use super::{computed, per_channel, scale_and_shift};
use crate::reduce::axes::{Reduce, Reducer, reduced};
use crate::support::axes::Order;
use crate::support::broadcast::Walk;
use crate::support::inputs::expect_count;

fn moments<T: Number>(op: &Reduce, call: &Call<'_>) -> Result<()> {
    let x = call.input::<T>(0)?;
    let full = call.dims(0)?;
    let axes = op.axes(full.len())?;
    let kept = reduced(full, &axes, true);
    let shape = reduced(full, &axes, op.keepdims);
    let mean = call.output::<T>(0, &shape)?;
    let mut squares = x.to_vec();
    Reducer::Mean.apply(&x, full, mean, &kept);
    Walk::new(full, [&kept]).runs(0..x.len(), |run, [within]| {
        let pairs = squares[run].iter_mut().zip(mean[within].iter().cycle());
        pairs.for_each(|(x, &mean)| *x = x.minus(mean).times(x.minus(mean)));
    });
    Reducer::Mean.apply(&squares, full, call.output(1, &shape)?, &kept);
    Ok(())
}

fn moments_backward<T: Number>(op: &Reduce, call: &Call<'_>) -> Result<()> {
    let full = call.dims(2)?;
    let kept = reduced(full, &op.axes(full.len())?, true);
    [0, 1, 3].into_iter().try_for_each(|input| expect_count(call, input, kept.volume().known().unwrap_or(0)))?;
    let [dmean, dvariance, x, mean] = [call.input::<T>(0)?, call.input(1)?, call.input(2)?, call.input(3)?];
    let dx = call.output::<T>(0, full)?;
    let count = (x.len() / mean.len().max(1)) as f64;
    Walk::new(full, [&kept]).runs(0..x.len(), |run, [within]| {
        for (at, group) in run.zip(within.cycle()) {
            let spread = 2.0 * x[at].minus(mean[group]).times(dvariance[group]).to_f64();
            dx[at] = T::from_f64((dmean[group].to_f64() + spread) / count);
        }
    });
    Ok(())
}

#[derive(Arguments)]
struct ChannelSums {
    #[default(Order::Nchw)]
    order: Order,
}

impl ChannelSums {
    /// The sum, or the mean, of each channel's values and of their squares.
    fn run(&self, call: &Call<'_>, averages: bool) -> Result<()> {
        let x = call.input::<f32>(0)?;
        let channels = self.order.channels(call.shape(0)?)?;
        let [sums, squares] = [call.output::<f32>(0, [channels.count()])?, call.output(1, [channels.count()])?];
        channels.gradient_sums(&x, &x, &Scratch::filled(channels.count(), 0.0), sums, squares);
        let divisor = if averages { channels.values_per_channel().max(1) as f32 } else { 1.0 };
        sums.iter_mut().chain(squares).for_each(|sum| *sum /= divisor);
        Ok(())
    }

    fn run_backward(&self, call: &Call<'_>) -> Result<()> {
        let x = call.input::<f32>(2)?;
        let channels = self.order.channels(call.shape(2)?)?;
        let dmean = per_channel(call, 0, channels.count())?;
        let dsquare = per_channel(call, 1, channels.count())?;
        let share = (channels.values_per_channel() as f32).recip();
        let [scale, shift] = [(dsquare, 2.0 * share), (dmean, share)]
            .map(|(values, factor)| computed(values.len(), |at| factor * values[at]));
        scale_and_shift(channels, Some(&x), &scale, &shift, call.output(0, x.shape)?);
        Ok(())
    }

    fn parameter_gradients(&self, call: &Call<'_>) -> Result<()> {
        let x = call.input::<f32>(0)?;
        let channels = self.order.channels(call.shape(0)?)?;
        let mean = per_channel(call, 1, channels.count())?;
        let scale = per_channel(call, 2, channels.count())?;
        call.expect_shape(3, x.shape)?;
        let [dscale, dbias] = [call.output::<f32>(0, [channels.count()])?, call.output(1, [channels.count()])?];
        channels.gradient_sums(&call.input(3)?, &x, mean, dbias, dscale);
        dscale.iter_mut().zip(scale).for_each(|(sum, scale)| *sum *= scale);
        Ok(())
    }

    fn infer(&self, facts: &mut Inference<'_>) -> Result<()> {
        let channels = self.order.split(facts.dims(0)?)?.1;
        (0..2).try_for_each(|output| facts.set(output, DType::F32, [channels]))
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<Reduce>("Moments", "The mean and the variance over `axes`, or over all.")
        .outputs("mean, variance")
        .run(|op, call| by_dtype!(call, 0, T => moments::<T>(op, call)))
        .shape(|op, facts| {
            let dims = reduced(facts.dims(0)?, &op.axes(facts.dims(0)?.len())?, op.keepdims);
            (0..2).try_for_each(|output| facts.set(output, facts.dtype(0)?, &dims))
        })
        .gradient_operator(&[OutGrad(0), OutGrad(1), In(0), Out(0)], &[InGrad(0)])
        .onnx(|op, form| {
            let axes = op.axes(form.dims(0)?.len())?;
            let centred = form.input(0).combine("Sub", Reducer::Mean.onnx(form, &axes, true));
            let variance = centred.combine("Mul", centred).apply("ReduceMean").with("keepdims", op.keepdims);
            form.set(0, Reducer::Mean.onnx(form, &axes, op.keepdims))?;
            form.set(1, if axes.is_empty() { variance } else { variance.with("axes", &axes[..]) })
        })
        .example(|e| e.floats(&[2, 3]))
        .example(|e| e.floats(&[2, 3, 2]).with("axes", [0, 2]).with("keepdims", false).gradient_from(1));
    ops.declare_as::<Reduce>("MomentsGradient", "The gradient of `Moments`.")
        .inputs("dmean, dvariance, X, mean")
        .run(|op, call| by_dtype!(call, 0, [f32, f64], T => moments_backward::<T>(op, call)))
        .shape_like(&[2]);

    let sums = |name, doc, averages: bool| {
        ops.declare_as::<ChannelSums>(name, doc)
            .outputs("of_values, of_squares")
            .run(move |op, call| op.run(call, averages))
            .shape(ChannelSums::infer)
            .onnx(move |op, form| {
                let x = form.input(0);
                let rank = form.dims(0)?.len();
                let axes: Vec<_> = [0].into_iter().chain(op.order.spatial_axes(rank)).map(|axis| axis as i64).collect();
                [x, x.combine("Mul", x)].into_iter().enumerate().try_for_each(|(output, terms)| {
                    let node = if averages {
                        terms.apply("ReduceMean").with("axes", axes.clone())
                    } else {
                        terms.combine("ReduceSum", form.integers(axes.clone()))
                    };
                    form.set(output, node.with("keepdims", 0))
                })
            })
            .example(|e| e.floats(&[2, 3, 2]))
            .example(|e| e.floats(&[2, 2, 2, 3]).with("order", "NHWC").gradient_from(1))
    };
    sums("ChannelStats", "The sum of each channel's values, and of their squares.", false).no_gradient();
    sums("BatchMoments", "The mean of each channel's values, and of their squares.", true)
        .gradient_operator(&[OutGrad(0), OutGrad(1), In(0)], &[InGrad(0)]);
    ops.declare_as::<ChannelSums>("BatchMomentsGradient", "The gradient of `BatchMoments`.")
        .inputs("dmean, dmean_square, X")
        .run(ChannelSums::run_backward)
        .shape_like(&[2]);

    ops.declare_as::<ChannelSums>("ChannelBackpropStats", "The gradients of a batch norm's scale and bias.")
        .inputs("X, mean, inverse_deviation, dY")
        .outputs("dscale, dbias")
        .run(ChannelSums::parameter_gradients)
        .shape(ChannelSums::infer)
        .no_gradient()
        .example(|e| e.floats(&[2, 3, 2]).floats(&[3]).floats(&[3]).floats(&[2, 3, 2]));

    ops.declare_as::<()>("NormalizePlanarYUV", "`(X - mean) / deviation` in each channel of NCHW images.")
        .inputs("X, mean, deviation")
        .run(|(), call| {
            let x = call.input::<f32>(0)?;
            let channels = Order::Nchw.channels(call.shape(0)?)?;
            let mean = per_channel(call, 1, channels.count())?;
            let deviation = per_channel(call, 2, channels.count())?;
            let scale = computed(mean.len(), |at| deviation[at].recip());
            scale_and_shift(
                channels,
                Some(&x),
                &scale,
                &computed(mean.len(), |at| -mean[at] * scale[at]),
                call.output(0, x.shape)?,
            );
            Ok(())
        })
        .shape_like(&[0])
        .onnx(|(), form| {
            let rank = form.dims(0)?.len();
            let [mean, deviation] = [1, 2].map(|input| Order::Nchw.per_channel(form.input(input), rank));
            form.set(0, form.input(0).combine("Sub", mean).combine("Div", deviation))
        })
        .example(|e| e.floats(&[2, 3, 2, 2]).floats(&[1, 3]).between(&[1, 3], 0.5, 2.0));
}
