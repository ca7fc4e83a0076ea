//! A model's weights, inputs and state, shared between the threads that run it.

mod export;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use demitasse_graph::{Dataflow, Node, ValueId};
use demitasse_kernels::with_threads;
use demitasse_proto::{NetDef, OperatorDef};
use demitasse_runtime::{Error, Fact, Registry, Result, Value, Workspace, ensure, guarded};
use demitasse_tensor::device::{self, Place};
use demitasse_tensor::{Tensor, sharing};
use parking_lot::Mutex;

pub use self::export::Layer;
use crate::execute::{Arena, Timing};
use crate::interpreter::Interpreter;
use crate::plan::Packings;
use crate::program::{Program, Structure};
use crate::signature::{Fills, Port, Readers};

/// How to open a model.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The blobs to return, in place of those that the net declares or leaves unread.
    pub outputs: Option<Vec<String>>,
    /// The blobs to feed, where the file declares them.
    pub inputs: Option<Vec<(String, Fact)>>,
    /// Zero for the process's default.
    pub threads: usize,
    /// Whether the nets may run code and touch files.
    pub trusted: bool,
    /// The GPU to run on, if any.
    pub place: Place,
}

/// What feeding a name does.
#[derive(Clone, Copy)]
enum Role {
    /// It is the variable at this position.
    Variable(usize),
    Weight(ValueId),
    /// No output depends on it.
    Unused,
}

/// A net with frozen weights and declared outputs. Any number of threads may run it at once.
pub struct Model {
    name: Option<String>,
    /// Whether the inputs must be as their ports say, since an import relied on that.
    is_strict: bool,
    structure: Structure,
    roles: HashMap<String, Role>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    threads: usize,
    place: Place,
    program: Mutex<Arc<Program>>,
    /// What each variable holds when it is not fed.
    remembered: Mutex<Vec<Option<Value>>>,
    arenas: Mutex<Vec<Arena>>,
    interpreter: Option<Interpreter>,
}

/// Drops the device from an operator and from the nets in its arguments, and refuses those that need a lacking trust.
fn admit(registry: &Registry, operator: &mut OperatorDef, trusted: bool) -> Result<()> {
    if !trusted && registry.find(operator.kind()).is_some_and(|declaration| declaration.needs_trust) {
        let error =
            Error::new("it can run code or touch files").help("load the model as trusted if you know its source");
        return Err(error.in_operator(None, operator));
    }
    operator.device_option.iter_mut().for_each(|device| (device.device_type, device.cuda_gpu_id) = (None, None));
    for net in
        operator.arg.iter_mut().flat_map(|argument| argument.n.as_deref_mut().into_iter().chain(&mut argument.nets))
    {
        net.device_option = None;
        net.op.iter_mut().try_for_each(|inner| admit(registry, inner, trusted))?;
    }
    Ok(())
}

/// Feeds weights from a file, where they are often saved without the net's name scope, such as `gpu_0/`.
fn add_weights(workspace: &Workspace, flow: &Dataflow, weights: Vec<(String, Tensor)>) -> Result<()> {
    let (weights, mut is_used): (HashMap<_, _>, _) = (weights.into_iter().collect(), false);
    for name in flow.sources.iter().map(|&source| &flow.names[source]) {
        if let Some(tensor) = weights.get(name).or_else(|| weights.get(name.split_once('/')?.1)) {
            workspace.feed(name, tensor.clone())?;
            is_used = true;
        }
    }
    ensure!(is_used || weights.is_empty(), "the net reads none of the {} arrays in the file of weights", weights.len());
    Ok(())
}

