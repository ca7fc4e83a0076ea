//! `RecurrentNetwork`, which runs a step net once for each position of a sequence.
//!
//! A *state* is a tensor `[initial + steps, batch, size]`, and a *link* shows the step net a window of a state or of an
//! input that moves on by one each step. The step net is bound once. What it writes is swapped into a frame of the
//! [`Tape`] after each step, for the backward pass.

use std::sync::Arc;

use demitasse_proto::{Argument, NetDef, OperatorDef, string_to_bytes};
use demitasse_runtime::Port::{In, InGrad, Out, OutGrad};
use demitasse_runtime::{
    Arguments, Blob, Error, Grad, Gradient, Inference, Net, Object, Registry, Result, Value, Workspace, WorkspaceCall,
    ensure, fail,
};
use demitasse_tensor::{Dim, Dims, Extents, Tensor, sharing};
use parking_lot::Mutex;

use crate::control::subnet::{enclosure, tensor, writes};
use crate::support::roles::DeclareRoles;

/// The arguments that `RecurrentNetwork` and its gradient share.
#[derive(Arguments)]
pub(super) struct Wiring {
    pub recurrent_states: Vec<String>,
    pub initial_recurrent_state_ids: Vec<usize>,
    alias_src: Vec<String>,
    alias_dst: Vec<String>,
    alias_offset: Vec<i64>,
    #[default(vec![0])]
    pub outputs_with_grads: Vec<usize>,
    pub param: Vec<usize>,
}

impl Wiring {
    /// The state that an output is the end of, and the position that it starts from; a negative one counts back.
    pub(super) fn source(&self, outputs: &[String], output: usize) -> Result<(usize, i64)> {
        let Some(name) = outputs.get(output) else { fail!("there is no output {output}") };
        let (state, offset) = match self.alias_dst.iter().position(|alias| alias == name) {
            Some(alias) => (self.alias_src.get(alias), self.alias_offset.get(alias).copied()),
            None => (Some(name), Some(0)),
        };
        let state = self.recurrent_states.iter().position(|known| Some(known) == state);
        state.zip(offset).ok_or_else(|| Error::new(format!("the output {name:?} is no state, and no alias of one")))
    }

    /// The position among `count` inputs of each state's initial value.
    pub(super) fn initial_inputs(&self, count: usize) -> Result<&[usize]> {
        let states = &self.recurrent_states;
        let inputs = &self.initial_recurrent_state_ids;
        ensure!(
            states.len() == inputs.len() && inputs.iter().all(|&input| input < count),
            "initial_recurrent_state_ids is {inputs:?}, but must name one of {count} inputs for each of {states:?}"
        );
        Ok(inputs)
    }
}

/// The end of a state from `offset` on.
pub(super) fn tail(state: &Tensor, offset: i64) -> Result<Tensor> {
    let length = state.shape()[0];
    match usize::try_from(if offset < 0 { length as i64 + offset } else { offset }) {
        Ok(start) if start <= length => Ok(state.narrow(0, start, length - start)?),
        _ => fail!("an alias starts at {offset}, but its state has {length} positions"),
    }
}

/// The shape of a state. An initial value is `[size]`, `[batch, size]` or `[positions, batch, size]`.
fn state_dims(sequence: &[Dim], initial: &[Dim]) -> Result<[Dim; 3]> {
    let &[steps, batch, ..] = sequence else { fail!("the input has the shape {sequence:?}, not [steps, batch, ...]") };
    match *initial {
        [size] => Ok([steps + Dim::ONE, batch, size]),
        [rows, size] if rows.may_equal(batch) => Ok([steps + Dim::ONE, batch, size]),
        [positions, rows, size] if rows.may_equal(batch) => Ok([steps + positions, batch, size]),
        _ => fail!(
            "an initial state has the shape {initial:?}, but [size], [{batch}, size] or [1, {batch}, size] is wanted"
        ),
    }
}

/// Makes a state that starts with `initial`, as an alias that the steps write through views.
fn start_state(sequence: &Tensor, initial: &Tensor) -> Result<Tensor> {
    let dims = state_dims(sequence.shape().dims(), initial.shape().dims())?;
    let shape = dims.sizes().unwrap_or_default();
    let state = share_between_steps(&mut Tensor::zeros_on(sequence.device(), initial.dtype(), shape)?)?;
    let start_shape = [shape[0] - sequence.shape()[0], shape[1], shape[2]];
    let initial = initial.to(sequence.device())?;
    let start = match initial.rank() {
        1 => initial.as_strided(&start_shape, &[0, 0, 1], initial.storage_offset())?,
        _ => initial.reshaped(&start_shape)?,
    };
    state.narrow(0, 0, start_shape[0])?.copy_from(&start)?;
    Ok(state)
}

