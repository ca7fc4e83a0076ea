//! Turns nodes into steps, and chooses the layout of each value.
//!
//! A value can exist *as declared*, and with the *channels last*, which moves axis 1 to the end. Fast steps want the
//! channels last, so in an NCHW net they use that form, and in an NHWC net the declared one. The other form is made by
//! a transposition, only where something asks for it.

mod channels;
mod elementwise;
mod products;
mod rearranged;

use std::collections::{HashMap, HashSet};

use demitasse_ir::{Node, ValueId};
use demitasse_ops::Order;
use demitasse_ops::roles::{Operands, Primitive, Roles};
use demitasse_runtime::{Fact, Result};
use demitasse_tensor::{Dims, Extents};

use super::steps::{Action, Schedule, Step, TensorId};
use crate::backend::Stage;

/// The steps that compute a stage's outputs.
pub(super) fn lay_out(stage: &Stage<'_>) -> Result<Schedule> {
    let facts = stage.facts;
    let forms = vec![Forms::default(); facts.len()];
    let uncopied = rearranged::find_uncopied(stage);
    let mut layout =
        Layout { facts, forms, uncopied, writers: HashMap::new(), schedule: Schedule::default(), flops: 0 };
    layout.schedule.inputs = stage.inputs.iter().map(|&input| layout.define_as_declared(input)).collect();
    for &node in &stage.nodes {
        layout.flops = node.operator.cost(&node.input_facts(facts))?.flops;
        layout.writers.extend(node.outputs.iter().map(|&output| (output, node)));
        let may_be_fast = !node.has_effects && !stage.is_general;
        if !(layout.add_step_on_views(node) || may_be_fast && layout.add_fast_step(node).is_some()) {
            layout.add_ordinary_step(node);
        }
    }
    layout.schedule.outputs = stage.outputs.iter().map(|&output| layout.as_declared(output)).collect();
    Ok(layout.schedule)
}

/// The tensors that hold one value.
#[derive(Clone, Copy, Default)]
struct Forms {
    as_declared: Option<TensorId>,
    channels_last: Option<TensorId>,
    /// The order that the value is an image in, if it comes from a fast step.
    order: Option<Order>,
}

/// Each method that adds a fast step returns `None`, having defined no output, if the node does not fit that step.
struct Layout<'a> {
    facts: &'a [Fact],
    forms: Vec<Forms>,
    /// The values that exist only as views of others.
    uncopied: HashSet<ValueId>,
    writers: HashMap<ValueId, &'a Node>,
    schedule: Schedule,
    /// The floating-point operations of the node in hand, until a step takes them.
    flops: usize,
}

impl<'a> Layout<'a> {
    fn add_fast_step(&mut self, node: &Node) -> Option<()> {
        let as_primitive = self.primitive(node).and_then(|primitive| match primitive {
            Primitive::Conv { filter, window, order, transposed } => self.conv(node, filter, window, order, transposed),
            Primitive::Product => self.gate(node),
            Primitive::Pool { pooling, window, order } => self.pool(node, pooling, window, order),
            Primitive::Mean { axes } => self.spatial_mean(node, &axes),
            Primitive::Concat { axis } => self.concat(node, axis),
            Primitive::Split { axis } => self.split(node, axis),
            Primitive::ChannelShuffle { groups, order } => self.shuffle(node, node.inputs[0], order, groups),
            Primitive::ToOrder(order) => self.change_order(node, order),
            Primitive::Identity => self.view(node),
        });
        as_primitive
            .or_else(|| self.matmul(node))
            .or_else(|| self.reshape(node))
            .or_else(|| self.move_channels(node))
            .or_else(|| self.epilogue(node))
            .or_else(|| self.elementwise(node))
    }

    fn primitive(&self, node: &Node) -> Option<Primitive> {
        let inputs = node.input_facts(self.facts);
        let outputs = node.output_facts(self.facts);
        node.operator.primitive(Operands { inputs: &inputs, outputs: &outputs })
    }

