//! How a model will run, for people to read.

use demitasse_runtime::Operator;

use crate::cpu::Layer;

/// One step of a region.
#[derive(Clone, Debug)]
pub struct StepOutline {
    /// What the back end does, such as `convolution`.
    pub action: &'static str,
    /// The types of the operators that it stands for, joined by `+`.
    pub operators: String,
    /// The blob that the last of them writes.
    pub output: String,
}

impl StepOutline {
    pub(crate) fn new<'a>(action: &'static str, operators: impl IntoIterator<Item = &'a Operator>) -> Self {
        let originals = |operator| Layer::of(operator).map_or(vec![operator], |layer| layer.operators().collect());
        let definitions: Vec<_> = operators.into_iter().flat_map(originals).map(Operator::definition).collect();
        let kinds: Vec<_> = definitions.iter().map(|definition| definition.kind()).collect();
        let output = definitions.last().and_then(|definition| definition.output.first().cloned());
        Self { action, operators: kinds.join("+"), output: output.unwrap_or_default() }
    }
}

/// One region of a model.
#[derive(Clone, Debug)]
pub struct RegionOutline {
    /// What runs it: `cpu`, `torch`, `workspace`, `branch` or `loop`.
    pub backend: &'static str,
    /// Its steps in order.
    pub steps: Vec<StepOutline>,
    /// For a branch, the regions of the side for a true condition, and those of the other. For a loop, its body's.
    pub sides: Vec<Vec<RegionOutline>>,
}
