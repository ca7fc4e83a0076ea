//! Loops, and the facts that hold in every pass of one.
//!
//! | Part of the node | Values |
//! |---|---|
//! | Inputs | The most passes, the first condition, the carried values |
//! | Parameters | The number of the pass, the condition, the carried values |
//! | Outputs of the body | The next condition, the next carried values, the scanned values |
//! | Outputs | The last carried values, and each scanned value of all passes along a new first axis |

use demitasse_runtime::{Fact, Result};
use demitasse_tensor::{DType, Dim};

use crate::{Block, Graph, Node, ValueId};

/// After this many passes in which facts still change, only types are kept. Nested loops multiply the passes.
const MAX_PASSES: usize = 3;

/// The values of a loop, by what they are for.
#[allow(missing_docs)]
pub struct Loop<'g> {
    pub body: &'g Block,
    pub limit: ValueId,
    pub first_condition: ValueId,
    pub first_carried: &'g [ValueId],
    pub pass: ValueId,
    pub condition: ValueId,
    pub carried: &'g [ValueId],
    pub next_condition: ValueId,
    pub next_carried: &'g [ValueId],
    pub scanned: &'g [ValueId],
}

impl Node {
    /// Its parts, if it is a loop.
    pub fn as_loop(&self) -> Option<Loop<'_>> {
        let [body] = self.blocks.as_slice() else { return None };
        let (&[limit, first_condition], first_carried) = self.inputs.split_first_chunk()?;
        let (&[pass, condition], carried) = self.parameters.split_first_chunk()?;
        let (&next_condition, results) = body.outputs.split_first()?;
        let (next_carried, scanned) = results.split_at_checked(carried.len())?;
        Some(Loop {
            body,
            limit,
            first_condition,
            first_carried,
            pass,
            condition,
            carried,
            next_condition,
            next_carried,
            scanned,
        })
    }
}

/// The facts of a loop's carried values. They start as those of the first values, and widen until the body keeps them.
pub struct Invariants {
    facts: Vec<Fact>,
    passes: usize,
}

impl Invariants {
    /// The facts of the first pass.
    pub fn new(first_carried: &[ValueId], facts: &[Fact]) -> Self {
        let facts = first_carried.iter().map(|&value| Fact { value: None, ..facts[value].clone() }).collect();
        Self { facts, passes: 0 }
    }

    /// The facts of the body's parameters.
    pub fn parameters(&self) -> impl Iterator<Item = Fact> {
        [DType::I64, DType::Bool].map(|dtype| Fact::new(dtype, [0usize; 0])).into_iter().chain(self.facts.clone())
    }

    /// Widens the facts so that they hold for what the body gave too. Returns whether they already did.
    pub fn admit(&mut self, next_carried: &[ValueId], facts: &[Fact]) -> bool {
        let pairs = self.facts.iter().zip(next_carried);
        let widened: Vec<_> = pairs.map(|(fact, &next)| fact.either(&facts[next])).collect();
        if widened == self.facts || self.passes > MAX_PASSES {
            return true;
        }
        self.passes += 1;
        self.facts = match self.passes {
            ..MAX_PASSES => widened,
            MAX_PASSES => widened.iter().map(Fact::without_shape).collect(),
            _ => vec![Fact::default(); widened.len()],
        };
        false
    }

    /// Keeps only the types and the ranks. Returns whether that changed anything.
    pub fn forget_sizes(&mut self) -> bool {
        let sizes = self.facts.iter_mut().flat_map(|fact| &mut fact.dims).flatten();
        sizes.map(|size| std::mem::replace(size, Dim::UNKNOWN)).filter(|&old| old != Dim::UNKNOWN).count() > 0
    }

    /// The facts of the loop's outputs.
    pub fn outputs(self, scanned: &[ValueId], facts: &[Fact]) -> Vec<Fact> {
        let stacked = |&value: &ValueId| {
            let mut fact = Fact { value: None, ..facts[value].clone() };
            fact.dims.iter_mut().for_each(|dims| dims.insert(0, Dim::UNKNOWN));
            fact
        };
        self.facts.into_iter().chain(scanned.iter().map(stacked)).collect()
    }
}

impl Graph {
    pub(crate) fn infer_loop(&self, node: &Node, parts: &Loop<'_>, facts: &mut [Fact]) -> Result<Vec<Fact>> {
        let mut invariants = Invariants::new(parts.first_carried, facts);
        loop {
            for (&parameter, fact) in node.parameters.iter().zip(invariants.parameters()) {
                facts[parameter] = fact;
            }
            self.infer_block_that_may_not_run(parts.body, facts)?;
            if invariants.admit(parts.next_carried, facts) {
                return Ok(invariants.outputs(parts.scanned, facts));
            }
        }
    }
}