    /// The shape of a float32 value that has elements.
    fn shape(&self, value: ValueId) -> Option<&'a [usize]> {
        Operands::float_shape(&self.facts[value])
    }

    /// Whether a node's outputs after the first are all constants, so that a step need not write them.
    fn has_one_result(&self, node: &Node) -> bool {
        node.outputs.iter().skip(1).all(|&output| self.facts[output].value.is_some())
    }

    /// Adds the tensor for the form of a value that has the channels of `order` last.
    fn define(&mut self, value: ValueId, order: Order) -> TensorId {
        let mut fact = Fact { value: None, ..self.facts[value].clone() };
        if let (Order::Nchw, Some(dims)) = (order, &mut fact.dims) {
            dims[1..].rotate_left(1);
        }
        let id = self.schedule.add_tensor(fact);
        match order {
            Order::Nchw => self.forms[value].channels_last = Some(id),
            Order::Nhwc => self.forms[value].as_declared = Some(id),
        }
        id
    }

    fn define_as_declared(&mut self, value: ValueId) -> TensorId {
        self.define(value, Order::Nhwc)
    }

    /// [`Self::define`] for the result of a fast step.
    fn define_image(&mut self, value: ValueId, order: Order) -> TensorId {
        self.forms[value].order = Some(order);
        self.define(value, order)
    }

    fn push(&mut self, node: &Node, action: Action, inputs: Vec<TensorId>, outputs: Vec<TensorId>) {
        let operators = vec![node.operator.clone()];
        let flops = std::mem::take(&mut self.flops);
        self.schedule.steps.push(Step { action, inputs, outputs, operators, flops, has_effects: node.has_effects });
    }

    /// Adds a step that writes the node's first output as an image.
    fn push_image(&mut self, node: &Node, order: Order, action: Action, inputs: Vec<TensorId>) -> Option<()> {
        let output = self.define_image(node.outputs[0], order);
        self.push(node, action, inputs, vec![output]);
        Some(())
    }

    /// The tensor that holds a value as the net declares it.
    fn as_declared(&mut self, value: ValueId) -> TensorId {
        if self.facts[value].value.is_some() {
            return self.schedule.add_tensor(self.facts[value].clone());
        }
        let Forms { as_declared, channels_last, .. } = self.forms[value];
        as_declared.unwrap_or_else(|| self.transpose(value, channels_last, Order::Nhwc))
    }

    /// The tensor that holds a value with the channels of `order` last.
    fn image(&mut self, value: ValueId, order: Order) -> TensorId {
        match (order, self.forms[value].channels_last) {
            (Order::Nhwc, _) => self.as_declared(value),
            (Order::Nchw, Some(id)) => id,
            (Order::Nchw, None) => {
                let declared = self.as_declared(value);
                self.transpose(value, Some(declared), Order::Nchw)
            }
        }
    }

    /// Adds the step that makes one form of a value from the other.
    fn transpose(&mut self, value: ValueId, from: Option<TensorId>, order: Order) -> TensorId {
        let to = self.define(value, order);
        let shape = self.shape(value).unwrap_or(&[1, 1]);
        let channels = shape[1];
        let pixels = shape[2..].iter().product();
        let action = match order {
            _ if channels == 1 || pixels == 1 => Action::View,
            Order::Nchw => Action::Transpose { rows: channels, columns: pixels },
            Order::Nhwc => Action::Transpose { rows: pixels, columns: channels },
        };
        let inputs = Vec::from_iter(from);
        let step = Step { action, inputs, outputs: vec![to], operators: Vec::new(), flops: 0, has_effects: false };
        self.schedule.steps.push(step);
        to
    }

    /// The position of the first input that comes from a fast step, with its order.
    fn first_image(&self, node: &Node) -> Option<(usize, Order)> {
        node.inputs.iter().enumerate().find_map(|(position, &input)| Some((position, self.forms[input].order?)))
    }

    fn add_ordinary_step(&mut self, node: &Node) {
        let only_reshapes = node.operator.declaration().only_reshapes && !node.outputs.is_empty();
        self.add_step_as_declared(node, if only_reshapes { Action::Reshape } else { Action::Operator });
    }

    fn add_step_as_declared(&mut self, node: &Node, action: Action) {
        let inputs = node.inputs.iter().map(|&input| self.as_declared(input)).collect();
        let outputs = node.outputs.iter().map(|&output| self.define_as_declared(output)).collect();
        self.push(node, action, inputs, outputs);
    }

    /// A change between NCHW and NHWC only renames a form.
    fn change_order(&mut self, node: &Node, order: Order) -> Option<()> {
        let input = node.inputs[0];
        self.shape(input)?;
        let mut forms = Forms { order: Some(order), ..Forms::default() };
        match order {
            Order::Nhwc => forms.as_declared = Some(self.image(input, Order::Nchw)),
            Order::Nchw => forms.channels_last = Some(self.as_declared(input)),
        }
        self.forms[node.outputs[0]] = forms;
        Some(())
    }

    /// A transposition that is a change between NCHW and NHWC.
    fn move_channels(&mut self, node: &Node) -> Option<()> {
        let input = *node.inputs.first()?;
        let rank = self.shape(input).filter(|shape| shape.len() >= 3)?.len();
        let axes = node.operator.permutation(rank)?;
        let has_channels_last = self.forms[input].channels_last.is_some();
        let order = if has_channels_last { Order::Nhwc } else { Order::Nchw };
        if axes == order.permutation(rank) { self.change_order(node, order) } else { None }
    }

    fn reshape(&mut self, node: &Node) -> Option<()> {
        if !node.operator.declaration().only_reshapes || !self.has_one_result(node) {
            return None;
        }
        self.spelled_out_shuffle(node).or_else(|| self.view(node))
    }

    /// Adds a node whose first output has its first input's elements, in their order.
    fn view(&mut self, node: &Node) -> Option<()> {
        let input = *node.inputs.first()?;
        let output = *node.outputs.first()?;
        if self.facts[input].quantization.is_some() {
            return None;
        }
        let sizes = |value: ValueId| self.facts[value].dims.as_ref().and_then(Dims::sizes);
        if sizes(input)? == sizes(output)? && self.facts[input].value.is_none() {
            self.forms[output] = self.forms[input];
        } else {
            let from = self.as_declared(input);
            let to = self.define_as_declared(output);
            self.push(node, Action::View, vec![from], vec![to]);
        }
        Some(())
    }
}
