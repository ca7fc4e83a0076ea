//! `Attention`, which includes the projections, and `MultiHeadAttention`, which starts after them.

use demitasse_ops::compose::Val;
use demitasse_runtime::{Error, Result, ensure, fail};
use demitasse_tensor::{DType, Dim};

use super::fused::with_bias;
use crate::import::node::Node;
use crate::import::rules::Rules;
use crate::import::rules::attention::{Attention, head_count};
use crate::import::rules::layers::product;

pub(super) const RULES: Rules = &[("Attention", self_attention), ("MultiHeadAttention", multi_head_attention)];

/// The three parts of the last axis, which have these sizes.
pub(super) fn thirds<'b>(joined: Val<'b>, sizes: [Val<'b>; 3]) -> [Val<'b>; 3] {
    let mut end = joined.builder.integer(0);
    sizes.map(|size| {
        let start = end;
        end = start + size;
        joined.between(-1, start, end)
    })
}

/// The size of an axis. It is a constant if the model declares it, so that what depends on it alone is folded.
pub(super) fn size_of(x: Val<'_>, axis: i64) -> Val<'_> {
    x.declared_size(axis).map_or_else(|| x.size(axis), |size| x.builder.integer(size as i64))
}

/// Whether each query may see each key, with four axes.
///
/// A vector holds each sequence's end. One of twice the batch's length then holds each sequence's start.
fn allowed_keys<'b>(mask: Val<'b>, batch: Val<'b>, key_count: Val<'b>) -> Result<Val<'b>> {
    let mask = mask.cast(DType::I64);
    let zero = mask.like(0);
    Ok(match mask.rank()? {
        1 => {
            let sequences = batch.count_up().unsqueeze(&[1, 2, 3]);
            let has_starts = mask.size(0).equals(batch + batch);
            let starts = has_starts.select(mask.gather(0, sequences + mask.size(0) - batch), zero);
            let keys = key_count.count_up();
            keys.less(mask.gather(0, sequences)).combine("And", keys.combine("GE", starts))
        }
        2 => zero.less(mask).unsqueeze(&[1, 2]),
        3 => zero.less(mask).unsqueeze(&[1]),
        rank => return Err(Error::unsupported(format!("its mask has {rank} dimensions, but 1 to 3 are wanted"))),
    })
}

/// The inputs of either node, once they are taken apart.
struct Operands<'b> {
    queries: Val<'b>,
    keys: Val<'b>,
    values: Val<'b>,
    /// Whether all three come from one input, and so have the same tokens.
    is_self_attention: bool,
    /// The earlier keys and values, as `[batch, heads, tokens, width]`.
    past: Option<[Val<'b>; 2]>,
    padding_mask: Option<Val<'b>>,
    bias: Option<Val<'b>>,
}

