//! The transformer nodes of operator set 23, spelled out.

use demitasse_runtime::{Result, fail};
use demitasse_tensor::DType;

use super::builder::op;
use super::{Node, Rules, Val};

pub(super) const RULES: Rules = &[("Attention", attention), ("RotaryEmbedding", rotate)];

/// `[batch, heads, tokens, width]`, from that or from `[batch, tokens, heads × width]`.
fn by_heads(x: Val<'_>, heads: Option<i64>) -> Result<Val<'_>> {
    match (x.rank()?, heads) {
        (4, _) => Ok(x),
        (3, Some(heads)) => Ok(x.reshape(&[0, 0, heads, -1]).transpose(&[0, 2, 1, 3])),
        (rank, _) => fail!("an input has {rank} dimensions, but 4 are wanted, or 3 and the number of heads"),
    }
}

/// Undoes [`by_heads`], if `like` went through it.
fn shaped_like<'b>(x: Val<'b>, like: Val<'b>) -> Result<Val<'b>> {
    Ok(if like.rank()? == 3 { x.transpose(&[0, 2, 1, 3]).reshape(&[0, 0, -1]) } else { x })
}

/// What is added to the scores: the mask, and minus infinity for the keys that a query may not see.
fn bias<'b>(node: &Node<'b>, queries: Val<'b>, keys: Val<'b>) -> Result<Option<Val<'b>>> {
    let (builder, lengths) = (node.builder, node.optional(6).map(|lengths| lengths.unsqueeze(&[1, 2, 3])));
    let allow = |allowed: Val<'b>| allowed.select(queries.like(0), queries.like(f64::NEG_INFINITY));
    let mut terms = Vec::new();
    if let Some(mask) = node.optional(3) {
        let mask = if mask.is(DType::Bool) { allow(mask) } else { mask.cast(queries.dtype()) };
        let zeros = builder.integers(&vec![0; (2 * mask.rank()? - 1).max(0) as usize]);
        let is_short =
            node.opset >= 24 && mask.declared_size(-1).is_none_or(|size| Some(size) != keys.declared_size(2));
        let missing = Val::list(&[zeros, keys.size(2) - mask.size(-1)]);
        terms.push(if is_short { mask.pad(missing, f64::NEG_INFINITY) } else { mask });
    }
    let offset = match (node.optional(4), lengths) {
        (Some(past), _) => past.size(2),
        (None, Some(lengths)) => lengths - queries.size(2),
        (None, None) => builder.integer(0),
    };
    let places = keys.size(2).count_up();
    let ahead = places - (queries.size(2).count_up().unsqueeze(&[1]) + offset);
    let [left, right] = ["left_window_size", "right_window_size"].map(|name| node.int(name).filter(|&size| size >= 0));
    let right = if node.flag("is_causal") { Some(0) } else { right };
    terms.extend(right.map(|size| allow(ahead.combine("LE", builder.integer(size)))));
    terms.extend(left.map(|size| allow(ahead.combine("GE", builder.integer(-size)))));
    terms.extend(lengths.map(|lengths| allow(places.less(lengths))));
    Ok(terms.into_iter().reduce(|a, b| a + b))
}

fn attention<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    // The softmax is always in float32.
    node.ignore(&["softmax_precision"]);
    let (queries, shared_heads) = (by_heads(node.input(0)?, node.int("q_num_heads"))?, node.int("kv_num_heads"));
    let [keys, values] = [1, 2].map(|input| -> Result<Val<'b>> {
        let new = by_heads(node.input(input)?, shared_heads)?;
        let all = node.optional(input + 3).map_or(new, |past| Val::concat(&[past, new], 2));
        node.set(input, all);
        Ok(match all.declared_size(1) {
            Some(heads) if Some(heads) == queries.declared_size(1) => all,
            _ => all.gather(1, queries.size(1).count_up() / (queries.size(1) / all.size(1))),
        })
    });
    let (keys, values) = (keys?, values?);
    let usual_scale = || queries.like(1) / queries.size(3).cast(queries.dtype()).math("Sqrt");
    let scores = queries.matmul(keys.transpose(&[0, 1, 3, 2]))
        * node.float("scale").map_or_else(usual_scale, |scale| queries.like(scale));
    let cap = node.float("softcap").filter(|&cap| cap > 0.0).map(|cap| scores.like(cap));
    let (capped, bias) = (cap.map_or(scores, |cap| (scores / cap).math("Tanh") * cap), bias(node, queries, keys)?);
    let biased = bias.map_or(capped, |bias| capped + bias);
    let mut weights = biased.cast(DType::F32).through(op("Softmax").with("axis", 3)).cast(scores.dtype());
    if let Some(bias) = bias {
        let sees_any = bias.like(f64::NEG_INFINITY).less(bias.combine("onnx::ReduceMax", node.builder.integers(&[-1])));
        weights = sees_any.select(weights, weights.like(0));
    }
    let stage = node.int("qk_matmul_output_mode").unwrap_or(0);
    let Some(&shown) = [scores, capped, biased, weights].get(stage as usize) else {
        fail!("qk_matmul_output_mode is {stage}, but 0 to 3 is wanted")
    };
    node.set(3, shown);
    shaped_like(weights.matmul(values), node.input(0)?)
}

fn rotate<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let (x, builder) = (by_heads(node.input(0)?, node.int("num_heads"))?, node.builder);
    let width =
        node.int("rotary_embedding_dim").filter(|&width| width > 0).map_or(x.size(3), |width| builder.integer(width));
    let (zero, half) = (builder.integer(0), width / builder.integer(2));
    let [cos, sin] = [node.input(1)?, node.input(2)?].map(|table| {
        node.optional(3).map_or(table, |places| table.gather(0, places)).between(2, zero, half).unsqueeze(&[1])
    });
    let (part, is_interleaved) = (x.between(3, zero, width), node.flag("interleaved"));
    let [a, b] = match is_interleaved {
        true => [0, 1].map(|first| part.slice(3, first, i64::MAX, 2)),
        false => [part.between(3, zero, half), part.between(3, half, width)],
    };
    let halves = [a * cos - b * sin, a * sin + b * cos];
    let turned = match is_interleaved {
        true => Val::concat(&halves.map(|half| half.unsqueeze(&[4])), 4).reshape(&[0, 0, 0, -1]),
        false => Val::concat(&halves, 3),
    };
    shaped_like(Val::concat(&[turned, x.between(3, width, x.size(3))], 3), node.input(0)?)
}
