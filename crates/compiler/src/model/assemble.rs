//! Sorts a graph's sources into weights, inputs and state, and compiles it for the first time.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use demitasse_ir::{Graph, Pinned, ValueId};
use demitasse_kernels::{Precision, release_free_memory, with_threads};
use demitasse_runtime::{Fact, Result, Value, Workspace, ensure};
use demitasse_tensor::Device;
use parking_lot::Mutex;

use super::signature::Uses;
use super::{Compiled, Format, Model, Options, Port, Role, Weight};
use crate::backend::Backend;
use crate::cpu::Cpu;
use crate::program::Target;
use crate::torch::Torch;

/// What was read of a model, from either format.
pub(super) struct Parts {
    pub name: Option<String>,
    pub format: Format,
    /// Its outputs are the model's, and its facts hold only what is declared of the inputs.
    pub graph: Graph,
    pub inputs: Vec<ValueId>,
    pub output_names: Vec<String>,
    /// What each source holds before the first run.
    pub initial: HashMap<ValueId, Value>,
    /// The weights that cannot be given new values.
    pub inlined: HashSet<ValueId>,
    pub pinned: Pinned,
    /// The workspace that the init net ran in.
    pub workspace: Workspace,
}

impl Parts {
    /// Drops the nodes that no run needs, and returns the state: the sources that are read and then overwritten.
    ///
    /// Their next values become outputs of the graph. Those may depend on more state, so this repeats.
    fn keep_what_runs(&mut self) -> Vec<ValueId> {
        if self.format == Format::Onnx {
            self.graph.prune();
            return Vec::new();
        }
        let output_count = self.graph.body.outputs.len();
        loop {
            let mut pruned = self.graph.clone();
            pruned.prune();
            let counts = pruned.count_readers();
            let is_state = |&source: &ValueId| {
                counts[source] > 0 && pruned.successor(source).is_some() && !self.pinned.contains(&pruned.names[source])
            };
            let state: Vec<_> = pruned.sources.iter().copied().filter(is_state).collect();
            if output_count + state.len() == pruned.body.outputs.len() {
                self.graph = pruned;
                return state;
            }
            self.graph.body.outputs.truncate(output_count);
            self.graph.body.outputs.extend(state.iter().filter_map(|&source| pruned.successor(source)));
        }
    }

    fn role(&self, source: ValueId, is_read: bool, state: &HashSet<ValueId>) -> Role {
        let holds_tensor = self.initial.get(&source).is_some_and(|value| value.parts().is_some());
        if self.pinned.contains(&self.graph.names[source]) {
            Role::Pinned
        } else if self.inlined.contains(&source) {
            Role::Inlined(source)
        } else if !is_read {
            Role::Unused
        } else if holds_tensor && !self.inputs.contains(&source) && !state.contains(&source) {
            Role::Weight(source)
        } else {
            Role::Variable(source)
        }
    }

    pub fn assemble(mut self, options: &Options) -> Result<Model> {
        let is_plain = options.precision == Precision::Float32;
        ensure!(
            is_plain || options.device.is_cpu(),
            "a precision is for the CPU, but the device is {}",
            options.device
        );
        let state = self.keep_what_runs();
        let counts = self.graph.count_readers();
        if self.format == Format::Caffe2 {
            self.inputs.retain(|&input| counts[input] > 0);
        }

        let unused = if self.pinned.is_everything() { Role::Pinned } else { Role::Unused };
        let mut roles: HashMap<_, _> = self.workspace.blob_names().into_iter().map(|name| (name, unused)).collect();
        let mut weights = HashMap::new();
        let mut variables = Vec::new();
        let state_set = state.iter().copied().collect();
        for source in self.graph.sources.clone() {
            let role = self.role(source, counts[source] > 0, &state_set);
            roles.insert(self.graph.names[source].clone(), role);
            match (role, self.initial.get(&source)) {
                (Role::Weight(_) | Role::Inlined(_), Some(value)) if counts[source] > 0 => {
                    weights.insert(source, value.clone());
                }
                (Role::Variable(_), _) => variables.push(source),
                _ => {}
            }
        }

        let backend: Box<dyn Backend> = match options.device {
            Device::Cuda(gpu) => Box::new(Torch::new(gpu)),
            Device::Cpu => Box::new(Cpu::new(options.precision)),
        };
        let shared_workspace = if self.pinned.is_empty() { None } else { Some(self.workspace.clone()) };
        let Options { device, precision, .. } = *options;
        let target = Arc::new(Target { backend, device, precision, pinned: self.pinned.clone(), shared_workspace });
        // With no other holder, each weight is freed as soon as it is packed.
        self.workspace = Workspace::new(self.workspace.registry());
        self.initial.retain(|source, _| !weights.contains_key(source));
        let compiled = with_threads(options.threads, || Compiled::new(&self.graph, weights, &target))?;
        if compiled.weights.values().any(|weight| matches!(weight, Weight::Packed(_))) {
            release_free_memory();
        }
        let (inputs, outputs) = self.ports(&compiled, &variables);
        self.initial.retain(|source, _| variables.binary_search(source).is_ok());
        Ok(Model {
            name: self.name,
            format: self.format,
            graph: self.graph,
            roles,
            inputs,
            outputs,
            variables,
            state,
            threads: options.threads,
            target,
            compiled: Mutex::new(Arc::new(compiled)),
            remembered: Mutex::new(self.initial),
        })
    }

    /// The inputs and the outputs, with what the file declares or the weights imply.
    fn ports(&self, compiled: &Compiled, variables: &[ValueId]) -> (Vec<Port>, Vec<Port>) {
        let graph = &self.graph;
        let pinned_sources = graph.sources.iter().copied().filter(|&source| self.pinned.contains(&graph.names[source]));
        let mut given = compiled.program.graph.facts.clone();
        for source in pinned_sources.clone() {
            given[source] = self.initial.get(&source).map(Fact::like_value).unwrap_or_default();
        }
        if self.format == Format::Caffe2 {
            let uses = Uses::new(graph);
            for &variable in variables.iter().chain(&self.inputs) {
                given[variable] = uses.describe(variable, self.initial.get(&variable), &given);
            }
        }

        // A guess about an input that turns out not to fit only leaves the outputs' shapes unknown.
        let sources = pinned_sources.chain(variables.iter().copied()).map(|source| (source, given[source].clone()));
        let facts = compiled.program.facts_for(sources);
        let facts = facts.as_ref().unwrap_or(&compiled.program.graph.facts);
        let inputs = self.inputs.iter().map(|&input| Port::new(&graph.names[input], &given[input]));
        let results = self.output_names.iter().zip(&compiled.program.graph.body.outputs);
        (inputs.collect(), results.map(|(name, &output)| Port::new(name, &facts[output])).collect())
    }
}
