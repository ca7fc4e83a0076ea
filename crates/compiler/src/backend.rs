//! What the compiler asks of a back end.

use std::time::{Duration, Instant};

use demitasse_ir::{Graph, Node, ValueId};
use demitasse_runtime::{Fact, Result, Value};

use crate::outline::StepOutline;

/// Nodes that are planned together.
pub(crate) struct Stage<'a> {
    pub graph: &'a Graph,
    /// The nodes that are left to run, in order. None is a branch or a loop, and none needs a workspace.
    pub nodes: Vec<&'a Node>,
    /// What is known of each value of the graph, for this stage's inputs.
    pub facts: &'a [Fact],
    /// Whether the plan is for inputs of any shape. Otherwise the shape of each value between its nodes is known.
    pub is_general: bool,
    pub inputs: &'a [ValueId],
    pub outputs: &'a [ValueId],
}

/// Runs operators on one kind of device. It lives as long as its model, and keeps the weights in its own form.
pub(crate) trait Backend: Send + Sync {
    /// What `demitasse inspect --plan` calls it.
    fn name(&self) -> &'static str;

    /// Whether a region with this node is to be planned anew for each shape.
    fn needs_shapes(&self, _node: &Node) -> bool {
        true
    }

    /// Plans a stage.
    fn compile(&self, stage: &Stage<'_>) -> Result<Box<dyn Executable>>;
}

/// A planned stage. Many threads may run it at once.
pub(crate) trait Executable: Send + Sync {
    /// Computes the stage's outputs from contiguous inputs of the planned shapes.
    fn run(&self, inputs: &[Value], run: &mut Run<'_>) -> Result<Vec<Value>>;

    /// Its steps.
    fn outline(&self) -> Vec<StepOutline>;
}

/// What belongs to one run of a model.
pub(crate) struct Run<'a> {
    /// Buffers that keep their memory from run to run, and from stage to stage.
    pub buffers: &'a mut Vec<Value>,
    /// If given, it gets an entry for each step.
    pub timings: Option<&'a mut Vec<Timing>>,
}

impl Run<'_> {
    /// The time, if the steps are being timed.
    pub fn start_timing(&self) -> Option<Instant> {
        self.timings.is_some().then(Instant::now)
    }

    /// Notes the time of a step that began at `start`.
    pub fn end_timing(&mut self, start: Option<Instant>, flops: usize, outline: impl FnOnce() -> StepOutline) {
        let (Some(timings), Some(start)) = (&mut self.timings, start) else { return };
        let duration = start.elapsed();
        let StepOutline { action, operators, output } = outline();
        let kind = if operators.is_empty() { format!("({action})") } else { operators };
        timings.push(Timing { kind, output, start, duration, flops });
    }
}

/// How long one step of a run took.
#[derive(Clone, Debug)]
pub struct Timing {
    /// The types of the operators that the step stands for, joined by `+`.
    pub kind: String,
    /// The blob that the last of them writes.
    pub output: String,
    /// When it began.
    pub start: Instant,
    /// How long it ran.
    pub duration: Duration,
    /// Its floating-point operations.
    pub flops: usize,
}
