//! The ONNX form of `RecurrentNetwork`, for step nets that are a stack of plain LSTM or GRU cells.

use std::collections::HashMap;

use demitasse_proto::OperatorDef;
use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Arguments, Error, Result, read_argument};
use demitasse_tensor::{DType, Tensor};

use super::network::{Link, RecurrentNetwork};
use super::units::Unit;

/// A blob of the step net, as the operator at this position finds it.
type Read<'s> = (&'s str, usize);

/// A fully connected layer of the step net, with its parameters as inputs of the whole operator.
#[derive(Clone, Copy)]
struct Linear<'s> {
    input: Read<'s>,
    weights: usize,
    bias: usize,
}

/// The layers that a cell is made of.
struct Cell<'s> {
    /// The sums for all gates that do not depend on the cell's own state.
    projected: Read<'s>,
    /// The layers on the cell's own state, in the order of Caffe2's gates.
    recurrent: Vec<Linear<'s>>,
    linear_before_reset: bool,
}

struct Matcher<'s>(&'s RecurrentNetwork);

impl<'s> Matcher<'s> {
    fn writer(&self, (name, position): Read<'s>) -> Option<(usize, &'s OperatorDef)> {
        self.0.step_net.op[..position]
            .iter()
            .enumerate()
            .rfind(|(_, operator)| operator.output.iter().any(|output| output == name))
    }

    /// The inputs of the operator that wrote a value, if it is of this type and joins or splits along no other axis.
    fn made_by<const N: usize>(&self, kind: &str, value: Read<'s>) -> Option<[Read<'s>; N]> {
        let (position, operator) = self.writer(value).filter(|(_, operator)| operator.kind() == kind)?;
        let is_plain = match kind {
            "FC" | "Split" | "Concat" => matches!(read_argument(operator, "axis", Some(1)), Ok(2i64 | -1)),
            _ => true,
        } && ["broadcast", "add_axis", "split"].iter().all(|name| operator.argument(name).is_none());
        let inputs: Vec<_> = operator.input.iter().map(|name| (name.as_str(), position)).collect();
        if is_plain { inputs.try_into().ok() } else { None }
    }

    fn outer_input(&self, value: Read<'s>) -> Option<usize> {
        if self.writer(value).is_some() {
            return None;
        }
        self.0.ports.inputs.iter().position(|name| name == value.0)
    }