impl<'b> Operands<'b> {
    /// Puts the past before the keys and the values, and returns the operator that attends to them all.
    fn attention(&self, node: &Node<'b>, heads: usize) -> Result<Attention<'b>> {
        let mut attention = Attention::new(self.queries, self.keys, self.values, [Some(heads); 2]);
        if let Some([keys, values]) = self.past {
            attention.keys = Val::concat(&[keys, self.keys.split_heads(Some(heads))?], 2);
            attention.values = Val::concat(&[values, self.values.split_heads(Some(heads))?], 2);
            attention.past_length = Some(keys.size(2));
        }
        let hidden = self.queries.like(node.float("mask_filter_value").unwrap_or(-10000.0));
        attention.mask = self.bias;
        if let Some(mask) = self.padding_mask {
            let allowed = allowed_keys(mask, self.queries.size(0), attention.keys.size(-2))?;
            attention.mask = Some(with_bias(allowed.select(hidden.like(0), hidden), self.bias));
        }
        attention.scale = node.float("scale").filter(|&scale| scale != 0.0);
        if node.flag("unidirectional") {
            self.hide_later_keys(&mut attention);
        }
        Ok(attention)
    }

    /// Each query sees the keys up to its own position. If there are more keys than queries, the last sees them all.
    fn hide_later_keys(&self, attention: &mut Attention<'b>) {
        let tokens = |x: Val<'b>| x.fact().dims.and_then(|dims| dims.iter().nth_back(1).copied());
        let is_same = |count: Dim| count != Dim::UNKNOWN && Some(count) == tokens(self.keys);
        if self.is_self_attention || tokens(self.queries).is_some_and(is_same) {
            attention.right_window = Some(0);
            return;
        }
        let count = self.queries.size(1);
        let queries = count.count_up().unsqueeze(&[1]);
        let positions = with_bias(queries, attention.past_length.take());
        let is_earlier = attention.keys.size(-2).count_up().combine("LE", positions);
        let allowed = is_earlier.combine("Or", queries.equals(count - count.like(1)));
        let mask = attention.mask.unwrap_or_else(|| self.queries.like(0));
        attention.mask = Some(allowed.select(mask, mask.like(f64::NEG_INFINITY)));
    }
}

fn self_attention<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    for name in ["do_rotary", "past_present_share_buffer"] {
        node.refuse_flag(name)?;
    }
    // It has an effect only with `do_rotary`.
    node.ignore(&["rotary_embedding_dim"]);
    let heads = head_count(node, "num_heads")?;
    let x = node.input(0)?;
    let weights = node.input(1)?;
    let sizes = match node.ints("qkv_hidden_sizes").as_deref() {
        None | Some([]) => [size_of(weights, 1) / node.builder.integer(3); 3],
        Some(&[queries, keys, values]) => {
            let sum = queries.saturating_add(keys).saturating_add(values);
            let fits = weights.declared_size(1).is_none_or(|columns| columns as i64 == sum);
            ensure!(fits, "qkv_hidden_sizes add up to {sum}, but the weights are {}", weights.fact());
            [queries, keys, values].map(|size| node.builder.integer(size))
        }
        Some(other) => fail!("qkv_hidden_sizes is {other:?}, but three sizes are wanted"),
    };
    // Three products with parts of the weights save cutting up one result in every run.
    let matrices = thirds(weights, sizes);
    let biases = node.optional(2).map(|bias| thirds(bias, sizes));
    let projection = |part: usize| Ok::<_, Error>(with_bias(product(x, matrices[part])?, biases.map(|all| all[part])));
    let operands = Operands {
        queries: projection(0)?,
        keys: projection(1)?,
        values: projection(2)?,
        is_self_attention: true,
        past: node.optional(4).map(|past| [0, 1].map(|half| past.gather(0, node.builder.integer(half)))),
        padding_mask: node.optional(3),
        bias: node.optional(5),
    };
    let attention = operands.attention(node, heads)?;
    if node.has_output(1) {
        let halves = [attention.keys.split_heads(Some(heads))?, attention.values.split_heads(Some(heads))?];
        node.set(1, Val::concat(&halves.map(|half| half.unsqueeze(&[0])), 0));
    }
    Ok(attention.result())
}

/// The queries, keys and values, which may be packed as `[batch, tokens, heads, 2 or 3, width]`.
fn unpacked<'b>(node: &Node<'b>) -> Result<[Val<'b>; 3]> {
    let part = |packed: Val<'b>, index| packed.gather(3, node.builder.integer(index)).reshape(&[0, 0, -1]);
    let queries = node.input(0)?;
    Ok(match (node.optional(1), node.optional(2)) {
        (Some(keys), Some(values)) => [queries, keys, values],
        (Some(packed), None) if packed.rank()? == 5 => [queries, part(packed, 0), part(packed, 1)],
        (None, None) if queries.rank()? == 5 => [0, 1, 2].map(|index| part(queries, index)),
        _ => fail!("it lacks keys or values, and no input has the 5 dimensions of packed ones"),
    })
}

fn multi_head_attention<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    node.refuse_input(8, "past_sequence_length")?;
    node.refuse_input(9, "cache_indirection")?;
    let heads = head_count(node, "num_heads")?;
    let [mut queries, mut keys, mut values] = unpacked(node)?;
    if let Some(bias) = node.optional(3) {
        let width = size_of(queries, 2);
        let biases = thirds(bias, [width, width, size_of(bias, 0) - width - width]);
        queries = queries + biases[0];
        // Keys and values that are split into heads come from a cache, and have their biases.
        if keys.rank()? == 3 {
            keys = keys + biases[1];
            values = values + biases[2];
        }
    }
    let past = node.optional(6).map(|keys| Ok::<_, Error>([keys, node.input(7)?])).transpose()?;
    let operands = Operands {
        queries,
        keys,
        values,
        is_self_attention: node.optional(1).is_none(),
        past,
        padding_mask: node.optional(4),
        bias: node.optional(5),
    };
    let attention = operands.attention(node, heads)?;
    node.set(1, attention.keys.split_heads(Some(heads))?);
    node.set(2, attention.values.split_heads(Some(heads))?);
    Ok(attention.result())
}
