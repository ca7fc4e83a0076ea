//! The element-wise parts of an LSTM's and a GRU's step.

use demitasse_kernels::{Scratch, math, parallel_zip_mut, vectorized};
use demitasse_runtime::Port::{In, InGrad, Out, OutGrad};
use demitasse_runtime::{Arguments, Call, Example, Gradient, Registry, Result, ensure, fail};
use demitasse_tensor::Extents;

use crate::support::inputs::expect_count;
use demitasse_runtime::onnx::{Form, Wire};

/// The work for one element of a state, in simple operations.
const COST: usize = 40;

/// The arguments of `LSTMUnit` and `GRUUnit`.
#[derive(Arguments)]
pub(super) struct Unit {
    /// A bias on an LSTM's forget gate. A GRU has no such gate.
    #[default(0.0)]
    pub forget_bias: f32,
    #[default(true)]
    pub sequence_lengths: bool,
    #[default(false)]
    pub drop_states: bool,
}

/// One step's batch.
struct Batch<'a> {
    width: usize,
    gates: &'a [f32],
    /// For each row, whether its sequence reaches this step.
    running: Vec<bool>,
    /// The position of the first input after the step's number.
    rest: usize,
}

impl Unit {
    /// Checks the inputs: `states` states, `gates` values for each of their elements, the lengths and the step, and
    /// then `extra` more that are like the states.
    fn batch<'a>(&self, call: &Call<'a>, states: usize, gates: usize, extra: usize) -> Result<Batch<'a>> {
        let rest = states + 2 + usize::from(self.sequence_lengths);
        let found = call.input_count();
        ensure!(found == rest + extra, "it has {found} inputs, but this sequence_lengths needs {}", rest + extra);
        let &[1, rows, width] = call.shape(states - 1)? else {
            fail!("{:?} is {}, but [1, batch, size] is wanted", call.name(states - 1), call.describe(states - 1))
        };
        (0..states).chain(rest..found).try_for_each(|input| expect_count(call, input, rows * width))?;
        call.expect_shape(states, [1, rows, gates * width])?;
        let mut running = vec![true; rows];
        if self.sequence_lengths {
            expect_count(call, rest - 2, rows)?;
            expect_count(call, rest - 1, 1)?;
            let step = call.integers(rest - 1)?[0];
            running = call.integers(rest - 2)?.iter().map(|&length| step < length).collect();
        }
        Ok(Batch { width, gates: call.input(states)?.data, running, rest })
    }

    /// The step's number and the lengths, which follow the gates at this position.
    fn timing<'f, 'a>(&self, form: &'f Form<'a>, gates: usize, extra: usize) -> Result<[Wire<'f, 'a>; 2]> {
        let step = gates + 1 + usize::from(self.sequence_lengths);
        ensure!(form.input_count() == step + 1 + extra, "it has other inputs than this sequence_lengths needs");
        Ok([form.input(step), if self.sequence_lengths { form.input(gates + 1) } else { form.absent() }])
    }

    fn lstm_node<'f, 'a>(&self, form: &'f Form<'a>, kind: &str, inputs: &[Wire<'f, 'a>]) -> Wire<'f, 'a> {
        form.node(kind, inputs.iter().copied()).with("forget_bias", self.forget_bias).with("drops", self.drop_states)
    }

    fn lstm_on_device(&self, form: &Form<'_>) -> Result<()> {
        let [step, lengths] = self.timing(form, 2, 0)?;
        let inputs = [step, form.input(0), form.input(1), form.input(2), lengths];
        form.set_all(self.lstm_node(form, "LstmUnit", &inputs).outputs(2))
    }

    fn lstm_backward_on_device(&self, form: &Form<'_>) -> Result<()> {
        let [step, lengths] = self.timing(form, 2, 4)?;
        let last = form.input_count() - 1;
        let [cell, sums, new_cell, dhidden, dcell] = [1, 2, last - 2, last - 1, last].map(|input| form.input(input));
        let inputs = [step, cell, sums, new_cell, dhidden, dcell, lengths];
        form.set_all(self.lstm_node(form, "LstmUnitGradient", &inputs).outputs(3))
    }

    fn gru_node<'f, 'a>(
        &self,
        form: &'f Form<'a>,
        [hidden, sums]: [Wire<'f, 'a>; 2],
        extra: usize,
    ) -> Result<Wire<'f, 'a>> {
        let [step, lengths] = self.timing(form, 1, extra)?;
        Ok(form.node("GruUnit", [step, hidden, sums, lengths]).with("drops", self.drop_states))
    }

    fn gru_backward_on_device(&self, form: &Form<'_>) -> Result<()> {
        let [hidden, sums] = [0, 1].map(|input| form.input(input).apply("Track"));
        let new_hidden = self.gru_node(form, [hidden, sums], 2)?;
        let dy = form.input(form.input_count() - 1);
        form.set_all(form.node("Gradient", [new_hidden, dy, hidden, sums]).outputs(2))
    }

    /// Carries a state or its gradient past the end of its sequence, or drops it.
    fn carry(&self, from: &[f32], to: &mut [f32]) {
        if self.drop_states { to.fill(0.0) } else { to.copy_from_slice(from) }
    }

    /// The input, forget and output gates of one row, and its candidate for the cell.
    fn lstm_gates<'a>(&self, sums: &[f32], gates: &'a mut [f32]) -> [&'a [f32]; 4] {
        let width = sums.len() / 4;
        gates.copy_from_slice(sums);
        let (logistic, candidate) = gates.split_at_mut(3 * width);
        logistic[width..2 * width].iter_mut().for_each(|sum| *sum += self.forget_bias);
        math::sigmoid_in_place(logistic);
        math::tanh_in_place(candidate);
        std::array::from_fn(|gate| &gates[gate * width..][..width])
    }

    fn lstm(&self, call: &Call<'_>) -> Result<()> {
        let Batch { width, gates, running, .. } = self.batch(call, 2, 4, 0)?;
        let old_hidden = call.input::<f32>(0)?;
        let old_cell = call.input::<f32>(1)?;
        let outputs = [call.output::<f32>(0, old_cell.shape)?, call.output(1, old_cell.shape)?];
        parallel_zip_mut(running.len(), COST * width, outputs, |rows, [hidden, cell]| {
            let mut scratch = Scratch::new(4 * width);
            for (row, (hidden, cell)) in rows.zip(hidden.chunks_mut(width.max(1)).zip(cell.chunks_mut(width.max(1)))) {
                let [old_hidden, old_cell] = [&old_hidden, &old_cell].map(|state| &state[row * width..][..width]);
                if !running[row] {
                    self.carry(old_hidden, hidden);
                    self.carry(old_cell, cell);
                    continue;
                }
                let [input, forget, output, new] =
                    self.lstm_gates(&gates[4 * row * width..][..4 * width], &mut scratch);
                let cell = &mut cell[..width];
                (0..width).for_each(|at| cell[at] = forget[at] * old_cell[at] + input[at] * new[at]);
                math::tanh(cell, hidden);
                hidden.iter_mut().zip(output).for_each(|(hidden, gate)| *hidden *= gate);
            }
        });
        Ok(())
    }

    fn lstm_backward(&self, call: &Call<'_>) -> Result<()> {
        let Batch { width, gates, running, rest } = self.batch(call, 2, 4, 4)?;
        let given = [call.input::<f32>(1)?, call.input(rest + 1)?, call.input(rest + 2)?, call.input(rest + 3)?];
        let output = |index| call.output::<f32>(index, call.shape(index)?);
        parallel_zip_mut(
            running.len(),
            COST * width,
            [output(0)?, output(1)?, output(2)?],
            |rows, [hidden, cell, sums]| {
                let mut scratch = Scratch::new(4 * width);
                let mut squashed = Scratch::new(width);
                for (index, row) in rows.enumerate() {
                    let [old_cell, new_cell, dhidden, dcell] =
                        given.each_ref().map(|state| &state[row * width..][..width]);
                    let hidden = &mut hidden[index * width..][..width];
                    let cell = &mut cell[index * width..][..width];
                    let sums = &mut sums[4 * index * width..][..4 * width];
                    if !running[row] {
                        self.carry(dhidden, hidden);
                        self.carry(dcell, cell);
                        sums.fill(0.0);
                        continue;
                    }
                    let [input, forget, output, new] =
                        self.lstm_gates(&gates[4 * row * width..][..4 * width], &mut scratch);
                    math::tanh(new_cell, &mut squashed);
                    hidden.fill(0.0);
                    let (first, second) = sums.split_at_mut(2 * width);
                    let (dinput, dforget) = first.split_at_mut(width);
                    let (doutput, dnew) = second.split_at_mut(width);
                    let squashed = &squashed[..width];
                    vectorized(
                        #[inline(always)]
                        || {
                            for at in 0..width {
                                let total = dcell[at] + dhidden[at] * output[at] * (1.0 - squashed[at] * squashed[at]);
                                cell[at] = total * forget[at];
                                dinput[at] = total * new[at] * input[at] * (1.0 - input[at]);
                                dforget[at] = total * old_cell[at] * forget[at] * (1.0 - forget[at]);
                                doutput[at] = dhidden[at] * squashed[at] * output[at] * (1.0 - output[at]);
                                dnew[at] = total * input[at] * (1.0 - new[at] * new[at]);
                            }
                        },
                    );
                }
            },
        );
        Ok(())
    }

    fn gru(&self, call: &Call<'_>) -> Result<()> {
        let Batch { width, gates, running, .. } = self.batch(call, 1, 3, 0)?;
        let old = call.input::<f32>(0)?;
        let mut scratch = Scratch::new(2 * width);
        for (row, hidden) in call.output::<f32>(0, old.shape)?.chunks_mut(width.max(1)).enumerate() {
            let old = &old[row * width..][..width];
            if running[row] {
                let [update, new] = gru_gates(&gates[3 * row * width..][..3 * width], &mut scratch);
                (0..width).for_each(|at| hidden[at] = update[at] * old[at] + (1.0 - update[at]) * new[at]);
            } else {
                self.carry(old, hidden);
            }
        }
        Ok(())
    }

    fn gru_backward(&self, call: &Call<'_>) -> Result<()> {
        let Batch { width, gates, running, rest } = self.batch(call, 1, 3, 2)?;
        let old = call.input::<f32>(0)?;
        let dy = call.input::<f32>(rest + 1)?;
        let mut scratch = Scratch::new(2 * width);
        let dold = call.output::<f32>(0, old.shape)?;
        let dgates = call.output::<f32>(1, call.shape(1)?)?;
        dgates.fill(0.0);
        for (row, (dold, sums)) in dold.chunks_mut(width.max(1)).zip(dgates.chunks_mut(3 * width.max(1))).enumerate() {
            let [old, dy] = [&old, &dy].map(|state| &state[row * width..][..width]);
            if !running[row] {
                self.carry(dy, dold);
                continue;
            }
            let [update, new] = gru_gates(&gates[3 * row * width..][..3 * width], &mut scratch);
            for at in 0..width {
                dold[at] = dy[at] * update[at];
                sums[width + at] = dold[at] * (old[at] - new[at]) * (1.0 - update[at]);
                sums[2 * width + at] = dy[at] * (1.0 - update[at]) * (1.0 - new[at] * new[at]);
            }
        }
        Ok(())
    }
}