    fn linear(&self, value: Read<'s>) -> Option<Linear<'s>> {
        let [input, weights, bias] = self.made_by("FC", value)?;
        Some(Linear { input, weights: self.outer_input(weights)?, bias: self.outer_input(bias)? })
    }

    fn is_state(&self, value: Read<'s>, state: &str) -> bool {
        value.0 == state && self.writer(value).is_none()
    }

    fn lstm(&self, hidden: &str, gates: Read<'s>) -> Option<Cell<'s>> {
        let [recurrent, projected] = self.made_by("Sum", gates)?;
        let recurrent = self.linear(recurrent).filter(|layer| self.is_state(layer.input, hidden))?;
        Some(Cell { projected, recurrent: vec![recurrent], linear_before_reset: false })
    }

    fn gru(&self, hidden: &str, gates: Read<'s>) -> Option<Cell<'s>> {
        let gates: [_; 3] = self.made_by("Concat", gates)?;
        let [Some([reset, first]), Some([update, second]), Some([candidate, third])] =
            gates.map(|gate| self.made_by("Sum", gate))
        else {
            return None;
        };
        let [projected] = self.made_by("Split", first)?;
        let split = self.writer(first)?;
        let parts = [first, second, third];
        let is_split = split.1.output.iter().eq(parts.iter().map(|part| part.0))
            && parts.iter().all(|&part| self.writer(part).is_some_and(|writer| writer.0 == split.0));
        let (candidate, gate, state, linear_before_reset) = match self.made_by("Mul", candidate) {
            Some([gate, product]) => self.linear(product).map(|layer| (layer, gate, layer.input, true))?,
            None => {
                let layer = self.linear(candidate)?;
                self.made_by("Mul", layer.input).map(|[gate, state]| (layer, gate, state, false))?
            }
        };
        let [gate] = self.made_by("Sigmoid", gate)?;
        let recurrent = vec![self.linear(reset)?, self.linear(update)?, candidate];
        let is_gru = is_split
            && self.writer(gate)?.0 == self.writer(gates[0])?.0
            && [recurrent[0].input, recurrent[1].input, state].iter().all(|&value| self.is_state(value, hidden));
        is_gru.then_some(Cell { projected, recurrent, linear_before_reset })
    }
}

/// A state's value after the last step, and at every step if ONNX gives that.
#[derive(Clone, Copy)]
struct Lowered<'f, 'a> {
    all: Option<Wire<'f, 'a>>,
    last: Wire<'f, 'a>,
}

struct Lowering<'s, 'f, 'a> {
    matcher: Matcher<'s>,
    links: Vec<Link>,
    form: &'f Form<'a>,
    /// The states, by the blob of the step net that holds the new value.
    states: HashMap<&'s str, Lowered<'f, 'a>>,
}

fn not_plain() -> Error {
    Error::unsupported("ONNX has a form only for step nets that are a stack of plain LSTM or GRU cells")
}

impl<'s, 'f, 'a> Lowering<'s, 'f, 'a> {
    fn link(&self, name: &str, offset: usize) -> Result<&str> {
        let link = self.links.iter().find(|link| link.name == name && link.offset == offset && link.window == 1);
        link.map(|link| link.sequence.as_str()).ok_or_else(not_plain)
    }

    /// The initial value, as `[1, batch, size]`, of the state that a unit turns from `old` into `new`.
    fn initial(&self, old: &str, new: &str, batch: Wire<'f, 'a>, size: usize) -> Result<Wire<'f, 'a>> {
        let form = self.form;
        let wiring = &self.matcher.0.wiring;
        let name = self.link(old, 0)?;
        if !self.link(new, 1).is_ok_and(|new| new == name) {
            return Err(not_plain());
        }
        let state = wiring.recurrent_states.iter().position(|state| state == name);
        let input = wiring.initial_inputs(form.input_count())?[state.ok_or_else(not_plain)?];
        let shape = form.node("Concat", [form.integers([1]), batch, form.integers([size as i64])]);
        Ok(form.input(input).combine("Expand", shape.with("axis", 0)))
    }

    /// The input sequence of a cell, and the weights and bias that project it.
    fn projection(&self, projected: Read<'s>, gates: usize) -> Result<[Wire<'f, 'a>; 3]> {
        let form = self.form;
        if let Some(layer) = self.matcher.linear(projected) {
            let below = self.states.get(layer.input.0).and_then(|state| state.all).ok_or_else(not_plain)?;
            return Ok([below, form.input(layer.weights), form.input(layer.bias)]);
        }
        if self.matcher.writer(projected).is_some() || self.link(projected.0, 0)? != self.matcher.0.ports.inputs[0] {
            return Err(not_plain());
        }
        // ONNX's cells project their input themselves. The layer before the cell becomes that projection, and without
        // one it is an identity.
        let layer_before = || {
            let [product, bias] = form.input(0).made_by("Add")?;
            let [sequence, weights] = product.made_by("MatMul")?;
            let [weights] = weights.made_by("Transpose")?;
            let fits = weights.constant_shape()?.len() == 2 && bias.constant_shape()? == [gates];
            fits.then_some([sequence, weights, bias])
        };
        if let Some(layer) = form.input(0).made_by("Linear").or_else(layer_before) {
            return Ok(layer);
        }
        let mut identity = Tensor::zeros(DType::F32, &[gates, gates])?;
        identity.as_mut_slice::<f32>()?.iter_mut().step_by(gates + 1).for_each(|one| *one = 1.0);
        Ok([form.input(0), form.constant(identity), form.constant(Tensor::zeros(DType::F32, &[gates])?)])
    }

    fn unit(&mut self, position: usize, operator: &'s OperatorDef) -> Result<()> {
        let form = self.form;
        let unit = Unit::parse(operator)?;
        let count = operator.output.len();
        let read = |input: usize| operator.input.get(input).map(|name| (name.as_str(), position)).ok_or_else(not_plain);
        let is_lstm = operator.kind() == "LSTMUnit";
        let hidden = read(0)?.0;
        let gates = read(count)?;
        let cell = if is_lstm { self.matcher.lstm(hidden, gates) } else { self.matcher.gru(hidden, gates) };
        let cell = cell.ok_or_else(not_plain)?;
        let size = form.size(form.dims(cell.recurrent[0].weights)?.last().copied().ok_or_else(not_plain)?)?;

        // For each of ONNX's gates, its position among Caffe2's.
        let order: &[usize] = if is_lstm { &[0, 2, 1, 3] } else { &[1, 0, 2] };
        let rows = form.integers(order.iter().flat_map(|gate| gate * size..(gate + 1) * size).map(|row| row as i64));
        let arrange = |wire: Wire<'f, 'a>| wire.combine("Gather", rows).combine("Unsqueeze", form.integers([0]));
        let join = |part: fn(&Linear<'s>) -> usize| {
            form.node("Concat", cell.recurrent.iter().map(|layer| form.input(part(layer)))).with("axis", 0)
        };
        let [sequence, weights, mut bias] = self.projection(cell.projected, order.len() * size)?;
        if is_lstm && unit.forget_bias != 0.0 {
            let added: Vec<_> = (0..4 * size).map(|row| if row / size == 1 { unit.forget_bias } else { 0.0 }).collect();
            bias = bias.combine("Add", form.constant(Tensor::vector(&added)));
        }
        let biases = arrange(bias).combine("Concat", arrange(join(|layer| layer.bias))).with("axis", 1);

        let (steps, batch) = (sequence.sizes(0..1), sequence.sizes(1..2));
        let mut lengths = None;
        if unit.sequence_lengths {
            if operator.input.last() != Some(&self.matcher.0.timestep) {
                return Err(not_plain());
            }
            let input = self.matcher.outer_input(read(count + 1)?);
            lengths = Some(form.input(input.ok_or_else(not_plain)?).cast(DType::I64).combine("Min", steps));
        }
        let initial = (0..count).map(|state| self.initial(read(state)?.0, &operator.output[state], batch, size));
        let initial = initial.collect::<Result<Vec<_>>>()?;
        let given = lengths.map_or(form.absent(), |lengths| lengths.cast(DType::I32));
        let inputs = [sequence, arrange(weights), arrange(join(|layer| layer.weights)), biases, given];
        let node = form.node(if is_lstm { "LSTM" } else { "GRU" }, inputs.into_iter().chain(initial.iter().copied()));
        let node = if is_lstm { node } else { node.with("linear_before_reset", cell.linear_before_reset) };
        let outputs = node.with("hidden_size", size).outputs(1 + count);

        let zero = form.scalar(0)?;
        for (state, name) in operator.output.iter().enumerate() {
            let mut all = (state == 0).then(|| outputs[0].combine("Squeeze", form.integers([1])));
            let mut last = outputs[1 + state];
            // ONNX gives zeros after a sequence's end, and the state at its end. Caffe2 carries or drops the state.
            if let Some(lengths) = lengths.map(|lengths| lengths.reshape([1, -1, 1])) {
                let [first, one] = [0i64, 1].map(|value| form.constant(Tensor::scalar(value)));
                let (needed, otherwise) = if unit.drop_states { (steps, zero) } else { (one, initial[state]) };
                last = form.node("Where", [lengths.combine("Less", needed), otherwise, last]);
                let positions = form.node("Range", [first, steps.apply("Squeeze"), one]).reshape([-1, 1, 1]);
                let after = if unit.drop_states { zero } else { last };
                all = all.map(|all| form.node("Where", [positions.combine("Less", lengths), all, after]));
            }
            self.states.insert(name, Lowered { all, last });
        }
        Ok(())
    }
}

pub(super) fn lower(network: &RecurrentNetwork, form: &Form<'_>) -> Result<()> {
    let mut lowering = Lowering { matcher: Matcher(network), links: network.links()?, form, states: HashMap::new() };
    let operators = &network.step_net.op;
    for (position, operator) in operators.iter().enumerate() {
        if operator.output.iter().any(|name| lowering.states.contains_key(name.as_str())) {
            return Err(not_plain());
        }
        if let ("LSTMUnit", 2) | ("GRUUnit", 1) = (operator.kind(), operator.output.len()) {
            lowering.unit(position, operator)?;
        }
    }
    for output in 0..form.output_count() - 1 {
        let (state, offset) = network.wiring.source(&network.ports.outputs, output)?;
        let is_of_state =
            |name: &str| lowering.link(name, 1).is_ok_and(|name| name == network.wiring.recurrent_states[state]);
        let (_, lowered) = lowering.states.iter().find(|(name, _)| is_of_state(name)).ok_or_else(not_plain)?;
        match (offset, lowered.all) {
            (1, Some(all)) => form.set(output, all)?,
            (-1, _) => form.set(output, lowered.last)?,
            _ => {}
        }
    }
    Ok(())
}
