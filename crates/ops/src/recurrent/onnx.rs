//! ONNX's `LSTM`, `GRU` and `RNN`, with the steps on the first axis. An input that is left out is an empty vector.

use std::sync::Arc;

use demitasse_kernels::{Scratch, parallel_zip_mut};
use demitasse_runtime::onnx::Form;
use demitasse_runtime::{Arguments, Call, Example, Inference, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Extents, Shape, Tensor};

use super::layer::{Activation, Batch, Cell, GateOrder, Layer};
use super::real::{Real, Rows};
use crate::support::imported::{declare_onnx, given_inputs, has_input, is_given};
use crate::support::indices::Indices;
use crate::support::packed::Packed;

const X: usize = 0;
const INPUT_WEIGHTS: usize = 1;
const RECURRENT_WEIGHTS: usize = 2;
const BIAS: usize = 3;
const LENGTHS: usize = 4;
const HIDDEN: usize = 5;
const CELL: usize = 6;
const PEEPHOLES: usize = 7;

/// A step with more multiplications than this is shared between the threads. Otherwise each direction gets a thread.
const MAX_SERIAL_STEP: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Rnn,
    Gru,
    Lstm,
}

impl Kind {
    fn name(self) -> &'static str {
        ["RNN", "GRU", "LSTM"][self as usize]
    }

    /// The number of sums for each element of the state.
    fn sums(self) -> usize {
        [1, 3, 4][self as usize]
    }

    fn usual_activations(self) -> &'static [Activation] {
        match self {
            Self::Rnn => &[Activation::Tanh],
            Self::Gru => &[Activation::Sigmoid, Activation::Tanh],
            Self::Lstm => &[Activation::Sigmoid, Activation::Tanh, Activation::Tanh],
        }
    }
}

#[derive(Arguments)]
struct Recurrent {
    /// "forward", "reverse" or "bidirectional".
    #[default("forward")]
    direction: String,
    hidden_size: Option<usize>,
    clip: Option<f32>,
    activations: Vec<String>,
    activation_alpha: Vec<f32>,
    activation_beta: Vec<f32>,
    #[default(false)]
    input_forget: bool,
    #[default(false)]
    linear_before_reset: bool,
    #[state]
    singles: Caches<f32>,
    #[state]
    doubles: Caches<f64>,
}

/// Packed matrices, and the shape of the tensor that they were cut from.
type Matrices<T> = (Shape, Vec<<T as Real>::Weights>);

/// The input weights and the recurrent ones.
type Caches<T> = [Packed<Matrices<T>>; 2];

#[derive(Clone, Copy)]
struct Sizes {
    steps: Dim,
    sequences: Dim,
    directions: Dim,
    state: Dim,
}

impl Sizes {
    fn of_output(self) -> [Dim; 4] {
        [self.steps, self.directions, self.sequences, self.state]
    }

    fn of_state(self) -> [Dim; 3] {
        [self.directions, self.sequences, self.state]
    }
}

/// For each direction, a matrix for each of the `parts` that its rows are cut into, transposed and packed.
fn pack<T: Real>(cache: &Packed<Matrices<T>>, weights: &Tensor, parts: &[usize]) -> Result<Arc<Matrices<T>>> {
    let values = weights.as_slice::<T>()?;
    let shape = weights.shape();
    let make = || {
        let mut matrices = Vec::new();
        let mut start = 0;
        for &rows in std::iter::repeat_n(parts, shape[0]).flatten() {
            matrices.push(T::pack(&values[start..], rows, shape[2]));
            start += rows * shape[2];
        }
        (shape.into(), matrices)
    };
    Ok(cache.get(weights, |(packed, _)| **packed == *shape, |matrices| *matrices = make(), make))
}

/// An input that may be left out, and otherwise must have this shape.
fn optional<'a, T: Real>(call: &Call<'a>, input: usize, shape: impl Extents) -> Result<Option<&'a [T]>> {
    if !is_given(call, input) {
        return Ok(None);
    }
    call.expect_shape(input, shape)?;
    Ok(Some(call.input(input)?.data))
}

