//! The back end for a GPU. Consecutive operators become one PyTorch function, which is one call into Python.
//!
//! Any other operator runs by itself: on the GPU if one of its inputs lies there, and otherwise on the host. So
//! arithmetic on sizes stays on the host, and never waits.

mod function;
mod layers;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use demitasse_ir::{Node, ValueId};
use demitasse_runtime::device::moved;
use demitasse_runtime::{Error, Operator, Result, Value, interrupt};
use demitasse_tensor::Device;
use demitasse_tensor::sharing::{Version, version};
use parking_lot::Mutex;

use self::function::Function;
pub(crate) use self::layers::claim_layers;
use crate::backend::{Backend, Executable, Run, Stage};
use crate::outline::StepOutline;

pub(crate) struct Torch {
    gpu: u16,
    /// The weights that are on the GPU, which all plans share, each with the version that it was copied from.
    uploads: Mutex<HashMap<ValueId, (Version, Value)>>,
}

enum Action {
    Function(Function),
    Operator,
}

struct Step {
    action: Action,
    operators: Vec<Arc<Operator>>,
    inputs: Vec<ValueId>,
    outputs: Vec<ValueId>,
    /// The inputs that no later step reads.
    last_reads: Vec<ValueId>,
}

struct Plan {
    inputs: Vec<ValueId>,
    outputs: Vec<ValueId>,
    constants: HashMap<ValueId, Value>,
    steps: Vec<Step>,
}

impl Torch {
    pub fn new(gpu: u16) -> Self {
        Self { gpu, uploads: Mutex::default() }
    }

    /// A constant where operators want it: on the GPU, unless it is likely to list sizes.
    fn constant(&self, stage: &Stage<'_>, id: ValueId, value: Value) -> Result<Value> {
        let Some(tensor) = value.as_tensor().filter(|tensor| !tensor.is_short_list()) else { return Ok(value) };
        let is_weight = stage.graph.facts[id].value.is_some();
        let Some(version) = (if is_weight { version(tensor) } else { None }) else {
            return moved(&value, Device::Cuda(self.gpu));
        };
        if let Some((_, uploaded)) = self.uploads.lock().get(&id).filter(|(known, _)| *known == version) {
            return Ok(uploaded.clone());
        }
        let uploaded = moved(&value, Device::Cuda(self.gpu))?;
        self.uploads.lock().insert(id, (version, uploaded.clone()));
        Ok(uploaded)
    }
}

/// Turns the nodes of a stage into steps.
struct Planner<'a> {
    gpu: u16,
    stage: &'a Stage<'a>,
    /// For each value, one past the position of the last node that reads it.
    read_until: HashMap<ValueId, usize>,
    steps: Vec<Step>,
}

impl Planner<'_> {
    fn is_read_from(&self, value: ValueId, position: usize) -> bool {
        self.read_until.get(&value).is_some_and(|&end| end > position)
    }

    /// Adds one function for the nodes in `range`. A node that PyTorch cannot compute runs by itself, between two.
    fn add_functions(&mut self, range: Range<usize>) -> Result<()> {
        let nodes = &self.stage.nodes[range.clone()];
        let written = nodes.iter().flat_map(|node| &node.outputs).copied();
        let is_result =
            |&value: &ValueId| self.is_read_from(value, range.end) && self.stage.facts[value].value.is_none();
        let outputs: Vec<_> = written.filter(is_result).collect();
        if outputs.is_empty() {
            return Ok(());
        }
        match Function::compile(self.gpu, nodes, self.stage.facts, &outputs)? {
            Ok(function) => {
                let inputs = function.inputs.clone();
                self.add_step(Action::Function(function), range, inputs, outputs);
            }
            Err(position) => {
                let lacking = range.start + position;
                self.add_functions(range.start..lacking)?;
                self.add_operator(lacking);
                self.add_functions(lacking + 1..range.end)?;
            }
        }
        Ok(())
    }

    fn add_operator(&mut self, position: usize) {
        let node = self.stage.nodes[position];
        self.add_step(Action::Operator, position..position + 1, node.inputs.clone(), node.outputs.clone());
    }

    fn add_step(&mut self, action: Action, range: Range<usize>, inputs: Vec<ValueId>, outputs: Vec<ValueId>) {
        let last_reads = inputs.iter().copied().filter(|&input| !self.is_read_from(input, range.end)).collect();
        let operators = self.stage.nodes[range].iter().map(|node| node.operator.clone()).collect();
        self.steps.push(Step { action, operators, inputs, outputs, last_reads });
    }
}

impl Backend for Torch {
    fn name(&self) -> &'static str {
        "torch"
    }

    fn compile(&self, stage: &Stage<'_>) -> Result<Box<dyn Executable>> {
        let mut read_until = HashMap::new();
        for (position, node) in stage.nodes.iter().enumerate() {
            read_until.extend(node.inputs.iter().map(|&input| (input, position + 1)));
        }
        read_until.extend(stage.outputs.iter().map(|&output| (output, usize::MAX)));
        let mut planner = Planner { gpu: self.gpu, stage, read_until, steps: Vec::new() };
        let joins = |node: &Node| function::can_hold(node, stage.facts);
        let mut start = 0;
        for nodes in stage.nodes.chunk_by(|a, b| joins(a) && joins(b)) {
            if joins(nodes[0]) {
                planner.add_functions(start..start + nodes.len())?;
            } else {
                planner.add_operator(start);
            }
            start += nodes.len();
        }

        let mut constants = HashMap::new();
        for &id in planner.steps.iter().flat_map(|step| &step.inputs).chain(stage.outputs) {
            if !constants.contains_key(&id)
                && let Some(value) = stage.facts[id].to_value()
            {
                constants.insert(id, self.constant(stage, id, value)?);
            }
        }
        Ok(Box::new(Plan {
            inputs: stage.inputs.into(),
            outputs: stage.outputs.into(),
            constants,
            steps: planner.steps,
        }))
    }
}

impl Executable for Plan {
    fn run(&self, inputs: &[Value], run: &mut Run<'_>) -> Result<Vec<Value>> {
        if run.timings.is_some() {
            return Err(Error::unsupported(
                "the steps of a model on a GPU cannot be timed, since they only queue work",
            )
            .help("profile it with torch.profiler"));
        }
        let mut values: HashMap<_, _> = self.inputs.iter().copied().zip(inputs.iter().cloned()).collect();
        let gather = |values: &HashMap<ValueId, Value>, ids: &[ValueId]| -> Vec<Value> {
            ids.iter().map(|id| self.constants.get(id).or(values.get(id)).cloned().unwrap_or_default()).collect()
        };
        for step in &self.steps {
            interrupt::current().check()?;
            let inputs = gather(&values, &step.inputs);
            let results = match &step.action {
                Action::Function(function) => {
                    function.call(&inputs).map_err(|failure| step.operators[failure.operator].blame(failure.error))?
                }
                Action::Operator if step.operators[0].declaration().needs_workspace() => {
                    layers::run_on_cpu(&step.operators[0], &inputs)?
                }
                Action::Operator => step.operators[0].evaluate(inputs)?,
            };
            values.extend(step.outputs.iter().copied().zip(results));
            step.last_reads.iter().for_each(|id| drop(values.remove(id)));
        }
        Ok(gather(&values, &self.outputs))
    }

    fn outline(&self) -> Vec<StepOutline> {
        let outline = |step: &Step| {
            let action = if matches!(step.action, Action::Function(_)) { "function" } else { "operator" };
            StepOutline::new(action, step.operators.iter().map(Arc::as_ref))
        };
        self.steps.iter().map(outline).collect()
    }
}
