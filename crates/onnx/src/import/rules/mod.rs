//! A rule for each type of ONNX node. It composes Caffe2's operators where they do the same, and `onnx::…` elsewhere.

mod activations;
mod arithmetic;
mod attention;
mod caffe2;
mod containers;
mod detection;
mod einsum;
mod gguf;
mod layers;
mod losses;
mod microsoft;
mod movement;
mod norms;
mod optimizers;
mod packing;
mod quantized;
mod random;
mod recurrent;
mod reductions;
mod sampling;
mod signal;
mod types;
mod wide_convolution;
mod windows;

use std::collections::BTreeSet;

use demitasse_ops::compose::Val;
use demitasse_runtime::{Error, Result};

use self::caffe2::{CAFFE2_DOMAIN, is_importable_from_caffe2};
pub(super) use self::reductions::softmax_along;
use super::flex_attention::is_flex_attention;
use super::is_standard;
use super::node::Node;

/// States a node's first output. It gives any others to [`Node::set`].
type Rule = for<'b> fn(&Node<'b>) -> Result<Val<'b>>;

/// Rules, each after the types of node that it is for.
type Rules = &'static [(&'static str, Rule)];

/// Rules that compute. For them, 16-bit floats are widened before and narrowed after.
const COMPUTING: &[Rules] = &[
    activations::RULES,
    arithmetic::RULES,
    attention::RULES,
    detection::RULES,
    einsum::RULES,
    layers::RULES,
    losses::RULES,
    norms::RULES,
    quantized::PRODUCTS,
    recurrent::RULES,
    reductions::RULES,
    sampling::RULES,
    signal::RULES,
    windows::RULES,
];
const MOVING: &[Rules] = &[
    arithmetic::CONVERSIONS,
    attention::CACHES,
    containers::RULES,
    gguf::RULES,
    movement::RULES,
    packing::RULES,
    quantized::CONVERSIONS,
    random::RULES,
    recurrent::MOVES,
    signal::TABLES,
];

/// Standard nodes that hold graphs, and so have no rule.
const CONTROL: &[&str] = &["If", "Loop", "Scan", "SequenceMap"];

fn kinds(tables: &[Rules]) -> impl Iterator<Item = &'static str> {
    tables.iter().flat_map(|rules| rules.iter().flat_map(|rule| rule.0.split(' ')))
}

/// The types of standard node that can be imported, sorted.
pub fn importable_operators() -> Vec<&'static str> {
    let names = kinds(COMPUTING).chain(kinds(MOVING)).chain(CONTROL.iter().copied());
    names.collect::<BTreeSet<_>>().into_iter().collect()
}

fn find(tables: &[Rules], kind: &str) -> Option<Rule> {
    let mut rules = tables.iter().flat_map(|rules| rules.iter());
    rules.find(|(kinds, _)| kinds.split(' ').any(|known| known == kind)).map(|rule| rule.1)
}

fn computing_rule(domain: &str, kind: &str) -> Option<Rule> {
    if is_standard(Some(domain)) {
        return find(if microsoft::IN_STANDARD_DOMAIN.contains(&kind) { microsoft::RULES } else { COMPUTING }, kind);
    }
    match domain {
        microsoft::DOMAIN => find(microsoft::RULES, kind),
        optimizers::DOMAIN => find(&[optimizers::RULES], kind),
        _ => None,
    }
}

/// Whether a node computes, so that 16-bit floats are widened for it.
pub(super) fn computes(domain: &str, kind: &str) -> bool {
    computing_rule(domain, kind).is_some()
}

pub(super) fn is_importable(domain: &str, kind: &str) -> bool {
    if domain == CAFFE2_DOMAIN {
        return is_importable_from_caffe2(kind);
    }
    let only_moves = || find(MOVING, kind).is_some() || CONTROL.contains(&kind);
    computes(domain, kind) || is_flex_attention(domain, kind) || (is_standard(Some(domain)) && only_moves())
}

/// The outputs of a node, by its rule.
pub(super) fn apply(mut node: Node<'_>) -> Result<Vec<Option<Val<'_>>>> {
    if node.domain == CAFFE2_DOMAIN {
        caffe2::operator(&node)?;
        return node.finish();
    }
    let rule = match computing_rule(&node.domain, &node.kind) {
        Some(rule) => {
            node.widen_inputs()?;
            rule
        }
        None => find(MOVING, &node.kind).ok_or_else(|| Error::unsupported("it cannot be imported"))?,
    };
    if is_standard(Some(&node.domain)) {
        types::check(&node)?;
    }
    node.set(0, rule(&node)?);
    node.finish()
}
