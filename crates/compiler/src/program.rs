//! A net with one set of weights, and its plans.
//!
//! Most nets are one *stage*, planned from the shapes of their inputs. A stage ends where a size or a branch depends on
//! the data, and the next is planned from what that one gave. So a detector's heads are compiled for each count of boxes.

use std::collections::HashSet;
use std::sync::Arc;

use demitasse_graph::{Dataflow, ValueId};
use demitasse_runtime::{Fact, Result, Value, ensure};
use demitasse_tensor::{Extents, sharing};
use parking_lot::Mutex;

use crate::execute::{Arena, Timing};
use crate::gpu::Uploads;
use crate::lower::lower;
use crate::plan::{Packings, Plan};

/// The most stages that are kept. One is small, since weights and buffers are shared, and quick to make again.
const MOST_STAGES: usize = 64;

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
    /// The positions of the nodes that are left to run.
    pub order: Vec<usize>,
    /// For each value, one past the last place in `order` that reads it.
    pub read_until: Vec<usize>,
    conditions: HashSet<ValueId>,
    pub uploads: Uploads,
    /// The last used first.
    stages: Mutex<Vec<Arc<Stage>>>,
}

struct Stage {
    /// The part of the program's order that it covers.
    nodes: std::ops::Range<usize>,
    /// What it was planned for.
    inputs: Vec<(ValueId, Fact)>,
    outputs: Vec<ValueId>,
    plan: Plan,
}

impl Program {
    pub fn new(structure: &Structure, weights: impl Iterator<Item = (ValueId, Value)>) -> Result<Self> {
        let Structure { flow, results, .. } = structure;
        let mut facts = vec![Fact::default(); flow.names.len()];
        weights.for_each(|(source, value)| facts[source] = Fact::from(&value));
        flow.propagate(results, &mut facts, true)?;
        let (order, mut read_until, mut conditions) =
            (flow.needed_positions(results, &facts, true), vec![0; facts.len()], HashSet::new());
        for (place, node) in order.iter().map(|&position| &flow.nodes[position]).enumerate() {
            node.reads().for_each(|value| read_until[value] = place + 1);
            conditions.extend(
                node.guards.iter().map(|&(condition, _)| condition).chain(node.is_merge.then(|| node.inputs[0])),
            );
        }
        results.iter().for_each(|&result| read_until[result] = usize::MAX);
        Ok(Self { facts, order, read_until, conditions, uploads: Uploads::default(), stages: Mutex::default() })
    }

    /// The facts of all values, given those of the variables.
    pub fn facts_for(&self, structure: &Structure, variables: &[Fact]) -> Result<Vec<Fact>> {
        let mut facts = self.facts.clone();
        structure.variables.iter().zip(variables).for_each(|(&variable, fact)| facts[variable] = fact.clone());
        structure.flow.propagate(&structure.results, &mut facts, true)?;
        Ok(facts)
    }

    /// Computes the structure's results from its variables.
    pub fn run(
        &self,
        structure: &Structure,
        mut values: Vec<Value>,
        arena: &mut Arena,
        mut timings: Option<&mut Vec<Timing>>,
    ) -> Result<Vec<Value>> {
        let mut stage = self.stage(structure, 0, &structure.variables, &values)?;
        loop {
            values = stage.plan.run(&values, arena, timings.as_deref_mut())?;
            if stage.nodes.end == self.order.len() {
                return Ok(values);
            }
            stage = self.stage(structure, stage.nodes.end, &stage.outputs, &values)?;
        }
    }

    fn stage(&self, structure: &Structure, start: usize, ids: &[ValueId], values: &[Value]) -> Result<Arc<Stage>> {
        let describe = |(&id, value): (&ValueId, &Value)| {
            Ok((
                id,
                match value.as_tensor() {
                    Some(tensor) if self.conditions.contains(&id) => Fact::constant(sharing::snapshot(tensor)?),
                    _ => Fact::like_value(value),
                },
            ))
        };
        let inputs = ids.iter().zip(values).map(describe).collect::<Result<Vec<_>>>()?;
        {
            let mut stages = self.stages.lock();
            if let Some(position) = stages.iter().position(|stage| stage.nodes.start == start && stage.inputs == inputs)
            {
                stages[..=position].rotate_right(1);
                return Ok(stages[0].clone());
            }
        }
        let (stage, mut stages) = (Arc::new(self.compile(structure, start, inputs)?), self.stages.lock());
        stages.truncate(MOST_STAGES - 1);
        stages.insert(0, stage.clone());
        Ok(stage)
    }

    fn compile(&self, structure: &Structure, start: usize, inputs: Vec<(ValueId, Fact)>) -> Result<Stage> {
        let (mut facts, mut nodes, mut end) = (self.facts.clone(), Vec::new(), start);
        inputs.iter().for_each(|(id, fact)| facts[*id] = fact.clone());
        for node in self.order[start..].iter().map(|&position| &structure.flow.nodes[position]) {
            let Some(runs) = node.runs(&facts)? else {
                ensure!(end > start, "the condition of an If holds no tensor");
                break;
            };
            end += 1;
            if runs {
                node.propagate(&mut facts)?;
                nodes.push(node);
                let is_open = |&output: &ValueId| facts[output].dims.as_ref().is_none_or(|dims| dims.sizes().is_none());
                if node.outputs.iter().filter(|&&output| self.read_until[output] > end).any(is_open) {
                    break;
                }
            }
        }
        let ids: Vec<_> = inputs.iter().map(|&(id, _)| id).collect();
        let outputs = match end == self.order.len() {
            true => structure.results.clone(),
            false => {
                let written = ids.iter().chain(nodes.iter().flat_map(|node| &node.outputs)).copied();
                written.filter(|&id| self.read_until[id] > end && self.facts[id].value.is_none()).collect()
            }
        };
        let plan = Plan::new(lower(&nodes, &facts, &ids, &outputs)?, &structure.packings)?;
        Ok(Stage { nodes: start..end, inputs, outputs, plan })
    }
}
