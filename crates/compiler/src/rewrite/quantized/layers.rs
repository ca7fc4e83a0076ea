//! A convolution or a matrix product of bytes and constant weights becomes a quantised layer, whose weights are packed.

use demitasse_ir::{Graph, Node, NodeId, Patch, ValueId};
use demitasse_kernels::int8::Order;
use demitasse_ops::compose::op;
use demitasse_ops::quantized::{ConvInteger, DequantizeLinear, DequantizeWeights, MatMulInteger, QuantizedLayer};
use demitasse_ops::{BatchMatMul, Conv, Transpose};
use demitasse_proto::OperatorDef;
use demitasse_runtime::Arguments;
use demitasse_tensor::{DType, Tensor};

use super::channels::with_channels_last;
use super::{constant, output, rank, written_by};

/// Dequantised weights, as a product reads them.
pub(super) struct Factor<'g> {
    pub node: &'g Node,
    pub granularity: &'g DequantizeWeights,
    /// Whether the file holds `[columns, depth]`.
    pub is_transposed: bool,
}

/// The left side of a matrix product whose right side is quantised weights, and those.
pub(super) fn matrix_product(graph: &Graph, node: NodeId) -> Option<(ValueId, Factor<'_>)> {
    let (product, arguments) = written_by::<BatchMatMul>(graph, output(graph, node)?)?;
    let &[x, right] = product.inputs.as_slice() else { return None };
    if arguments.trans_a || arguments.trans_b || !arguments.broadcast || rank(graph, right)? != 2 || rank(graph, x)? < 2
    {
        return None;
    }
    let (weights, is_transposed) = match written_by::<Transpose>(graph, right) {
        Some((node, axes)) => (node.inputs[0], axes.permutation(2).ok()?[0] == 1),
        None => (right, false),
    };
    let (node, granularity) = written_by::<DequantizeWeights>(graph, weights)?;
    Some((x, Factor { node, granularity, is_transposed }))
}

/// All that a new layer is made of.
struct Parts {
    /// The operator, which is still to get its filter.
    definition: OperatorDef,
    x: ValueId,
    /// It is 1 if there is none.
    x_scale: Option<ValueId>,
    x_zero_point: ValueId,
    weights: ValueId,
    order: Order,
    zero_points: Vec<i32>,
    scales: Tensor,
    bias: Tensor,
}

impl Parts {
    fn patch(self, graph: &Graph) -> Option<Patch> {
        let weights =
            constant(graph, self.weights).filter(|weights| matches!(weights.dtype(), DType::U8 | DType::I8))?;
        let mut filter = weights.shape().to_vec();
        if self.order == Order::OutputsLast {
            filter.reverse();
        }
        let definition = self.definition.with("filter", &filter[..]);
        let layer = QuantizedLayer::parse(&definition).ok()?;
        let layout = layer.layout().ok()?;
        let fits =
            [self.zero_points.len(), self.scales.len()].iter().all(|count| [1, layout.outputs()].contains(count))
                && (self.bias.is_empty() || self.bias.shape() == [layout.outputs()])
                && graph.facts[self.x_zero_point].bytes() == Some(1)
                && graph.facts[self.x].dtype == Some(DType::U8);
        if !fits {
            return None;
        }
        let packed = layer.pack(weights, self.order, &self.zero_points).ok()?;
        let is_deep = layout.depth() * 255 * 255 >= 1 << 31;
        if is_deep
            && !layer.gives_sums
            && layout.magnitudes(packed.as_slice().ok()?).iter().any(|sum| sum * 255 >= 1 << 31)
        {
            return None;
        }

        let inputs = Vec::from_iter([self.x, self.x_zero_point].into_iter().chain(self.x_scale));
        let patch = Patch::replace_from(graph, &inputs, |inputs| {
            let builder = inputs[0].builder;
            let scale = inputs.get(2).copied().unwrap_or_else(|| builder.constant(Tensor::scalar(1f32)));
            let [packed, scales, bias] =
                [packed.clone(), self.scales, self.bias].map(|tensor| builder.constant(tensor));
            let apply = |x| builder.emit(definition, &[x, scale, inputs[1], packed, scales, bias]);
            if layer.spatial_rank() > 0 { with_channels_last(inputs[0], apply) } else { apply(inputs[0]) }
        })?;
        let (dtype, shape, order) = (weights.dtype(), weights.shape().to_vec(), self.order);
        Some(patch.packing(self.weights, move || {
            let mut weights = Tensor::zeros(dtype, &shape)?;
            layout.unpack(packed.as_slice()?, dtype == DType::I8, order, weights.as_mut_bytes()?);
            Ok(weights)
        }))
    }
}

