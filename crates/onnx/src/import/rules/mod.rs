//! A rule for each type of ONNX node. It composes Caffe2's operators where they do the same, and `onnx::…` elsewhere.

mod arithmetic;
mod attention;
mod caffe2;
mod layers;
mod movement;
mod reductions;
mod windows;

use std::collections::BTreeSet;

use demitasse_ops::compose::Val;
use demitasse_runtime::{Error, Result};
use demitasse_tensor::DType;

pub(super) use self::caffe2::{CAFFE2_DOMAIN, is_importable_from_caffe2};
use super::node::Node;

/// States a node's first output. It gives any others to [`Node::set`].
type Rule = for<'b> fn(&Node<'b>) -> Result<Val<'b>>;

/// Rules, each after the types of node that it is for.
type Rules = &'static [(&'static str, Rule)];

/// Rules that compute. For them, 16-bit floats are widened before and narrowed after.
const COMPUTING: [Rules; 5] = [arithmetic::RULES, attention::RULES, layers::RULES, reductions::RULES, windows::RULES];
const MOVING: [Rules; 2] = [arithmetic::CONVERSIONS, movement::RULES];

/// The types of node that can be imported, sorted.
pub fn importable_operators() -> Vec<&'static str> {
    let names = COMPUTING.iter().chain(&MOVING).flat_map(|rules| rules.iter().flat_map(|rule| rule.0.split(' ')));
    names.chain(["If"]).collect::<BTreeSet<_>>().into_iter().collect()
}

fn find(tables: &[Rules], kind: &str) -> Option<Rule> {
    let mut rules = tables.iter().flat_map(|rules| rules.iter());
    rules.find(|(kinds, _)| kinds.split(' ').any(|known| known == kind)).map(|rule| rule.1)
}

/// The outputs of a node, by its rule.
pub(super) fn apply(mut node: Node<'_>) -> Result<Vec<Option<Val<'_>>>> {
    if node.domain == CAFFE2_DOMAIN {
        caffe2::operator(&node)?;
        return node.finish();
    }
    let (rule, narrow) = match find(&COMPUTING, &node.kind) {
        Some(rule) => (Some(rule), node.widen_inputs()),
        None => (find(&MOVING, &node.kind), None),
    };
    let rule = rule.ok_or_else(|| Error::unsupported("it cannot be imported"))?;
    node.set(0, rule(&node)?);
    let mut outputs = node.finish()?;
    if let Some(dtype) = narrow {
        outputs.iter_mut().flatten().filter(|value| value.is(DType::F32)).for_each(|value| *value = value.cast(dtype));
    }
    Ok(outputs)
}
