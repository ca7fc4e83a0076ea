//! What follows a quantised layer joins it: scales, a bias, an activation, a sum, and the rounding to bytes.

use demitasse_ir::{Graph, Node, NodeId, Patch, ValueId};
use demitasse_kernels::int8::Rounding;
use demitasse_kernels::math::Curve;
use demitasse_ops::Order;
use demitasse_ops::compose::Val;
use demitasse_ops::quantized::{AddBytes, LookUpBytes, QuantizedLayer, Step};
use demitasse_ops::roles::{Activation, Image, Operands, Roles};
use demitasse_proto::OperatorDef;
use demitasse_tensor::{DType, Tensor};

use super::channels::{TO_FIRST, TO_LAST, moved_from};
use super::{
    constant, dequantized, have_same_shape, inputs_of, may_have_same_shape, output, quantized, rank, written_by,
};

const X_SCALE: usize = 1;
const SCALES: usize = 4;
const BIAS: usize = 5;

/// A layer whose result has one reader.
pub(super) struct Layer<'g> {
    pub node: &'g Node,
    pub arguments: &'g QuantizedLayer,
    /// Whether that reader gets it with the channels first.
    is_moved: bool,
}

impl<'g> Layer<'g> {
    pub fn behind(graph: &'g Graph, value: ValueId) -> Option<Self> {
        let moved = moved_from(graph, value);
        let (node, arguments) = written_by(graph, moved.unwrap_or(value))?;
        let is_private = moved.into_iter().chain([value]).all(|value| graph.reader_count(value) == 1);
        is_private.then_some(Self { node, arguments, is_moved: moved.is_some() })
    }

    /// The layer with these arguments in the place of those of the same names.
    fn with(&self, changes: OperatorDef) -> OperatorDef {
        let mut definition = self.node.operator.definition().clone();
        definition.arg.retain(|argument| changes.argument(argument.name()).is_none());
        definition.arg.extend(changes.arg);
        definition
    }

    /// Puts the layer, with other arguments, in the place of its reader. `edit` gets its inputs and then `more`.
    fn replace(
        &self,
        graph: &Graph,
        changes: OperatorDef,
        more: &[ValueId],
        edit: impl for<'b> FnOnce(&mut Vec<Val<'b>>),
    ) -> Option<Patch> {
        Patch::replace_from(graph, &[&self.node.inputs, more].concat(), |inputs| {
            let mut inputs = inputs.to_vec();
            edit(&mut inputs);
            let result = inputs[0].builder.emit(self.with(changes), &inputs);
            if self.is_moved { result.apply(TO_FIRST) } else { result }
        })
    }

    /// The values of a float32 constant that has one for each channel of `result`, or one for all.
    fn per_channel(&self, graph: &Graph, value: ValueId, result: ValueId) -> Option<Vec<f32>> {
        let later_axes = if self.is_moved { self.arguments.spatial_rank() } else { 0 };
        per_channel(constant(graph, value)?, rank(graph, result)?, later_axes, self.arguments.filter[0])
    }
}

/// A value for each channel, from a constant that broadcasts along all the other axes of a tensor of this rank.
pub(super) fn per_channel(constant: &Tensor, rank: usize, later_axes: usize, channels: usize) -> Option<Vec<f32>> {
    let values = constant.as_slice::<f32>().ok().filter(|_| constant.rank() <= rank)?;
    match values {
        &[value] => Some(vec![value; channels]),
        _ if values.len() == channels && constant.shape().iter().rev().nth(later_axes) == Some(&channels) => {
            Some(values.into())
        }
        _ => None,
    }
}

/// Both orders of the two inputs of an operator of this type.
pub(super) fn operands(graph: &Graph, value: ValueId, kind: &str) -> impl Iterator<Item = (ValueId, ValueId)> + use<> {
    let pair = inputs_of(graph, value, kind).and_then(|inputs| <[ValueId; 2]>::try_from(inputs).ok());
    pair.into_iter().flat_map(|[a, b]| [(a, b), (b, a)])
}

