//! Convolutions, matrix products and poolings.

use demitasse_ir::Node;
use demitasse_kernels::{Filter, Pooling, Window};
use demitasse_ops::Order;
use demitasse_ops::roles::Epilogue;
use demitasse_runtime::Fact;
use demitasse_tensor::{DType, Tensor};

use super::Layout;
use crate::cpu::linear::Layer;
use crate::cpu::steps::{Action, Conv};

impl Layout<'_> {
    /// A layer's weights, and the epilogue that adds its bias, if both are float32 constants.
    fn weights_and_bias(&self, node: &Node, channels: usize) -> Option<(Tensor, Epilogue)> {
        let constant = |input: usize| self.facts[input].value.as_ref().filter(|tensor| tensor.dtype() == DType::F32);
        let shift = match node.inputs.get(2) {
            Some(&bias) => Some(constant(bias).filter(|bias| bias.shape() == [channels])?.to_vec().ok()?),
            None => None,
        };
        Some((constant(node.inputs[1])?.clone(), Epilogue { shift, ..Epilogue::default() }))
    }

    pub(super) fn conv(
        &mut self,
        node: &Node,
        filter: Filter,
        window: Window,
        order: Order,
        transposed: bool,
    ) -> Option<()> {
        let x = node.inputs[0];
        let y = node.outputs[0];
        let result = self.shape(y)?;
        let (weights, epilogue) = self.weights_and_bias(node, result[order.channel_axis(result.len())])?;
        let reads_channels_first = order == Order::Nchw && self.forms[x].channels_last.is_none();
        let input = if reads_channels_first { self.as_declared(x) } else { self.image(x, order) };
        let conv = Conv {
            key: y,
            weights,
            filter,
            window,
            transposed,
            reads_channels_first,
            prologue: None,
            is_gated: false,
            packed: None,
        };
        self.push_image(node, order, Action::Conv(conv.into(), epilogue), vec![input])
    }

    /// Each row of the result is a pixel to the steps that follow, and each column a channel.
    pub(super) fn matmul(&mut self, node: &Node) -> Option<()> {
        let layer = Layer::of(&node.operator)?;
        let (&depth, outer) = self.shape(node.inputs[0])?.split_last()?;
        let result = self.shape(node.outputs[0])?;
        let is_on_last_axis = !outer.is_empty() && result.split_last()?.1 == outer && depth == layer.weights.shape()[0];
        let addend_fits = node.inputs.get(1).is_none_or(|&addend| self.shape(addend) == Some(result));
        if !is_on_last_axis || !addend_fits || result.last() != Some(&layer.columns()) {
            return None;
        }
        let inputs = node.inputs.iter().map(|&input| self.as_declared(input)).collect();
        self.push_image(node, Order::Nhwc, Action::MatMul(layer.weights.clone(), layer.epilogue.clone()), inputs)
    }

    pub(super) fn pool(&mut self, node: &Node, pooling: Pooling, window: Window, order: Order) -> Option<()> {
        let x = node.inputs[0];
        if self.forms[x].order != Some(order) || self.shape(node.outputs[0]).is_none() {
            return None;
        }
        let input = self.image(x, order);
        self.push_image(node, order, Action::Pool(pooling, window.into()), vec![input])
    }

    /// A mean over the spatial axes, which is how nets from ONNX often spell a global average.
    pub(super) fn spatial_mean(&mut self, node: &Node, axes: &[usize]) -> Option<()> {
        let x = node.inputs[0];
        let order = self.forms[x].order?;
        let shape = self.shape(x)?;
        let spatial = order.spatial_axes(shape.len());
        if !axes.iter().copied().eq(spatial.clone()) {
            return None;
        }
        let window = Window::global(shape[spatial].iter().product());
        let input = self.image(x, order);
        let means = self.schedule.add_tensor(Fact::new(DType::F32, [shape[0], shape[order.channel_axis(shape.len())]]));
        let average = Action::Pool(Pooling::Average { count_padding: false }, window.into());
        self.push(node, average, vec![input], vec![means]);
        let output = self.define_as_declared(node.outputs[0]);
        self.push(node, Action::View, vec![means], vec![output]);
        Some(())
    }
}