fn integers(graph: &Graph, value: ValueId) -> Option<Vec<i32>> {
    constant(graph, value)?.cast(DType::I32).ok()?.to_vec().ok()
}

fn with_arguments_of(node: &Node) -> OperatorDef {
    OperatorDef { arg: node.operator.definition().arg.clone(), ..op(QuantizedLayer::KIND) }
}

/// A float product of dequantised operands.
pub(super) fn from_floats(graph: &Graph, node: NodeId) -> Option<Patch> {
    let mut bias = Tensor::vector::<f32>(&[]);
    let (x, factor, order, definition) = match written_by::<Conv>(graph, output(graph, node)?) {
        Some((conv, arguments))
            if conv.kind() == Conv::NAME && arguments.window.order == demitasse_ops::Order::Nchw =>
        {
            if let Some(&given) = conv.inputs.get(2) {
                bias = constant(graph, given).filter(|bias| bias.dtype() == DType::F32)?.clone();
            }
            let (node, granularity) = written_by::<DequantizeWeights>(graph, conv.inputs[1])?;
            let factor = Factor { node, granularity, is_transposed: true };
            (conv.inputs[0], factor, Order::ChannelsFirst, with_arguments_of(conv))
        }
        _ => {
            let (x, factor) = matrix_product(graph, node)?;
            let order = if factor.is_transposed { Order::ChannelsFirst } else { Order::OutputsLast };
            (x, factor, order, op(QuantizedLayer::KIND))
        }
    };
    let &[x, x_scale, x_zero_point] = written_by::<DequantizeLinear>(graph, x)?.0.inputs.as_slice() else {
        return None;
    };
    let inputs = &factor.node.inputs;
    let scales = constant(graph, inputs[1])?.clone();
    let is_by_output = scales.len() == 1 || factor.granularity.axis == i64::from(!factor.is_transposed);
    if factor.granularity.block_size > 0 || !is_by_output {
        return None;
    }
    let zero_points = inputs.get(2).map_or(Some(vec![0]), |&zero_points| integers(graph, zero_points))?;
    Parts { definition, x, x_scale: Some(x_scale), x_zero_point, weights: inputs[0], order, zero_points, scales, bias }
        .patch(graph)
}

/// `MatMulInteger` and `ConvInteger`.
pub(super) fn from_integers(graph: &Graph, node: NodeId) -> Option<Patch> {
    let node = &graph[node];
    let &[x, weights, x_zero_point, zero_points] = node.inputs.as_slice() else { return None };
    let order = if node.operator.arguments::<ConvInteger>().is_some() {
        Order::ChannelsFirst
    } else if node.operator.arguments::<MatMulInteger>().is_some() && rank(graph, weights)? == 2 && rank(graph, x)? > 1
    {
        Order::OutputsLast
    } else {
        return None;
    };
    if rank(graph, zero_points)? > 1 || rank(graph, x_zero_point)? > 1 {
        return None;
    }
    Parts {
        definition: with_arguments_of(node).with("gives_sums", true),
        x,
        x_scale: None,
        x_zero_point,
        weights,
        order,
        zero_points: integers(graph, zero_points)?,
        scales: Tensor::scalar(1f32),
        bias: Tensor::vector::<f32>(&[]),
    }
    .patch(graph)
}
