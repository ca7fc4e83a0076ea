//! Runs the convolutional parts of a workspace's net compiled, as a model's are.
//!
//! A region takes the tensors that it reads as they are when it starts, which copies nothing, and writes its blobs when
//! it has ended. Only the blobs that something is known to read get their values then. The others are deferred: reading
//! one runs the plain operators on those same tensors.

mod find;
mod replay;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use demitasse_ir::{Graph, Pinned, ValueId};
use demitasse_kernels::Precision;
use demitasse_runtime::{Blob, CompiledRegion, ErrorKind, Fact, Result, Value, guarded};
use demitasse_tensor::Device;
use demitasse_tensor::sharing::{self, Version};
use parking_lot::Mutex;

pub use self::find::find_regions;
use self::replay::Replay;
use crate::cpu::Cpu;
use crate::program::{Program, Target};

/// A deferred blob that was read after this many runs is computed in each run from then on.
const READS_OF_AN_OUTPUT: u32 = 2;
/// A program that was used for fewer runs did not repay compiling.
const RUNS_TO_REPAY: usize = 8;
/// The programs in a row that may fail to repay, before the region waits for its weights to hold still.
const FREE_TRIES: u32 = 2;

/// How a region takes a blob that it reads.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Usage {
    /// A layer's weights. The region is compiled again when they change.
    Weight,
    /// A small tensor that is likely to be a constant, such as a shape. It becomes a variable when it changes.
    Constant,
    Variable,
}

struct Input {
    blob: Blob,
    source: ValueId,
}

struct Output {
    blob: Blob,
    value: ValueId,
    /// Whether the net or its user reads it.
    is_read: bool,
}

/// What a region's replays share with it.
struct Plain {
    graph: Graph,
    /// For each value, the runs after which it was computed for a reader.
    reads: Vec<AtomicU32>,
}

/// A program, with what it was compiled for.
struct Compiled {
    program: Program,
    /// The value of each input that is no variable.
    constants: HashMap<ValueId, Value>,
    /// For each output, whether the program computes it.
    is_computed: Vec<bool>,
}

/// What tells whether an input still holds the same values.
#[derive(PartialEq)]
struct Stamp(Option<Version>, Fact);

struct State {
    usages: Vec<Usage>,
    stamps: Vec<Stamp>,
    /// The runs since a weight last changed.
    runs: usize,
    /// The programs in a row that did not repay compiling.
    wasted: u32,
    compiled: Option<Arc<Compiled>>,
}

struct NetRegion {
    steps: Range<usize>,
    inputs: Vec<Input>,
    outputs: Vec<Output>,
    plain: Arc<Plain>,
    target: Arc<Target>,
    state: Mutex<State>,
}

/// A value that later writes to its blob leave as it is.
fn snapshot(value: &Value) -> Result<Value> {
    let Some((tensor, quantization)) = value.parts() else { return Ok(value.clone()) };
    Ok(Value::new(sharing::snapshot(tensor)?, quantization))
}

impl State {
    /// Takes note of what the inputs hold now, and drops a program that was compiled for something else.
    fn update(&mut self, values: &[Value]) {
        let stamp = |value: &Value| {
            Stamp(value.parts().and_then(|(tensor, _)| sharing::version(tensor)), Fact::like_value(value))
        };
        let stamps: Vec<_> = values.iter().map(stamp).collect();
        let mut weights_differ = false;
        for (position, (usage, stamp)) in self.usages.iter_mut().zip(&stamps).enumerate() {
            let differs = stamp.0.is_none() || self.stamps.get(position).is_some_and(|old| old != stamp);
            weights_differ |= differs && *usage == Usage::Weight;
            if differs && *usage == Usage::Constant {
                *usage = Usage::Variable;
                self.compiled = None;
            }
        }
        if weights_differ {
            if self.compiled.take().is_some() {
                self.wasted = if self.runs < self.patience() + RUNS_TO_REPAY { self.wasted + 1 } else { 0 };
            }
            self.runs = 0;
        }
        self.stamps = stamps;
    }

    /// The runs for which the weights must hold still before the region is compiled.
    fn patience(&self) -> usize {
        if self.wasted < FREE_TRIES { 0 } else { 1 << self.wasted.min(16) }
    }

