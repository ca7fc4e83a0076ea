//! `GroupQueryAttention`, which keeps a decoder's cache, and `RotaryEmbedding`.

use demitasse_ops::compose::{Val, op};
use demitasse_runtime::{Error, Result, ensure};
use demitasse_tensor::DType;

use super::attention::{size_of, thirds};
use super::fused::with_bias;
use crate::import::node::Node;
use crate::import::rules::Rules;
use crate::import::rules::attention::{Attention, head_count, write_to_cache};

pub(super) const RULES: Rules = &[("GroupQueryAttention", grouped_attention), ("RotaryEmbedding", rotary_embedding)];

/// The tables of a rotary embedding.
#[derive(Clone, Copy)]
struct Rotation<'b> {
    cosines: Val<'b>,
    sines: Val<'b>,
    /// Each token's row in the tables, as `[batch, tokens]`.
    positions: Val<'b>,
    is_interleaved: bool,
}

impl<'b> Rotation<'b> {
    /// Rotates the first `width` values of each head, or all of them if that is zero.
    fn apply(self, x: Val<'b>, heads: usize, width: i64) -> Val<'b> {
        let rotation = op("onnx::RotaryEmbedding").with("num_heads", heads as i64).with("rotary_embedding_dim", width);
        x.builder
            .emit(rotation.with("interleaved", self.is_interleaved), &[x, self.cosines, self.sines, self.positions])
    }

    /// How many values of a head the tables can rotate.
    fn width(self) -> Result<i64> {
        let pairs = self.cosines.declared_size(-1);
        Ok(2 * pairs.ok_or_else(|| Error::unsupported("the width of its table of cosines is not declared"))? as i64)
    }
}

/// The positions of the tokens of `x`, which count up from each sequence's start, as `[batch, tokens]`.
fn positions_from<'b>(starts: Val<'b>, x: Val<'b>) -> Val<'b> {
    let positions = starts.reshape(&[-1, 1]) + x.size(-2).count_up();
    positions.combine("onnx::Expand", Val::list(&[x.size(0), x.size(-2)]))
}

fn rotary_embedding<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    node.refuse_flag("is_packed_batching")?;
    let scale = node.float("scale").unwrap_or(1.0);
    ensure!(scale == 1.0, "its scale is {scale}, but only 1 can be imported");
    let x = node.input(0)?;
    let given = node.input(1)?;
    let rotation = Rotation {
        cosines: node.input(2)?,
        sines: node.input(3)?,
        positions: if given.rank()? < 2 { positions_from(given, x) } else { given },
        is_interleaved: node.flag("interleaved"),
    };
    let width = node.int("rotary_embedding_dim").unwrap_or(0);
    let heads = node.int("num_heads").unwrap_or(0);
    if x.rank()? == 4 || heads > 0 {
        return Ok(rotation.apply(x, heads.max(0) as usize, width));
    }
    // Without a number of heads, each is as wide as the tables.
    let head_width = rotation.width()?.max(1);
    if let Some(joined) = x.declared_size(2) {
        return Ok(rotation.apply(x, joined / head_width as usize, width));
    }
    let by_heads = x.reshape(&[0, 0, -1, head_width]).transpose(&[0, 2, 1, 3]);
    Ok(rotation.apply(by_heads, 0, width).transpose(&[0, 2, 1, 3]).reshape(&[0, 0, -1]))
}

/// Refuses what belongs to quantised and windowed caches, to norms inside the node, and to padded chunks.
fn refuse_extensions(node: &Node<'_>) -> Result<()> {
    node.refuse_flag("sliding_window_cache")?;
    node.refuse_flag("qk_output")?;
    for name in ["k_quant_type", "v_quant_type"] {
        if let Some(kind) = node.text(name).filter(|kind| kind != "NONE") {
            return Err(Error::unsupported(format!("{name} is {kind:?}, but a quantised cache cannot be imported")));
        }
    }
    for (input, name) in (12..).zip(["k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"]) {
        node.refuse_input(input, name)?;
    }
    node.ignore(&["kv_cache_bit_width", "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"]);
    Ok(())
}

/// The queries, keys and values, which may lie side by side in the first input.
fn unpacked<'b>(node: &Node<'b>, [heads, shared_heads]: [usize; 2]) -> Result<[Val<'b>; 3]> {
    let first = node.input(0)?;
    if let Some(keys) = node.optional(1) {
        return Ok([first, keys, node.input(2)?]);
    }
    let count = |heads: usize| node.builder.integer(heads as i64);
    let width = size_of(first, 2) / count(heads + 2 * shared_heads);
    Ok(thirds(first, [heads, shared_heads, shared_heads].map(|heads| width * count(heads))))
}

