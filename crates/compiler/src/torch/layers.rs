//! Layers that need a workspace on the CPU but have a form, as a recurrent net of plain cells has.

use demitasse_ir::{Graph, Pinned};
use demitasse_ops::registry;
use demitasse_runtime::{Operator, Result, Step, Value, Workspace, device};
use demitasse_tensor::Device;

/// Gives the back end each such layer that uses no blobs but its inputs and outputs.
pub(crate) fn claim_layers(graph: &mut Graph, pinned: &Pinned) {
    for id in graph.walk() {
        let node = graph.node_mut(id);
        let definition = node.operator.definition();
        let declaration = node.operator.declaration();
        let has_own_blobs =
            node.inputs.len() == definition.input.len() && node.outputs.len() == definition.output.len();
        if declaration.needs_workspace()
            && declaration.has_device_form()
            && has_own_blobs
            && !pinned.is_named_by(definition)
        {
            node.blob_names = None;
            node.has_effects = false;
        }
    }
}

/// Runs a claimed layer whose form has refused it, in a workspace of its own.
pub(super) fn run_on_cpu(operator: &Operator, inputs: &[Value]) -> Result<Vec<Value>> {
    let definition = operator.definition();
    device::announce_fallback(definition.kind())?;
    let workspace = Workspace::new(registry());
    for (name, value) in definition.input.iter().zip(inputs) {
        workspace.create_blob(name).set(device::moved(value, Device::Cpu)?);
    }
    let step = Step::new(&workspace, Operator::new(registry(), definition.clone(), operator.index())?)?;
    step.run()?;
    step.outputs().iter().map(|blob| blob.fetch_value()).collect()
}
