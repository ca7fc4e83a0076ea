//! Finds how many steps make a region, by following what each does to the facts of its blobs.

use std::collections::{BTreeMap, HashMap, HashSet};

use demitasse_tensor::{DType, Device, Extents, Shape};

use super::{Expectation, Parameter, Region, Slot, Source};
use crate::device::FunctionBuilder;
use crate::onnx::WireId;
use crate::{Blob, Fact, Result, Step};

/// A list on a GPU that is longer than this is taken for data. Planning for its values would mean planning every run.
const MAX_SIZES: usize = 8;

/// What a blob holds at some point of the region.
#[derive(Clone)]
struct Content {
    fact: Fact,
    device: Device,
    /// `None` until the function reads a value from outside.
    wire: Option<WireId>,
    /// The wire of which this is only a reshaping, or else its own. Blobs with one root share their memory.
    root: Option<WireId>,
    /// Whether a step of the function wrote it.
    is_written: bool,
}

/// A value from outside that the plan depends on.
struct Read {
    blob: Blob,
    fact: Fact,
    device: Device,
}

struct Planner<'a> {
    steps: &'a [Step],
    gpu: u16,
    builder: FunctionBuilder,
    /// By the id of the blob.
    contents: HashMap<usize, Content>,
    reads: Vec<Read>,
    parameters: Vec<(Blob, WireId)>,
    overwritten: HashSet<WireId>,
    /// The facts of the roots that the function computes.
    root_facts: HashMap<WireId, Fact>,
    prologue: Vec<usize>,
    body: Vec<usize>,
}

fn shape_of(fact: &Fact) -> Option<Shape> {
    let is_plain = fact.dtype.is_some_and(|dtype| dtype != DType::String) && fact.quantization.is_none();
    if is_plain { fact.dims.as_ref()?.sizes().map(Shape::from) } else { None }
}

/// Plans the longest region that begins at the first step, unless that one must run by itself.
pub(super) fn plan(mut steps: &[Step]) -> Result<Option<Region>> {
    let Some(gpu) = steps[0].device().gpu() else { return Ok(None) };
    loop {
        let mut planner = Planner::new(steps, gpu);
        for position in 0..steps.len() {
            let is_taken = planner.join(position)? || (position > 0 && planner.hoist(position));
            if !is_taken {
                break;
            }
        }
        if planner.body.is_empty() {
            return Ok(None);
        }
        match planner.finish()? {
            Ok(region) => return Ok(Some(region)),
            Err(lacking) => steps = &steps[..lacking],
        }
    }
}

impl<'a> Planner<'a> {
    fn new(steps: &'a [Step], gpu: u16) -> Self {
        Self {
            steps,
            gpu,
            builder: FunctionBuilder::new(gpu),
            contents: HashMap::new(),
            reads: Vec::new(),
            parameters: Vec::new(),
            overwritten: HashSet::new(),
            root_facts: HashMap::new(),
            prologue: Vec::new(),
            body: Vec::new(),
        }
    }

    /// What a blob holds by now. `with_values` adds the values of a list of sizes, if they can be had without waiting.
    fn content(&self, blob: &Blob, with_values: bool) -> Option<Content> {
        let known = self.contents.get(&blob.id());
        if known.is_some_and(|content| content.is_written || !with_values || self.is_prepared(blob)) {
            return known.cloned();
        }
        let value = blob.read();
        let tensor = value.as_tensor().filter(|tensor| tensor.dtype() != DType::String)?;
        let mut fact = Fact::like(tensor);
        if with_values && (tensor.device().is_cpu() || tensor.len() <= MAX_SIZES) {
            fact.value = tensor.known_values();
        }
        let (wire, root) = known.map_or((None, None), |content| (content.wire, content.root));
        Some(Content { fact, device: tensor.device(), wire, root, is_written: false })
    }

    fn is_prepared(&self, blob: &Blob) -> bool {
        self.prologue.iter().flat_map(|&position| self.steps[position].outputs()).any(|other| other.id() == blob.id())
    }

    /// Makes a step that works on the host alone part of the prologue, if no step before it could tell.
    fn hoist(&mut self, position: usize) -> bool {
        let step = &self.steps[position];
        let declaration = step.operator().declaration();
        let is_on_host = (0..step.inputs().len()).all(|input| declaration.host_inputs.contains(&input));
        let is_host_work = is_on_host && (declaration.reads_only_shape(0) || !declaration.host_inputs.is_empty());
        let is_written = |blob: &Blob| self.contents.get(&blob.id()).is_some_and(|content| content.is_written);
        let is_used = |blob: &Blob| self.contents.contains_key(&blob.id());
        if !is_host_work
            || declaration.needs_workspace()
            || declaration.has_device_form()
            || step.inputs().iter().any(is_written)
            || step.outputs().iter().any(is_used)
        {
            return false;
        }
        let fact = |blob| self.content(blob, false).map(|content| content.fact).unwrap_or_default();
        let facts: Vec<_> = step.inputs().iter().map(fact).collect();
        let Ok(results) = step.operator().infer(&Vec::from_iter(&facts)) else { return false };
        for (output, (blob, fact)) in step.outputs().iter().zip(results).enumerate() {
            let device = if declaration.host_outputs.contains(&output) { Device::Cpu } else { step.device() };
            self.contents.insert(blob.id(), Content { fact, device, wire: None, root: None, is_written: false });
        }
        self.prologue.push(position);
        true
    }

