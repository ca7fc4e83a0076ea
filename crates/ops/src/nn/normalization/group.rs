//! Normalisation within each image: by groups of channels, or by single ones.

use std::ops::Range;

use demitasse_kernels::{Channels, Scratch};
use demitasse_runtime::Port::{In, InGrad, Out, OutGrad};
use demitasse_runtime::onnx::Form;
use demitasse_runtime::{Arguments, Call, GradientPorts, Inference, Registry, Result, ensure};
use demitasse_tensor::{Dim, Extents};

use super::{computed, per_channel, scale_and_shift};
use crate::support::axes::Order;
use crate::support::roles::DeclareRoles;
use crate::support::unary::source_and_target;

#[derive(Arguments)]
struct InstanceNorm {
    #[default(1e-5)]
    epsilon: f32,
    #[default(Order::Nchw)]
    order: Order,
}

#[derive(Arguments)]
struct GroupNorm {
    #[flatten]
    common: InstanceNorm,
    #[default(32)]
    group: usize,
}

/// A batch whose channels fall into groups. A *plane* is a channel of an image, and they are numbered through the
/// batch, as are the groups.
struct Groups {
    order: Order,
    epsilon: f32,
    batch: usize,
    channels: usize,
    pixels: usize,
    groups: usize,
}

impl Groups {
    /// Without `groups`, each channel is a group of its own.
    fn new(op: &InstanceNorm, groups: Option<usize>, shape: &[usize]) -> Result<Self> {
        let (batch, channels, spatial) = op.order.split(shape)?;
        let groups = groups.unwrap_or(channels);
        let divides = channels > 0 && groups > 0 && channels.is_multiple_of(groups);
        ensure!(divides, "the {channels} channels of {shape:?} cannot be cut into {groups} groups");
        Ok(Self { order: op.order, epsilon: op.epsilon, batch, channels, pixels: spatial.iter().product(), groups })
    }

    fn planes(&self) -> usize {
        self.batch * self.channels
    }

    fn size(&self) -> usize {
        self.channels / self.groups
    }

    fn members(&self, group: usize) -> Range<usize> {
        group * self.size()..(group + 1) * self.size()
    }

    /// Pieces that the per-channel kernels can take, each with its values and its planes.
    fn pieces(&self) -> impl Iterator<Item = (Channels, Range<usize>, Range<usize>)> {
        let (count, planes) = if self.order == Order::Nchw { (1, self.planes()) } else { (self.batch, self.channels) };
        let piece = Channels::new(1, planes, self.pixels, self.order.into());
        let values = planes * self.pixels;
        (0..count).map(move |index| (piece, index * values..(index + 1) * values, index * planes..(index + 1) * planes))
    }

    /// The mean and the inverse deviation of each group.
    fn statistics(&self, x: &[f32]) -> (Scratch, Scratch) {
        let mut means = Scratch::new(self.planes());
        let mut variances = Scratch::new(self.planes());
        for (piece, values, planes) in self.pieces() {
            piece.moments(&x[values], &mut means[planes.clone()], &mut variances[planes]);
        }
        let count = self.batch * self.groups;
        let size = self.size() as f32;
        let mean = computed(count, |group| means[self.members(group)].iter().sum::<f32>() / size);
        let inverse = computed(count, |group| {
            let spread = self.members(group).map(|plane| variances[plane] + (means[plane] - mean[group]).powi(2));
            (spread.sum::<f32>() / size + self.epsilon).sqrt().recip()
        });
        (mean, inverse)
    }

    fn forward(&self, call: &Call<'_>) -> Result<()> {
        let scale = per_channel(call, 1, self.channels)?;
        let bias = per_channel(call, 2, self.channels)?;
        let (x, y) = source_and_target(call.transform(0, 0)?);
        let (mean, inverse) = self.statistics(x.unwrap_or(y));
        let scale = computed(self.planes(), |plane| scale[plane % self.channels] * inverse[plane / self.size()]);
        let shift =
            computed(self.planes(), |plane| bias[plane % self.channels] - mean[plane / self.size()] * scale[plane]);
        for (piece, values, planes) in self.pieces() {
            scale_and_shift(
                piece,
                x.map(|x| &x[values.clone()]),
                &scale[planes.clone()],
                &shift[planes],
                &mut y[values],
            );
        }
        for (output, values) in [(1, &mean), (2, &inverse)] {
            if let Some(output) = call.optional_output(output, [self.batch, self.groups])? {
                output.copy_from_slice(values);
            }
        }
        Ok(())
    }