impl Model {
    /// Runs the init net's operators as they arrive, adds the `weights`, and prepares the predict net, all on the CPU.
    pub fn new(
        registry: &'static Registry,
        init: &mut dyn Iterator<Item = Result<OperatorDef>>,
        weights: Vec<(String, Tensor)>,
        mut predict: NetDef,
        options: &Options,
    ) -> Result<Self> {
        demitasse_runtime::device::require(options.place)?;
        predict.op.iter_mut().try_for_each(|operator| admit(registry, operator, options.trusted))?;
        let mut flow = Dataflow::new(registry, std::mem::take(&mut predict.op))?;
        let (workspace, mut fills) = (Workspace::new(registry), Fills::default());
        let operators = init.map(|operator| {
            let mut operator = operator?;
            admit(registry, &mut operator, options.trusted)?;
            fills.note(&operator);
            Ok(operator)
        });
        workspace.run_streamed(&NetDef::default(), operators).map_err(|error| error.note("it is in the init net"))?;

        predict.external_output.iter().filter(|_| options.inputs.is_some()).for_each(|name| _ = flow.read(name));
        add_weights(&workspace, &flow, weights)?;

        let names = options.outputs.clone().unwrap_or_else(|| Readers::new(&flow).outputs(&flow, &predict));
        if let Some(name) = names.iter().find(|name| flow.last(name).is_none() && workspace.find_blob(name).is_none()) {
            return Err(Error::new(format!("the output {name:?} is no blob of the net")).suggest(name, &flow.names));
        }
        let outputs = names.iter().map(|name| flow.read(name)).collect();
        // An input that is declared and never read can still be fed, and exported.
        predict.external_input.iter().for_each(|name| _ = flow.read(name));
        with_threads(options.threads, || Self::assemble(flow, outputs, workspace, &predict, &fills, options))
    }

    fn assemble(
        flow: Dataflow,
        outputs: Vec<ValueId>,
        workspace: Workspace,
        header: &NetDef,
        fills: &Fills,
        options: &Options,
    ) -> Result<Self> {
        let mut values = vec![None; flow.names.len()];
        for &source in &flow.sources {
            values[source] = workspace.find_blob(&flow.names[source]).map(|blob| blob.read().clone());
        }
        let source = |name: &String| flow.sources.iter().copied().find(|&source| flow.names[source] == *name);
        let declared: Vec<_> =
            options.inputs.iter().flatten().filter_map(|(name, fact)| Some((source(name)?, fact))).collect();
        let mut inputs = match options.inputs {
            Some(_) => declared.iter().map(|&(source, _)| source).collect(),
            None => Readers::new(&flow).inputs(&flow, header, fills, &values),
        };
        let needs_workspace =
            flow.nodes.iter().any(|node| !node.is_merge && node.operator.declaration().needs_workspace());
        let all: Vec<_> = flow.nodes.iter().flat_map(|node| &node.outputs).chain(&outputs).copied().collect();
        let used = used_sources(&flow, if needs_workspace { &all } else { &outputs });
        inputs.retain(|input| used.contains(input) || options.inputs.is_some());
        let weight = |source: ValueId| {
            let is_fixed = !inputs.contains(&source) && flow.successor(source).is_none();
            values[source].clone().filter(|value| is_fixed && value.parts().is_some())
        };
        let weights: Vec<_> = used.iter().filter_map(|&source| Some((source, weight(source)?))).collect();
        let variables: Vec<_> = used.iter().copied().filter(|&source| weight(source).is_none()).collect();

        let known =
            workspace.blob_names().into_iter().chain(flow.sources.iter().map(|&source| flow.names[source].clone()));
        let mut roles: HashMap<_, _> = known.map(|name| (name, Role::Unused)).collect();
        roles.extend(weights.iter().map(|&(source, _)| (flow.names[source].clone(), Role::Weight(source))));
        roles.extend(
            variables
                .iter()
                .enumerate()
                .map(|(position, &source)| (flow.names[source].clone(), Role::Variable(position))),
        );

        if let Some(node) = flow
            .nodes
            .iter()
            .find(|node| options.place.is_some() && !node.is_merge && node.operator.declaration().needs_workspace())
        {
            let error = Error::unsupported("it needs a workspace, which a model on a GPU does not have");
            return Err(node.operator.blame(error.help("load it with device=\"cpu\", or run its net in a workspace")));
        }
        let interpreter = needs_workspace.then(|| Interpreter::new(workspace, &flow)).transpose()?;
        let remembered = variables.iter().map(|&variable| values[variable].clone()).collect();
        let results =
            outputs.iter().copied().chain(variables.iter().filter_map(|&variable| flow.successor(variable))).collect();
        let structure = Structure { flow, variables, results, packings: Packings::default() };
        let program = Program::new(&structure, weights.into_iter())?;

        let (flow, readers) = (&structure.flow, Readers::new(&structure.flow));
        let describe = |&variable: &ValueId| match declared.iter().find(|(source, _)| *source == variable) {
            Some(&(_, fact)) => fact.clone(),
            None => readers.describe(variable, values[variable].as_ref(), &program.facts),
        };
        // A guess about an input that turns out not to fit only leaves the outputs' shapes unknown.
        let facts = program.facts_for(&structure, &structure.variables.iter().map(describe).collect::<Vec<_>>());
        let facts = facts.as_ref().unwrap_or(&program.facts);
        Ok(Self {
            inputs: inputs.iter().map(|input| Port::new(&flow.names[*input], &describe(input))).collect(),
            outputs: outputs.iter().map(|&output| Port::new(&flow.names[output], &facts[output])).collect(),
            name: header.name.clone(),
            is_strict: options.inputs.is_some(),
            structure,
            roles,
            threads: options.threads,
            place: options.place,
            program: Mutex::new(Arc::new(program)),
            remembered: Mutex::new(remembered),
            arenas: Mutex::default(),
            interpreter,
        })
    }

