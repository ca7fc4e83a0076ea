//! The kernel of a recurrent layer: one cell that runs over a batch of sequences in one direction.
//!
//! The caller multiplies the inputs of all steps by their weights at once. Each step is then one product of the hidden
//! state with packed weights, and one pass over the gates.

use demitasse_kernels::{Scratch, parallel_zip_mut};

use super::real::{Real, Rows};
use crate::support::rows::accumulate;

/// The work for one element of a state, in simple operations.
const COST: usize = 40;

/// A function for gates or candidates. The numbers are ONNX's alpha and beta.
#[derive(Clone, Copy)]
pub(super) enum Activation {
    Sigmoid,
    Tanh,
    Relu,
    Softsign,
    Softplus,
    LeakyRelu(f32),
    ThresholdedRelu(f32),
    Elu(f32),
    Affine(f32, f32),
    ScaledTanh(f32, f32),
    HardSigmoid(f32, f32),
}

impl Activation {
    fn apply<T: Real>(self, values: &mut [T]) {
        fn each<T: Copy>(values: &mut [T], function: impl Fn(T) -> T) {
            values.iter_mut().for_each(|value| *value = function(*value));
        }
        let number = |value: f32| T::from_f64(value.into());
        let zero = T::zero();
        let one = T::one();
        match self {
            Self::Sigmoid => T::sigmoid_in_place(values),
            Self::Tanh => T::tanh_in_place(values),
            Self::Relu => each(values, |x| if x < zero { zero } else { x }),
            Self::Softsign => each(values, |x| x / (one + x.abs())),
            Self::Softplus => each(values, |x| x.max(zero) + (-x.abs()).exp().ln_1p()),
            Self::LeakyRelu(alpha) => each(values, |x| if x < zero { number(alpha) * x } else { x }),
            Self::ThresholdedRelu(alpha) => each(values, |x| if x <= number(alpha) { zero } else { x }),
            Self::Elu(alpha) => each(values, |x| if x < zero { number(alpha) * x.exp_m1() } else { x }),
            Self::Affine(alpha, beta) => each(values, |x| number(alpha) * x + number(beta)),
            Self::ScaledTanh(alpha, beta) => each(values, |x| number(alpha) * (number(beta) * x).tanh()),
            Self::HardSigmoid(alpha, beta) => each(values, |x| (number(alpha) * x + number(beta)).clamp(zero, one)),
        }
    }
}

/// The order of an LSTM's four sums.
#[derive(Clone, Copy)]
pub(super) enum GateOrder {
    /// Input gate, output gate, forget gate, candidate.
    Onnx,
    /// Input gate, forget gate, candidate, output gate.
    Torch,
}

pub(super) enum Cell<'a, T: Real> {
    Plain,
    /// Its sums are the update gate, the reset gate and the candidate. The candidate's recurrent part is a product of
    /// its own, and the reset gate scales either what goes into that product or what comes out.
    Gru {
        candidate_weights: &'a T::Weights,
        candidate_bias: Option<&'a [T]>,
        resets_after_product: bool,
    },
    /// The peepholes belong to the input, output and forget gates. If the gates are coupled, the forget gate is one less
    /// the input gate.
    Lstm {
        order: GateOrder,
        peepholes: Option<&'a [T]>,
        couples_gates: bool,
    },
}

/// The sizes of a batch of sequences, and the order of its rows.
#[derive(Clone, Copy)]
pub(super) struct Batch<'a> {
    pub steps: usize,
    pub sequences: usize,
    pub is_batch_first: bool,
    /// The steps of each sequence, if they are not all full.
    pub lengths: Option<&'a [usize]>,
}

impl Batch<'_> {
    fn row(&self, step: usize, sequence: usize) -> usize {
        if self.is_batch_first { sequence * self.steps + step } else { step * self.sequences + sequence }
    }

    fn reaches(&self, step: usize, sequence: usize) -> bool {
        self.lengths.is_none_or(|lengths| step < lengths[sequence])
    }
}

/// One direction of one layer.
pub(super) struct Layer<'a, T: Real> {
    pub cell: Cell<'a, T>,
    /// The length of a state.
    pub size: usize,
    /// The recurrent weights, and their bias. A GRU's are those of its two gates.
    pub weights: &'a T::Weights,
    pub bias: Option<&'a [T]>,
    /// For the gates, for the candidate, and for an LSTM's cell state. A plain cell has only the first.
    pub activations: &'a [Activation],
    /// The largest magnitude of a sum.
    pub clip: Option<f32>,
    pub is_reversed: bool,
}

