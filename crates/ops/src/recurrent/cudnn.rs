//! `Recurrent`: stacked LSTM or GRU layers on a GPU, with all their weights in one vector in cuDNN's layout.
//!
//! The vector has, for each layer and direction, the input's matrix and then the state's. After all matrices come the
//! two biases of each. The gates are in the order input, forget, cell and output, or reset, update and new.

use std::ops::Range;

use demitasse_runtime::Port::{In, InGrad, Out, OutGrad};
use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Arguments, Call, Error, Example, Inference, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Extents, Tensor};

use crate::support::inputs::expect_count;

const LSTM_GATES: [&str; 4] = ["input_gate", "forget_gate", "cell", "output_gate"];

#[derive(Arguments)]
struct Recurrent {
    hidden_size: usize,
    num_layers: usize,
    rnn_mode: String,
    #[default(false)]
    bidirectional: bool,
    #[default("linear")]
    input_mode: String,
    /// Only 1, which turns it off, is supported.
    #[default(1.0)]
    dropout: f32,
    /// Seeds the dropout, and so has no effect.
    #[name("seed")]
    _seed: Option<i64>,
}

impl Recurrent {
    fn directions(&self) -> usize {
        1 + usize::from(self.bidirectional)
    }

    fn gate_count(&self) -> Result<usize> {
        ensure!(self.input_mode == "linear", "input_mode is {:?}, but only \"linear\" is supported", self.input_mode);
        ensure!(self.dropout >= 1.0, "dropout is {}, but only 1, which turns it off, is supported", self.dropout);
        match self.rnn_mode.as_str() {
            "lstm" => Ok(4),
            "gru" => Ok(3),
            other => fail!("rnn_mode is {other:?}, but \"lstm\" or \"gru\" is wanted"),
        }
    }

    /// The sizes of the parts of the weights, in order. Each holds all gates.
    fn part_sizes(&self, sequence: &[Dim], weights: &[Dim]) -> Result<Vec<usize>> {
        let &[_, _, depth] = sequence else { fail!("the input is {sequence:?}, but [steps, batch, size] is wanted") };
        let (Some(depth), Some(found)) = (depth.known(), weights.volume().known()) else {
            return Err(Error::of_kind(demitasse_runtime::ErrorKind::Undetermined, "a size is not known"));
        };
        let rows = self.gate_count()?.saturating_mul(self.hidden_size);
        let count = self.num_layers.saturating_mul(self.directions());
        ensure!(
            (1..=found).contains(&rows.saturating_mul(count)),
            "there are {found} weights, which cannot be those of such layers"
        );
        let mut sizes = Vec::new();
        for layer in 0..count {
            let depth = if layer < self.directions() { depth } else { self.directions() * self.hidden_size };
            sizes.extend([rows.saturating_mul(depth), rows.saturating_mul(self.hidden_size)]);
        }
        sizes.resize(4 * count, rows);
        let wanted = sizes.iter().copied().fold(0, usize::saturating_add);
        ensure!(found == wanted, "there are {found} weights, but these layers have {wanted}");
        Ok(sizes)
    }

    fn infer(&self, facts: &mut Inference<'_>) -> Result<()> {
        let sequence = facts.dims(0)?;
        self.part_sizes(sequence, facts.dims(3)?)?;
        let dtype = facts.dtype(0)?;
        let state = [Dim::from(self.num_layers * self.directions()), sequence[1], Dim::from(self.hidden_size)];
        for input in [1, 2] {
            let found = facts.dims(input)?;
            ensure!(found.volume().may_equal(state.volume()), "an initial state is {found:?}, but {state:?} is wanted");
            facts.set(input, dtype, state)?;
        }
        facts.set(0, dtype, [sequence[0], sequence[1], Dim::from(self.directions() * self.hidden_size)])?;
        set_unused(facts, 3..5)
    }

    /// All results, and the last hidden states and cells.
    fn layers<'f, 'a>(&self, form: &'f Form<'a>, inputs: [Wire<'f, 'a>; 4]) -> Result<Vec<Wire<'f, 'a>>> {
        let node = form.node("LstmStack", inputs).with("sizes", self.part_sizes(form.dims(0)?, form.dims(3)?)?);
        let node = node.with("width", self.hidden_size).with("mode", self.rnn_mode.as_str());
        Ok(node.with("directions", self.directions()).outputs(3))
    }

    fn on_device(&self, form: &Form<'_>) -> Result<()> {
        form.set_all(self.layers(form, [0, 1, 2, 3].map(|input| form.input(input)))?)
    }

    /// As in Caffe2, only the gradient of the whole sequence flows back.
    fn backward_on_device(&self, form: &Form<'_>) -> Result<()> {
        let inputs = [0, 1, 2, 3].map(|input| form.input(input).apply("Track"));
        let results = self.layers(form, inputs)?[0];
        let gradients = form.node("Gradient", [results, form.input(6)].into_iter().chain(inputs)).outputs(4);
        form.set_all(gradients)
    }
}

/// cuDNN's scratch space and generator were blobs. They are empty here.
fn set_unused(facts: &mut Inference<'_>, mut outputs: Range<usize>) -> Result<()> {
    let empty = demitasse_runtime::Fact::constant(Tensor::zeros(DType::U8, &[0])?);
    outputs.try_for_each(|output| facts.set_fact(output, empty.clone()))
}

fn refuse_cpu(_: &Recurrent, _: &Call<'_>) -> Result<()> {
    Err(Error::unsupported("it runs only on a GPU").help("on the CPU, build the layer with rnn_cell.LSTM"))
}