/// Binds a step net, whose operators lie where the enclosing one does unless they say otherwise.
pub(super) fn bind_step_net(workspace: &Workspace, definition: &NetDef, call: &WorkspaceCall<'_>) -> Result<Net> {
    let mut definition = definition.clone();
    if call.device.is_gpu() && definition.device_option.is_none() {
        definition.device_option.clone_from(&call.definition.device_option);
    }
    Net::new(workspace, definition)
}

/// Makes a sequence one that the steps write through views of single positions.
#[allow(unsafe_code)]
pub(super) fn share_between_steps(sequence: &mut Tensor) -> Result<Tensor> {
    // SAFETY: the steps run one after another, and the executor keeps each operator's inputs and outputs apart.
    Ok(unsafe { sharing::alias(sequence) }?)
}

/// A blob of the step net that is a window of a sequence.
pub(super) struct Link {
    pub name: String,
    pub sequence: String,
    pub offset: usize,
    pub window: usize,
    is_written: bool,
}

impl Link {
    pub(super) fn list(
        net: &NetDef,
        [names, sequences]: [&[String]; 2],
        [offsets, windows]: [&[usize]; 2],
    ) -> Result<Vec<Self>> {
        let count = names.len();
        ensure!(
            sequences.len() == count && offsets.len() == count && [0, count].contains(&windows.len()),
            "the links {names:?} have the sequences {sequences:?}, offsets {offsets:?} and windows {windows:?}"
        );
        let link = |(index, name): (usize, &String)| Self {
            name: name.clone(),
            sequence: sequences[index].clone(),
            offset: offsets[index],
            window: windows.get(index).copied().unwrap_or(1),
            is_written: writes(net, name),
        };
        Ok(names.iter().enumerate().map(link).collect())
    }

    fn view(&self, sequence: &Tensor, step: usize) -> Result<Tensor> {
        let view = sequence.narrow(0, step.saturating_add(self.offset), self.window);
        view.map_err(|error| Error::from(error).within(format!("the link {:?}", self.name)))
    }

    /// Copies the blob into its window, if an operator wrote it anywhere else.
    fn settle(&self, blob: &Blob, mut view: Tensor) -> Result<()> {
        let value = blob.read();
        let written = value.tensor(&self.name)?;
        ensure!(
            (written.dtype(), written.len()) == (view.dtype(), view.len()),
            "the step net makes {:?} {written}, but its place in {:?} is {view}",
            self.name,
            self.sequence
        );
        if sharing::address(written) != sharing::address(&view) {
            view.copy_from(written)?;
        }
        Ok(())
    }
}

/// Runs one step with each link on its window of the sequence beside it.
pub(super) fn with_links(
    workspace: &Workspace,
    links: &[(&Link, Tensor)],
    step: usize,
    run: impl FnOnce() -> Result<()>,
) -> Result<()> {
    for (link, sequence) in links {
        workspace.blob(&link.name)?.set(link.view(sequence, step)?);
    }
    run().map_err(|error| error.note(format!("at step {step}")))?;
    let mut written = links.iter().filter(|(link, sequence)| link.is_written && sharing::is_alias(sequence));
    written.try_for_each(|(link, sequence)| link.settle(&workspace.blob(&link.name)?, link.view(sequence, step)?))
}

/// The values that a forward run keeps for the backward pass.
#[derive(Default)]
pub(super) struct Record {
    /// The step net's own blobs, and their values after each step.
    pub names: Vec<String>,
    pub frames: Vec<Vec<Value>>,
    pub states: Vec<Tensor>,
    /// The number of the operator's outputs.
    pub outputs: usize,
}

#[derive(Default)]
pub(super) struct Tape(pub Mutex<Record>);

impl Object for Tape {
    fn description(&self) -> &'static str {
        "the steps of a recurrent net"
    }
}

impl Tape {
    pub(super) fn of(call: &WorkspaceCall<'_>, input: usize) -> Result<Arc<Self>> {
        let value = call.inputs[input].read();
        let name = &call.definition.input[input];
        value.as_object().ok_or_else(|| Error::new(format!("{name:?} holds {value}, not the steps of a recurrent net")))
    }
}