impl<T: Real> Layer<'_, T> {
    /// The number of sums in a row.
    fn width(&self) -> usize {
        match self.cell {
            Cell::Plain => self.size,
            Cell::Gru { .. } => 3 * self.size,
            Cell::Lstm { .. } => 4 * self.size,
        }
    }

    /// Advances the states through all steps. Only an LSTM has a `cell` state.
    ///
    /// `projected` has the input's part of the sums for each row of the batch. `emit` gets each row that a sequence
    /// reaches, with the hidden state after it.
    pub fn run(
        &self,
        batch: Batch<'_>,
        projected: &[T],
        hidden: &mut [T],
        mut cell: Option<&mut [T]>,
        mut emit: impl FnMut(usize, &[T]),
    ) {
        if hidden.is_empty() {
            return;
        }
        let size = self.size;
        let width = self.width();
        let mut sums = Scratch::new(batch.sequences * width);
        for count in 0..batch.steps {
            let step = if self.is_reversed { batch.steps - 1 - count } else { count };
            let inputs = &projected[batch.row(step, 0) * width..];
            let stride = batch.row(0, 1) * width;
            let addend = Some(Rows { values: inputs, stride });
            let output = Rows { values: &mut sums[..], stride: width };
            T::project(hidden, batch.sequences, self.weights, self.bias, addend, output);
            self.add_gru_candidates(inputs, stride, hidden, &mut sums);

            let rows = (&mut sums[..], &mut *hidden, cell.as_deref_mut());
            parallel_zip_mut(batch.sequences, COST * size, rows, |sequences, (sums, hidden, mut cell)| {
                for (row, _) in sequences.enumerate().filter(|&(_, sequence)| batch.reaches(step, sequence)) {
                    let cell = cell.as_deref_mut().map(|cell| &mut cell[row * size..][..size]).unwrap_or_default();
                    self.advance(&mut sums[row * width..][..width], &mut hidden[row * size..][..size], cell);
                }
            });
            for (sequence, state) in hidden.chunks(size).enumerate() {
                if batch.reaches(step, sequence) {
                    emit(batch.row(step, sequence), state);
                }
            }
        }
    }

    fn activate(&self, function: usize, sums: &mut [T]) {
        if let Some(limit) = self.clip.map(|limit| T::from_f64(limit.into())) {
            sums.iter_mut().for_each(|sum| *sum = (*sum).clamp(-limit, limit));
        }
        self.activations[function].apply(sums);
    }

    /// For a GRU, turns the first two sums of each row into its gates, and computes the third.
    fn add_gru_candidates(&self, inputs: &[T], stride: usize, hidden: &[T], sums: &mut [T]) {
        let Cell::Gru { candidate_weights, candidate_bias, resets_after_product } = self.cell else { return };
        let size = self.size;
        let width = self.width();
        let mut state = Scratch::new(hidden.len());
        state.copy_from_slice(hidden);
        for (sums, state) in sums.chunks_mut(width).zip(state.chunks_mut(size)) {
            self.activate(0, &mut sums[..2 * size]);
            if !resets_after_product {
                multiply(state, &sums[size..]);
            }
        }
        let candidates = Rows { values: &mut sums[2 * size..], stride: width };
        T::project(&state, hidden.len() / size, candidate_weights, candidate_bias, None, candidates);
        for (row, sums) in sums.chunks_mut(width).enumerate() {
            let (gates, candidate) = sums.split_at_mut(2 * size);
            if resets_after_product {
                multiply(candidate, &gates[size..]);
            }
            accumulate(candidate, &inputs[row * stride + 2 * size..]);
        }
    }

    /// One step of one sequence.
    fn advance(&self, sums: &mut [T], hidden: &mut [T], cell: &mut [T]) {
        match self.cell {
            Cell::Plain => {
                self.activate(0, sums);
                hidden.copy_from_slice(sums);
            }
            Cell::Gru { .. } => {
                let (gates, candidate) = sums.split_at_mut(2 * self.size);
                self.activate(1, candidate);
                for ((state, &update), &new) in hidden.iter_mut().zip(&*gates).zip(&*candidate) {
                    *state = update * *state + (T::one() - update) * new;
                }
            }
            Cell::Lstm { order, peepholes, couples_gates } => {
                let (first, rest) = sums.split_at_mut(self.size);
                let (second, rest) = rest.split_at_mut(self.size);
                let (third, fourth) = rest.split_at_mut(self.size);
                let [input, output, forget, candidate] = match order {
                    GateOrder::Onnx => [first, second, third, fourth],
                    GateOrder::Torch => [first, fourth, second, third],
                };
                let open = |gate: &mut [T], peephole: usize, cell: &[T]| {
                    let weights = peepholes.map_or(&[][..], |all| &all[peephole * self.size..]);
                    gate.iter_mut()
                        .zip(weights)
                        .zip(cell)
                        .for_each(|((sum, &weight), &state)| *sum = *sum + weight * state);
                    self.activate(0, gate);
                };
                open(input, 0, cell);
                if couples_gates {
                    forget.iter_mut().zip(&*input).for_each(|(forget, &input)| *forget = T::one() - input);
                } else {
                    open(forget, 2, cell);
                }
                self.activate(1, candidate);
                for (((state, &forget), &input), &new) in cell.iter_mut().zip(&*forget).zip(&*input).zip(&*candidate) {
                    *state = forget * *state + input * new;
                }
                open(output, 1, cell);
                hidden.copy_from_slice(cell);
                self.activations[2].apply(hidden);
                multiply(hidden, output);
            }
        }
    }
}

fn multiply<T: Real>(values: &mut [T], factors: &[T]) {
    values.iter_mut().zip(factors).for_each(|(value, &factor)| *value = *value * factor);
}