/// The update gate of one row, and its candidate. The reset gate comes first in `sums`, and has done its work.
fn gru_gates<'a>(sums: &[f32], gates: &'a mut [f32]) -> [&'a [f32]; 2] {
    let width = sums.len() / 3;
    let (update, candidate) = gates.split_at_mut(width);
    math::sigmoid(&sums[width..2 * width], update);
    math::tanh(&sums[2 * width..], candidate);
    [update, candidate]
}

/// The gradient operator reads all inputs and outputs, and the outputs' gradients.
fn define_gradient(gradient: &mut Gradient<'_>) -> Result<()> {
    let definition = gradient.definition();
    let states = gradient.output_count();
    let forward = (0..gradient.input_count()).map(In).chain((0..states).map(Out));
    let inputs: Vec<_> = forward.chain((0..states).map(OutGrad)).collect();
    let outputs: Vec<_> = (0..=states).map(InGrad).collect();
    gradient.add(&format!("{}Gradient", definition.kind()), &inputs, &outputs).map(drop)
}

pub(super) fn register(ops: &Registry) {
    let timed = |example: Example| example.values(&[2], &[3, 1]).values(&[1], &[1]);
    let lstm = |example: Example| example.floats(&[1, 2, 3]).floats(&[1, 2, 3]).floats(&[1, 2, 12]);
    ops.declare_as::<Unit>(
        "LSTMUnit",
        "One step of an LSTM, from the sums for its input, forget and output gates and its candidate. Rows whose \
         sequence has ended keep their states, or with `drop_states` get zeros.",
    )
    .inputs("hidden, cell, gates, lengths?, timestep")
    .outputs("hidden, cell")
    .run(Unit::lstm)
    .device(Unit::lstm_on_device)
    .on_host(&[3, 4], &[])
    .shape_like(&[1, 1])
    .flops(|_, facts| Ok(facts.dims(2)?.volume() * 5.into()))
    .gradient(define_gradient)
    .example(move |e| timed(lstm(e)).with("forget_bias", 0.7))
    .example(move |e| timed(lstm(e)).with("drop_states", 1).gradient_from(1))
    .example(move |e| lstm(e).values(&[1], &[4]).with("sequence_lengths", 0));
    ops.declare_as::<Unit>("LSTMUnitGradient", "The gradient of `LSTMUnit`.")
        .inputs("hidden, cell, gates, lengths?, timestep, new_hidden, new_cell, dnew_hidden, dnew_cell")
        .outputs("dhidden, dcell, dgates")
        .run(Unit::lstm_backward)
        .device(Unit::lstm_backward_on_device)
        .on_host(&[3, 4], &[])
        .shape_like(&[0, 1, 2]);

    let gru = |example: Example| example.floats(&[1, 2, 3]).floats(&[1, 2, 9]);
    ops.declare_as::<Unit>(
        "GRUUnit",
        "One step of a GRU, from the sums for its reset and update gates and its candidate. Rows whose sequence has \
         ended keep their state, or with `drop_states` get zeros.",
    )
    .inputs("hidden, gates, lengths?, timestep")
    .outputs("hidden")
    .run(Unit::gru)
    .device(|op, form| form.set(0, op.gru_node(form, [form.input(0), form.input(1)], 0)?))
    .on_host(&[2, 3], &[])
    .shape_like(&[0])
    .gradient(define_gradient)
    .example(move |e| timed(gru(e)))
    .example(move |e| timed(gru(e)).with("drop_states", 1));
    ops.declare_as::<Unit>("GRUUnitGradient", "The gradient of `GRUUnit`.")
        .inputs("hidden, gates, lengths?, timestep, new_hidden, dnew_hidden")
        .outputs("dhidden, dgates")
        .run(Unit::gru_backward)
        .device(Unit::gru_backward_on_device)
        .on_host(&[2, 3], &[])
        .shape_like(&[0, 1]);
}
