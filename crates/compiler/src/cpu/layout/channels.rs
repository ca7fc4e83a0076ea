//! Concatenation, splitting and shuffling of channels.

use demitasse_ir::{Node, ValueId};
use demitasse_ops::Order;
use demitasse_ops::roles::Roles;

use super::Layout;
use crate::cpu::channel_copy::ChannelCopy;
use crate::cpu::steps::{Action, TensorId};

impl Layout<'_> {
    /// The order of a node's first image, if `axis` is that image's channels.
    fn order_along(&self, node: &Node, axis: usize) -> Option<Order> {
        let (position, order) = self.first_image(node)?;
        let rank = self.shape(node.inputs[position])?.len();
        (axis == order.channel_axis(rank)).then_some(order)
    }

    /// Each channel of a value, as a tensor and a position in it.
    fn channels(&mut self, value: ValueId, order: Order) -> Vec<(TensorId, usize)> {
        let id = self.image(value, order);
        (0..self.schedule.channels(id)).map(|channel| (id, channel)).collect()
    }

    fn push_copy(&mut self, node: &Node, output: ValueId, order: Order, channels: Vec<(TensorId, usize)>) {
        let copy = ChannelCopy(channels);
        let inputs = copy.inputs();
        let output = self.define_image(output, order);
        self.push(node, Action::ChannelCopy(copy), inputs, vec![output]);
    }

    pub(super) fn concat(&mut self, node: &Node, axis: usize) -> Option<()> {
        let order = self.order_along(node, axis)?;
        if node.inputs.iter().any(|&input| self.shape(input).is_none()) {
            return None;
        }
        let channels = node.inputs.iter().flat_map(|&input| self.channels(input, order)).collect();
        self.push_copy(node, node.outputs[0], order, channels);
        Some(())
    }

    pub(super) fn split(&mut self, node: &Node, axis: usize) -> Option<()> {
        let order = self.order_along(node, axis)?;
        let widths: Vec<_> =
            node.outputs.iter().map(|&output| Some(self.shape(output)?[axis])).collect::<Option<_>>()?;
        let mut channels = self.channels(node.inputs[0], order).into_iter();
        for (&output, width) in node.outputs.iter().zip(widths) {
            self.push_copy(node, output, order, channels.by_ref().take(width).collect());
        }
        Some(())
    }

    /// Adds a node whose first output is `image` with its groups of channels interleaved.
    pub(super) fn shuffle(&mut self, node: &Node, image: ValueId, order: Order, groups: usize) -> Option<()> {
        if self.forms[image].order != Some(order) || self.shape(image).is_none() {
            return None;
        }
        let channels = self.channels(image, order);
        let group_size = channels.len() / groups;
        let shuffled = (0..channels.len()).map(|channel| channels[channel % groups * group_size + channel / groups]);
        self.push_copy(node, node.outputs[0], order, shuffled.collect());
        Some(())
    }

    /// A shuffle that is written as a reshape, a transposition and this second reshape.
    ///
    /// It is no rewrite rule, because exporters compute those shapes in the run, and only a plan knows them.
    pub(super) fn spelled_out_shuffle(&mut self, node: &Node) -> Option<()> {
        let transpose = *self.writers.get(node.inputs.first()?)?;
        let axes = transpose.operator.permutation(self.shape(*transpose.inputs.first()?)?.len())?;
        let grouping = *self.writers.get(&transpose.inputs[0])?;
        let image = *grouping.inputs.first()?;
        let shape = self.shape(image)?;
        let grouped = self.shape(transpose.inputs[0])?;
        let is_shuffle = grouping.operator.declaration().only_reshapes
            && self.shape(node.outputs[0])? == shape
            && axes.iter().copied().eq([0, 2, 1].into_iter().chain(3..grouped.len()))
            && shape.starts_with(&[grouped[0], grouped[1] * grouped[2]]);
        if is_shuffle { self.shuffle(node, image, Order::Nchw, grouped[1]) } else { None }
    }
}
