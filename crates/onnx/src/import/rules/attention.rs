//! The transformer nodes of operator set 23.

use demitasse_ops::compose::Val;
use demitasse_runtime::Result;
use demitasse_tensor::DType;

use super::{Node, Rules};

pub(super) const RULES: Rules = &[
    ("Attention", attention),
    ("RotaryEmbedding", |node| {
        let rotation = node.passing("onnx::RotaryEmbedding", &["num_heads", "rotary_embedding_dim", "interleaved"]);
        let tables = [node.input(0)?, node.input(1)?, node.input(2)?];
        Ok(node.builder.emit(rotation, &Vec::from_iter(tables.into_iter().chain(node.optional(3)))))
    }),
];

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
    // The softmax is always in float32.
    node.ignore(&["softmax_precision"]);
    let names = ["q_num_heads", "kv_num_heads", "scale", "softcap", "qk_matmul_output_mode"];
    let mut attention = node.passing("onnx::Attention", &names);
    let [left, right] = ["left_window_size", "right_window_size"].map(|name| node.int(name).filter(|&size| size >= 0));
    let right = if node.flag("is_causal") { Some(0) } else { right };
    for (name, size) in [("left_window_size", left), ("right_window_size", right)] {
        attention = size.into_iter().fold(attention, |attention, size| attention.with(name, size));
    }

    let heads = attention.argument("kv_num_heads").and_then(|heads| usize::try_from(heads.i?).ok());
    let keys = with_past(node, 1, heads)?;
    let values = with_past(node, 2, heads)?;
    let mask = node.optional(3).map(|mask| padded_mask(node, mask, keys)).transpose()?;
    let mut optional = vec![mask, node.optional(4).map(|past| past.size(2)), node.optional(6)];
    while optional.pop_if(|input| input.is_none()).is_some() {}
    let mut inputs = vec![node.input(0)?, keys, values];
    inputs.extend(optional.into_iter().map(|input| input.unwrap_or_else(|| node.builder.nothing())));

    let outputs = node.builder.emit_all(attention, &inputs, if node.output_count > 3 { 2 } else { 1 });
    if let Some(&scores) = outputs.get(1) {
        node.set(3, scores);
    }
    Ok(outputs[0])
}
