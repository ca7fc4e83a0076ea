//! Scaled dot-product attention, as ONNX defines it.

mod kernel;

use demitasse_runtime::onnx::Form;
use demitasse_runtime::{Arguments, Inference, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Dims, Extents};

use crate::support::broadcast::align_numpy;
use crate::support::compose::{self, Val, op};
use crate::support::heads::head_dims;
use crate::support::roles::DeclareRoles;

const MASK: usize = 3;
const PAST_LENGTH: usize = 4;
const KEY_LENGTHS: usize = 5;

/// The arguments of `onnx::Attention`.
#[derive(Arguments, Clone)]
pub struct Attention {
    /// These two are needed for inputs whose heads lie side by side on the last of three axes.
    q_num_heads: Option<usize>,
    kv_num_heads: Option<usize>,
    /// The default is one over the root of a head's width.
    scale: Option<f32>,
    /// If positive, a hyperbolic tangent limits the scores to this.
    #[default(0.0)]
    softcap: f32,
    /// How many keys before and after its own position a query sees. A causal one sees none after.
    left_window_size: Option<usize>,
    right_window_size: Option<usize>,
    /// The second output is the scores (0), after the cap (1), after the mask (2) or after the softmax (3).
    #[default(0)]
    qk_matmul_output_mode: usize,
    /// Whether a result of four axes is `[batch, tokens, heads, width]`. Only a model on the CPU asks for that.
    #[default(false)]
    pub tokens_first: bool,
}

/// An empty vector stands for an optional input that is left out.
fn is_given(dims: &[Dim]) -> bool {
    dims != [Dim::from(0)]
}

impl Attention {
    /// The operator's type.
    pub const KIND: &str = "onnx::Attention";

    /// The shapes of the scores and of the result.
    fn output_dims(&self, queries: &[Dim], keys: &[Dim], values: &[Dim]) -> Result<[Dims; 2]> {
        let q @ [_, heads, tokens, _] = head_dims(queries, self.q_num_heads)?;
        let k = head_dims(keys, self.kv_num_heads)?;
        let v = head_dims(values, self.kv_num_heads)?;
        let divides = heads.known().zip(k[1].known()).is_none_or(|(all, shared)| shared > 0 && all % shared == 0);
        let fits = divides && q[3].may_equal(k[3]) && (1..3).all(|axis| k[axis].may_equal(v[axis]));
        let batches = align_numpy(&q[..1], &k[..1]).and_then(|both| align_numpy(&both.result, &v[..1]));
        let (true, Ok(batch)) = (fits, batches.map(|all| all.result[0])) else {
            fail!(
                "as [batch, heads, tokens, width], the queries are {q:?}, the keys {k:?} and the values {v:?}, \
                 which do not fit each other"
            )
        };
        let result = match queries.len() {
            3 => Dims::from_slice(&[batch, tokens, heads * v[3]]),
            _ if self.tokens_first => Dims::from_slice(&[batch, tokens, heads, v[3]]),
            _ => Dims::from_slice(&[batch, heads, tokens, v[3]]),
        };
        Ok([Dims::from_slice(&[batch, heads, tokens, k[2]]), result])
    }

    fn infer(&self, facts: &Inference<'_>) -> Result<[Dims; 2]> {
        self.output_dims(facts.dims(0)?, facts.dims(1)?, facts.dims(2)?)
    }

    /// PyTorch's fused call, which takes either a mask or causality, and no other limit on what a query sees.
    fn on_device(&self, form: &Form<'_>) -> Result<()> {
        let has = |input: usize| input < form.input_count() && form.dims(input).is_ok_and(is_given);
        let past_length = if has(PAST_LENGTH) { form.integer_values(PAST_LENGTH)?[0] } else { 0 };
        let [scores, _] = self.output_dims(form.dims(0)?, form.dims(1)?, form.dims(2)?)?;
        let sees_all = self.right_window_size.is_none_or(|size| {
            scores[3].known().is_some_and(|keys| keys as i64 <= past_length.saturating_add(size as i64 + 1))
        });
        let is_causal = !sees_all && self.right_window_size == Some(0) && past_length == 0 && !has(MASK);
        let is_plain =
            self.softcap == 0.0 && !self.tokens_first && self.left_window_size.is_none() && !has(KEY_LENGTHS);
        ensure!(is_plain && (sees_all || is_causal) && form.output_count() == 1, "PyTorch has no such call");

        let mut inputs = Vec::new();
        for (input, heads) in [self.q_num_heads, self.kv_num_heads, self.kv_num_heads].into_iter().enumerate() {
            let [_, count, _, width] = head_dims(form.dims(input)?, heads)?;
            let mut x = form.input(input);
            if form.dims(input)?.len() == 3 {
                x = x.reshape([0, 0, form.size(count)? as i64, form.size(width)? as i64]).transpose(&[0, 2, 1, 3]);
            }
            inputs.push(x);
        }
        if has(MASK) {
            let mask = form.input(MASK);
            inputs.push(if form.dtype(MASK)? == DType::Bool { mask } else { mask.cast(form.dtype(0)?) });
        }
        let node = form.node("FusedAttention", inputs).with("is_causal", is_causal);
        let y = self.scale.map_or(node, |scale| node.with("scale", scale));
        form.set(0, if form.dims(0)?.len() == 3 { y.transpose(&[0, 2, 1, 3]).reshape([0, 0, -1]) } else { y })
    }

