//! Operators that treat each element of an image by itself.

use demitasse_graph::{Node, ValueId};
use demitasse_kernels::math::Curve;
use demitasse_ops::{
    AffineChannel, Broadcast, Clip, Gelu, HardSigmoid, LeakyRelu, Order, PRelu, ReluN, Scale, SpatialBN,
};
use demitasse_tensor::{Dim, Extents};

use super::Lowering;
use crate::graph::Action;
use crate::tail::{Activation, Tail};

const RELU: Activation = Activation::Clamp(0.0, f32::INFINITY);

impl Lowering<'_> {
    /// Those that a convolution's epilogue can do.
    pub(super) fn tail(&mut self, node: &Node) -> Option<()> {
        let (position, order) = self.first_image(node)?;
        let shape = self
            .shape(node.inputs[position])
            .filter(|&shape| node.outputs.len() == 1 && self.shape(node.outputs[0]) == Some(shape))?;
        let kind = node.operator.definition().kind();
        let is_sum = ["Add", "Sum", "SumRelu"].contains(&kind)
            && node.inputs.len() == 2
            && node.inputs.iter().all(|&input| self.shape(input) == Some(shape));
        let (tail, operands) = if is_sum {
            let activation = if kind == "SumRelu" { RELU } else { Activation::None };
            (Tail { has_addend: true, activation, ..Tail::default() }, &node.inputs[..])
        } else if let Some((x, curve)) = self.gated(node) {
            (Tail { activation: Activation::Curve(curve), ..Tail::default() }, std::slice::from_ref(x))
        } else {
            (self.with_constants(node, position, order, shape)?, &node.inputs[position..=position])
        };
        let inputs = operands.iter().map(|&operand| self.image(operand, order)).collect();
        self.push_image(node, order, Action::Pointwise(tail), inputs)
    }

    /// The input and the curve of an activation that is written as a product with a gate.
    fn gated<'n>(&self, node: &'n Node) -> Option<(&'n ValueId, Curve)> {
        let ([a, b], "Mul") = (&node.inputs[..], node.operator.definition().kind()) else { return None };
        [(a, b), (b, a)].into_iter().find_map(|(x, gate)| {
            let gate = &self.writers[*gate].filter(|gate| gate.inputs == [*x])?.operator;
            let hard = |op: &HardSigmoid| Curve::HardSwish { slope: op.alpha, offset: op.beta };
            Some((x, if gate.definition().kind() == "Sigmoid" { Curve::Swish } else { hard(gate.arguments()?) }))
        })
    }

    /// The tail for an operator whose input at `position` is the image, and whose other inputs are constants.
    fn with_constants(&self, node: &Node, position: usize, order: Order, shape: &[usize]) -> Option<Tail> {
        let (operator, channels) = (&node.operator, shape[order.channel_axis(shape.len())]);
        let vector = |input: usize| {
            self.constant(*node.inputs.get(input)?).filter(|values| position == 0 && values.len() == channels)
        };
        let activation = |activation| Tail { activation, ..Tail::default() };
        let scale = |scale: Vec<f32>| Tail { scale: Some(scale), ..Tail::default() };
        let shift = |shift: Vec<f32>| Tail { shift: Some(shift), ..Tail::default() };
        let operand =
            |change: fn(f32) -> f32| Some(self.per_channel(node, position, order)?.into_iter().map(change).collect());
        Some(match operator.definition().kind() {
            "Relu" => activation(RELU),
            "ReluN" => activation(Activation::Clamp(0.0, operator.arguments::<ReluN>()?.n)),
            "Clip" => operator.arguments().map(|op: &Clip| activation(Activation::Clamp(op.min, op.max)))?,
            "Swish" => activation(Activation::Curve(Curve::Swish)),
            "Gelu" if !operator.arguments::<Gelu>()?.fast_gelu => activation(Activation::Curve(Curve::Gelu)),
            "LeakyRelu" => activation(Activation::Slopes(vec![operator.arguments::<LeakyRelu>()?.alpha; channels])),
            "PRelu" if position == 0 && operator.arguments::<PRelu>()?.order == order => {
                activation(Activation::Slopes(match self.constant(node.inputs[1])? {
                    &[slope] => vec![slope; channels],
                    _ => vector(1)?.to_vec(),
                }))
            }
            "Scale" => scale(vec![operator.arguments::<Scale>()?.scale; channels]),
            "Add" => shift(operand(|value| value)?),
            "Sub" if position == 0 => shift(operand(|value| -value)?),
            "Mul" => scale(operand(|value| value)?),
            "Div" if position == 0 => scale(operand(f32::recip)?),
            "AffineChannel" | "AffineNd" if operator.arguments::<AffineChannel>()?.order == order => {
                scale(vector(1)?.to_vec()).then(&shift(vector(2)?.to_vec()))?
            }
            "SpatialBN" => {
                let op = operator.arguments::<SpatialBN>().filter(|op| op.is_test && op.order == order)?;
                let factors =
                    vector(1)?.iter().zip(vector(4)?).map(|(gain, variance)| gain / (variance + op.epsilon).sqrt());
                let centering = shift(vector(3)?.iter().map(|mean| -mean).collect());
                centering.then(&Tail { shift: Some(vector(2)?.to_vec()), ..scale(factors.collect()) })?
            }
            _ => return None,
        })
        // Folded into weights, an infinite factor would meet zeros and mixed signs, and give NaN where the net does not.
        .filter(|tail| tail.scale.iter().flatten().all(|factor| factor.is_finite()))
    }

    /// The value for each channel of a binary operator's other operand, if that is a constant that varies only so.
    fn per_channel(&self, node: &Node, position: usize, order: Order) -> Option<Vec<f32>> {
        let [a, b] = [0, 1].map(|input| self.shape(node.inputs[input]));
        let aligned = node.operator.arguments::<Broadcast>()?.align(a?.dims(), b?.dims()).ok()?;
        let (dims, axis) =
            (if position == 0 { aligned.b } else { aligned.a }, order.channel_axis(aligned.result.len()));
        match self.constant(node.inputs[1 - position])? {
            &[value] => Some(vec![value; aligned.result[axis].known()?]),
            values => (dims[axis] == values.len()).then(|| values.to_vec()),
        }
    }

    /// Any other runs its ordinary kernel on the images as they lie, since broadcasting does not mind the axes' order.
    pub(super) fn elementwise(&mut self, node: &Node) -> Option<()> {
        let (_, order) = self.first_image(node).filter(|_| node.operator.declaration().is_elementwise)?;
        let shape = self.shape(*node.outputs.first()?).filter(|_| node.outputs.len() == 1)?;
        let by_axis = node.operator.definition().argument("broadcast").is_some();
        let is_scalar = |shape: &[usize]| shape.volume() == Dim::ONE;
        let shapes: Vec<_> = node.inputs.iter().map(|&input| self.shape(input)).collect::<Option<_>>()?;
        let lines_up =
            |&found: &&[usize]| found == shape || is_scalar(found) || (found.len() == shape.len() && !by_axis);
        shapes.iter().all(lines_up).then_some(())?;
        let operands = node.inputs.iter().zip(shapes);
        let inputs =
            operands.map(|(&input, shape)| if is_scalar(shape) { self.plain(input) } else { self.image(input, order) });
        let inputs = inputs.collect();
        self.push_image(node, order, Action::Operator, inputs)
    }
}
