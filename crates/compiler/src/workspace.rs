//! Runs the nodes that work on blobs: loops, Python functions, queues, and those that name a pinned blob.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use demitasse_ir::{Graph, NodeId, Pinned, ValueId};
use demitasse_ops::registry;
use demitasse_runtime::{Operator, Result, Sequence, Step, Value, Workspace, device};
use demitasse_tensor::Device;
use demitasse_tensor::sharing;

/// A workspace that one run uses at a time, with the nodes that have been bound to its blobs.
pub(crate) struct Scratchpad {
    workspace: Workspace,
    steps: HashMap<NodeId, Step>,
    /// The weights that are in their blobs. They are put there once, so that what Python writes to them lasts.
    weights: HashSet<ValueId>,
}

impl Scratchpad {
    pub fn new(workspace: Workspace) -> Self {
        Self { workspace, steps: HashMap::new(), weights: HashSet::new() }
    }

    /// Puts the node's inputs in their blobs, runs it, and returns its outputs. Pinned blobs are left where they are.
    pub fn run(
        &mut self,
        graph: &Graph,
        pinned: &Pinned,
        id: NodeId,
        value_of: impl Fn(ValueId) -> Value,
    ) -> Result<Vec<(ValueId, Value)>> {
        let node = &graph[id];
        let Some(names) = &node.blob_names else { return Ok(Vec::new()) };
        for (&input, name) in node.inputs.iter().zip(&names.inputs) {
            let blob = self.workspace.create_blob(name);
            let is_weight = graph.facts[input].value.is_some() && graph.writer(input).is_none();
            let is_in_place = is_weight && graph.blob(name) == Some(input) && !self.weights.insert(input);
            if !pinned.contains(name) && !is_in_place {
                blob.set(private_copy(device::moved(&value_of(input), Device::Cpu)?)?);
            }
        }

        // An operator that runs nets binds them to the first workspace that it meets, so each workspace gets its own.
        let step = match self.steps.entry(id) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let operator = Operator::new(registry(), node.operator.definition().clone(), node.operator.index())?;
                entry.insert(Step::new(&self.workspace, operator)?)
            }
        };
        step.run()?;

        let mut outputs = Vec::new();
        for (&output, name) in node.outputs.iter().zip(&names.outputs).filter(|(_, name)| !pinned.contains(name)) {
            let value = match self.workspace.create_blob(name).fetch_value()? {
                Value::Tensor(tensor) => tensor.contiguous()?.into(),
                other => other,
            };
            outputs.push((output, value));
        }
        Ok(outputs)
    }
}

/// The value, copied if its memory is the caller's or another blob's.
pub(crate) fn private_copy(value: Value) -> Result<Value> {
    if let Some(sequence) = value.as_object::<Sequence>() {
        let tensors = sequence.tensors().iter().map(sharing::snapshot).collect::<Result<_, _>>()?;
        return Ok(Sequence::new(sequence.dtype(), tensors)?.into());
    }
    Ok(match value {
        Value::Tensor(tensor) => sharing::snapshot(&tensor)?.into(),
        other => other,
    })
}
