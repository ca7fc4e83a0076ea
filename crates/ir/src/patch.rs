//! What a rule puts in a node's place.

use std::sync::Arc;

use demitasse_ops::compose::{Builder, Fragment, Val};
use demitasse_runtime::Result;
use demitasse_tensor::Tensor;

use crate::{Graph, ValueId};

/// Operators that compute a node's outputs from earlier values. It is applied only if it gives all that are read.
pub struct Patch {
    pub(crate) fragment: Fragment,
    pub(crate) inputs: Vec<ValueId>,
    pub(crate) packed: Vec<(ValueId, Unpack)>,
}

/// Makes a constant again from the form that a rule has packed it in.
pub type Unpack = Arc<dyn Fn() -> Result<Tensor> + Send + Sync>;

impl Patch {
    /// Replaces the node with a fragment that reads `inputs`.
    pub fn new(fragment: Fragment, inputs: Vec<ValueId>) -> Self {
        Self { fragment, inputs, packed: Vec::new() }
    }

    /// Notes that the patch holds a constant in another form, so that the model need not keep the constant too.
    #[must_use]
    pub fn packing(mut self, value: ValueId, unpack: impl Fn() -> Result<Tensor> + Send + Sync + 'static) -> Self {
        self.packed.push((value, Arc::new(unpack)));
        self
    }

    /// Replaces the node's first output with what `build` makes of `inputs`. `None` if an operator refuses them.
    pub fn replace<const N: usize>(
        graph: &Graph,
        inputs: [ValueId; N],
        build: impl for<'b> FnOnce([Val<'b>; N]) -> Val<'b>,
    ) -> Option<Self> {
        Self::replace_from(graph, &inputs, |values| build(std::array::from_fn(|input| values[input])))
    }

    /// [`Self::replace`] for any number of inputs.
    pub fn replace_from(
        graph: &Graph,
        inputs: &[ValueId],
        build: impl for<'b> FnOnce(&[Val<'b>]) -> Val<'b>,
    ) -> Option<Self> {
        let builder = Builder::new("patch");
        let input = |&value: &ValueId| builder.input(&graph.names[value], graph.facts[value].clone());
        let values: Vec<_> = inputs.iter().map(input).collect();
        let fragment = builder.finish([Some(build(&values))]).ok()?;
        Some(Self::new(fragment, inputs.into()))
    }
}