/// One gate's matrix or bias among the weights of an LSTM.
#[derive(Arguments)]
struct Part {
    #[flatten]
    layers: Recurrent,
    layer: usize,
    /// "input" or "recurrent".
    input_type: String,
    /// A name from `rnn_cell.GetLSTMParamNames`.
    param_type: String,
}

impl Part {
    fn range(&self, sequence: &[Dim], weights: &[Dim]) -> Result<Range<usize>> {
        ensure!(
            self.layers.rnn_mode == "lstm",
            "rnn_mode is {:?}, but only an LSTM's gates have names",
            self.layers.rnn_mode
        );
        let sizes = self.layers.part_sizes(sequence, weights)?;
        let count = sizes.len() / 4;
        ensure!(self.layer < count, "layer is {}, but there are {count}", self.layer);
        let Some(side) = ["input", "recurrent"].iter().position(|side| *side == self.input_type) else {
            fail!("input_type is {:?}, but \"input\" or \"recurrent\" is wanted", self.input_type)
        };
        let (gate, kind) = self.param_type.rsplit_once('_').unwrap_or_default();
        let (Some(gate), "w" | "b") = (LSTM_GATES.iter().position(|name| *name == gate), kind) else {
            fail!("param_type is {:?}, but one of {LSTM_GATES:?} with _w or _b is wanted", self.param_type)
        };
        let part = 2 * self.layer + side + if kind == "b" { 2 * count } else { 0 };
        let length = sizes[part] / LSTM_GATES.len();
        let start = sizes[..part].iter().sum::<usize>() + gate * length;
        Ok(start..start + length)
    }

    fn get(&self, call: &Call<'_>) -> Result<()> {
        let range = self.range(call.dims(0)?, call.dims(1)?)?;
        call.output::<f32>(0, [range.len(), 1, 1])?.copy_from_slice(&call.input(1)?[range]);
        Ok(())
    }

    fn set(&self, call: &Call<'_>) -> Result<()> {
        let range = self.range(call.dims(0)?, call.dims(1)?)?;
        expect_count(call, 2, range.len())?;
        call.update::<f32>(1, 0)?[range].copy_from_slice(&call.input(2)?);
        Ok(())
    }
}

fn slice<'f, 'a>(form: &'f Form<'a>, range: Range<usize>) -> Wire<'f, 'a> {
    let [start, end] = [range.start, range.end].map(|bound| form.integers([bound as i64]));
    form.node("Slice", [form.input(1).reshape([-1]), start, end, form.integers([0])])
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<Recurrent>("Stacked LSTM or GRU layers, as one call of cuDNN. It runs only on a GPU.")
        .inputs("sequence, hidden, cell, weights")
        .outputs("results, last_hidden, last_cell, scratch, dropout_states")
        .shape(Recurrent::infer)
        .run(refuse_cpu)
        .device(Recurrent::on_device)
        .gradient(|gradient| {
            let inputs = [In(0), In(1), In(2), In(3), Out(3), Out(0), OutGrad(0)];
            let outputs = [InGrad(0), InGrad(1), InGrad(2), InGrad(3), Out(4), Out(3)];
            gradient.add("RecurrentGradient", &inputs, &outputs).map(drop)
        });
    ops.declare_as::<Recurrent>("RecurrentGradient", "The gradient of `Recurrent`.")
        .inputs("sequence, hidden, cell, weights, scratch, results, dresults")
        .outputs("dsequence, dhidden, dcell, dweights, dropout_states, scratch")
        .shape(|_, facts| {
            (0..4).try_for_each(|input| facts.set_like(input, input))?;
            set_unused(facts, 4..6)
        })
        .run(refuse_cpu)
        .device(Recurrent::backward_on_device);

    let example = |example: Example| {
        let example = example.floats(&[1, 1, 2]).floats(&[20]).with("rnn_mode", "lstm").with("hidden_size", 1);
        example.with("num_layers", 1).with("layer", 0).with("input_type", "input").with("param_type", "cell_w")
    };
    ops.declare_as::<Part>("RecurrentParamGet", "One gate's matrix or bias among the weights of `Recurrent`.")
        .inputs("sequence, weights")
        .outputs("part")
        .no_gradient()
        .shape(|op, facts| facts.set(0, facts.dtype(1)?, [op.range(facts.dims(0)?, facts.dims(1)?)?.len(), 1, 1]))
        .run(Part::get)
        .device(|op, form| form.set(0, slice(form, op.range(form.dims(0)?, form.dims(1)?)?).reshape([-1, 1, 1])))
        .example(example);
    ops.declare_as::<Part>("RecurrentParamSet", "Replaces one gate's matrix or bias among the weights of `Recurrent`.")
        .inputs("sequence, weights, part")
        .outputs("weights")
        .updates(&[(1, 0)])
        .no_gradient()
        .shape_like(&[1])
        .run(Part::set)
        .device(|op, form| {
            let range = op.range(form.dims(0)?, form.dims(1)?)?;
            ensure!(form.dims(2)?.volume() == range.len(), "the part has another size");
            let after = slice(form, range.end..form.size(form.dims(1)?.volume())?);
            let parts = [slice(form, 0..range.start), form.input(2).reshape([-1]), after];
            form.set(0, form.node("Concat", parts).with("axis", 0).shaped_as(1)?)
        })
        .example(move |given| example(given).floats(&[2]));
}