    /// Adds a step to the function: with the shapes alone, or else with the values of the inputs that may be sizes.
    fn join(&mut self, position: usize) -> Result<bool> {
        let step = &self.steps[position];
        let declaration = step.operator().declaration();
        // Such an operator may take its device from an input, or write to several.
        let picks_devices = declaration.takes_any_device && step.inputs().len() != 1;
        if step.device() != Device::Cuda(self.gpu) || declaration.needs_workspace() || picks_devices {
            return Ok(false);
        }
        let is_joined = self.try_join(step, false)? || self.try_join(step, true)?;
        if is_joined {
            self.body.push(position);
        }
        Ok(is_joined)
    }

    /// The contents of a step's inputs, if they are tensors that lie where it takes them.
    fn inputs(&self, step: &Step, with_values: bool) -> Option<Vec<Content>> {
        let declaration = step.operator().declaration();
        let mut inputs = Vec::new();
        for (position, blob) in step.inputs().iter().enumerate() {
            let content = self.content(blob, with_values && (position > 0 || declaration.reads_only_shape(0)))?;
            let may_lie_elsewhere = declaration.host_inputs.contains(&position)
                || (declaration.takes_any_device && declaration.only_reshapes);
            if shape_of(&content.fact).is_none() || (content.device != step.device() && !may_lie_elsewhere) {
                return None;
            }
            inputs.push(content);
        }
        Some(inputs)
    }

    fn try_join(&mut self, step: &Step, with_values: bool) -> Result<bool> {
        let operator = step.operator();
        let declaration = operator.declaration();
        let Some(mut inputs) = self.inputs(step, with_values) else { return Ok(false) };
        let facts: Vec<_> = inputs.iter().map(|input| input.fact.clone()).collect();
        let facts = Vec::from_iter(&facts);
        // If the inputs are wrong, the step says how when it runs by itself.
        let Ok(results) = operator.infer(&facts) else { return Ok(false) };
        let is_downloaded = |output: &usize| results.get(*output).is_some_and(|result| result.value.is_none());
        if results.is_empty()
            || results.iter().any(|result| shape_of(result).is_none())
            || declaration.host_outputs.iter().any(is_downloaded)
        {
            return Ok(false);
        }

        let parameter_count = self.parameters.len();
        let wires: Vec<_> = step
            .inputs()
            .iter()
            .zip(&mut inputs)
            .map(|(blob, input)| self.wire(blob, input, parameter_count))
            .collect();
        let lowered = self.builder.add(operator, &wires, &facts, &Vec::from_iter(&results))?;
        let is_stated = |lowered: &[Option<WireId>]| {
            results.iter().zip(lowered).all(|(result, wire)| wire.is_some() || result.value.is_some())
        };
        let lowered = match lowered {
            Some(lowered) if is_stated(&lowered) && self.may_run_last(step, &inputs) => lowered,
            refused => {
                if refused.is_some() {
                    self.builder.undo();
                }
                self.parameters.truncate(parameter_count);
                self.builder.truncate_parameters(parameter_count);
                return Ok(false);
            }
        };

        let first_root = inputs.first().filter(|input| input.fact.value.is_none()).and_then(|input| input.root);
        for (blob, input) in step.inputs().iter().zip(inputs) {
            self.note_read(blob, input);
        }
        for (output, (blob, fact)) in step.outputs().iter().zip(results).enumerate() {
            let wire = if fact.value.is_some() { None } else { lowered[output] };
            let root =
                if declaration.only_reshapes && output == 0 && wire.is_some() { first_root.or(wire) } else { wire };
            if let Some(root) = root {
                self.root_facts.entry(root).or_insert_with(|| fact.clone());
            }
            let device = if declaration.host_outputs.contains(&output) { Device::Cpu } else { step.device() };
            self.contents.insert(blob.id(), Content { fact, device, wire, root, is_written: true });
        }
        Ok(true)
    }

    /// The wire for an input. A blob from outside becomes a parameter when it is first read. The parameters from
    /// `first_new` on were added for this step.
    fn wire(&mut self, blob: &Blob, input: &mut Content, first_new: usize) -> WireId {
        if let Some(value) = &input.fact.value {
            return self.builder.constant(value.clone());
        }
        let wire = *input.wire.get_or_insert_with(|| {
            // A step may read one blob twice.
            if let Some(&(_, wire)) = self.parameters[first_new..].iter().find(|(other, _)| other.id() == blob.id()) {
                return wire;
            }
            let wire = self.builder.parameter();
            self.parameters.push((blob.clone(), wire));
            wire
        });
        input.root.get_or_insert(wire);
        wire
    }

