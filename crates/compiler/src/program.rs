//! A net with one set of weights, and its plans.

use std::sync::Arc;

use demitasse_graph::{Dataflow, ValueId};
use demitasse_runtime::{Fact, Result, Value};
use demitasse_tensor::Tensor;
use parking_lot::Mutex;

use crate::lower::lower;
use crate::plan::{Packings, Plan};

/// The most plans that are kept. A plan is small, since weights and buffers are shared, and quick to make again.
const MOST_PLANS: usize = 16;

/// What stays the same when weights are fed.
pub(crate) struct Structure {
    pub flow: Dataflow,
    /// The sources that can differ from run to run: inputs and state.
    pub variables: Vec<ValueId>,
    /// The model's outputs, and then the next value of each variable that the net overwrites.
    pub results: Vec<ValueId>,
    pub packings: Packings,
}

pub(crate) struct Program {
    /// The weights, and all that follows from them alone.
    pub facts: Vec<Fact>,
    /// Each with the inputs that it is for, the last used first.
    plans: Mutex<Vec<(Vec<Fact>, Arc<Plan>)>>,
}

impl Program {
    pub fn new(structure: &Structure, weights: impl Iterator<Item = (ValueId, Tensor)>) -> Result<Self> {
        let mut facts = vec![Fact::default(); structure.flow.names.len()];
        weights.for_each(|(source, tensor)| facts[source] = Fact::constant(tensor));
        structure.flow.propagate(&structure.results, &mut facts, true)?;
        Ok(Self { facts, plans: Mutex::default() })
    }

    /// The facts of all values, given those of the variables.
    pub fn facts_for(&self, structure: &Structure, variables: &[Fact]) -> Result<Vec<Fact>> {
        let mut facts = self.facts.clone();
        structure.variables.iter().zip(variables).for_each(|(&variable, fact)| facts[variable] = fact.clone());
        structure.flow.propagate(&structure.results, &mut facts, true)?;
        Ok(facts)
    }

    /// The plan for variables of these types and shapes.
    pub fn plan(&self, structure: &Structure, variables: &[Value]) -> Result<Arc<Plan>> {
        let key: Vec<_> = variables.iter().map(|value| value.as_tensor().map(Fact::like).unwrap_or_default()).collect();
        {
            let mut plans = self.plans.lock();
            if let Some(position) = plans.iter().position(|(known, _)| *known == key) {
                plans[..=position].rotate_right(1);
                return Ok(plans[0].1.clone());
            }
        }
        let graph =
            lower(&structure.flow, &self.facts_for(structure, &key)?, &structure.variables, &structure.results)?;
        let (plan, mut plans) = (Arc::new(Plan::new(graph, &structure.packings)?), self.plans.lock());
        plans.truncate(MOST_PLANS - 1);
        plans.insert(0, (key, plan.clone()));
        Ok(plan)
    }
}
