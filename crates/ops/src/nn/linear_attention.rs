//! Linear attention, in which each head keeps a matrix that every token decays, corrects and reads.

use demitasse_kernels::{math, parallel_chunks_mut};
use demitasse_runtime::onnx::Form;
use demitasse_runtime::{Arguments, Call, Inference, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Dims, Extents};

use crate::support::heads::head_dims;

const STATE: usize = 3;
const DECAY: usize = 4;
const RATE: usize = 5;

#[derive(Arguments)]
struct LinearAttention {
    q_num_heads: usize,
    kv_num_heads: usize,
    /// The heads of the values, if there are more of those than of the keys. Otherwise zero.
    #[default(0)]
    v_num_heads: usize,
    /// Zero means one over the root of a key's width.
    #[default(0.0)]
    scale: f32,
}

/// The sizes of one problem.
struct Shapes {
    /// `[batch, heads, key width, value width]`.
    state: [Dim; 4],
    tokens: Dim,
    output_heads: usize,
}

impl Shapes {
    fn outputs(&self) -> [Dims; 3] {
        let [batch, heads, depth, width] = self.state;
        [
            Dims::from_slice(&[batch, self.tokens, Dim::from(self.output_heads) * width]),
            Dims::from_slice(&self.state),
            Dims::from_slice(&[batch, self.tokens, heads, depth, width]),
        ]
    }
}

/// An input with the axes `[batch, tokens, values]`.
#[derive(Clone, Copy)]
struct Tokens<'a> {
    values: &'a [f32],
    row_length: usize,
}

impl<'a> Tokens<'a> {
    fn new(call: &Call<'a>, input: usize) -> Result<Self> {
        let x = call.input::<f32>(input)?;
        Ok(Self { values: x.data, row_length: x.shape[2] })
    }

    /// An input that may be left out, and otherwise has one of two lengths of row.
    fn optional(call: &Call<'a>, input: usize, lengths: [usize; 2]) -> Result<Option<Self>> {
        let shape = call.shape(input)?;
        if shape == [0] {
            return Ok(None);
        }
        let leading = &call.shape(0)?[..2];
        let fits = shape.len() == 3 && shape[..2] == *leading && lengths.contains(&shape[2]);
        ensure!(fits, "{:?} is {shape:?}, but {leading:?} and then one of {lengths:?} is wanted", call.name(input));
        Self::new(call, input).map(Some)
    }

    /// One token's values for one of `heads` heads. A single value serves all heads.
    fn of_head(self, token: usize, head: usize, heads: usize) -> &'a [f32] {
        let row = &self.values[token * self.row_length..][..self.row_length];
        if row.len() == 1 { row } else { &row[head * row.len() / heads..][..row.len() / heads] }
    }
}

/// One run, with its shapes checked.
struct Problem<'o, 'a> {
    op: &'o LinearAttention,
    queries: Tokens<'a>,
    keys: Tokens<'a>,
    values: Tokens<'a>,
    decays: Option<Tokens<'a>>,
    rates: Option<Tokens<'a>>,
    token_count: usize,
    output_heads: usize,
}

/// What one head of one sequence writes.
struct Head<'a> {
    state: &'a mut [f32],
    /// For each token, the results of the query heads that read this state.
    results: Vec<&'a mut [f32]>,
    /// The state after each token, if that is wanted.
    history: Vec<&'a mut [f32]>,
}

impl Problem<'_, '_> {
    fn advance(&self, sequence: usize, head: usize, target: &mut Head<'_>) {
        let op = self.op;
        let heads = op.state_heads();
        let width = self.values.row_length / heads;
        let readers = self.output_heads / heads;
        let depth = target.state.len() / width;
        let scale = if op.scale == 0.0 { (depth as f32).sqrt().recip() } else { op.scale };
        let mut update = vec![0.0; width];
        for (step, results) in target.results.iter_mut().enumerate() {
            let token = sequence * self.token_count + step;
            let key = self.keys.of_head(token, head * op.kv_num_heads / heads, op.kv_num_heads);
            if let Some(decays) = self.decays {
                for (row, decay) in
                    target.state.chunks_mut(width).zip(decays.of_head(token, head, heads).iter().cycle())
                {
                    let factor = decay.exp();
                    row.iter_mut().for_each(|value| *value *= factor);
                }
            }
            update.copy_from_slice(self.values.of_head(token, head, heads));
            let mut rate = 1.0;
            if let Some(rates) = self.rates {
                rate = rates.of_head(token, head, heads)[0];
                target.state.chunks(width).zip(key).for_each(|(row, &key)| math::axpy(-key, row, &mut update));
            }
            target.state.chunks_mut(width).zip(key).for_each(|(row, &key)| math::axpy(rate * key, &update, row));
            for (reader, result) in (head * readers..).zip(results.chunks_mut(width)) {
                let query = self.queries.of_head(token, reader * op.q_num_heads / self.output_heads, op.q_num_heads);
                result.fill(0.0);
                target.state.chunks(width).zip(query).for_each(|(row, &query)| math::axpy(scale * query, row, result));
            }
            if let Some(snapshot) = target.history.get_mut(step) {
                snapshot.copy_from_slice(target.state);
            }
        }
    }
}

impl LinearAttention {
    fn state_heads(&self) -> usize {
        if self.v_num_heads == 0 { self.kv_num_heads } else { self.v_num_heads }
    }

