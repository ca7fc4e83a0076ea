//! Batch normalisation.

use demitasse_kernels::{Channels, Scratch};
use demitasse_runtime::Port::{In, InGrad, Out, OutGrad};
use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Arguments, Call, Error, Gradient, Registry, Result, ensure};
use demitasse_tensor::{Dim, Extents};

use super::{computed, per_channel, scale_and_shift};
use crate::support::axes::Order;
use crate::support::ordering::maximum;
use crate::support::roles::DeclareRoles;
use crate::support::unary::source_and_target;

/// The arguments of `SpatialBN`.
#[derive(Arguments)]
#[allow(missing_docs)]
pub struct SpatialBN {
    /// Whether the running statistics are used, and not updated.
    #[default(false)]
    pub is_test: bool,
    #[default(1e-5)]
    pub epsilon: f32,
    #[default(Order::Nchw)]
    pub order: Order,
    #[default(0.9)]
    momentum: f32,
    /// The number of batches that share statistics. With more than one, the sums over all those batches come as two
    /// more inputs.
    #[default(1)]
    num_batches: usize,
}

impl SpatialBN {
    fn inverse_deviation(&self, variance: f32) -> f32 {
        (variance + self.epsilon).sqrt().recip()
    }

    fn check_sums(&self, call: &Call<'_>) -> Result<()> {
        let batches = self.num_batches;
        let found = call.input_count();
        ensure!(batches > 0, "num_batches is 0, but must be positive");
        ensure!(batches == 1 || found == 7, "it has {found} inputs, but needs 7 since num_batches is {batches}");
        Ok(())
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let found = call.output_count();
        let wanted = if self.is_test { 1 } else { 5 };
        ensure!(
            found == wanted,
            "it has {found} outputs, but needs {wanted} since is_test is {}",
            u8::from(self.is_test)
        );
        let channels = self.order.channels(call.shape(0)?)?;
        let count = channels.count();
        let scale = per_channel(call, 1, count)?;
        let bias = per_channel(call, 2, count)?;
        let (x, y) = source_and_target(call.transform(0, 0)?);
        let inverse;
        let (mean, inverse) = if self.is_test {
            let variance = per_channel(call, 4, count)?;
            inverse = computed(count, |c| self.inverse_deviation(variance[c]));
            (per_channel(call, 3, count)?, &inverse[..])
        } else {
            self.learn(call, channels, x.unwrap_or(y))?
        };
        let scale = computed(count, |c| scale[c] * inverse[c]);
        scale_and_shift(channels, x, &scale, &computed(count, |c| bias[c] - mean[c] * scale[c]), y);
        Ok(())
    }

