//! Reads a model's graph and weights from Caffe2's nets or from an ONNX import.

use std::collections::{HashMap, HashSet};

use demitasse_graph::ssa::free_inputs;
use demitasse_ir::{Graph, Pinned, Surroundings, ValueId};
use demitasse_onnx::Imported;
use demitasse_ops::registry;
use demitasse_proto::{NetDef, OperatorDef};
use demitasse_runtime::{Error, Result, Value, Workspace, device, ensure};
use demitasse_tensor::{Device, Tensor};

use super::assemble::Parts;
use super::signature::{Fills, InputFinder, Uses, output_names};
use super::{Format, Model, Options};

/// Drops the device from an operator and from the nets in its arguments, and refuses those that need a lacking trust.
fn admit(operator: &mut OperatorDef, trusted: bool) -> Result<()> {
    let declaration = registry().find(operator.kind());
    if !trusted && declaration.is_some_and(|declaration| declaration.needs_trust || declaration.writes_file(operator)) {
        let error = Error::new("it can run code or touch files");
        return Err(error.help("load the model as trusted if you know its source").in_operator(None, operator));
    }
    if let Some(device) = &mut operator.device_option {
        device.device_type = None;
        device.cuda_gpu_id = None;
    }
    for argument in &mut operator.arg {
        for net in argument.n.as_deref_mut().into_iter().chain(&mut argument.nets) {
            net.device_option = None;
            net.op.iter_mut().try_for_each(|inner| admit(inner, trusted))?;
        }
    }
    Ok(())
}

/// Copies a blob that `workspace` lacks from the outer workspace, and says whether that had a value for it.
fn inherit(workspace: &Workspace, name: &str, options: &Options) -> Result<bool> {
    let outer = options.outer.as_ref().filter(|_| workspace.find_blob(name).is_none());
    let Some(blob) = outer.and_then(|outer| outer.find_blob(name)) else { return Ok(false) };
    let value = blob.fetch_value()?;
    if matches!(value, Value::Empty) {
        return Ok(false);
    }
    workspace.create_blob(name).feed_value(device::moved(&value, Device::Cpu)?)?;
    Ok(true)
}

/// Runs an init net's operators as they arrive.
fn run_init_net(
    operators: &mut dyn Iterator<Item = Result<OperatorDef>>,
    options: &Options,
) -> Result<(Workspace, Fills)> {
    let workspace = Workspace::new(registry());
    let mut fills = Fills::default();
    let admitted = operators.map(|operator| {
        let mut operator = operator?;
        admit(&mut operator, options.trusted)?;
        for name in &operator.input {
            inherit(&workspace, name, options)?;
        }
        fills.note(&operator);
        Ok(operator)
    });
    workspace.run_streamed(&NetDef::default(), admitted).map_err(|error| error.note("it is in the init net"))?;
    Ok((workspace, fills))
}

/// Feeds weights from a file, where they are often saved without the net's name scope, such as `gpu_0/`.
fn add_weights(workspace: &Workspace, graph: &Graph, weights: Vec<(String, Tensor)>) -> Result<()> {
    let weights: HashMap<_, _> = weights.into_iter().collect();
    let mut is_used = false;
    for name in graph.sources.iter().map(|&source| &graph.names[source]) {
        if let Some(tensor) = weights.get(name).or_else(|| weights.get(name.split_once('/')?.1)) {
            workspace.feed(name, tensor.clone())?;
            is_used = true;
        }
    }
    ensure!(is_used || weights.is_empty(), "the net reads none of the {} arrays in the file of weights", weights.len());
    Ok(())
}

/// The values of the blobs that a model returns. One that only the init net writes becomes a source.
fn find_outputs(graph: &mut Graph, names: &[String], workspace: &Workspace) -> Result<Vec<ValueId>> {
    if let Some(name) = names.iter().find(|name| graph.blob(name).is_none() && workspace.find_blob(name).is_none()) {
        return Err(Error::new(format!("the output {name:?} is no blob of the net")).suggest(name, &graph.names));
    }
    Ok(names.iter().map(|name| graph.read_blob(name)).collect())
}

impl Model {
    /// Runs the init net's operators as they arrive, adds the `weights`, and compiles the predict net.
    pub fn from_nets(
        init: &mut dyn Iterator<Item = Result<OperatorDef>>,
        weights: Vec<(String, Tensor)>,
        mut predict: NetDef,
        options: &Options,
    ) -> Result<Self> {
        device::require(options.device)?;
        predict.op.iter_mut().try_for_each(|operator| admit(operator, options.trusted))?;
        let (workspace, fills) = run_init_net(init, options)?;

        let mut blobs: HashSet<_> = workspace.blob_names().into_iter().collect();
        blobs.extend(free_inputs(&predict.op).into_iter().map(String::from).chain(predict.external_input.clone()));
        let pinned = Pinned::find(&predict.op, options.outputs.as_ref().unwrap_or(&predict.external_output));
        let surroundings = Surroundings { blobs, pinned };
        let mut graph = Graph::from_operators(predict.op, &surroundings)?;
        add_weights(&workspace, &graph, weights)?;

        let output_names = options.outputs.clone().unwrap_or_else(|| output_names(&graph, &predict.external_output));
        graph.body.outputs = find_outputs(&mut graph, &output_names, &workspace)?;
        // An input that is declared and never read can still be fed, and exported.
        predict.external_input.iter().for_each(|name| _ = graph.read_blob(name));
        let initial_value =
            |&source: &ValueId| Some((source, workspace.find_blob(&graph.names[source])?.read().clone()));
        let uses = Uses::new(&graph);
        let mut filled: HashMap<_, _> = graph.sources.iter().filter_map(initial_value).collect();
        // An inherited tensor that is no layer's weight stays an input, whose value is there until one is fed.
        for source in &graph.sources {
            if inherit(&workspace, &graph.names[*source], options)? {
                let is_fixed = |value: &Value| value.as_tensor().is_none() || uses.becomes_weight(*source);
                filled.extend(initial_value(source).filter(|(_, value)| is_fixed(value)));
            }
        }
        let initial = graph.sources.iter().filter_map(initial_value).collect();
        let inputs = InputFinder { uses, declared: &predict.external_input, fills: &fills, initial: &filled }.inputs();
        let parts = Parts {
            name: predict.name,
            format: Format::Caffe2,
            graph,
            inputs,
            output_names,
            initial,
            inlined: HashSet::new(),
            pinned: surroundings.pinned,
            workspace,
        };
        parts.assemble(options)
    }

    /// Compiles an ONNX model.
    pub fn from_onnx(imported: Imported, options: &Options) -> Result<Self> {
        device::require(options.device)?;
        let Imported { mut graph, inputs, inlined } = imported;
        let workspace = Workspace::new(registry());
        let output_names = options.outputs.clone().unwrap_or_else(|| graph.names_of(&graph.body.outputs));
        if options.outputs.is_some() {
            graph.body.outputs = find_outputs(&mut graph, &output_names, &workspace)?;
        }
        graph.forget_computed_facts();
        let mut initial = HashMap::new();
        for &source in &graph.sources {
            if let Some(weight) = graph.facts[source].to_value() {
                initial.insert(source, weight);
                graph.facts[source] = Default::default();
            }
        }
        let parts = Parts {
            name: Some("onnx".into()),
            format: Format::Onnx,
            graph,
            inputs,
            output_names,
            initial,
            inlined,
            pinned: Pinned::default(),
            workspace,
        };
        parts.assemble(options)
    }
}