/// An output for a state, which starts as an input or as zeros.
fn state<'a, T: Real>(call: &Call<'a>, input: usize, output: usize, sizes: Sizes) -> Result<&'a mut [T]> {
    let state = call.output(output, sizes.of_state())?;
    match optional(call, input, sizes.of_state())? {
        Some(initial) => state.copy_from_slice(initial),
        None => state.fill(T::zero()),
    }
    Ok(state)
}

impl Recurrent {
    /// For each direction, whether it starts at the last step.
    fn reversals(&self) -> Result<&'static [bool]> {
        Ok(match self.direction.as_str() {
            "forward" => &[false],
            "reverse" => &[true],
            "bidirectional" => &[false, true],
            other => fail!("the direction is {other:?}, but forward, reverse or bidirectional is wanted"),
        })
    }

    /// The activations of all directions. Each takes the next alpha and beta, if it has such a number.
    fn activations(&self, kind: Kind) -> Result<Vec<Activation>> {
        let usual = kind.usual_activations().repeat(self.reversals()?.len());
        if self.activations.is_empty() {
            return Ok(usual);
        }
        // An RNN's default lists two, so files have two even for one direction.
        let fits = self.activations.len() == usual.len() || (kind == Kind::Rnn && self.activations.len() == 2);
        ensure!(fits, "the activations are {:?}, but {} are wanted", self.activations, usual.len());
        let mut alphas = self.activation_alpha.iter().copied();
        let mut betas = self.activation_beta.iter().copied();
        let mut alpha = |default| alphas.next().unwrap_or(default);
        let mut beta = |default| betas.next().unwrap_or(default);
        let parse = |name: &String| {
            Ok(match name.to_lowercase().as_str() {
                "sigmoid" => Activation::Sigmoid,
                "tanh" => Activation::Tanh,
                "relu" => Activation::Relu,
                "softsign" => Activation::Softsign,
                "softplus" => Activation::Softplus,
                "leakyrelu" => Activation::LeakyRelu(alpha(0.01)),
                "thresholdedrelu" => Activation::ThresholdedRelu(alpha(1.0)),
                "elu" => Activation::Elu(alpha(1.0)),
                "affine" => Activation::Affine(alpha(1.0), beta(0.0)),
                "scaledtanh" => Activation::ScaledTanh(alpha(1.0), beta(1.0)),
                "hardsigmoid" => Activation::HardSigmoid(alpha(0.2), beta(0.5)),
                _ => fail!("a recurrent layer has no activation {name:?}"),
            })
        };
        self.activations[..usual.len()].iter().map(parse).collect()
    }

    fn sizes(&self, kind: Kind, x: &[Dim], input_weights: &[Dim], recurrent_weights: &[Dim]) -> Result<Sizes> {
        ensure!(self.clip.is_none_or(|clip| clip >= 0.0), "clip must not be negative");
        let (&[steps, sequences, depth], &[_, _, state]) = (x, recurrent_weights) else {
            fail!("X is {x:?} and R {recurrent_weights:?}, but both must have three dimensions")
        };
        let state = self.hidden_size.map_or(state, Dim::from);
        let directions = self.reversals()?.len().into();
        for (name, found, columns) in [("W", input_weights, depth), ("R", recurrent_weights, state)] {
            let wanted = [directions, state * kind.sums().into(), columns];
            let fits = found.len() == 3 && found.iter().zip(wanted).all(|(found, wanted)| found.may_equal(wanted));
            ensure!(fits, "{name} has the shape {found:?}, but {wanted:?} is wanted");
        }
        Ok(Sizes { steps, sequences, directions, state })
    }

    fn infer(&self, kind: Kind, facts: &mut Inference<'_>) -> Result<()> {
        self.activations(kind)?;
        let dims =
            |input: usize| -> Result<&[Dim]> { Ok(facts.input(input)?.dims.as_deref().unwrap_or(&[Dim::UNKNOWN; 3])) };
        let sizes = self.sizes(kind, dims(X)?, dims(INPUT_WEIGHTS)?, dims(RECURRENT_WEIGHTS)?)?;
        let dtype = facts.dtype(X)?;
        facts.set(0, dtype, sizes.of_output())?;
        (1..3).try_for_each(|output| facts.set(output, dtype, sizes.of_state()))
    }

    fn run<T: Real>(&self, kind: Kind, caches: &Caches<T>, call: &Call<'_>) -> Result<()> {
        let sizes = self.sizes(kind, call.dims(X)?, call.dims(INPUT_WEIGHTS)?, call.dims(RECURRENT_WEIGHTS)?)?;
        let x = call.input::<T>(X)?;
        let [steps, sequences] = [0, 1].map(|axis| x.shape[axis]);
        let size = call.shape(RECURRENT_WEIGHTS)?[2];
        let width = kind.sums() * size;
        let reversals = self.reversals()?;
        let directions = reversals.len();
        let activations = self.activations(kind)?;
        let bias = optional(call, BIAS, [directions, 2 * width])?;
        let peepholes = optional(call, PEEPHOLES, [directions, 3 * size])?;
        let mut lengths = None;
        if is_given(call, LENGTHS) {
            call.expect_shape(LENGTHS, [sequences])?;
            lengths = Some(Vec::from_iter(Indices::below(call, LENGTHS, steps + 1)?.iter()));
        }
        let batch = Batch { steps, sequences, is_batch_first: false, lengths: lengths.as_deref() };

        let y = call.output::<T>(0, sizes.of_output())?;
        let hidden = state(call, HIDDEN, 1, sizes)?;
        let mut cell = if kind == Kind::Lstm { Some(state(call, CELL, 2, sizes)?) } else { None };
        if hidden.is_empty() {
            return Ok(());
        }
        let parts = if kind == Kind::Gru { vec![2 * size, size] } else { vec![width] };
        let recurrent_weights = pack::<T>(&caches[1], call.tensor(RECURRENT_WEIGHTS)?, &parts)?;
        let input_weights = pack::<T>(&caches[0], call.tensor(INPUT_WEIGHTS)?, &[width])?;
        let layer = |direction: usize| {
            let weights = &recurrent_weights.1[direction * parts.len()..];
            let bias = bias.map(|all| all[(2 * direction + 1) * width..][..width].split_at(parts[0]));
            let cell = match kind {
                Kind::Rnn => Cell::Plain,
                Kind::Gru => Cell::Gru {
                    candidate_weights: &weights[1],
                    candidate_bias: bias.map(|(_, candidate)| candidate),
                    resets_after_product: self.linear_before_reset,
                },
                Kind::Lstm => Cell::Lstm {
                    order: GateOrder::Onnx,
                    peepholes: peepholes.map(|all| &all[3 * direction * size..]),
                    couples_gates: self.input_forget,
                },
            };
            Layer {
                cell,
                size,
                weights: &weights[0],
                bias: bias.map(|(gates, _)| gates),
                activations: &activations[direction * kind.usual_activations().len()..],
                clip: self.clip,
                is_reversed: reversals[direction],
            }
        };

        let rows = steps * sequences;
        let mut projected = Tensor::zeros(T::DTYPE, &[directions, rows, width])?;
        for (direction, sums) in projected.as_mut_slice()?.chunks_mut((rows * width).max(1)).enumerate() {
            let bias = bias.map(|all| &all[2 * direction * width..][..width]);
            T::project(&x, rows, &input_weights.1[direction], bias, None, Rows { values: sums, stride: width });
        }
        let projected = projected.as_slice::<T>()?;

        // Each direction writes `[steps, sequences, size]`, and those are interleaved afterwards.
        let plane = sequences * size;
        let mut results = Scratch::filled(y.len(), T::zero());
        let step_cost = sequences * size * width;
        let direction_cost = if step_cost > MAX_SERIAL_STEP { 0 } else { steps * step_cost };
        let all = (&mut results[..], &mut *hidden, cell.as_deref_mut());
        parallel_zip_mut(directions, direction_cost, all, |own, (results, hidden, mut cell)| {
            for (position, direction) in own.enumerate() {
                let states = position * plane..(position + 1) * plane;
                let cell = cell.as_deref_mut().map(|cell| &mut cell[states.clone()]);
                let results = &mut results[position * steps * plane..];
                let emit = |row: usize, state: &[T]| results[row * size..][..size].copy_from_slice(state);
                layer(direction).run(batch, &projected[direction * rows * width..], &mut hidden[states], cell, emit);
            }
        });
        for (index, y) in y.chunks_mut(plane).enumerate() {
            y.copy_from_slice(&results[(index % directions * steps + index / directions) * plane..][..plane]);
        }

        // As in ONNX Runtime, a sequence without steps has no last state, not even the initial one.
        for states in [Some(hidden), cell].into_iter().flatten() {
            let each = states.chunks_mut(size).zip(lengths.iter().flatten().cycle());
            each.filter(|(_, length)| **length == 0).for_each(|(state, _)| state.fill(T::zero()));
        }
        Ok(())
    }

    fn onnx(&self, kind: Kind, form: &Form<'_>) -> Result<()> {
        let size = match (self.hidden_size, form.dims(RECURRENT_WEIGHTS)?.last()) {
            (Some(size), _) => size,
            (None, size) => form.size(size.copied().unwrap_or(Dim::UNKNOWN))?,
        };
        let mut node = form.node(kind.name(), given_inputs(form));
        node = node.with("hidden_size", size).with("direction", self.direction.as_str());
        if let Some(clip) = self.clip {
            node = node.with("clip", clip);
        }
        if !self.activations.is_empty() {
            node = node.with("activations", self.activations.clone());
        }
        for (name, numbers) in
            [("activation_alpha", &self.activation_alpha), ("activation_beta", &self.activation_beta)]
        {
            if !numbers.is_empty() {
                node = node.with(name, numbers.clone());
            }
        }
        node = match kind {
            Kind::Rnn => node,
            Kind::Gru => node.with("linear_before_reset", self.linear_before_reset),
            Kind::Lstm => node.with("input_forget", self.input_forget),
        };
        let outputs = node.outputs(form.output_count());
        form.set(0, outputs[0])?;
        for (output, &(mut state)) in outputs.iter().enumerate().skip(1) {
            // ONNX does not say what the last state of a sequence without steps is.
            if has_input(form, LENGTHS) {
                let has_steps = form.input(LENGTHS).cast(DType::F32).reshape([-1, 1]).compared("Greater", 0.0);
                state = has_steps.select(state, form.scalar(0.0)?);
            }
            form.set(output, state)?;
        }
        Ok(())
    }
}