    /// Whether the operator that was just added can share a function with those before it.
    ///
    /// One that updates a table in place can if the table is its own blob's, and no other value may be a view of it.
    fn may_run_last(&self, step: &Step, inputs: &[Content]) -> bool {
        let is_safe = |(blob, input): (&Blob, &Content)| {
            let Some(wire) = input.wire.filter(|&wire| self.builder.last_overwrites(wire)) else { return true };
            let is_shared = |(id, other): (&usize, &Content)| *id != blob.id() && other.root == Some(wire);
            !input.is_written
                && input.device == step.device()
                && step.outputs().iter().any(|output| output.id() == blob.id())
                && !self.builder.may_be_viewed(wire)
                && !self.contents.iter().any(is_shared)
        };
        !self.builder.last_is_loop() && step.inputs().iter().zip(inputs).all(is_safe)
    }

    fn note_read(&mut self, blob: &Blob, input: Content) {
        if input.is_written {
            return;
        }
        self.overwritten.extend(input.wire.filter(|&wire| self.builder.last_overwrites(wire)));
        let is_new = self.contents.get(&blob.id()).is_none_or(|known| known.wire.is_none());
        if is_new || input.fact.value.is_some() {
            self.reads.push(Read { blob: blob.clone(), fact: input.fact.clone(), device: input.device });
        }
        self.contents.insert(blob.id(), input);
    }

    /// Each blob that the region uses, once, in the order of their ids.
    fn slots(&self) -> Vec<Slot> {
        let mut slots = BTreeMap::new();
        for step in &self.steps[..self.prologue.len() + self.body.len()] {
            for blob in step.inputs() {
                slots.entry(blob.id()).or_insert_with(|| Slot { blob: blob.clone(), is_written: false });
            }
            for blob in step.outputs() {
                slots.insert(blob.id(), Slot { blob: blob.clone(), is_written: true });
            }
        }
        slots.into_values().collect()
    }

    /// Compiles the region. The inner error is the position of a step that the engine cannot compile.
    fn finish(self) -> Result<Result<Region, usize>> {
        let slots = self.slots();
        let slot_of = |blob: &Blob| slots.partition_point(|slot| slot.blob.id() < blob.id());
        let parameter_of: HashMap<_, _> =
            self.parameters.iter().enumerate().map(|(at, (_, wire))| (*wire, at)).collect();

        // Results are listed in the order of their wires, so that equal nets give equal functions.
        let written = || self.contents.values().filter(|content| content.is_written);
        let mut roots: Vec<_> = written().filter_map(|content| content.root).collect();
        roots.retain(|root| !parameter_of.contains_key(root));
        roots.sort_unstable();
        roots.dedup();
        let mut outputs = Vec::new();
        for (position, slot) in slots.iter().enumerate() {
            let Some(content) = self.contents.get(&slot.blob.id()).filter(|content| content.is_written) else {
                continue;
            };
            let shape = shape_of(&content.fact).unwrap_or_default();
            let source = match content.root {
                None => Source::Known(content.fact.known_value()?.to(content.device)?),
                Some(root) => match parameter_of.get(&root) {
                    Some(&parameter) => Source::Parameter(parameter, shape),
                    None => Source::Result(roots.partition_point(|&other| other < root), shape),
                },
            };
            outputs.push((position, source));
        }

        let expect = |Read { blob, fact, device }: &Read| Expectation {
            slot: slot_of(blob),
            fact: fact.clone(),
            device: *device,
            is_prepared: self.is_prepared(blob),
        };
        let expectations: Vec<_> = self.reads.iter().map(expect).collect();
        let is_read: HashSet<_> = expectations.iter().map(|expected| expected.slot).collect();
        let overwritten = outputs.iter().map(|&(slot, _)| slot).filter(|slot| !is_read.contains(slot)).collect();
        let parameter = |(blob, wire): &(Blob, WireId)| Parameter {
            slot: slot_of(blob),
            is_overwritten: self.overwritten.contains(wire),
        };
        let parameters = self.parameters.iter().map(parameter).collect();

        let results: Vec<_> = roots.into_iter().map(|root| (root, self.root_facts[&root].clone())).collect();
        let function = if results.is_empty() {
            None
        } else {
            match self.builder.finish(results)? {
                Ok(function) => Some(function),
                Err(operator) => return Ok(Err(self.body[operator])),
            }
        };
        let Self { gpu, prologue, body, .. } = self;
        let has_run = false.into();
        Ok(Ok(Region { gpu, prologue, body, slots, expectations, parameters, outputs, overwritten, function, has_run }))
    }
}