fn changes() -> OperatorDef {
    OperatorDef::default()
}

/// `float(sums) * (input scale * weight scales)`, which is how dynamic quantisation is spelled.
pub(super) fn scales(graph: &Graph, node: NodeId) -> Option<Patch> {
    operands(graph, output(graph, node)?, "Mul").find_map(|(floats, factor)| {
        let cast = graph.writer(floats).filter(|cast| cast.operator.converts() && graph.reader_count(floats) == 1)?;
        let layer = Layer::behind(graph, cast.inputs[0]).filter(|layer| layer.arguments.gives_sums)?;
        let is_scalar = |value: ValueId| {
            let fact = &graph.facts[value];
            fact.dtype == Some(DType::F32) && fact.bytes() == Some(4) && rank(graph, value) <= rank(graph, floats)
        };
        let split = |(scalar, scales)| {
            Some((Some(scalar), layer.per_channel(graph, scales, floats)?)).filter(|_| is_scalar(scalar))
        };
        let (scalar, scales) = match layer.per_channel(graph, factor, floats) {
            Some(scales) => (None, scales),
            None => operands(graph, factor, "Mul")
                .find_map(split)
                .or(is_scalar(factor).then(|| (Some(factor), vec![1.0])))?,
        };
        layer.replace(graph, changes().with("gives_sums", false), scalar.as_slice(), |inputs| {
            inputs[SCALES] = inputs[0].builder.constant(Tensor::vector(&scales));
            if scalar.is_some() {
                inputs.swap_remove(X_SCALE);
            }
        })
    })
}

pub(super) fn bias(graph: &Graph, node: NodeId) -> Option<Patch> {
    operands(graph, output(graph, node)?, "Add").find_map(|(product, bias)| {
        let layer = Layer::behind(graph, product).filter(|layer| layer.arguments.is_linear())?;
        let mut bias = layer.per_channel(graph, bias, product)?;
        let earlier = constant(graph, layer.node.inputs[BIAS])?.as_slice::<f32>().ok()?;
        bias.iter_mut().zip(earlier).for_each(|(bias, earlier)| *bias += earlier);
        layer.replace(graph, changes(), &[], |inputs| inputs[BIAS] = inputs[0].builder.constant(Tensor::vector(&bias)))
    })
}

/// What a node does, if it is an activation that is the same for all channels.
fn activation_of(graph: &Graph, node: &Node) -> Option<Activation> {
    let inputs = node.input_facts(&graph.facts);
    let outputs = node.output_facts(&graph.facts);
    let image = Image {
        operands: Operands { inputs: &inputs, outputs: &outputs },
        position: 0,
        order: Order::Nhwc,
        shape: &[1, 1],
    };
    let epilogue = node.operator.epilogue(&image).filter(|_| inputs.len() == 1 && node.blob_names.is_none())?;
    (epilogue.scale.is_none() && epilogue.shift.is_none()).then_some(epilogue.activation)
}

/// The floats that a node quantises, from before any clamps, and the rounding that includes those.
pub(super) fn quantized_and_clamped(graph: &Graph, node: NodeId) -> Option<(ValueId, Rounding)> {
    let (mut value, mut rounding) = quantized(graph, node)?;
    while let Some(writer) = graph.writer(value).filter(|_| graph.reader_count(value) == 1)
        && let Some(Activation::Clamp { min, max }) = activation_of(graph, writer)
        && min <= max
    {
        value = writer.inputs[0];
        rounding = rounding.clamped(min, max);
    }
    Some((value, rounding))
}

