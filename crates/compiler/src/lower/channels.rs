//! Concatenation, splitting and shuffling of channels.

use demitasse_graph::{Node, ValueId};
use demitasse_ops::{ChannelShuffle, Concat, Order, Split, Transpose};

use super::Lowering;
use crate::graph::{Action, Id};
use crate::route::Route;

impl Lowering<'_> {
    pub(super) fn route(&mut self, node: &Node) -> Option<()> {
        let operator = &node.operator;
        if let Some((value, groups)) = self.spelled_out_shuffle(node) {
            return self.shuffle(node, value, Order::Nchw, groups);
        }
        let (position, order) = self.first_image(node)?;
        let (image, rank) = (node.inputs[position], self.shape(node.inputs[position])?.len());
        let is_on_channels = |op: &Concat| !op.add_axis && op.axis(rank).ok() == Some(order.channel_axis(rank));
        if operator.definition().kind() == "ChannelShuffle" {
            let op = operator.arguments::<ChannelShuffle>().filter(|op| op.order == order)?;
            self.shuffle(node, image, order, op.group)
        } else if operator.arguments().is_some_and(is_on_channels) {
            node.inputs.iter().all(|&input| self.shape(input).is_some()).then_some(())?;
            let lanes = node.inputs.iter().flat_map(|&input| self.lanes(input, order)).collect();
            self.push_route(node, node.outputs[0], order, lanes);
            Some(())
        } else if operator.arguments().is_some_and(|op: &Split| is_on_channels(&op.along)) {
            let widths = node.outputs.iter().map(|&output| Some(self.shape(output)?[order.channel_axis(rank)]));
            let (widths, mut lanes) = (widths.collect::<Option<Vec<_>>>()?, self.lanes(image, order).into_iter());
            for (&output, width) in node.outputs.iter().zip(widths) {
                self.push_route(node, output, order, lanes.by_ref().take(width).collect());
            }
            Some(())
        } else {
            None
        }
    }

    fn lanes(&mut self, value: ValueId, order: Order) -> Vec<(Id, usize)> {
        let id = self.image(value, order);
        (0..self.graph.channels(id)).map(|channel| (id, channel)).collect()
    }

    fn push_route(&mut self, node: &Node, output: ValueId, order: Order, lanes: Vec<(Id, usize)>) {
        let (route, output) = (Route(lanes), self.define(output, order, true));
        let inputs = route.inputs();
        self.push(node, Action::Route(route), inputs, vec![output]);
    }

    fn shuffle(&mut self, node: &Node, value: ValueId, order: Order, groups: usize) -> Option<()> {
        let lanes = self.lanes(value, order);
        let shuffled =
            (0..lanes.len()).map(|channel| lanes[channel % groups * (lanes.len() / groups) + channel / groups]);
        self.push_route(node, node.outputs[0], order, shuffled.collect());
        Some(())
    }

    /// The input and the groups of a shuffle that is written as a reshape, a transposition and this second reshape.
    fn spelled_out_shuffle(&self, node: &Node) -> Option<(ValueId, usize)> {
        let reshapes = |node: &&Node| node.operator.declaration().only_reshapes;
        let transpose = self.writers[Some(node).filter(reshapes)?.inputs[0]]?;
        let first = self.writers[*transpose.inputs.first()?].filter(reshapes)?;
        let (value, grouped) = (first.inputs[0], self.shape(first.outputs[0])?);
        let (shape, axes) =
            (self.shape(value)?, transpose.operator.arguments::<Transpose>()?.permutation(grouped.len()).ok()?);
        let is_shuffle = self.forms[value].order == Some(Order::Nchw)
            && self.shape(node.outputs[0])? == shape
            && axes.iter().copied().eq([0, 2, 1].into_iter().chain(3..grouped.len()))
            && (grouped[0], grouped[1] * grouped[2]) == (shape[0], shape[1])
            && node.outputs[1..].iter().all(|&other| self.facts[other].value.is_some());
        is_shuffle.then(|| (value, grouped[1]))
    }
}
