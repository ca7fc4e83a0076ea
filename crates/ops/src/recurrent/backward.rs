//! The gradient of `RecurrentNetwork`: the backward step net runs on the frames of the tape, from last to first.

use std::collections::HashSet;

use demitasse_kernels::{Channels, Epilogue, Matrix, Order, PackedMatrix, math, matmul, matmul_packed};
use demitasse_proto::{NetDef, OperatorDef};
use demitasse_runtime::{
    Arguments, Error, InputLocation, Net, Operator, Registry, Result, Step, Value, Workspace, WorkspaceCall, ensure,
    fail,
};
use demitasse_tensor::{DType, Extents, Tensor};
use parking_lot::Mutex;

use super::network::{Link, Record, Tape, Wiring, bind_step_net, share_between_steps, tail, with_links};
use crate::control::subnet::{enclosure, tensor, writes};
use crate::linalg::fully_connected::FullyConnected;

/// An `FCGradient` whose parameters are the same at every step.
///
/// Only the input's gradient is needed at once. That of the weights is a sum over the steps, and so one product of all
/// their rows, which is much faster than a thin product and a sum at each step.
#[derive(Default)]
struct Postponed {
    inputs: Vec<f32>,
    gradients: Vec<f32>,
    rows: usize,
    /// The number of columns of the weights, and their depth.
    weights: Option<PackedMatrix>,
}

impl Postponed {
    fn step(&mut self, step: &Step) -> Result<()> {
        let operator = step.operator();
        let names = &step.operator().definition().input;
        let read = |input: usize| -> Result<_> { Ok(step.inputs()[input].read().tensor(&names[input])?.contiguous()?) };
        let (x, weights, dy) = (read(0)?, read(1)?, read(2)?);
        let Some(layer) = operator.arguments::<FullyConnected>() else { fail!("it is not the built-in FCGradient") };
        let geometry = layer.geometry(x.shape(), weights.shape(), false)?;
        ensure!(geometry.output.volume() == dy.len(), "{:?} is {dy}, but {:?} is wanted", names[2], geometry.output);
        let right = geometry.weights(weights.as_slice()?).transposed();
        let packed = self.weights.get_or_insert_with(|| PackedMatrix::new(right));
        let start = self.gradients.len();
        self.inputs.extend_from_slice(x.as_slice()?);
        self.gradients.extend_from_slice(dy.as_slice()?);
        self.rows += geometry.rows;
        if let Some(blob) = step.outputs().get(2) {
            let mut value = blob.write();
            let dx = value.make_tensor();
            dx.reset(DType::F32, x.shape())?;
            let left = Matrix::new(&self.gradients[start..], geometry.rows, geometry.columns);
            matmul_packed(left, packed, dx.as_mut_slice()?, geometry.depth, &Epilogue::default());
        }
        Ok(())
    }

    /// Writes the sums over all steps to the operator's first two outputs.
    fn finish(&self, step: &Step) -> Result<()> {
        let Some([columns, depth]) = self.weights.as_ref().map(PackedMatrix::shape) else { return Ok(()) };
        let mut weights = Tensor::zeros(DType::F32, &[columns, depth])?;
        let mut bias = Tensor::zeros(DType::F32, &[columns])?;
        let left = Matrix::new(&self.gradients, self.rows, columns);
        let right = Matrix::new(&self.inputs, self.rows, depth);
        matmul(left.transposed(), right, weights.as_mut_slice()?, depth, &Epilogue::default());
        Channels::new(self.rows, columns, 1, Order::ChannelsLast).sums(&self.gradients, bias.as_mut_slice()?);
        step.outputs()[0].set(weights);
        step.outputs()[1].set(bias);
        Ok(())
    }

    fn restart(&mut self) {
        self.inputs.clear();
        self.gradients.clear();
        self.rows = 0;
        self.weights = None;
    }
}

struct Bound {
    workspace: Workspace,
    net: Net,
    links: Vec<Link>,
    /// For each operator of the net, its postponed part if it has one.
    postponed: Vec<Option<Postponed>>,
    adder: Adder,
}

#[derive(Arguments)]
struct RecurrentNetworkGradient {
    #[flatten]
    wiring: Wiring,
    backward_step_net: NetDef,
    backward_link_internal: Vec<String>,
    backward_link_external: Vec<String>,
    backward_link_offset: Vec<usize>,
    param_grads: Vec<String>,
    #[state]
    bound: Mutex<Option<Bound>>,
}

/// Adds up gradients, on whichever device they lie.
struct Adder {
    sum: Operator,
    sum_of_rows: Operator,
}