    fn shapes(&self, queries: &[Dim], keys: &[Dim], values: &[Dim]) -> Result<Shapes> {
        let heads = [self.q_num_heads, self.kv_num_heads, self.state_heads()];
        let output_heads = heads[0].max(heads[2]);
        let is_grouped = heads[1] > 0 && heads[0] > 0 && output_heads.is_multiple_of(heads[1]);
        ensure!(
            is_grouped && (self.v_num_heads == 0 || (heads[0] == heads[1] && heads[2] == output_heads)),
            "the queries, keys and values have {heads:?} heads, which cannot be grouped"
        );
        ensure!([queries, keys, values].iter().all(|dims| dims.len() == 3), "inputs with 3 dimensions are wanted");
        let q @ [batch, _, tokens, depth] = head_dims(queries, Some(heads[0]))?;
        let k = head_dims(keys, Some(heads[1]))?;
        let v = head_dims(values, Some(heads[2]))?;
        let agrees = |other: [Dim; 4]| batch.may_equal(other[0]) && tokens.may_equal(other[2]);
        if !agrees(k) || !agrees(v) || !depth.may_equal(k[3]) || depth == 0 || v[3] == 0 || heads[0] < heads[1] {
            fail!("by heads, the queries are {q:?}, the keys {k:?} and the values {v:?}, which do not fit each other");
        }
        Ok(Shapes { state: [batch, v[1], depth, v[3]], tokens, output_heads })
    }

    fn infer(&self, facts: &Inference<'_>) -> Result<Shapes> {
        self.shapes(facts.dims(0)?, facts.dims(1)?, facts.dims(2)?)
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let shapes = self.shapes(call.dims(0)?, call.dims(1)?, call.dims(2)?)?;
        let [_, heads, depth, width] = shapes.state.map(|size| size.known().unwrap_or(0));
        let problem = Problem {
            op: self,
            queries: Tokens::new(call, 0)?,
            keys: Tokens::new(call, 1)?,
            values: Tokens::new(call, 2)?,
            decays: Tokens::optional(call, DECAY, [heads, heads * depth])?,
            rates: Tokens::optional(call, RATE, [heads, 1])?,
            token_count: call.shape(0)?[1],
            output_heads: shapes.output_heads,
        };
        let [result_dims, state_dims, history_dims] = shapes.outputs();
        let states = call.output::<f32>(1, &state_dims)?;
        if call.shape(STATE)? == [0] {
            states.fill(0.0);
        } else {
            call.expect_shape(STATE, &state_dims)?;
            states.copy_from_slice(&call.input::<f32>(STATE)?);
        }

        let new_head = |state| Head { state, results: Vec::new(), history: Vec::new() };
        let mut targets: Vec<_> = states.chunks_mut(depth * width).map(new_head).collect();
        let owner = |part: usize| part / heads / problem.token_count * heads + part % heads;
        let results = call.output::<f32>(0, &result_dims)?.chunks_mut(shapes.output_heads / heads * width);
        results.enumerate().for_each(|(part, results)| targets[owner(part)].results.push(results));
        let history = call.optional_output::<f32>(2, &history_dims)?.unwrap_or_default().chunks_mut(depth * width);
        history.enumerate().for_each(|(part, state)| targets[owner(part)].history.push(state));
        parallel_chunks_mut(&mut targets, 1, problem.token_count * depth * width, |indices, targets| {
            indices.zip(targets).for_each(|(index, target)| problem.advance(index / heads, index % heads, target));
        });
        Ok(())
    }

    fn onnx(&self, form: &Form<'_>) -> Result<()> {
        let is_given = |input: usize| form.fact(input).dims.as_deref() != Some(&[Dim::from(0)]);
        let rule = match (is_given(DECAY), is_given(RATE)) {
            (false, false) => "linear",
            (true, false) => "gated",
            (false, true) => "delta",
            (true, true) => "gated_delta",
        };
        let inputs = (0..=RATE).map(|input| if is_given(input) { form.input(input) } else { form.absent() });
        let node = form
            .node("LinearAttention", inputs)
            .with("update_rule", rule)
            .with("q_num_heads", self.q_num_heads)
            .with("kv_num_heads", self.kv_num_heads)
            .with("v_num_heads", self.v_num_heads)
            .with("scale", self.scale);
        node.outputs(form.output_count()).into_iter().enumerate().try_for_each(|(output, wire)| form.set(output, wire))
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<LinearAttention>(
        "onnx::LinearAttention",
        "For each token, a head's state is multiplied by `exp(decay)`, gains the outer product of the key and the value, \
         and is read by the query. With a `rate`, what is gained is that share of the state's error for the key. An \
         empty vector is an input left out.",
    )
    .inputs("Q, K, V, state, decay, rate")
    .outputs("Y, state, history?")
    .run(LinearAttention::run)
    .shape(|op, facts| {
        let mut outputs = op.infer(facts)?.outputs().into_iter().enumerate();
        outputs.try_for_each(|(output, dims)| facts.set(output, DType::F32, dims))
    })
    .flops(|op, facts| Ok(Dim::from(6) * op.infer(facts)?.outputs()[2].volume()))
    .onnx_since(29, LinearAttention::onnx)
    .example(|e| {
        let e = e.floats(&[2, 3, 8]).floats(&[2, 3, 4]).floats(&[2, 3, 6]).floats(&[2, 2, 2, 3]);
        e.floats(&[2, 3, 4]).floats(&[2, 3, 1]).with("q_num_heads", 4).with("kv_num_heads", 2).outputs(3)
    })
    .example(|e| {
        let e = e.floats(&[1, 2, 3]).floats(&[1, 2, 3]).floats(&[1, 2, 4]);
        let e = e.floats(&[0]).floats(&[0]).floats(&[0]);
        e.with("q_num_heads", 1).with("kv_num_heads", 1).with("v_num_heads", 2)
    });
}