    /// Updates the running statistics, and returns the batch's mean and inverse deviation.
    fn learn<'a>(&self, call: &Call<'a>, channels: Channels, x: &[f32]) -> Result<(&'a [f32], &'a [f32])> {
        self.check_sums(call)?;
        let count = channels.count();
        for input in [3, 4] {
            if call.dims(input)?.volume() != count && call.shape(input)? != [0] {
                call.expect_shape(input, [count])?;
            }
        }
        let sums = (self.num_batches > 1)
            .then(|| Ok::<_, Error>((per_channel(call, 5, count)?, per_channel(call, 6, count)?)));
        let running = |input: usize, output: usize| -> Result<&mut [f32]> {
            if call.shape(input)? != [0] {
                return call.update(input, output);
            }
            // A running statistic that is still empty starts from zeros.
            let zeros = call.output(output, [count])?;
            zeros.fill(0.0);
            Ok(zeros)
        };
        let sums = sums.transpose()?;
        let running_mean = running(3, 1)?;
        let running_variance = running(4, 2)?;
        let mean = call.output::<f32>(3, [count])?;
        let spread = call.output::<f32>(4, [count])?;
        let values = channels.values_per_channel() as f32 * self.num_batches as f32;
        if values == 0.0 {
            mean.fill(0.0);
            spread.fill(0.0);
            return Ok((mean, spread));
        }
        match sums {
            None => channels.moments(x, mean, spread),
            Some((sums, squares)) => (0..count).for_each(|c| {
                mean[c] = sums[c] / values;
                spread[c] = maximum(squares[c] / values - mean[c] * mean[c], 0.0);
            }),
        }
        let unbiased = values / (values - 1.0).max(1.0);
        for c in 0..count {
            running_mean[c] = self.momentum * running_mean[c] + (1.0 - self.momentum) * mean[c];
            running_variance[c] = self.momentum * running_variance[c] + (1.0 - self.momentum) * unbiased * spread[c];
            spread[c] = self.inverse_deviation(spread[c]);
        }
        Ok((mean, spread))
    }

    fn run_backward(&self, call: &Call<'_>) -> Result<()> {
        self.check_sums(call)?;
        let x = call.input::<f32>(0)?;
        let channels = self.order.channels(x.shape)?;
        let count = channels.count();
        let values = channels.values_per_channel().max(1) as f32;
        call.expect_shape(2, x.shape)?;
        let scale = per_channel(call, 1, count)?;
        let mean = per_channel(call, 3, count)?;
        let spread = per_channel(call, 4, count)?;
        let inverse = computed(count, |c| if self.is_test { self.inverse_deviation(spread[c]) } else { spread[c] });
        let (dy, dx) = source_and_target(call.transform(2, 0)?);
        let dscale = call.output::<f32>(1, call.shape(1)?)?;
        let dbias = call.output::<f32>(2, call.shape(1)?)?;
        // An empty batch has no part in the shared sums, and gets zeros from its own.
        if self.num_batches > 1 && !x.is_empty() {
            for (input, output) in [(5, &mut *dscale), (6, &mut *dbias)] {
                let sums = per_channel(call, input, count)?;
                output.iter_mut().zip(sums).for_each(|(output, sum)| *output = sum / self.num_batches as f32);
            }
        } else {
            channels.gradient_sums(dy.unwrap_or(dx), &x, mean, dbias, dscale);
            dscale.iter_mut().zip(&*inverse).for_each(|(dscale, inverse)| *dscale *= inverse);
        }

        let direct = computed(count, |c| scale[c] * inverse[c]);
        if self.is_test {
            // The statistics are constants here, so nothing flows through them.
            scale_and_shift(channels, dy, &direct, &Scratch::filled(count, 0.0), dx);
        } else {
            let through_variance = computed(count, |c| -direct[c] * inverse[c] * dscale[c] / values);
            let through_mean = computed(count, |c| -direct[c] * dbias[c] / values);
            channels.blend(dy, &x, [&direct, mean, &through_variance, &through_mean], dx);
        }
        Ok(())
    }

    fn on_device(&self, form: &Form<'_>) -> Result<()> {
        if self.is_test {
            return self.onnx(form);
        }
        let (rank, inputs) = self.device_inputs(form, &[0])?;
        let node = form.node("BatchNormTraining", inputs).with("momentum", self.momentum).with("epsilon", self.epsilon);
        self.set_device_outputs(form, rank, node.outputs(5))
    }

    fn backward_on_device(&self, form: &Form<'_>) -> Result<()> {
        let (rank, inputs) = self.device_inputs(form, &[0, 2])?;
        let node = form.node("BatchNormGradient", inputs).with("training", !self.is_test).with("epsilon", self.epsilon);
        self.set_device_outputs(form, rank, node.outputs(3))
    }

    /// The rank, and the inputs with the channels of the `images` among them first.
    fn device_inputs<'f, 'a>(&self, form: &'f Form<'a>, images: &[usize]) -> Result<(usize, Vec<Wire<'f, 'a>>)> {
        let dims = form.dims(0)?;
        let mut inputs = form.inputs();
        let values = form.size(dims.volume())? / form.size(self.order.split(dims)?.1)?.max(1);
        ensure!(self.num_batches == 1 && values != 1, "a device needs one batch, with several values for each channel");
        images.iter().for_each(|&image| inputs[image] = self.order.to_onnx(inputs[image], dims.len()));
        inputs.truncate(5);
        Ok((dims.len(), inputs))
    }

    fn set_device_outputs<'a>(&self, form: &Form<'a>, rank: usize, mut outputs: Vec<Wire<'_, 'a>>) -> Result<()> {
        outputs[0] = self.order.restore(outputs[0], rank);
        outputs.into_iter().enumerate().try_for_each(|(output, wire)| form.set(output, wire))
    }

    fn onnx(&self, form: &Form<'_>) -> Result<()> {
        if !self.is_test {
            return Err(Error::unsupported("it is in training mode, and so has state").help("set is_test=1 for export"));
        }
        let rank = form.dims(0)?.len();
        let mut inputs = form.inputs();
        inputs[0] = self.order.to_onnx(inputs[0], rank);
        let y = form.node("BatchNormalization", inputs.into_iter().take(5)).with("epsilon", self.epsilon);
        form.set(0, self.order.restore(y, rank))
    }
}