impl Adder {
    fn new(registry: &Registry) -> Result<Self> {
        let sum = Operator::new(registry, OperatorDef::new("Sum", ["total", "part"], ["total"]), None)?;
        let sum_of_rows = Operator::new(registry, OperatorDef::new("ReduceFrontSum", ["rows"], ["total"]), None)?;
        Ok(Self { sum, sum_of_rows })
    }

    fn add(&self, total: &mut Tensor, part: &Tensor, name: &str) -> Result<()> {
        ensure!(part.len() == total.len(), "the gradient {name:?} is {part}, but {total} is wanted");
        if total.device().is_cpu() {
            math::axpy(1.0, part.contiguous()?.as_slice()?, total.as_mut_slice()?);
            return Ok(());
        }
        let part = part.contiguous()?.reshaped(total.shape())?.into();
        let mut value = Value::from(std::mem::take(total));
        self.sum.run(&[InputLocation::Output(0), InputLocation::Value(&part)], &mut [&mut value])?;
        *total = std::mem::take(value.make_tensor());
        Ok(())
    }

    /// The sum of the equal parts of `parts`, in the shape of `like`.
    fn fold(&self, parts: &Tensor, like: &Tensor) -> Result<Tensor> {
        let rows = parts.reshaped(&[parts.len() / like.len().max(1), like.len()])?;
        Ok(self.sum_of_rows.evaluate([rows])?[0].tensor("the sum")?.reshaped(like.shape())?)
    }
}

fn zeros_like(tensor: &Tensor) -> Result<Tensor> {
    let dtype = if tensor.device().is_cpu() { DType::F32 } else { tensor.dtype() };
    Ok(Tensor::zeros_on(tensor.device(), dtype, tensor.shape())?)
}

/// Zeros in the shape of each state, as aliases that the steps write through views.
fn blank_states(record: &Record) -> Result<Vec<Tensor>> {
    record.states.iter().map(|state| share_between_steps(&mut zeros_like(state)?)).collect()
}

impl RecurrentNetworkGradient {
    fn bind(&self, call: &WorkspaceCall<'_>, saved: &[String]) -> Result<Bound> {
        let definition = &self.backward_step_net;
        let linked = &self.backward_link_internal;
        let links = Link::list(definition, [linked, &self.backward_link_external], [&self.backward_link_offset, &[]])?;
        let (workspace, shared) = enclosure(call.workspace, definition, &[saved, linked].concat());
        let is_unused = |name: &String| {
            let mentions = definition.op.iter().flat_map(|operator| operator.input.iter().chain(&operator.output));
            mentions.chain(linked).filter(|&other| other == name).count() == 1
        };
        let postponed = definition.op.iter().map(|operator| match (&operator.input[..], &operator.output[..]) {
            ([_, weights, _], [dw, db, ..]) if operator.kind() == "FCGradient" && call.device.is_cpu() => {
                let is_fixed = shared.contains(weights) && !writes(definition, weights);
                (is_fixed && is_unused(dw) && is_unused(db)).then(Postponed::default)
            }
            _ => None,
        });
        Ok(Bound {
            net: bind_step_net(&workspace, definition, call)?,
            links,
            postponed: postponed.collect(),
            adder: Adder::new(workspace.registry())?,
            workspace,
        })
    }

    /// The gradient of each state that reaches it through the outputs, which are the inputs from `first_output` on.
    fn seed(
        &self,
        call: &WorkspaceCall<'_>,
        adder: &Adder,
        record: &Record,
        first_output: usize,
    ) -> Result<Vec<Tensor>> {
        let gradients = blank_states(record)?;
        for (input, &output) in self.wiring.outputs_with_grads.iter().enumerate() {
            let (state, offset) = self.wiring.source(&call.definition.input[first_output..], output)?;
            adder.add(&mut tail(&gradients[state], offset)?, &tensor(call, input)?, &call.definition.input[input])?;
        }
        Ok(gradients)
    }

    fn run(&self, call: &WorkspaceCall<'_>) -> Result<()> {
        // The step net runs under this operator's locks, so a fork must not happen between its operators.
        demitasse_runtime::fork::busy(|| self.run_steps(call))
    }

