//! Operators that treat each element of an image by itself.

use demitasse_ir::Node;
use demitasse_ops::Broadcast;
use demitasse_ops::roles::{Image, Operands, Roles};
use demitasse_tensor::Shape;

use super::Layout;
use crate::cpu::steps::Action;

impl Layout<'_> {
    /// An operator that declares an epilogue becomes a step that fusion can move into the one before.
    pub(super) fn epilogue(&mut self, node: &Node) -> Option<()> {
        let (position, order) = self.first_image(node)?;
        let shape = self.shape(node.inputs[position])?;
        if node.outputs.len() != 1 || self.shape(node.outputs[0]) != Some(shape) {
            return None;
        }
        let inputs = node.input_facts(self.facts);
        let outputs = node.output_facts(self.facts);
        let operands = Operands { inputs: &inputs, outputs: &outputs };
        let epilogue = node.operator.epilogue(&Image { operands, position, order, shape })?;
        // In the weights, an infinite factor would meet zeros and mixed signs, and give NaN where the net does not.
        if !epilogue.scale.iter().flatten().all(|factor| factor.is_finite()) {
            return None;
        }
        let images = if epilogue.has_addend { &node.inputs[..] } else { &node.inputs[position..=position] };
        let inputs = images.iter().map(|&image| self.image(image, order)).collect();
        self.push_image(node, order, Action::Pointwise(epilogue), inputs)
    }

    /// The product of an image and a computed factor for each of its channels, as in squeeze-and-excite.
    pub(super) fn gate(&mut self, node: &Node) -> Option<()> {
        let result = self.shape(node.outputs[0])?;
        let [image, gate] = match node.inputs[..] {
            [a, b] if self.shape(a) == Some(result) => [a, b],
            [a, b] if self.shape(b) == Some(result) => [b, a],
            _ => return None,
        };
        let order = self.forms[image].order?;
        let mut wanted = Shape::from(result);
        wanted.get_mut(order.spatial_axes(result.len()))?.fill(1);
        if self.shape(gate)? != &wanted[..] || wanted[..] == *result || self.facts[gate].value.is_some() {
            return None;
        }
        let inputs = vec![self.image(image, order), self.image(gate, order)];
        self.push_image(node, order, Action::Gate, inputs)
    }

    /// Any other element-wise operator runs its ordinary kernel on the images as they lie, since broadcasting between
    /// tensors of one rank does not mind the order of their axes.
    pub(super) fn elementwise(&mut self, node: &Node) -> Option<()> {
        if !node.operator.declaration().is_elementwise || node.outputs.len() != 1 {
            return None;
        }
        let (_, order) = self.first_image(node)?;
        let result = self.shape(node.outputs[0])?;
        let shapes: Vec<_> = node.inputs.iter().map(|&input| self.shape(input)).collect::<Option<_>>()?;
        let is_legacy = node.operator.arguments().is_some_and(Broadcast::is_legacy);
        let is_scalar = |shape: &[usize]| shape.iter().all(|&size| size == 1);
        let lines_up =
            |shape: &[usize]| shape == result || is_scalar(shape) || (shape.len() == result.len() && !is_legacy);
        if !shapes.iter().all(|shape| lines_up(shape)) {
            return None;
        }
        let mut inputs = Vec::new();
        for (&input, shape) in node.inputs.iter().zip(shapes) {
            inputs.push(if is_scalar(shape) { self.as_declared(input) } else { self.image(input, order) });
        }
        self.push_image(node, order, Action::Operator, inputs)
    }
}
