//! Runs a model, or tells what a run would do.

use std::sync::Arc;

use demitasse_ir::ValueId;
use demitasse_kernels::with_threads;
use demitasse_runtime::device::moved;
use demitasse_runtime::{Error, Fact, Result, Value, guarded};
use demitasse_tensor::{Device, Tensor};

use super::{Compiled, Model, Port};
use crate::backend::Timing;
use crate::outline::RegionOutline;
use crate::workspace::private_copy;

impl Model {
    /// Runs once, and returns the outputs in order. If `timings` is given, it gets an entry for each step.
    ///
    /// A weight that is fed keeps that value. So does a blob that the net reads and then overwrites, and runs that
    /// read such state take turns.
    pub fn run(&self, feeds: &[(&str, Tensor)], timings: Option<&mut Vec<Timing>>) -> Result<Vec<Tensor>> {
        let results = self.run_with_containers(feeds, &[], timings)?;
        results.iter().zip(&self.outputs).map(|(value, output)| value.tensor(&output.name).cloned()).collect()
    }

    /// [`Self::run`] for an ONNX model that may take or give sequences and optionals.
    pub fn run_with_containers(
        &self,
        feeds: &[(&str, Tensor)],
        containers: &[(&str, Value)],
        timings: Option<&mut Vec<Timing>>,
    ) -> Result<Vec<Value>> {
        let on_gpu = feeds.iter().find(|(_, tensor)| tensor.device().is_gpu());
        if let (Some((name, tensor)), Device::Cpu) = (on_gpu, self.target.device) {
            let found = tensor.device().to_string();
            return Err(Error::new(format!("{name:?} lies on {found}, but the model runs on the CPU"))
                .help(format!("load it with device={found:?}")));
        }
        guarded(|| with_threads(self.threads, || self.run_once(feeds, containers, timings)))
    }

    fn run_once(
        &self,
        feeds: &[(&str, Tensor)],
        containers: &[(&str, Value)],
        timings: Option<&mut Vec<Timing>>,
    ) -> Result<Vec<Value>> {
        let mut feeds = self.sort_feeds(feeds)?;
        self.add_containers(containers, &mut feeds)?;
        let compiled = {
            let mut current = self.compiled.lock();
            *current = self.with_weights(&current, &feeds.weights)?;
            current.clone()
        };
        let mut values = feeds.variables;
        let remembered = self.remembered.lock();
        let unfed = self.complete(&mut values, &remembered)?;
        let shared_workspace = self.target.shared_workspace.as_ref();
        let reads_state =
            shared_workspace.is_some() || unfed.iter().any(|source| self.state.binary_search(source).is_ok());
        let turn = reads_state.then_some(remembered);

        if let Some(workspace) = shared_workspace {
            feeds
                .pinned
                .iter()
                .try_for_each(|(name, tensor)| workspace.feed(name, tensor.to(Device::Cpu)?.deep_copy()?))?;
        }
        if self.target.device.is_gpu() {
            for value in values.values_mut() {
                *value = moved(value, self.target.device)?;
            }
        }
        let mut results =
            compiled.program.run(values, timings).map_err(|error| self.mention_placeholder(error, &unfed))?;
        for (result, output) in results.iter_mut().zip(&self.outputs) {
            if let Some(workspace) = shared_workspace
                && self.target.pinned.contains(&output.name)
            {
                *result = workspace.blob(&output.name)?.fetch_value()?;
            }
        }
        // A result can be an input itself, whose memory may be the caller's.
        let finish = |result: Value| private_copy(moved(&result, self.target.device)?);
        let mut results = results.into_iter().map(finish).collect::<Result<Vec<_>>>()?;

        let next_state = results.split_off(self.outputs.len());
        if !next_state.is_empty() {
            let mut remembered = turn.unwrap_or_else(|| self.remembered.lock());
            remembered.extend(self.state.iter().copied().zip(next_state));
        }
        Ok(results.into_iter().zip(&self.outputs).map(|(result, output)| output.present(result)).collect())
    }

    /// Adds to an error that an input was left at its placeholder, which is the likely cause.
    fn mention_placeholder(&self, error: Error, unfed: &[ValueId]) -> Error {
        let mut names = unfed.iter().map(|&variable| &self.graph.names[variable]);
        match names.rfind(|&name| self.inputs.iter().any(|input| input.name == *name)) {
            Some(name) => error.help(format!("the input {name:?} was not fed, so it holds its placeholder")),
            None => error,
        }
    }

    /// The program that would run on inputs like these, and what follows for each of its values.
    fn foresee(&self, examples: &[(&str, Tensor)]) -> Result<(Arc<Compiled>, Vec<Fact>)> {
        let feeds = self.sort_feeds(examples)?;
        let current = self.compiled.lock().clone();
        let compiled = self.with_weights(&current, &feeds.weights)?;
        let mut values = feeds.variables;
        self.complete(&mut values, &self.remembered.lock())?;
        let mut facts: Vec<_> = values.iter().map(|(&source, value)| (source, Fact::like_value(value))).collect();
        for (source, value) in self.pinned_values() {
            let fed = feeds.pinned.iter().find(|(name, _)| *name == self.graph.names[source]);
            facts.push((source, fed.map_or(Fact::like_value(&value), |(_, tensor)| Fact::like(tensor))));
        }
        let facts = compiled.program.facts_for(facts)?;
        Ok((compiled, facts))
    }

    /// What each pinned source holds now.
    pub(super) fn pinned_values(&self) -> Vec<(ValueId, Value)> {
        let Some(workspace) = &self.target.shared_workspace else { return Vec::new() };
        let sources =
            self.graph.sources.iter().filter(|&&source| self.target.pinned.contains(&self.graph.names[source]));
        let value = |name: &str| workspace.find_blob(name).and_then(|blob| blob.fetch_value().ok()).unwrap_or_default();
        sources.map(|&source| (source, value(&self.graph.names[source]))).collect()
    }

    /// What follows from inputs like these, without running: the outputs, and the floating-point operations.
    pub fn analyze(&self, examples: &[(&str, Tensor)]) -> Result<(Vec<Port>, usize)> {
        let (compiled, facts) = self.foresee(examples)?;
        let mut graph = compiled.program.graph.clone();
        let outputs = self.outputs.iter().zip(&graph.body.outputs);
        let ports = outputs.map(|(output, &value)| Port::new(&output.name, &facts[value])).collect();
        graph.facts = facts;
        graph.simplify()?;
        let mut flops = 0usize;
        for node in graph.walk().into_iter().map(|id| &graph[id]) {
            // A side of a branch may fail for these inputs, and then counts as nothing.
            let cost = node.operator.cost(&node.input_facts(&graph.facts)).unwrap_or_default();
            flops = flops.saturating_add(cost.flops);
        }
        Ok((ports, flops))
    }

    /// The regions that would run on inputs like these, and their steps.
    pub fn outline(&self, examples: &[(&str, Tensor)]) -> Result<Vec<RegionOutline>> {
        let (compiled, facts) = self.foresee(examples)?;
        guarded(|| with_threads(self.threads, || compiled.program.outline(&facts)))
    }
}
