//! Turns operators into steps.
//!
//! A value of the net can exist in two forms: *plain*, as the net describes it, and *turned*, with axis 1 moved last.
//! Fast steps read and write the channels last, so in an NCHW net they use turned values, and in an NHWC net plain
//! ones. The other form is made by a transposition, only where something asks for it.

mod channels;
mod elementwise;
mod windows;

use demitasse_graph::{Node, ValueId};
use demitasse_ops::{Dropout, Order};
use demitasse_runtime::{Fact, Result};
use demitasse_tensor::{DType, Dims, Extents, Shape};

use crate::graph::{Action, Graph, Id, Step};

/// The graph that computes `outputs` from `inputs` by `nodes`, whose facts are complete and whose branches are decided.
pub(crate) fn lower(nodes: &[&Node], facts: &[Fact], inputs: &[ValueId], outputs: &[ValueId]) -> Result<Graph> {
    let forms = vec![Forms::default(); facts.len()];
    let mut lowering = Lowering { facts, forms, writers: vec![None; facts.len()], graph: Graph::default(), flops: 0 };
    lowering.graph.inputs = inputs.iter().map(|&input| lowering.define(input, Order::Nhwc, false)).collect();
    let is_folded =
        |node: &Node| !node.outputs.is_empty() && node.outputs.iter().all(|&output| facts[output].value.is_some());
    for &node in nodes.iter().filter(|node| !is_folded(node)) {
        if node.is_merge {
            lowering.forms[node.outputs[0]] =
                node.merged(facts)?.map(|value| lowering.forms[value]).unwrap_or_default();
            continue;
        }
        lowering.flops = node.operator.cost(&node.input_facts(facts))?.flops;
        node.outputs.iter().for_each(|&output| lowering.writers[output] = Some(node));
        let fast = [
            Lowering::conv,
            Lowering::fully_connected,
            Lowering::pool,
            Lowering::route,
            Lowering::view,
            Lowering::tail,
            Lowering::elementwise,
        ];
        if !fast.iter().any(|form| form(&mut lowering, node).is_some()) {
            lowering.ordinary(node);
        }
    }
    lowering.graph.outputs = outputs.iter().map(|&output| lowering.plain(output)).collect();
    Ok(lowering.graph)
}

#[derive(Clone, Copy, Default)]
struct Forms {
    plain: Option<Id>,
    turned: Option<Id>,
    /// The order that the value is an image in, if it comes from a fast step.
    order: Option<Order>,
}

/// Each method for a fast form returns `None`, having defined no output, if the operator does not have that form.
struct Lowering<'a> {
    facts: &'a [Fact],
    forms: Vec<Forms>,
    writers: Vec<Option<&'a Node>>,
    graph: Graph,
    /// Those of the operator being lowered, until a step takes them.
    flops: usize,
}