    /// What is added to the scores: the mask, and minus infinity for the keys that a query may not see.
    fn bias<'b>(&self, inputs: &[Val<'b>], queries: Val<'b>, keys: Val<'b>) -> Option<Val<'b>> {
        let builder = queries.builder;
        let optional = |input: usize| inputs.get(input).copied().filter(|x| x.fact().dims.is_none_or(|d| is_given(&d)));
        let allow = |allowed: Val<'b>| allowed.select(queries.like(0), queries.like(f64::NEG_INFINITY));
        let lengths = optional(KEY_LENGTHS).map(|lengths| lengths.unsqueeze(&[1, 2, 3]));
        let offset = match (optional(PAST_LENGTH), lengths) {
            (Some(past), _) => past,
            (None, Some(lengths)) => lengths - queries.size(2),
            (None, None) => builder.integer(0),
        };
        let positions = keys.size(2).count_up();
        let ahead = positions - (queries.size(2).count_up().unsqueeze(&[1]) + offset);
        let terms = [
            optional(MASK).map(|mask| if mask.is(DType::Bool) { allow(mask) } else { mask.cast(queries.dtype()) }),
            self.right_window_size.map(|size| allow(ahead.combine("LE", builder.integer(size as i64)))),
            self.left_window_size.map(|size| allow(ahead.combine("GE", builder.integer(-(size as i64))))),
            lengths.map(|lengths| allow(positions.less(lengths))),
        ];
        terms.into_iter().flatten().reduce(|a, b| a + b)
    }

    fn decompose<'b>(&self, inputs: &[Val<'b>]) -> Result<Vec<Val<'b>>> {
        let queries = inputs[0].split_heads(self.q_num_heads)?;
        let for_each_query_head = |x: Val<'b>| match x.declared_size(1) {
            Some(heads) if Some(heads) == queries.declared_size(1) => x,
            _ => x.gather(1, queries.size(1).count_up() / (queries.size(1) / x.size(1))),
        };
        let keys = for_each_query_head(inputs[1].split_heads(self.kv_num_heads)?);
        let values = for_each_query_head(inputs[2].split_heads(self.kv_num_heads)?);
        let scale = match self.scale {
            Some(scale) => queries.like(scale),
            None => queries.like(1) / queries.size(3).cast(queries.dtype()).math("Sqrt"),
        };
        let scores = queries.matmul(keys.transpose(&[0, 1, 3, 2])) * scale;
        let cap = scores.like(self.softcap);
        let capped = if self.softcap > 0.0 { (scores / cap).math("Tanh") * cap } else { scores };
        let bias = self.bias(inputs, queries, keys);
        let biased = bias.map_or(capped, |bias| capped + bias);
        let mut weights = if biased.is(DType::F64) {
            let powers = (biased - biased.reduce("Max", &[3])).math("Exp");
            powers / powers.reduce("Sum", &[3])
        } else {
            biased.cast(DType::F32).through(op("Softmax").with("axis", 3)).cast(scores.dtype())
        };
        if let Some(bias) = bias {
            let largest = bias.combine("onnx::ReduceMax", bias.builder.integers(&[-1]));
            weights = bias.like(f64::NEG_INFINITY).equals(largest).select(weights.like(0), weights);
        }
        let stage = self.qk_matmul_output_mode;
        let Some(&shown) = [scores, capped, biased, weights].get(stage) else {
            fail!("qk_matmul_output_mode is {stage}, but 0 to 3 is wanted")
        };
        let result = weights.matmul(values).join_heads_like(inputs[0])?;
        Ok(vec![if self.tokens_first && result.rank()? == 4 { result.transpose(&[0, 2, 1, 3]) } else { result }, shown])
    }

    /// Whether ONNX's `is_causal` says all that the windows and the lengths do.
    fn is_simply_causal(&self, input_count: usize) -> bool {
        self.right_window_size == Some(0) && self.left_window_size.is_none() && input_count <= PAST_LENGTH
    }

    /// The inputs of ONNX's node: three in one layout, and a mask if any keys are hidden in a way that it lacks.
    fn node_inputs<'b>(&self, inputs: &[Val<'b>]) -> Result<Vec<Val<'b>>> {
        let queries = inputs[0].split_heads(self.q_num_heads)?;
        let keys = inputs[1].split_heads(self.kv_num_heads)?;
        let mut operands = inputs[..MASK].to_vec();
        if operands.iter().any(|x| x.rank().ok() != Some(3)) {
            operands = vec![queries, keys, inputs[2].split_heads(self.kv_num_heads)?];
        }
        // Here one sequence of keys may serve a whole batch of queries, which ONNX's node does not allow.
        let batches = [queries.fact().known_dims()?[0], keys.fact().known_dims()?[0]];
        if batches[0] != batches[1] && !batches.contains(&Dim::UNKNOWN) {
            let ones = queries.builder.integers(&vec![1; operands[0].rank()? as usize - 1]);
            let batch = Val::list(&[inputs[0].size(0), ones]);
            operands[1..].iter_mut().for_each(|x| *x = x.combine("onnx::Expand", batch));
        }
        let right_window_size = if self.is_simply_causal(inputs.len()) { None } else { self.right_window_size };
        let bias = Self { right_window_size, ..self.clone() }.bias(inputs, queries, keys);
        // ONNX's mask has a row for each query, and a short row is padded where ours would be broadcast.
        let scores = Val::list(&[operands[0].size(-2), operands[1].size(-2)]);
        operands.extend(bias.map(|bias| bias.combine("onnx::Expand", scores)));
        Ok(operands)
    }

    fn onnx_node(&self, form: &Form<'_>) -> Result<()> {
        let is_joined = |input: usize| form.dims(input).is_ok_and(|dims| dims.len() == 3);
        let mut node = form
            .node("Attention", compose::lower_values(Self::node_inputs, self, form, MASK + 1)?)
            .with("is_causal", self.is_simply_causal(form.input_count()))
            .with("softcap", self.softcap)
            .with("qk_matmul_output_mode", self.qk_matmul_output_mode);
        if let Some(scale) = self.scale {
            node = node.with("scale", scale);
        }
        let mut result = node;
        if let (true, Some(heads), Some(shared)) = ((0..MASK).all(is_joined), self.q_num_heads, self.kv_num_heads) {
            node = node.with("q_num_heads", heads).with("kv_num_heads", shared);
        } else if is_joined(0) {
            result = node.transpose(&[0, 2, 1, 3]).reshape([0, 0, -1]);
        } else if self.tokens_first {
            result = node.transpose(&[0, 2, 1, 3]);
        }
        if form.output_count() > 1 {
            form.set(1, node.outputs(4)[3])?;
        }
        form.set(0, result)
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<Attention>(
        Attention::KIND,
        "`softmax(scale * Q * Kᵀ + mask) * V` for each head. A query that may see no key gives zeros. The queries \
         follow `past_length` keys, or else end where `key_lengths` says. An empty vector is an input left out.",
    )
    .inputs("Q, K, V, mask?, past_length?, key_lengths?")
    .outputs("Y, scores?")
    .on_host(&[PAST_LENGTH], &[])
    .run(Attention::run)
    .reads_rearranged(MASK)
    .shape(|op, facts| {
        let [scores, result] = op.infer(facts)?;
        facts.set(0, facts.dtype(0)?, result)?;
        facts.set(1, facts.dtype(0)?, scores)
    })
    .flops(|op, facts| {
        let [scores, result] = op.infer(facts)?;
        Ok(Dim::from(2) * scores[3] * (facts.dims(0)?.volume() + result.volume()))
    })
    .decomposition(Attention::decompose)
    .onnx_since(23, Attention::onnx_node)
    .device(Attention::on_device)
    .example(|e| e.floats(&[2, 2, 3, 4]).floats(&[2, 2, 5, 4]).floats(&[2, 2, 5, 3]).floats(&[3, 5]))
    .example(|e| e.floats(&[2, 2, 5, 4]).floats(&[1, 2, 3, 4]).floats(&[1, 2, 3, 2]).with("tokens_first", true))
    .example(|e| {
        let e = e.floats(&[2, 5, 8]).floats(&[2, 5, 4]).floats(&[2, 5, 6]).with("right_window_size", 0);
        e.with("q_num_heads", 4).with("kv_num_heads", 2).with("softcap", 1.5f32)
    })
    .example(|e| {
        let e = e.floats(&[2, 1, 3, 2]).floats(&[2, 1, 6, 2]).floats(&[2, 1, 6, 2]).floats(&[0]).floats(&[0]);
        e.values(&[2], &[2i64, 5]).with("left_window_size", 1).with("right_window_size", 0)
    })
    .example(|e| e.floats(&[1, 2, 2, 3]).floats(&[1, 1, 4, 3]).floats(&[1, 1, 4, 2]).with("scale", 0.3f32).outputs(2));
}
