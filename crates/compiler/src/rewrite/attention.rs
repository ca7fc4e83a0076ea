//! `softmax(q * kᵀ * scale + mask) * v`, with the scale in any place, is one Attention.
//!
//! It then behaves as PyTorch's does: a query whose keys are all masked by minus infinity gives zeros, and a NaN among
//! the inputs gives NaN. PyTorch's exporter spells the first of these by replacing every NaN among the weights.

use demitasse_ir::{Graph, Match, NodeId, Patch, Pattern, ValueId};
use demitasse_ops::compose::op;
use demitasse_ops::{Attention, BatchMatMul, Softmax, Transpose};
use demitasse_tensor::{DType, Dim};

pub(super) fn rule(graph: &Graph, node: NodeId) -> Option<Patch> {
    let [q, k, v, mask] = ["q", "k", "v", "mask"].map(Pattern::value);
    let product = Pattern::call::<BatchMatMul>([q, k]).named("product");
    let factor = Pattern::value("factor");
    let scores = (&product * &factor).or((&product / &factor).named("quotient")).or(product.clone());
    let weights = (&scores + mask).or(scores).op::<Softmax>().named("weights");
    let is_nan = Pattern::operator("IsNaN", vec![weights.clone()]);
    let guarded = Pattern::operator("onnx::Where", vec![is_nan, 0.0.into(), weights.clone()]).named("guarded");
    let attention = Pattern::call::<BatchMatMul>([guarded.or(weights), v]).named("result");
    attention.find_all(graph, node).find_map(|found| replace(graph, &found))
}

/// The number that a constant with one element holds, if multiplying by it adds no axis to heads.
fn number(graph: &Graph, value: ValueId) -> Option<f64> {
    let constant = graph.facts[value].value.as_ref().filter(|constant| constant.len() == 1 && constant.rank() <= 3)?;
    constant.to_f64s().ok()?.pop()
}

/// Takes a constant factor off a value, and returns both.
fn unscaled(graph: &Graph, value: ValueId) -> (ValueId, f64) {
    let [x, factor] = ["x", "factor"].map(Pattern::value);
    let scaled = (&x * &factor).or((&x / &factor).named("quotient"));
    let split = |found: Match<'_>| Some((found["x"], factor_of(graph, &found)?));
    scaled.find_all_of(graph, value).find_map(split).unwrap_or((value, 1.0))
}

fn factor_of(graph: &Graph, found: &Match<'_>) -> Option<f64> {
    let factor = found.get("factor").map_or(Some(1.0), |factor| number(graph, factor))?;
    Some(if found.get("quotient").is_some() { factor.recip() } else { factor })
}

/// Whether an axis of this size may be broadcast to the other, which Attention does only with a batch or a mask.
fn may_grow(size: Dim, other: Dim) -> bool {
    size == 1 && other != 1
}

fn replace(graph: &Graph, found: &Match<'_>) -> Option<Patch> {
    let dims = |name: &str| graph.facts[found[name]].dims.as_deref();
    let scores = dims("product")?;
    let result = dims("result").filter(|result| result.len() == scores.len())?;
    let rank = scores.len();
    let has_all_heads = |name: &str| {
        dims(name)
            .is_some_and(|dims| dims.len() == rank && (1..rank - 2).all(|axis| !may_grow(dims[axis], result[axis])))
    };
    let is_plain = |name: &str| found.arguments(name).is_some_and(|op: &BatchMatMul| !op.trans_a && !op.trans_b);
    let is_over_keys = found.arguments("weights").is_some_and(|op: &Softmax| [-1, rank as i64 - 1].contains(&op.axis));
    let is_private = graph.reader_count(found["product"]) == 1
        && match found.get("guarded") {
            Some(guarded) => graph.reader_count(guarded) == 1 && graph.reader_count(found["weights"]) <= 3,
            None => graph.reader_count(found["weights"]) == 1,
        };
    let mask_fits = found.get("mask").is_none()
        || dims("mask").is_some_and(|mask| {
            mask.len() <= rank && scores.iter().rev().zip(mask.iter().rev()).all(|(&size, &own)| !may_grow(size, own))
        });
    let fits = matches!(rank, 3 | 4)
        && graph.facts[found["q"]].dtype.is_some_and(|dtype| dtype.is_float() && dtype != DType::F64)
        && ["q", "k", "v"].into_iter().all(has_all_heads)
        && ["product", "result"].into_iter().all(is_plain)
        && is_private;
    if !fits || !is_over_keys || !mask_fits {
        return None;
    }

    let (queries, query_factor) = unscaled(graph, found["q"]);
    let (columns, key_factor) = unscaled(graph, found["k"]);
    let scale = factor_of(graph, found)? * query_factor * key_factor;
    // The keys are the columns of the right factor. A transposition that made them so is undone.
    let transposition = Pattern::value("keys").op::<Transpose>().named("columns").find_all_of(graph, columns).next();
    let (keys, mut axes) = match &transposition {
        Some(found) => (found["keys"], found.arguments::<Transpose>("columns")?.permutation(rank).ok()?.to_vec()),
        None => (columns, (0..rank).collect()),
    };
    axes.swap(rank - 2, rank - 1);

    let inputs: Vec<_> = [queries, keys, found["v"]].into_iter().chain(found.get("mask")).collect();
    Patch::replace_from(graph, &inputs, |inputs| {
        let mut inputs = inputs.to_vec();
        if !axes.is_sorted() {
            inputs[1] = inputs[1].transpose(&axes.iter().map(|&axis| axis as i64).collect::<Vec<_>>());
        }
        let mut attention = op(Attention::KIND).with("scale", scale as f32);
        if rank == 3 {
            attention = attention.with("q_num_heads", 1).with("kv_num_heads", 1);
            if let Some(mask) = inputs.get_mut(3).filter(|mask| mask.rank().is_ok_and(|rank| rank == 3)) {
                *mask = mask.unsqueeze(&[1]);
            }
        }
        inputs[0].builder.emit(attention, &inputs)
    })
}

#[test]
fn scaled_products_and_a_softmax_become_attention() {
    use super::testing::{Case, ramp};
    let case = Case::new(&[1, 2, 3, 4]).number("half", 0.5).weight("mask", ramp(&[3, 3]));
    let mut lines = [
        "q = Mul(x, half)",
        "k = Transpose(x, axes=[0, 1, 3, 2])",
        "product = BatchMatMul(q, k)",
        "scores = Div(product, half)",
        "masked = Add(mask, scores)",
        "weights = Softmax(masked, axis=3)",
        "y = BatchMatMul(weights, x)",
        "return y",
    ];
    case.check(rule, &lines, &["y = onnx::Attention(x, x, x, mask, scale=1.0)", "return y"]);
    lines[7] = "return y, weights";
    case.check_unchanged(rule, &lines);
    lines[7] = "return y";
    lines[5] = "weights = Softmax(masked, axis=2)";
    case.check_unchanged(rule, &lines);
}