    /// Computes the gradients. The arguments are positions of inputs. The statistics are computed again if the inputs
    /// end before them.
    fn backward(&self, call: &Call<'_>, x: usize, scale: usize, dy: usize) -> Result<()> {
        call.expect_shape(dy, call.shape(x)?)?;
        let dscale = call.output::<f32>(1, call.shape(scale)?)?;
        let dbias = call.output::<f32>(2, call.shape(scale)?)?;
        let x = call.input::<f32>(x)?;
        let scale = per_channel(call, scale, self.channels)?;
        let dy = call.input::<f32>(dy)?;
        let count = self.batch * self.groups;
        let size = self.size();
        let again = (call.input_count() < 6).then(|| self.statistics(&x));
        let (mean, inverse) = match &again {
            Some((mean, inverse)) => (&mean[..], &inverse[..]),
            None => (per_channel(call, 4, count)?, per_channel(call, 5, count)?),
        };

        let center = computed(self.planes(), |plane| mean[plane / size]);
        let mut sums = Scratch::new(self.planes());
        let mut products = Scratch::new(self.planes());
        for (piece, values, planes) in self.pieces() {
            let sums = &mut sums[planes.clone()];
            let products = &mut products[planes.clone()];
            piece.gradient_sums(&dy[values.clone()], &x[values], &center[planes], sums, products);
        }
        for channel in 0..self.channels {
            let planes = (channel..self.planes()).step_by(self.channels);
            dscale[channel] = planes.clone().map(|plane| products[plane] * inverse[plane / size]).sum();
            dbias[channel] = planes.map(|plane| sums[plane]).sum();
        }

        let direct = computed(self.planes(), |plane| scale[plane % self.channels] * inverse[plane / size]);
        let share = |sums: &[f32]| {
            let total = |group| self.members(group).map(|plane| sums[plane] * direct[plane]).sum::<f32>();
            computed(count, |group| -total(group) / (size * self.pixels) as f32)
        };
        let (by_variance, by_mean) = (share(&products), share(&sums));
        let through_variance =
            computed(self.planes(), |plane| by_variance[plane / size] * inverse[plane / size].powi(2));
        let through_mean = computed(self.planes(), |plane| by_mean[plane / size]);
        let dx = call.output::<f32>(0, x.shape)?;
        for (piece, values, planes) in self.pieces() {
            let factors = [&direct, &center, &through_variance, &through_mean].map(|factors| &factors[planes.clone()]);
            piece.blend(Some(&dy[values.clone()]), &x[values.clone()], factors, &mut dx[values]);
        }
        Ok(())
    }
}

fn shape(op: &InstanceNorm, groups: Option<usize>, facts: &mut Inference<'_>) -> Result<()> {
    facts.set_like(0, 0)?;
    let dtype = facts.dtype(0)?;
    let (batch, channels, _) = op.order.split(facts.dims(0)?)?;
    (1..3).try_for_each(|output| facts.set(output, dtype, [batch, groups.map_or(channels, Dim::from)]))
}

fn onnx(op: &InstanceNorm, groups: Option<usize>, form: &Form<'_>) -> Result<()> {
    let rank = form.dims(0)?.len();
    let x = op.order.to_onnx(form.input(0), rank);
    let grouped = || match groups {
        Some(groups) => x.reshape([0, groups as i64, -1]),
        None if rank == 2 => x.reshape([0, 0, 1]),
        None => x.reshape([0, 0, -1]),
    };
    let layer = |kind: &str| form.node(kind, [x, form.input(1), form.input(2)]).with("epsilon", op.epsilon);
    let native = match groups {
        None if rank > 2 => Some(layer("InstanceNormalization")),
        Some(groups) if form.opset() >= 21 => Some(layer("GroupNormalization").with("num_groups", groups)),
        _ => None,
    };
    if let Some(y) = native {
        form.set(0, op.order.restore(y, rank))?;
        if form.output_count() == 1 {
            return Ok(());
        }
    }
    let grouped = grouped();
    let mean = grouped.apply("ReduceMean").with("axes", vec![2_i64]);
    let centered = grouped.combine("Sub", mean);
    let variance = centered.combine("Mul", centered).apply("ReduceMean").with("axes", vec![2_i64]);
    let inverse = variance.combine("Add", form.scalar(op.epsilon)?).apply("Sqrt").apply("Reciprocal");
    if native.is_none() {
        let [scale, bias] = [1, 2].map(|input| Order::Nchw.per_channel(form.input(input), rank));
        let y =
            centered.combine("Mul", inverse).reshape_to(x.apply("Shape")).combine("Mul", scale).combine("Add", bias);
        form.set(0, op.order.restore(y, rank))?;
    }
    form.set(1, mean.reshape([0, 0]))?;
    form.set(2, inverse.reshape([0, 0]))
}

