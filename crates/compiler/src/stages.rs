//! Plans a region of the back end for the shapes that it meets.
//!
//! Most regions are one stage, planned from the shapes of their inputs. A stage ends where a size depends on the data,
//! and the next is planned from what that one gave. So a detector's heads are planned for each count of boxes.
//!
//! A region that the back end can run without knowing its shapes has one general plan, so a new length costs nothing.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use demitasse_ir::{Graph, NodeId, ValueId};
use demitasse_runtime::{Fact, Result, Value};
use demitasse_tensor::{Extents, Tensor};
use parking_lot::Mutex;

use crate::backend::{Backend, Executable, Run, Stage};
use crate::outline::StepOutline;
use crate::partition::Region;

/// The most plans that a stage keeps. A plan is small, since weights and buffers are shared, and quick to make again.
const MAX_PLANS: usize = 64;

/// A stage, planned for inputs of some shapes.
struct Plan {
    /// The positions of its nodes in the region.
    nodes: Range<usize>,
    input_facts: Vec<Fact>,
    inputs: Vec<ValueId>,
    outputs: Vec<ValueId>,
    /// For each output, its value if that lists sizes and follows from the plan. The next stage can then rely on it.
    output_sizes: Vec<Option<Tensor>>,
    executable: Box<dyn Executable>,
}

impl Plan {
    /// What the next stage is planned from, given this one's results.
    fn output_facts(&self, results: &[Value]) -> Vec<Fact> {
        let fact =
            |(result, sizes): (&Value, &Option<Tensor>)| Fact { value: sizes.clone(), ..Fact::like_value(result) };
        results.iter().zip(&self.output_sizes).map(fact).collect()
    }
}

/// The plans that one run makes. They share a list of facts, which is too long to copy for each stage.
struct Planning<'a> {
    graph: &'a Graph,
    backend: &'a dyn Backend,
    facts: Option<Vec<Fact>>,
}

/// The plans of one region.
pub(crate) struct Stages {
    nodes: Vec<NodeId>,
    inputs: Vec<ValueId>,
    outputs: Vec<ValueId>,
    /// For each value, one past the position of the last node that reads it.
    read_until: HashMap<ValueId, usize>,
    /// For the position of each stage's first node, its plans. The one that was used last comes first.
    plans: Mutex<HashMap<usize, Vec<Arc<Plan>>>>,
    general: Option<Box<dyn Executable>>,
}

fn has_sizes(fact: &Fact) -> bool {
    fact.dims.as_ref().is_some_and(|dims| dims.sizes().is_some())
}

/// The general plan, if some of a region's sizes are free and the back end does not need them.
fn plan_for_any_shape(graph: &Graph, region: &Region, backend: &dyn Backend) -> Result<Option<Box<dyn Executable>>> {
    let nodes: Vec<_> = region.nodes.iter().map(|&node| &graph[node]).collect();
    let is_fixed = nodes.iter().flat_map(|node| &node.inputs).all(|&input| has_sizes(&graph.facts[input]));
    if is_fixed || nodes.iter().any(|node| backend.needs_shapes(node)) {
        return Ok(None);
    }
    let Region { inputs, outputs, .. } = region;
    backend.compile(&Stage { graph, nodes, facts: &graph.facts, is_general: true, inputs, outputs }).map(Some)
}

impl Stages {
    pub fn new(graph: &Graph, region: &Region, backend: &dyn Backend) -> Result<Self> {
        let mut read_until = HashMap::new();
        for (position, &node) in region.nodes.iter().enumerate() {
            read_until.extend(graph[node].inputs.iter().map(|&input| (input, position + 1)));
        }
        read_until.extend(region.outputs.iter().map(|&output| (output, usize::MAX)));
        let nodes = region.nodes.clone();
        let inputs = region.inputs.clone();
        let outputs = region.outputs.clone();
        let general = plan_for_any_shape(graph, region, backend)?;
        Ok(Self { nodes, inputs, outputs, read_until, plans: Mutex::default(), general })
    }