    /// The blobs that are meant to be fed.
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// The blobs that a run returns.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// Runs once, and returns the outputs in order. If `timings` is given, it gets an entry for each step.
    ///
    /// A weight that is fed keeps that value. So does a blob that the net reads and then overwrites, and runs that
    /// read such state take turns.
    pub fn run(&self, feeds: &[(&str, Tensor)], timings: Option<&mut Vec<Timing>>) -> Result<Vec<Tensor>> {
        if let Some((name, tensor)) = feeds.iter().find(|(_, tensor)| self.place.is_none() && tensor.place().is_some())
        {
            let found = device::name(tensor.place());
            return Err(Error::new(format!("{name:?} lies on {found}, but the model runs on the CPU"))
                .help(format!("load it with device={found:?}")));
        }
        guarded(|| {
            with_threads(self.threads, || match &self.interpreter {
                Some(interpreter) => {
                    feeds.iter().try_for_each(|(name, _)| self.role(name).map(drop))?;
                    interpreter.run(feeds, &self.outputs, timings)
                }
                None => self.run_compiled(feeds, timings),
            })
        })
    }

    fn run_compiled(&self, feeds: &[(&str, Tensor)], timings: Option<&mut Vec<Timing>>) -> Result<Vec<Tensor>> {
        let Structure { flow, variables, .. } = &self.structure;
        let (program, fed) = self.accept(feeds, true)?;
        let overwritten = || (0..variables.len()).filter(|&position| flow.successor(variables[position]).is_some());
        let remembered = self.remembered.lock();
        let (values, unfed) = self.complete(&fed, &remembered)?;
        let turn = overwritten().any(|position| fed[position].is_none()).then_some(remembered);

        let mut arena = self.arenas.lock().pop().unwrap_or_default();
        let results = match self.place {
            Some(gpu) => program.run_on_gpu(&self.structure, values, gpu),
            None => program.run(&self.structure, values, &mut arena, timings),
        };
        self.arenas.lock().push(arena);
        let mut results = results.map_err(|error| match unfed {
            Some(name) => error.help(format!("the input {name:?} was not fed, so it holds its placeholder")),
            None => error,
        })?;

        // A result can be an input itself, whose memory may be the caller's.
        for result in &mut results {
            if let Value::Tensor(tensor) = result {
                *tensor = sharing::snapshot(tensor)?;
            }
        }
        let state = results.split_off(self.outputs.len());
        if !state.is_empty() {
            let mut remembered = turn.unwrap_or_else(|| self.remembered.lock());
            overwritten().zip(state).for_each(|(position, value)| remembered[position] = Some(value));
        }
        results.iter().zip(&self.outputs).map(|(value, output)| value.tensor(&output.name).cloned()).collect()
    }

    fn role(&self, name: &str) -> Result<Role> {
        self.roles.get(name).copied().ok_or_else(|| {
            let inputs: Vec<_> = self.inputs.iter().map(|input| &input.name).collect();
            match self.structure.flow.last(name) {
                Some(_) => Error::new(format!(
                    "{name:?} is written by the net before it is read, so feeding it would do nothing"
                )),
                None => Error::new(format!("the model has no blob {name:?}")).suggest(name, self.roles.keys()),
            }
            .note(format!("its inputs are {inputs:?}"))
        })
    }