impl GroupNorm {
    fn on_device(&self, form: &Form<'_>) -> Result<()> {
        let order = self.common.order;
        let rank = form.dims(0)?.len();
        let node = form.node("FusedGroupNorm", [order.to_onnx(form.input(0), rank), form.input(1), form.input(2)]);
        let results = node.with("groups", self.group).with("eps", self.common.epsilon).outputs(3);
        form.set(0, order.restore(results[0], rank))?;
        (1..3).try_for_each(|output| form.set(output, results[output]))
    }

    fn backward_on_device(&self, form: &Form<'_>) -> Result<()> {
        let order = self.common.order;
        let rank = form.dims(1)?.len();
        let [dy, x] = [0, 1].map(|input| order.to_onnx(form.input(input), rank));
        let node = form.node("GroupNormGradient", [dy, x, form.input(2), form.input(4), form.input(5)]);
        let results = node.with("groups", self.group).outputs(3);
        form.set(0, order.restore(results[0], rank))?;
        (1..3).try_for_each(|output| form.set(output, results[output]))
    }
}

pub(super) fn register(ops: &Registry) {
    const GRADIENTS: &[demitasse_runtime::Port<'_>] = &[InGrad(0), InGrad(1), InGrad(2)];
    let with_saved = |statistics: usize| {
        let inputs = [In(0), In(1), In(2), OutGrad(0)].into_iter().chain((1..=statistics).map(Out));
        GradientPorts::new(inputs, GRADIENTS.iter().copied())
    };
    ops.declare::<InstanceNorm>("Normalises each channel of each image, then scales and shifts it.")
        .inputs("X, scale, bias")
        .weights(&[1, 2])
        .outputs("Y, mean?, inverse_deviation?")
        .updates(&[(0, 0)])
        .run(|op, call| Groups::new(op, None, call.shape(0)?)?.forward(call))
        .shape(|op, facts| shape(op, None, facts))
        .flops(|_, facts| Ok(Dim::from(6) * facts.dims(0)?.volume()))
        .gradient(move |gradient| {
            let GradientPorts { inputs, outputs } = with_saved(gradient.output_count() - 1);
            gradient.add("InstanceNormGradient", &inputs, &outputs).map(drop)
        })
        .gradient_ports(move |gradient| Some(with_saved(gradient.input.len().checked_sub(4)?)))
        .onnx(|op, form| onnx(op, None, form))
        .example(|e| e.floats(&[2, 2, 2, 3]).floats(&[2]).floats(&[2]))
        .example(|e| e.floats(&[2, 5, 3]).floats(&[3]).floats(&[3]).with("order", "NHWC").outputs(3));
    ops.declare_as::<InstanceNorm>("InstanceNormGradient", "The gradient of `InstanceNorm`.")
        .inputs("X, scale, bias, dY, mean?, inverse_deviation?")
        .outputs("dX, dscale, dbias")
        .run(|op, call| Groups::new(op, None, call.shape(0)?)?.backward(call, 0, 1, 3))
        .shape_like(&[0, 1, 1]);

    ops.declare::<GroupNorm>("Normalises each group of channels of each image, then scales and shifts each channel.")
        .inputs("X, scale, bias")
        .weights(&[1, 2])
        .outputs("Y, mean?, inverse_deviation?")
        .updates(&[(0, 0)])
        .run(|op, call| Groups::new(&op.common, Some(op.group), call.shape(0)?)?.forward(call))
        .shape(|op, facts| shape(&op.common, Some(op.group), facts))
        .flops(|_, facts| Ok(Dim::from(6) * facts.dims(0)?.volume()))
        .gradient_operator(&[OutGrad(0), In(0), In(1), In(2), Out(1), Out(2)], GRADIENTS)
        .onnx(|op, form| onnx(&op.common, Some(op.group), form))
        .device(GroupNorm::on_device)
        .example(|e| e.floats(&[2, 4, 1, 3]).floats(&[4]).floats(&[4]).with("group", 2).outputs(3))
        .example(|e| e.floats(&[2, 2, 6]).floats(&[6]).floats(&[6]).with("group", 3).with("order", "NHWC").outputs(3));
    ops.declare_as::<GroupNorm>("GroupNormGradient", "The gradient of `GroupNorm`.")
        .inputs("dY, X, scale, bias, mean, inverse_deviation")
        .outputs("dX, dscale, dbias")
        .run(|op, call| Groups::new(&op.common, Some(op.group), call.shape(1)?)?.backward(call, 1, 2, 0))
        .device(GroupNorm::backward_on_device)
        .shape_like(&[1, 2, 2]);
}