    /// Computes the region's outputs from its inputs.
    pub fn run(
        &self,
        graph: &Graph,
        backend: &dyn Backend,
        mut values: Vec<Value>,
        run: &mut Run<'_>,
    ) -> Result<Vec<Value>> {
        if let Some(general) = &self.general {
            return general.run(&values, run);
        }
        let mut planning = Planning { graph, backend, facts: None };
        let mut plan = self.plan(&mut planning, 0, &self.inputs, values.iter().map(Fact::like_value).collect())?;
        loop {
            values = plan.executable.run(&values, run)?;
            if plan.nodes.end == self.nodes.len() {
                return Ok(values);
            }
            plan = self.plan(&mut planning, plan.nodes.end, &plan.outputs, plan.output_facts(&values))?;
        }
    }

    /// The steps, as far as `facts` holds the shapes that planning needs, and then the operators that are left.
    pub fn outline(&self, graph: &Graph, backend: &dyn Backend, facts: &[Fact]) -> Result<Vec<StepOutline>> {
        if let Some(general) = &self.general {
            return Ok(general.outline());
        }
        let mut planning = Planning { graph, backend, facts: None };
        let mut steps = Vec::new();
        let mut start = 0;
        let mut inputs = self.inputs.clone();
        while start < self.nodes.len() && inputs.iter().all(|&input| has_sizes(&facts[input])) {
            let input_facts = inputs.iter().map(|&input| Fact { value: None, ..facts[input].clone() }).collect();
            let plan = self.plan(&mut planning, start, &inputs, input_facts)?;
            steps.extend(plan.executable.outline());
            start = plan.nodes.end;
            inputs.clone_from(&plan.outputs);
        }
        let unplanned = |&node: &NodeId| StepOutline::new("planned in the run", [&*graph[node].operator]);
        steps.extend(self.nodes[start..].iter().map(unplanned));
        Ok(steps)
    }

    /// The plan of the stage that begins at the node `start`, from those that are kept if possible.
    fn plan(
        &self,
        planning: &mut Planning<'_>,
        start: usize,
        inputs: &[ValueId],
        input_facts: Vec<Fact>,
    ) -> Result<Arc<Plan>> {
        let fits = |plan: &Arc<Plan>| plan.inputs == inputs && plan.input_facts == input_facts;
        if let Some(plans) = self.plans.lock().get_mut(&start)
            && let Some(position) = plans.iter().position(fits)
        {
            plans[..=position].rotate_right(1);
            return Ok(plans[0].clone());
        }

        let plan = Arc::new(self.compile(planning, start, inputs, input_facts)?);
        let mut all_plans = self.plans.lock();
        let plans = all_plans.entry(start).or_default();
        plans.truncate(MAX_PLANS - 1);
        plans.insert(0, plan.clone());
        Ok(plan)
    }

    fn compile(
        &self,
        planning: &mut Planning<'_>,
        start: usize,
        inputs: &[ValueId],
        input_facts: Vec<Fact>,
    ) -> Result<Plan> {
        let is_read_from =
            |value: ValueId, position: usize| self.read_until.get(&value).is_some_and(|&end| end > position);
        let Planning { graph, backend, .. } = *planning;
        let facts = planning.facts.get_or_insert_with(|| graph.facts.clone());
        for (&input, fact) in inputs.iter().zip(&input_facts) {
            facts[input] = fact.clone();
        }
        let mut end = start;
        for node in self.nodes[start..].iter().map(|&node| &graph[node]) {
            end += 1;
            graph.infer_node(node, facts)?;
            if node.outputs.iter().any(|&output| is_read_from(output, end) && !has_sizes(&facts[output])) {
                break;
            }
        }

        let nodes = self.nodes[start..end].iter().map(|&node| &graph[node]);
        let outputs: Vec<_> = if end == self.nodes.len() {
            self.outputs.clone()
        } else {
            let available = inputs.iter().chain(nodes.clone().flat_map(|node| &node.outputs)).copied();
            available.filter(|&value| is_read_from(value, end) && graph.facts[value].value.is_none()).collect()
        };
        let nodes = nodes.filter(|node| !node.is_folded(facts)).collect();
        let executable =
            backend.compile(&Stage { graph, nodes, facts, is_general: false, inputs, outputs: &outputs })?;
        let sizes = |&output: &ValueId| facts[output].value.clone().filter(Tensor::is_short_list);
        let output_sizes = outputs.iter().map(sizes).collect();
        Ok(Plan { nodes: start..end, input_facts, inputs: inputs.into(), outputs, output_sizes, executable })
    }
}