/// The rounding to bytes, perhaps after a sum with dequantised bytes.
pub(super) fn rounding(graph: &Graph, node: NodeId) -> Option<Patch> {
    let (value, rounding) = quantized_and_clamped(graph, node)?;
    let rounded = || changes().with("rounding", Step(rounding));
    let linear = |value| Layer::behind(graph, value).filter(|layer| layer.arguments.is_linear());
    if let Some(layer) = linear(value) {
        return layer.replace(graph, rounded(), &[], |_| {});
    }
    operands(graph, value, "Add").find_map(|(product, other)| {
        let layer =
            linear(product).filter(|_| graph.reader_count(value) == 1 && have_same_shape(graph, product, other))?;
        let (bytes, addend) = dequantized(graph, other)?;
        layer.replace(graph, rounded().with("addend", Step(addend)), &[bytes], |inputs| {
            if layer.is_moved {
                inputs[BIAS + 1] = inputs[BIAS + 1].apply(TO_LAST);
            }
        })
    })
}

/// A table that only clamps a layer's bytes, as a ReLU between like quantisations does.
pub(super) fn clamp_bytes(graph: &Graph, node: NodeId) -> Option<Patch> {
    let (found, _) = written_by::<LookUpBytes>(graph, output(graph, node)?)?;
    let layer = Layer::behind(graph, found.inputs[0])?;
    let Step(rounding) = layer.arguments.rounding?;
    let table = constant(graph, found.inputs[1])?.as_slice::<u8>().ok()?;
    let (min, max) = (table[0], table[255]);
    if min > max || (0..=u8::MAX).any(|byte| table[usize::from(byte)] != byte.clamp(min, max)) {
        return None;
    }
    let [min, max] = [rounding.min, rounding.max].map(|bound| bound.clamp(min, max));
    layer.replace(graph, changes().with("rounding", Step(Rounding { min, max, ..rounding })), &[], |_| {})
}

/// A sum of a layer's bytes and others.
pub(super) fn residual(graph: &Graph, node: NodeId) -> Option<Patch> {
    let (found, sum) = written_by::<AddBytes>(graph, output(graph, node)?)?;
    let [a, b] = [(found.inputs[0], sum.a), (found.inputs[1], sum.b)];
    // The later of two layers has its own input in the cache still.
    let orders = if a.0 > b.0 { [(a, b), (b, a)] } else { [(b, a), (a, b)] };
    orders.into_iter().find_map(|((own, Step(read_as)), (other, addend))| {
        let layer = Layer::behind(graph, own).filter(|layer| !layer.is_moved && layer.arguments.addend.is_none())?;
        let Step(first) = layer.arguments.rounding?;
        if (first.scale, first.zero_point) != (read_as.scale, read_as.zero_point) || !have_same_shape(graph, own, other)
        {
            return None;
        }
        let changes =
            changes().with("first_rounding", Step(first)).with("addend", addend).with("rounding", sum.rounding);
        layer.replace(graph, changes, &[other], |_| {})
    })
}

/// A sum of a matrix product's floats and others that may have the same shape.
pub(super) fn float_residual(graph: &Graph, node: NodeId) -> Option<Patch> {
    operands(graph, output(graph, node)?, "Add").find_map(|(product, other)| {
        let layer = Layer::behind(graph, product).filter(|layer| layer.arguments.is_linear() && !layer.is_moved)?;
        if graph.facts[other].dtype != Some(DType::F32) || !may_have_same_shape(graph, product, other) {
            return None;
        }
        layer.replace(graph, changes().with("adds_floats", true), &[other], |_| {})
    })
}

/// An activation of float results.
pub(super) fn activation(graph: &Graph, node: NodeId) -> Option<Patch> {
    let layer = Layer::behind(graph, *graph[node].inputs.first()?).filter(|layer| layer.arguments.is_linear())?;
    let changes = match activation_of(graph, &graph[node])? {
        Activation::Clamp { min, max } => changes().with("min", min).with("max", max),
        Activation::Curve(Curve::Gelu) => changes().with("curve", "gelu"),
        Activation::Curve(Curve::Swish) => changes().with("curve", "swish"),
        _ => return None,
    };
    layer.replace(graph, changes, &[], |_| {})
}