fn differentiate(gradient: &mut Gradient<'_>) -> Result<()> {
    let op: SpatialBN = gradient.arguments()?;
    let mut inputs = vec![In(0), In(1), OutGrad(0)];
    inputs.extend(if op.is_test { [In(3), In(4)] } else { [Out(3), Out(4)] });
    if !op.is_test && op.num_batches > 1 {
        inputs.extend([InGrad(1), InGrad(2)]);
    }
    gradient.add("SpatialBNGradient", &inputs, &[InGrad(0), InGrad(1), InGrad(2)]).map(drop)
}

pub(super) fn register(ops: &Registry) {
    let example = |e: demitasse_runtime::Example, shape: &[usize]| {
        e.floats(shape).floats(&[3]).floats(&[3]).floats(&[3]).between(&[3], 0.5, 2.0)
    };
    ops.declare::<SpatialBN>("Normalises each channel by the batch's statistics, or by the running ones if `is_test`.")
        .inputs("X, scale, bias, mean, variance, sums?, sums_of_squares?")
        .outputs("Y, mean?, variance?, batch_mean?, batch_inverse_deviation?")
        .updates(&[(0, 0), (3, 1), (4, 2)])
        .weights(&[1, 2, 3, 4])
        .auxiliary_outputs()
        .keeps_channels()
        .run(SpatialBN::run)
        .shape(|op, facts| {
            [(0, 0), (1, 3), (2, 4)].into_iter().try_for_each(|(output, input)| facts.set_like(output, input))?;
            // Float16 images have float32 weights and statistics.
            let dtype = facts.dtype(1)?;
            let channels = op.order.split(facts.dims(0)?)?.1;
            for (output, input) in [(1, 3), (2, 4)] {
                if facts.dims(input).is_ok_and(|dims| matches!(dims, [size] if *size == 0)) {
                    facts.set(output, dtype, [channels])?;
                }
            }
            (3..5).try_for_each(|output| facts.set(output, dtype, [channels]))
        })
        .flops(|_, facts| Ok(Dim::from(4) * facts.dims(0)?.volume()))
        .gradient(differentiate)
        .onnx(SpatialBN::onnx)
        .device(SpatialBN::on_device)
        .example(move |e| example(e, &[2, 3, 2, 2]).with("is_test", 1))
        .example(move |e| example(e, &[2, 2, 3]).with("is_test", 1).with("order", "NHWC").with("epsilon", 0.1f32))
        .example(move |e| example(e, &[2, 3, 2, 2]).with("is_test", 0).outputs(5))
        .example(move |e| example(e, &[2, 3, 3]).with("is_test", 0).with("order", "NHWC").outputs(5));
    ops.declare_as::<SpatialBN>("SpatialBNGradient", "The gradient of `SpatialBN`.")
        .inputs("X, scale, dY, mean, inverse_deviation, dscale_sums?, dbias_sums?")
        .outputs("dX, dscale, dbias")
        .updates(&[(2, 0)])
        .run(SpatialBN::run_backward)
        .device(SpatialBN::backward_on_device)
        .shape_like(&[0, 1, 1]);
}