pub(super) fn register(ops: &Registry) {
    for kind in [Kind::Rnn, Kind::Gru, Kind::Lstm] {
        let (inputs, outputs) = match kind {
            Kind::Lstm => ("X, W, R, B?, lengths?, hidden?, cell?, peepholes?", "Y, hidden, cell"),
            _ => ("X, W, R, B?, lengths?, hidden?", "Y, hidden"),
        };
        let width = 2 * kind.sums();
        let weights = move |example: Example, directions: usize| {
            example.floats(&[3, 2, 5]).floats(&[directions, width, 5]).floats(&[directions, width, 2])
        };
        declare_onnx::<Recurrent>(ops, kind.name(), inputs)
            .outputs(outputs)
            .shape(move |op, facts| op.infer(kind, facts))
            .flops(|_, facts| {
                let weights = facts.dims(INPUT_WEIGHTS)?.volume() + facts.dims(RECURRENT_WEIGHTS)?.volume();
                let output = facts.output_dims(0)?;
                Ok(Dim::from(2) * output[0] * output[2] * weights)
            })
            .run(move |op, call| match call.dtype(X)? {
                DType::F64 => op.run::<f64>(kind, &op.doubles, call),
                _ => op.run::<f32>(kind, &op.singles, call),
            })
            .onnx(move |op, form| op.onnx(kind, form))
            .example(move |example| weights(example, 1))
            .example(move |example| {
                let example = weights(example, 2).floats(&[2, 2 * width]).values(&[2], &[3, 2]).floats(&[2, 2, 2]);
                let example = example.with("direction", "bidirectional");
                match kind {
                    Kind::Rnn => example,
                    Kind::Gru => example.with("linear_before_reset", true),
                    Kind::Lstm => example.floats(&[2, 2, 2]).floats(&[2, 6]),
                }
            });
    }
}