    /// Whether another framework can write a weight unseen.
    fn has_exposed_weights(&self) -> bool {
        self.usages.iter().zip(&self.stamps).any(|(&usage, stamp)| usage == Usage::Weight && stamp.0.is_none())
    }
}

impl NetRegion {
    fn new(steps: Range<usize>, graph: Graph, inputs: Vec<(Input, Usage)>, outputs: Vec<Output>) -> Self {
        let (inputs, usages) = inputs.into_iter().unzip();
        let precision = Precision::Float32;
        let backend = Box::new(Cpu::new(precision));
        let target =
            Target { backend, device: Device::Cpu, precision, pinned: Pinned::default(), shared_workspace: None };
        let reads = graph.names.iter().map(|_| AtomicU32::new(0)).collect();
        let state = State { usages, stamps: Vec::new(), runs: 0, wasted: 0, compiled: None };
        Self {
            steps,
            inputs,
            outputs,
            plain: Arc::new(Plain { graph, reads }),
            target: target.into(),
            state: state.into(),
        }
    }

    fn is_wanted(&self, output: &Output) -> bool {
        output.is_read || self.plain.reads[output.value].load(Relaxed) >= READS_OF_AN_OUTPUT
    }

    /// The program for these inputs, unless the weights change too often.
    fn program(&self, values: &[Value]) -> Result<Option<Arc<Compiled>>> {
        let mut state = self.state.lock();
        state.update(values);
        state.runs += 1;
        if state.runs <= state.patience() || state.has_exposed_weights() {
            return Ok(None);
        }
        let is_computed: Vec<_> = self.outputs.iter().map(|output| self.is_wanted(output)).collect();
        if state.compiled.as_ref().is_none_or(|compiled| compiled.is_computed != is_computed) {
            state.compiled = None;
            state.compiled = Some(Arc::new(self.compile(values, &state.usages, is_computed)?));
        }
        Ok(state.compiled.clone())
    }

    fn compile(&self, values: &[Value], usages: &[Usage], is_computed: Vec<bool>) -> Result<Compiled> {
        let mut graph = self.plain.graph.clone();
        let mut constants = HashMap::new();
        for ((input, value), _) in
            self.inputs.iter().zip(values).zip(usages).filter(|(_, usage)| **usage != Usage::Variable)
        {
            let value = snapshot(value)?;
            graph.facts[input.source] = Fact::from(&value);
            constants.insert(input.source, value);
        }
        let computed = self.outputs.iter().zip(&is_computed).filter(|(_, is_computed)| **is_computed);
        graph.body.outputs = computed.map(|(output, _)| output.value).collect();
        let program = Program::new(graph, self.target.clone(), &mut |_, _| {})?;
        Ok(Compiled { program, constants, is_computed })
    }

    fn try_run(&self) -> Result<bool> {
        let values: Vec<_> = self.inputs.iter().map(|input| input.blob.read().clone()).collect();
        let is_on_cpu = |value: &Value| value.parts().is_some_and(|(tensor, _)| tensor.device().is_cpu());
        if !values.iter().all(is_on_cpu) || self.outputs.iter().any(|output| output.blob.is_shared()) {
            return Ok(false);
        }
        let Some(compiled) = self.program(&values)? else { return Ok(false) };
        let mut variables = HashMap::new();
        for (input, value) in self.inputs.iter().zip(&values) {
            if !compiled.constants.contains_key(&input.source) {
                variables.insert(input.source, snapshot(value)?);
            }
        }
        let mut results = compiled.program.run(variables.clone(), None)?.into_iter();

        variables.extend(compiled.constants.iter().map(|(&source, value)| (source, value.clone())));
        let replay = Arc::new(Replay::new(self.plain.clone(), variables));
        for (output, &is_computed) in self.outputs.iter().zip(&compiled.is_computed) {
            if is_computed {
                output.blob.set(results.next().unwrap_or_default());
            } else {
                output.blob.defer(replay.clone(), output.value);
            }
        }
        Ok(true)
    }
}

impl CompiledRegion for NetRegion {
    fn steps(&self) -> Range<usize> {
        self.steps.clone()
    }

    fn run(&self) -> Result<bool> {
        match guarded(|| self.try_run()) {
            // The steps will fail in the same way, and those before the one that does will have written their blobs.
            Err(error) if error.kind() != ErrorKind::Interrupted => Ok(false),
            outcome => outcome,
        }
    }
}
