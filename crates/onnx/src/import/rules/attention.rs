//! Attention, with its caches and its rotary embedding.

use demitasse_ops::compose::{Val, op};
use demitasse_proto::Argument;
use demitasse_runtime::{Result, ensure, fail};
use demitasse_tensor::DType;

use super::{Node, Rules};

pub(super) const RULES: Rules = &[
    ("Attention", attention),
    ("LinearAttention", linear_attention),
    ("RotaryEmbedding", |node| {
        let rotation = node.passing("onnx::RotaryEmbedding", &["num_heads", "rotary_embedding_dim", "interleaved"]);
        let tables = [node.input(0)?, node.input(1)?, node.input(2)?];
        Ok(node.builder.emit(rotation, &Vec::from_iter(tables.into_iter().chain(node.optional(3)))))
    }),
];

/// Rules that only move elements.
pub(super) const CACHES: Rules = &[("TensorScatter", |node| {
    let cache = node.input(0)?;
    let update = node.input(1)?;
    let axis = cache.axis(node.int("axis").unwrap_or(-2))?;
    ensure!(axis > 0, "its axis is the batch's");
    let starts = node.optional(2).unwrap_or_else(|| node.builder.integers(&[0]));
    let positions = starts.unsqueeze(&[1]) + update.size(axis).count_up();
    match node.text("mode").as_deref() {
        None | Some("linear") => write_to_cache(cache, update, positions, axis),
        Some("circular") => write_to_cache(cache, update, positions.combine("onnx::Mod", cache.size(axis)), axis),
        Some(other) => fail!("the mode is {other:?}, but linear or circular is wanted"),
    }
})];

/// The cache with each token of `update` at its position along `axis`. The positions are `[batch, tokens]`.
pub(super) fn write_to_cache<'b>(cache: Val<'b>, update: Val<'b>, positions: Val<'b>, axis: i64) -> Result<Val<'b>> {
    let other_axes = Vec::from_iter((1..cache.rank()?).filter(|&other| other != axis));
    let indices = positions.unsqueeze(&other_axes).combine("onnx::Expand", update.shape());
    Ok(cache.builder.emit(op("onnx::ScatterElements").with("axis", axis), &[cache, indices, update]))
}

/// An attribute that counts heads, and must be given.
pub(super) fn head_count(node: &Node<'_>, name: &str) -> Result<usize> {
    match node.int(name) {
        Some(count @ 1..0x10_0000) => Ok(count as usize),
        Some(count) => fail!("{name} is {count}, but a positive number is wanted"),
        None => fail!("it has no {name}"),
    }
}

/// The inputs and arguments of the one operator that every kind of attention becomes.
pub(super) struct Attention<'b> {
    pub queries: Val<'b>,
    pub keys: Val<'b>,
    pub values: Val<'b>,
    /// The heads of the queries, and those of the keys and values. Inputs with four axes need neither.
    heads: [Option<i64>; 2],
    pub mask: Option<Val<'b>>,
    /// How many of the keys come before the first query.
    pub past_length: Option<Val<'b>>,
    /// For each sequence, how many of the keys are not padding.
    pub key_lengths: Option<Val<'b>>,
    pub left_window: Option<i64>,
    pub right_window: Option<i64>,
    pub scale: Option<f32>,
    pub softcap: f32,
}

impl<'b> Attention<'b> {
    pub fn new(queries: Val<'b>, keys: Val<'b>, values: Val<'b>, heads: [Option<usize>; 2]) -> Self {
        Self {
            queries,
            keys,
            values,
            heads: heads.map(|count| Some(count? as i64)),
            mask: None,
            past_length: None,
            key_lengths: None,
            left_window: None,
            right_window: None,
            scale: None,
            softcap: 0.0,
        }
    }

    pub fn result(self) -> Val<'b> {
        self.emit(None)[0]
    }

    /// Adds the operator. With a `stage`, which is ONNX's `qk_matmul_output_mode`, the scores are a second output.
    fn emit(self, stage: Option<i64>) -> Vec<Val<'b>> {
        let builder = self.queries.builder;
        let mut definition = op("onnx::Attention");
        for (name, value) in [
            ("q_num_heads", self.heads[0]),
            ("kv_num_heads", self.heads[1]),
            ("left_window_size", self.left_window),
            ("right_window_size", self.right_window),
            ("qk_matmul_output_mode", stage),
        ] {
            definition.arg.extend(value.map(|value| Argument::new(name, value)));
        }
        for (name, value) in [("scale", self.scale), ("softcap", Some(self.softcap).filter(|&cap| cap != 0.0))] {
            definition.arg.extend(value.map(|value| Argument::new(name, value)));
        }
        let mut optional = vec![self.mask, self.past_length, self.key_lengths];
        while optional.pop_if(|input| input.is_none()).is_some() {}
        let mut inputs = vec![self.queries, self.keys, self.values.cast(self.queries.dtype())];
        inputs.extend(optional.into_iter().map(|input| input.unwrap_or_else(|| builder.nothing())));
        builder.emit_all(definition, &inputs, 1 + usize::from(stage.is_some()))
    }
}