    /// Sorts the feeds into the program for these weights, which is the model's own from now on if `keep`, and a value
    /// for each variable that is fed.
    fn accept(&self, feeds: &[(&str, Tensor)], keep: bool) -> Result<(Arc<Program>, Vec<Option<Value>>)> {
        let (mut fed, mut weights) = (vec![None; self.structure.variables.len()], HashMap::new());
        for (name, tensor) in feeds {
            if let Some(port) = self.inputs.iter().find(|port| self.is_strict && port.name == *name) {
                ensure!(port.admits(tensor), "{name:?} is {tensor}, but the model declares {port}");
            }
            match self.role(name)? {
                Role::Variable(position) => fed[position] = Some(tensor.contiguous()?.into()),
                Role::Weight(source) => _ = weights.insert(source, tensor.to(None)?),
                Role::Unused => {}
            }
        }
        let mut current = self.program.lock();
        weights.retain(|&source, tensor| current.facts[source].value.as_ref() != Some(tensor));
        if weights.is_empty() {
            return Ok((current.clone(), fed));
        }
        let old =
            self.structure.flow.sources.iter().filter_map(|&source| Some((source, current.facts[source].to_value()?)));
        let new = weights
            .into_iter()
            .map(|(source, tensor)| Ok((source, sharing::snapshot(&tensor)?.into())))
            .collect::<Result<Vec<_>>>()?;
        let program = Arc::new(Program::new(&self.structure, old.chain(new))?);
        if keep {
            *current = program.clone();
        }
        Ok((program, fed))
    }

    /// A value for every variable, and the name of an input that fell back on its placeholder.
    fn complete(&self, fed: &[Option<Value>], remembered: &[Option<Value>]) -> Result<(Vec<Value>, Option<&str>)> {
        let (mut values, mut unfed) = (Vec::new(), None);
        for ((fed, remembered), &variable) in fed.iter().zip(remembered).zip(&self.structure.variables) {
            let name = self.structure.flow.names[variable].as_str();
            let value = fed.as_ref().or(remembered.as_ref());
            values.push(value.cloned().ok_or_else(|| Error::new(format!("the input {name:?} was not fed")))?);
            if fed.is_none() && self.inputs.iter().any(|input| input.name == name) {
                unfed = Some(name);
            }
        }
        Ok((values, unfed))
    }

    /// What follows from inputs like these, without running: the outputs, and the floating-point operations.
    pub fn analyze(&self, examples: &[(&str, Tensor)]) -> Result<(Vec<Port>, usize)> {
        let (program, fed) = self.accept(examples, false)?;
        let (values, _) = self.complete(&fed, &self.remembered.lock())?;
        let variables: Vec<_> = values.iter().map(Fact::like_value).collect();
        let (facts, Structure { flow, results, .. }) =
            (program.facts_for(&self.structure, &variables)?, &self.structure);
        let costs = flow
            .needed(results, &facts, false)
            .into_iter()
            .map(|node| Ok(node.operator.cost(&node.input_facts(&facts))?.flops));
        let outputs = self.outputs.iter().zip(results).map(|(output, &value)| Port::new(&output.name, &facts[value]));
        Ok((outputs.collect(), costs.sum::<Result<usize>>()?))
    }
}

/// The sources that the outputs depend on, in this run or through the state that it leaves.
fn used_sources(flow: &Dataflow, outputs: &[ValueId]) -> Vec<ValueId> {
    let (unknown, mut wanted) = (vec![Fact::default(); flow.names.len()], outputs.to_vec());
    loop {
        let read: HashSet<_> = flow
            .needed(&wanted, &unknown, true)
            .into_iter()
            .flat_map(Node::reads)
            .chain(wanted.iter().copied())
            .collect();
        let sources: Vec<_> = flow.sources.iter().copied().filter(|source| read.contains(source)).collect();
        let count = wanted.len();
        wanted.truncate(outputs.len());
        wanted.extend(sources.iter().filter_map(|&source| flow.successor(source)));
        if wanted.len() == count {
            return sources;
        }
    }
}