impl<'a> Lowering<'a> {
    /// The shape of a float32 value that has elements.
    fn shape(&self, value: ValueId) -> Option<&'a [usize]> {
        let fact = &self.facts[value];
        fact.dims.as_ref()?.sizes().filter(|shape| fact.dtype == Some(DType::F32) && !shape.contains(&0))
    }

    fn constant(&self, value: ValueId) -> Option<&'a [f32]> {
        self.facts[value].value.as_ref()?.as_slice().ok()
    }

    /// Makes the form of a value that has the channels of `order` last.
    fn define(&mut self, value: ValueId, order: Order, is_image: bool) -> Id {
        let Fact { dtype, mut dims, quantization, .. } = self.facts[value].clone();
        if let (Order::Nchw, Some(dims)) = (order, &mut dims) {
            dims[1..].rotate_left(1);
        }
        let id = self.graph.add_value(Fact { dtype, dims, value: None, quantization });
        let forms = &mut self.forms[value];
        *(if order == Order::Nchw { &mut forms.turned } else { &mut forms.plain }) = Some(id);
        forms.order = forms.order.or(is_image.then_some(order));
        id
    }

    fn push(&mut self, node: &Node, action: Action, inputs: Vec<Id>, outputs: Vec<Id>) {
        let (operators, flops) = (vec![node.operator.clone()], std::mem::take(&mut self.flops));
        self.graph.steps.push(Step { action, inputs, outputs, operators, flops });
    }

    /// Adds a step that writes the node's first output as an image.
    fn push_image(&mut self, node: &Node, order: Order, action: Action, inputs: Vec<Id>) -> Option<()> {
        let output = self.define(node.outputs[0], order, true);
        self.push(node, action, inputs, vec![output]);
        Some(())
    }

    fn plain(&mut self, value: ValueId) -> Id {
        match self.forms[value] {
            _ if self.facts[value].value.is_some() => self.graph.add_value(self.facts[value].clone()),
            Forms { plain: Some(id), .. } => id,
            Forms { turned, .. } => self.convert(value, turned, Order::Nhwc),
        }
    }

    /// The value with the channels of `order` last.
    fn image(&mut self, value: ValueId, order: Order) -> Id {
        match (order, self.forms[value].turned) {
            (Order::Nhwc, _) => self.plain(value),
            (Order::Nchw, Some(id)) => id,
            (Order::Nchw, None) => {
                let plain = self.plain(value);
                self.convert(value, Some(plain), Order::Nchw)
            }
        }
    }

    fn convert(&mut self, value: ValueId, from: Option<Id>, order: Order) -> Id {
        let (to, shape) = (self.define(value, order, false), self.shape(value).unwrap_or(&[1, 1]));
        let (channels, pixels) = (shape[1], shape[2..].iter().product());
        let action = match order {
            _ if channels == 1 || pixels == 1 => Action::View,
            Order::Nchw => Action::Transpose { rows: channels, columns: pixels },
            Order::Nhwc => Action::Transpose { rows: pixels, columns: channels },
        };
        let inputs = Vec::from_iter(from);
        self.graph.steps.push(Step { action, inputs, outputs: vec![to], operators: Vec::new(), flops: 0 });
        to
    }

    /// The first input that comes from a fast step, with its order.
    fn first_image(&self, node: &Node) -> Option<(usize, Order)> {
        node.inputs.iter().enumerate().find_map(|(position, &input)| Some((position, self.forms[input].order?)))
    }

    fn ordinary(&mut self, node: &Node) {
        let inputs = node.inputs.iter().map(|&input| self.plain(input)).collect();
        let outputs = node.outputs.iter().map(|&output| self.define(output, Order::Nhwc, false)).collect();
        self.push(node, Action::Operator, inputs, outputs);
    }

    /// Operators that move no element, the changes of order among them.
    fn view(&mut self, node: &Node) -> Option<()> {
        let (operator, input, output) = (&node.operator, *node.inputs.first()?, *node.outputs.first()?);
        self.facts[input].quantization.is_none().then_some(())?;
        match operator.definition().kind() {
            "NCHW2NHWC" if self.shape(input).is_some() => {
                self.forms[output] =
                    Forms { plain: Some(self.image(input, Order::Nchw)), turned: None, order: Some(Order::Nhwc) };
                return Some(());
            }
            "NHWC2NCHW" if self.shape(input).is_some() => {
                self.forms[output] = Forms { plain: None, turned: Some(self.plain(input)), order: Some(Order::Nchw) };
                return Some(());
            }
            // Exporters put one that adds nothing before an average.
            "PadImage" => (self.shape(input)? == self.shape(output)?).then_some(())?,
            "Dropout" => operator.arguments::<Dropout>().filter(|dropout| dropout.is_test).map(drop)?,
            _ => {
                let rest_is_known = node.outputs[1..].iter().all(|&other| self.facts[other].value.is_some());
                (operator.declaration().only_reshapes && rest_is_known).then_some(())?;
            }
        }
        let sizes = |value: ValueId| self.facts[value].dims.as_ref().and_then(Dims::sizes).map(Shape::from);
        if sizes(input)? == sizes(output)? && self.facts[input].value.is_none() {
            self.forms[output] = self.forms[input];
        } else {
            let (from, to) = (self.plain(input), self.define(output, Order::Nhwc, false));
            self.push(node, Action::View, vec![from], vec![to]);
        }
        Some(())
    }
}