/// The keys (input 1) or the values (2), after those of the past. They are also the output at that position.
fn with_past<'b>(node: &Node<'b>, input: usize, heads: Option<usize>) -> Result<Val<'b>> {
    let new = node.input(input)?;
    let Some(past) = node.optional(input + 3) else {
        node.set(input, new.split_heads(heads)?);
        return Ok(new);
    };
    let all = Val::concat(&[past, new.split_heads(heads)?], 2);
    node.set(input, all);
    Ok(all)
}

/// Since operator set 24, a mask may end before the keys do, and then hides the rest.
fn padded_mask<'b>(node: &Node<'b>, mask: Val<'b>, keys: Val<'b>) -> Result<Val<'b>> {
    let covers_keys = mask.declared_size(-1).is_some_and(|size| Some(size) == keys.declared_size(-2));
    if node.opset < 24 || covers_keys {
        return Ok(mask);
    }
    let zeros = node.builder.integers(&vec![0; (2 * mask.rank()? - 1).max(0) as usize]);
    let missing = Val::list(&[zeros, keys.size(-2) - mask.size(-1)]);
    Ok(if mask.is(DType::Bool) {
        mask.pad(missing, 0.0)
    } else {
        mask.cast(keys.dtype()).pad(missing, f64::NEG_INFINITY)
    })
}

fn attention<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    // The softmax is in float32, or in float64 if the inputs are.
    node.ignore(&["softmax_precision"]);
    let heads = ["q_num_heads", "kv_num_heads"].map(|name| usize::try_from(node.int(name)?).ok());
    let keys = with_past(node, 1, heads[1])?;
    let values = with_past(node, 2, heads[1])?;
    node.set_type(2, node.declared_type(2)?);

    let mut attention = Attention::new(node.input(0)?, keys, values, heads);
    attention.mask = node.optional(3).map(|mask| padded_mask(node, mask, keys)).transpose()?;
    attention.past_length = node.optional(4).map(|past| past.size(2));
    attention.key_lengths = node.optional(6);
    let [left, right] = ["left_window_size", "right_window_size"].map(|name| node.int(name).filter(|&size| size >= 0));
    attention.left_window = left;
    attention.right_window = if node.flag("is_causal") { Some(0) } else { right };
    attention.scale = node.float("scale");
    attention.softcap = node.float("softcap").unwrap_or(0.0);

    let stage = node.int("qk_matmul_output_mode").unwrap_or(0);
    let outputs = attention.emit(node.has_output(3).then_some(stage));
    if let Some(&scores) = outputs.get(1) {
        node.set(3, scores);
    }
    Ok(outputs[0])
}

fn linear_attention<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    node.ignore(&["chunk_size"]);
    let rule = node.text("update_rule").unwrap_or("gated_delta".into());
    let wanted = match rule.as_str() {
        "linear" => [false, false],
        "gated" => [true, false],
        "delta" => [false, true],
        "gated_delta" => [true, true],
        other => fail!("update_rule is {other:?}, which ONNX does not have"),
    };
    let given = [4, 5].map(|input| node.optional(input).is_some());
    ensure!(given == wanted, "decay and beta are given as {given:?}, but the rule {rule:?} wants {wanted:?}");
    let state_type = node.declared_type(if node.optional(3).is_some() { 3 } else { 0 })?;
    node.set_type(1, state_type);
    node.set_type(2, state_type);

    let mut inputs = vec![node.input(0)?, node.input(1)?, node.input(2)?];
    inputs.extend((3..6).map(|input| node.optional(input).unwrap_or_else(|| node.builder.nothing())));
    let attention = node.passing("onnx::LinearAttention", &["q_num_heads", "kv_num_heads", "v_num_heads", "scale"]);
    Ok(node.set_all(&node.builder.emit_all(attention, &inputs, node.output_count.max(2))))
}
