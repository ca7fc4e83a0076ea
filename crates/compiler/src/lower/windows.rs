//! Convolution, with fully connected layers as a case of it, and pooling.

use demitasse_graph::Node;
use demitasse_kernels::{Axis, Filter, Pooling, Window, packing_pays};
use demitasse_ops::{Conv, ConvTranspose, MatMul, Order, Pool, Reduce};
use demitasse_runtime::Fact;
use demitasse_tensor::DType;

use super::Lowering;
use crate::graph::{self, Action};
use crate::tail::Tail;

/// The operator's type without a `1D`, `2D` or `3D` at its end.
fn family(node: &Node) -> &str {
    let kind = node.operator.definition().kind();
    ["1D", "2D", "3D"].iter().find_map(|suffix| kind.strip_suffix(suffix)).unwrap_or(kind)
}

impl Lowering<'_> {
    pub(super) fn conv(&mut self, node: &Node) -> Option<()> {
        let (&x, &weights) = (node.inputs.first()?, node.inputs.get(1)?);
        let (shape, weights) = (self.shape(x)?, self.facts[weights].value.clone().filter(|w| w.dtype() == DType::F32)?);
        let (geometry, order, transposed) = match family(node) {
            "Conv" => node
                .operator
                .arguments()
                .map(|op: &Conv| (op.geometry(shape, weights.shape()), op.window.order, false))?,
            "ConvTranspose" => node
                .operator
                .arguments()
                .map(|op: &ConvTranspose| (op.geometry(shape, weights.shape()), op.conv.window.order, true))?,
            _ => return None,
        };
        let (geometry, channels) = (geometry.ok()?, self.shape(node.outputs[0])?[order.channel_axis(shape.len())]);
        let shift = match node.inputs.get(2) {
            Some(&bias) => Some(self.constant(bias).filter(|_| self.shape(bias) == Some(&[channels]))?.to_vec()),
            None => None,
        };
        let planar_input = order == Order::Nchw && self.forms[x].turned.is_none();
        let input = if planar_input { self.plain(x) } else { self.image(x, order) };
        let conv = graph::Conv {
            weights,
            filter: geometry.filter,
            window: geometry.window,
            transposed,
            planar_input,
            packed: None,
        };
        self.push_image(node, order, Action::Conv(conv.into(), Tail { shift, ..Tail::default() }), vec![input])
    }

    /// With enough rows, a layer on the last axis is a 1 x 1 convolution, which can take on the steps that follow it.
    pub(super) fn fully_connected(&mut self, node: &Node) -> Option<()> {
        let (&x, &weights) = (node.inputs.first()?, node.inputs.get(1)?);
        let (shape, result) = (self.shape(x)?, self.shape(*node.outputs.first()?)?);
        let ((&depth, outer), (&columns, same)) = (shape.split_last()?, result.split_last()?);
        let (transposed, shift) = match (family(node), &node.inputs[2..]) {
            (kind @ ("FC" | "FCTransposed"), &[bias]) => {
                let bias = self.constant(bias).filter(|_| self.shape(bias) == Some(&[columns]))?;
                (kind == "FCTransposed", Some(bias.to_vec()))
            }
            ("MatMul", []) => (!node.operator.arguments::<MatMul>().filter(|op| !op.trans_a)?.trans_b, None),
            _ => return None,
        };
        let rows = outer.iter().product();
        let is_on_last_axis = outer == same && self.constant(weights)?.len() == depth * columns;
        (is_on_last_axis && packing_pays(rows, depth, columns)).then_some(())?;
        let (inputs, outputs) = if transposed { (columns, depth) } else { (depth, columns) };
        let pixels = rows / shape[0];
        let conv = graph::Conv {
            weights: self.facts[weights].value.clone()?,
            filter: Filter { inputs, outputs, groups: 1, order: demitasse_kernels::Order::ChannelsLast },
            window: Window::new(&[Axis { input: pixels, output: pixels, ..Axis::UNIT }]),
            transposed,
            planar_input: false,
            packed: None,
        };
        let input = self.plain(x);
        self.push_image(node, Order::Nhwc, Action::Conv(conv.into(), Tail { shift, ..Tail::default() }), vec![input])
    }

    pub(super) fn pool(&mut self, node: &Node) -> Option<()> {
        let (x, order) = (*node.inputs.first()?, self.forms[*node.inputs.first()?].order?);
        let (shape, _) = (self.shape(x)?, self.shape(*node.outputs.first()?)?);
        if family(node) == "ReduceMean" {
            return self.spatial_mean(node, shape, order);
        }
        let op = node.operator.arguments::<Pool>().filter(|op| op.window.order == order)?;
        let pooling = match family(node) {
            "MaxPool" => Pooling::Max,
            "AveragePool" => op.average(),
            _ => return None,
        };
        let (window, input) = (op.geometry(shape).ok()?.window, self.image(x, order));
        self.push_image(node, order, Action::Pool(pooling, window.into()), vec![input])
    }

    /// How nets from ONNX often spell a global average.
    fn spatial_mean(&mut self, node: &Node, shape: &[usize], order: Order) -> Option<()> {
        let (axes, rank) = (node.operator.arguments::<Reduce>()?.axes(shape.len()).ok()?, shape.len());
        axes.iter().copied().eq(order.spatial_axes(rank)).then_some(())?;
        let window = Window::global(shape[order.spatial_axes(rank)].iter().product());
        let input = self.image(node.inputs[0], order);
        let means = self.graph.add_value(Fact::new(DType::F32, [shape[0], shape[order.channel_axis(rank)]]));
        self.push(
            node,
            Action::Pool(Pooling::Average { count_padding: false }, window.into()),
            vec![input],
            vec![means],
        );
        let output = self.define(node.outputs[0], Order::Nhwc, false);
        self.push(node, Action::View, vec![means], vec![output]);
        Some(())
    }
}