fn grouped_attention<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    refuse_extensions(node)?;
    let heads = [head_count(node, "num_heads")?, head_count(node, "kv_num_heads")?];
    let [mut queries, mut keys, values] = unpacked(node, heads)?;
    let one = node.builder.integer(1);
    let zero = one.like(0);
    let lengths = node.input(5)?.cast(DType::I64).reshape(&[-1]) + one;
    let longest = node.input(6)?.cast(DType::I64).reshape(&[]);
    let tokens = queries.size(1);
    // A prompt that is shorter than the batch's longest is padded at its end, and starts at zero.
    let starts = (lengths - tokens).max(zero);

    let is_interleaved = node.flag("rotary_interleaved");
    if node.flag("do_rotary") {
        let mut positions = positions_from(starts, queries);
        if let Some(given) = node.optional(9) {
            // Of a first prompt's positions, only the first counts.
            let first = given.reshape(&[-1]).gather(0, zero);
            positions = tokens.equals(longest).select(positions_from(first, queries), given);
        }
        let rotation = Rotation { cosines: node.input(7)?, sines: node.input(8)?, positions, is_interleaved };
        queries = rotation.apply(queries, heads[0], rotation.width()?);
        keys = rotation.apply(keys, heads[1], rotation.width()?);
    }

    // The cache keeps its size if it has room, and otherwise grows to the longest sequence.
    let present = |new: Val<'b>, past: Option<Val<'b>>| -> Result<Val<'b>> {
        let new = new.split_heads(Some(heads[1]))?;
        let past = past.unwrap_or_else(|| new.slice(2, 0, 0, 1));
        let growth = Val::list(&[node.builder.integers(&[0; 6]), (longest - past.size(2)).max(zero), zero]);
        write_to_cache(past.pad(growth, 0.0), new, starts.unsqueeze(&[1]) + new.size(2).count_up(), 2)
    };
    let keys = present(keys, node.optional(3))?;
    let values = present(values, node.optional(4))?;
    node.set(1, keys);
    node.set(2, values);

    let mut attention = Attention::new(queries, keys, values, heads.map(Some));
    let is_causal = node.int("causal") != Some(0);
    attention.key_lengths = Some(if is_causal { starts + tokens } else { lengths });
    attention.right_window = is_causal.then_some(0);
    // The window includes the query's own position.
    attention.left_window = node.int("local_window_size").filter(|&size| size > 0).map(|size| size - 1);
    attention.scale = node.float("scale").filter(|&scale| scale != 0.0);
    attention.softcap = node.float("softcap").unwrap_or(0.0);
    attention.mask = node.optional(10).map(|bias| {
        bias.pad(Val::list(&[node.builder.integers(&[0; 7]), keys.size(2) - bias.size(3)]), f64::NEG_INFINITY)
    });
    let smooth = node.flag("smooth_softmax").then(|| queries.like(0));
    Ok(match node.optional(11).or(smooth) {
        Some(sinks) => with_sinks(attention, starts, sinks).result(),
        None => attention.result(),
    })
}

/// Adds a key whose score is a number for each head and whose value is zero, so that it only draws weight away.
///
/// Every query must see that key, so the mask takes over from the windows and the lengths.
fn with_sinks<'b>(mut attention: Attention<'b>, starts: Val<'b>, sinks: Val<'b>) -> Attention<'b> {
    let builder = sinks.builder;
    let count = attention.keys.size(2);
    let keys = count.count_up();
    let positions = starts.unsqueeze(&[1, 2, 3]) + attention.queries.size(1).count_up().unsqueeze(&[1]);
    let limits = [
        attention.key_lengths.take().map(|lengths| keys.less(lengths.unsqueeze(&[1, 2, 3]))),
        attention.right_window.take().map(|size| keys.combine("LE", positions + builder.integer(size))),
        attention.left_window.take().map(|size| keys.combine("GE", positions - builder.integer(size))),
    ];
    let hide = |mask: Val<'b>, allowed: Val<'b>| allowed.select(mask, sinks.like(f64::NEG_INFINITY));
    let mask = limits.into_iter().flatten().fold(with_bias(sinks.like(0), attention.mask), hide);
    let one_more = |x: Val<'b>, axis: usize| {
        let mut pads = [0; 8];
        pads[4 + axis] = 1;
        x.pad(builder.integers(&pads), 0.0)
    };
    let is_sink = (count + builder.integer(1)).count_up().equals(count);
    attention.mask = Some(is_sink.select(sinks.reshape(&[-1, 1, 1]), one_more(mask, 3)));
    attention.keys = one_more(attention.keys, 2);
    attention.values = one_more(attention.values, 2);
    attention
}