struct Bound {
    workspace: Workspace,
    net: Net,
    links: Vec<Link>,
    /// The blobs that go into the frames.
    kept: Vec<(String, Blob)>,
}

#[derive(Arguments)]
pub(super) struct RecurrentNetwork {
    #[flatten]
    pub wiring: Wiring,
    pub step_net: NetDef,
    backward_step_net: Option<NetDef>,
    link_internal: Vec<String>,
    link_external: Vec<String>,
    link_offset: Vec<usize>,
    link_window: Vec<usize>,
    #[default("timestep")]
    pub timestep: String,
    recompute_blobs_on_backward: Vec<String>,
    #[state]
    bound: Mutex<Option<Bound>>,
    #[flatten]
    pub ports: PortNames,
}

/// The operator's own inputs and outputs, to which its arguments refer by name.
pub(super) struct PortNames {
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
}

impl Arguments for PortNames {
    const NAME: &'static str = "";

    fn parse(definition: &OperatorDef) -> Result<Self> {
        Ok(Self { inputs: definition.input.clone(), outputs: definition.output.clone() })
    }

    fn describe(_: &mut Vec<demitasse_runtime::ArgumentInfo>) {}
}

impl RecurrentNetwork {
    pub(super) fn links(&self) -> Result<Vec<Link>> {
        Link::list(&self.step_net, [&self.link_internal, &self.link_external], [&self.link_offset, &self.link_window])
    }

    fn bind(&self, call: &WorkspaceCall<'_>) -> Result<Bound> {
        let own = [self.link_internal.as_slice(), std::slice::from_ref(&self.timestep)].concat();
        let (workspace, shared) = enclosure(call.workspace, &self.step_net, &own);
        let net = bind_step_net(&workspace, &self.step_net, call)?;
        let mut kept = workspace.local_blob_names();
        kept.retain(|name| !shared.contains(name) && !self.recompute_blobs_on_backward.contains(name));
        let kept = kept.into_iter().map(|name| (name.clone(), workspace.create_blob(&name))).collect();
        Ok(Bound { workspace, net, links: self.links()?, kept })
    }

    fn run(&self, call: &WorkspaceCall<'_>) -> Result<()> {
        // The step net runs under this operator's locks, so a fork must not happen between its operators.
        demitasse_runtime::fork::busy(|| self.run_steps(call))
    }

    fn run_steps(&self, call: &WorkspaceCall<'_>) -> Result<()> {
        let mut bound = self.bound.lock();
        let Bound { workspace, net, links, kept } = match &mut *bound {
            Some(bound) => bound,
            unbound => unbound.insert(self.bind(call)?),
        };
        let sequence = tensor(call, 0)?;
        ensure!(sequence.rank() >= 2, "{:?} is {sequence}, but [steps, batch, ...] is wanted", self.ports.inputs[0]);
        let initial = self.wiring.initial_inputs(call.inputs.len())?.iter();
        let states = initial.map(|&input| start_state(&sequence, &tensor(call, input)?)).collect::<Result<Vec<_>>>()?;
        let linked = |link: &Link| match self.wiring.recurrent_states.iter().position(|name| *name == link.sequence) {
            Some(state) => Ok(states[state].clone()),
            None => call.workspace.fetch(&link.sequence),
        };
        let links = links.iter().map(|link| Ok((link, linked(link)?))).collect::<Result<Vec<_>>>()?;

        // This run reuses the memory of the last run's frames.
        let tape_blob = &call.outputs[call.outputs.len() - 1];
        let outputs = &call.outputs[..call.outputs.len() - 1];
        let old = tape_blob.read().as_object::<Tape>();
        let mut frames = old.map(|tape| std::mem::take(&mut tape.0.lock().frames)).unwrap_or_default();
        let steps = sequence.shape()[0];
        let is_trained = self.backward_step_net.is_some();
        frames.resize_with(if is_trained { steps } else { 0 }, Vec::new);
        frames.iter_mut().for_each(|frame| frame.resize_with(kept.len(), Value::default));
        let swap = |frame: Option<&mut Vec<Value>>| {
            let pairs = frame.into_iter().flatten().zip(&*kept);
            pairs.for_each(|(value, (_, blob))| std::mem::swap(value, &mut *blob.write()));
        };
        let timestep = workspace.blob(&self.timestep)?;
        for step in 0..steps {
            swap(frames.get_mut(step));
            timestep.set(Tensor::vector(&[step as i32]));
            with_links(workspace, &links, step, || net.run())?;
            swap(frames.get_mut(step));
        }

        for (output, blob) in outputs.iter().enumerate() {
            let (state, offset) = self.wiring.source(&self.ports.outputs, output)?;
            blob.feed(tail(&states[state], offset)?.deep_copy()?)?;
        }
        let names = kept.iter().map(|(name, _)| name.clone()).collect();
        let record = Record { names, frames, states, outputs: call.outputs.len() };
        tape_blob.set(Value::Object(Arc::new(Tape(record.into()))));
        Ok(())
    }