    fn run_steps(&self, call: &WorkspaceCall<'_>) -> Result<()> {
        let wiring = &self.wiring;
        let names = &call.definition.input;
        let first = self.wiring.outputs_with_grads.len();
        let tape = Tape::of(call, names.len() - 1)?;
        let record = tape.0.lock();
        let initial = wiring.initial_inputs(names.len().saturating_sub(first))?;
        let parameters = &wiring.param;
        let count = 1 + wiring.param.len() + initial.len();
        ensure!(call.outputs.len() == count, "it has {} outputs, but its arguments need {count}", call.outputs.len());
        let is_input = |&input: &usize| first + input < names.len();
        ensure!(parameters.iter().chain(&[0]).all(is_input), "param is {parameters:?}, but there are fewer inputs");
        let mut sequence = zeros_like(&tensor(call, first)?)?;
        let steps = record.frames.len();
        ensure!(
            sequence.shape().first() == Some(&steps) && record.states.len() == initial.len(),
            "{:?} is {sequence}, but the forward pass kept {steps} steps",
            names[first]
        );
        let mut bound = self.bound.lock();
        let Bound { workspace, net, links, postponed, adder } = match &mut *bound {
            Some(bound) => bound,
            unbound => unbound.insert(self.bind(call, &record.names)?),
        };
        let seeds = self.seed(call, adder, &record, names.len().saturating_sub(record.outputs))?;
        // A step overwrites the gradient of the states that it read, so the seeds join only after that.
        let states = blank_states(&record)?;
        let add_seeds = |positions: &dyn Fn(usize) -> (usize, usize)| {
            states.iter().zip(&seeds).try_for_each(|(state, seed)| {
                let (start, count) = positions(state.shape()[0] - steps);
                adder.add(&mut state.narrow(0, start, count)?, &seed.narrow(0, start, count)?, "")
            })
        };

        let mut linked = Vec::new();
        for link in &*links {
            let is_of = |state: &String| link.sequence.strip_suffix("_grad") == Some(state);
            let gradient = match wiring.recurrent_states.iter().position(is_of) {
                Some(state) => states[state].clone(),
                None => share_between_steps(&mut sequence)?,
            };
            linked.push((link, gradient));
        }

        // For each parameter, the blob that holds a step's share of its gradient, and the total.
        let mut totals = Vec::new();
        for (index, &input) in parameters.iter().enumerate() {
            let name = self.param_grads.get(index).cloned().unwrap_or_else(|| format!("{}_grad", names[first + input]));
            totals.push((name, zeros_like(&tensor(call, first + input)?)?));
        }
        let late = net.steps().iter().zip(&*postponed).filter(|(_, postponed)| postponed.is_some());
        let late: HashSet<_> = late.flat_map(|(step, _)| &step.operator().definition().output[..2]).collect();
        let mut collect = |is_late: bool| -> Result<()> {
            for (name, total) in totals.iter_mut().filter(|(name, _)| late.contains(name) == is_late) {
                workspace.find_blob(name).map_or(Ok(()), |blob| adder.add(total, blob.read().tensor(name)?, name))?;
            }
            Ok(())
        };

        let saved = record.names.iter().map(|name| workspace.blob(name)).collect::<Result<Vec<_>>>()?;
        postponed.iter_mut().flatten().for_each(Postponed::restart);
        for (position, frame) in record.frames.iter().enumerate().rev() {
            saved.iter().zip(frame).for_each(|(blob, value)| blob.set(value.clone()));
            add_seeds(&|initial| (initial + position, 1))?;
            with_links(workspace, &linked, position, || {
                if call.device.is_gpu() {
                    return net.run();
                }
                net.run_with(|index, step| match &mut postponed[index] {
                    Some(postponed) => postponed.step(step).map_err(|error: Error| step.operator().blame(error)),
                    None => step.run(),
                })
            })?;
            collect(false)?;
        }
        if steps > 0 {
            let mut late = net.steps().iter().zip(&*postponed);
            late.try_for_each(|(step, postponed)| {
                postponed.as_ref().map_or(Ok(()), |postponed| postponed.finish(step))
            })?;
            collect(true)?;
        }
        // With no other view left, the frames' memory serves the next forward pass, and `sequence` is no alias.
        saved.iter().for_each(|blob| blob.set(Value::Empty));
        linked.into_iter().for_each(|(link, _)| workspace.create_blob(&link.name).set(Value::Empty));

        add_seeds(&|initial| (0, initial))?;
        let mut results = vec![sequence];
        results.extend(totals.into_iter().map(|(_, total)| total));
        for (state, &input) in states.iter().zip(initial) {
            // An initial value that served every row of the batch gets the sum over them.
            let start = state.narrow(0, 0, state.shape()[0] - steps)?;
            results.push(adder.fold(&start, &tensor(call, first + input)?)?);
        }
        call.outputs.iter().zip(results).try_for_each(|(blob, result)| blob.feed(result))
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<RecurrentNetworkGradient>("The gradients of the sequence, the parameters and the initial states.")
        .inputs("output_gradients..., inputs..., outputs...")
        .outputs("dsequence, dparameters_and_dinitial_states?...")
        .run_in_workspace(RecurrentNetworkGradient::run)
        .shape(|op, facts| {
            let wiring = &op.wiring;
            let first = op.wiring.outputs_with_grads.len();
            let served = [0].iter().chain(&wiring.param).chain(&wiring.initial_recurrent_state_ids);
            served.enumerate().try_for_each(|(output, input)| facts.set_like(output, first + input))
        });
}