    fn infer(&self, facts: &mut Inference<'_>) -> Result<()> {
        let inputs = self.wiring.initial_inputs(facts.input_count())?;
        for output in 0..facts.output_count() - 1 {
            let (state, offset) = self.wiring.source(&self.ports.outputs, output)?;
            let sequence = facts.dims(0)?;
            let initial = facts.dims(inputs[state])?;
            let mut dims = Dims::from_slice(&state_dims(sequence, initial)?);
            dims[0] = match usize::try_from(offset) {
                Ok(start) if (if initial.len() == 3 { initial[0] } else { Dim::ONE }) == start => sequence[0],
                Ok(start) => dims[0].map(|length| length.checked_sub(start)),
                Err(_) => Dim::from(offset.unsigned_abs() as usize),
            };
            facts.set(output, facts.dtype(inputs[state])?, dims)?;
        }
        Ok(())
    }
}

fn define_gradient(gradient: &mut Gradient<'_>) -> Result<()> {
    let mut wiring = gradient.arguments::<Wiring>()?;
    if gradient.definition().argument("backward_step_net").is_none() {
        return Err(Error::new("it has no backward_step_net").help("build it without forward_only"));
    }
    let listed = wiring.outputs_with_grads.clone();
    wiring.outputs_with_grads.retain(|&output| *gradient.output_grad(output) != Grad::None);
    ensure!(!wiring.outputs_with_grads.is_empty(), "outputs_with_grads is {listed:?}, but gradients reach only others");
    let seeds = wiring.outputs_with_grads.iter().map(|&output| OutGrad(output));
    let inputs: Vec<_> =
        seeds.chain((0..gradient.input_count()).map(In)).chain((0..gradient.output_count()).map(Out)).collect();
    let served = [0].iter().chain(&wiring.param).chain(&wiring.initial_recurrent_state_ids);
    let outputs: Vec<_> = served.map(|&input| InGrad(input)).collect();
    let operator = gradient.add("RecurrentNetworkGradient", &inputs, &outputs)?;
    operator.arg.push(Argument::new("outputs_with_grads", wiring.outputs_with_grads));
    Ok(())
}

#[derive(Arguments)]
struct RecurrentNetworkBlobFetcher {
    #[default("rnn")]
    prefix: String,
}

impl RecurrentNetworkBlobFetcher {
    fn run(&self, call: &WorkspaceCall<'_>) -> Result<()> {
        let tape = Tape::of(call, 0)?;
        let mut names = Vec::new();
        let record = tape.0.lock();
        for (step, frame) in record.frames.iter().enumerate() {
            for (name, tensor) in
                record.names.iter().zip(frame).filter_map(|(name, value)| Some((name, value.as_tensor()?)))
            {
                let name = format!("{}_{name}{step}", self.prefix);
                call.workspace.feed(&name, tensor.deep_copy()?)?;
                names.push(string_to_bytes(&name).into_owned());
            }
        }
        call.outputs[0].feed(Tensor::vector(&names))
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<RecurrentNetwork>(
        "Runs `step_net` for each position along the first axis of the input, and carries states from each step to the \
         next. `caffe2.python.recurrent` works out the arguments.",
    )
    .inputs("sequence, initial_states_and_parameters?...")
    .outputs("states?..., steps")
    .run_in_workspace(RecurrentNetwork::run)
    .shape(RecurrentNetwork::infer)
    .gradient(define_gradient)
    .onnx(super::export::lower);

    ops.declare::<RecurrentNetworkBlobFetcher>(
        "Copies what a recurrent net kept for its backward pass to blobs `<prefix>_<name><step>`, and lists them.",
    )
    .inputs("steps")
    .outputs("names")
    .whole_workspace_if(|_| true)
    .run_in_workspace(RecurrentNetworkBlobFetcher::run);
}
