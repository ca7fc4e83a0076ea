//! Runs a plan.

use std::borrow::Cow;
use std::sync::Arc;

use demitasse_kernels::{Images, Matrix, Order, matmul_packed, occupying_a_core, pool, run_chain, transpose};
use demitasse_ops::Rearranged;
use demitasse_ops::roles::Roles;
use demitasse_runtime::{Error, Fact, InputLocation, Result, Value, guarded, interrupt};
use demitasse_tensor::{DType, Extents, Tensor};
use smallvec::SmallVec;

use super::channel_copy::{self, CopyInput, Span};
use super::images::{Pixels, PixelsMut};
use super::plan::{BufferSlot, Plan};
use super::steps::{Action, Step, TensorId};
use super::{epilogue, strips};
use crate::backend::{Executable, Run};
use crate::outline::StepOutline;

impl Executable for Plan {
    fn run(&self, inputs: &[Value], run: &mut Run<'_>) -> Result<Vec<Value>> {
        occupying_a_core(|| self.run_steps(inputs, run))
    }

    fn outline(&self) -> Vec<StepOutline> {
        self.steps.iter().map(|(step, _)| step.outline()).collect()
    }
}

impl Plan {
    fn run_steps(&self, inputs: &[Value], run: &mut Run<'_>) -> Result<Vec<Value>> {
        run.buffers.resize_with(run.buffers.len().max(self.buffer_count), Value::default);
        let borrowed = &mut vec![Value::Empty; self.borrow_count];
        let interrupt = interrupt::current();
        for ((step, spans), returns) in self.steps.iter().zip(&self.returns) {
            interrupt.check()?;
            let is_timed = run.timings.is_some();
            let flops =
                if is_timed { Memory { plan: self, inputs, buffers: run.buffers, borrowed }.flops(step) } else { 0 };
            let start = run.start_timing();
            Memory { plan: self, inputs, buffers: run.buffers, borrowed }.run(step, spans)?;
            returns.iter().for_each(|&slot| borrowed[slot] = Value::Empty);
            run.end_timing(start, flops, || step.outline());
        }
        let mut memory = Memory { plan: self, inputs, buffers: run.buffers, borrowed };
        let outputs = self.outputs.iter().map(|&output| Ok(memory.dense(output)?.into_owned())).collect();
        self.outputs.iter().for_each(|&output| drop(memory.take(output)));
        outputs
    }
}

/// The tensors of one run.
struct Memory<'a> {
    plan: &'a Plan,
    inputs: &'a [Value],
    buffers: &'a mut [Value],
    borrowed: &'a mut [Value],
}

impl Memory<'_> {
    fn buffer(&self, id: TensorId) -> &Value {
        match &self.plan.operands[id].slot {
            BufferSlot::Shared(buffer) => &self.buffers[*buffer],
            BufferSlot::Borrowed(slot) => &self.borrowed[*slot],
            BufferSlot::Input(input) => &self.inputs[*input],
            BufferSlot::Fixed(value) => value,
        }
    }

    /// Takes a buffer out of its slot, so that it can be written while the others are read.
    fn take(&mut self, id: TensorId) -> Value {
        match self.plan.operands[id].slot {
            BufferSlot::Shared(buffer) => std::mem::take(&mut self.buffers[buffer]),
            _ => Value::Empty,
        }
    }

    /// A tensor that fills its buffer.
    fn dense(&self, id: TensorId) -> Result<Cow<'_, Value>> {
        let operand = &self.plan.operands[id];
        Ok(match (self.buffer(id), &operand.shape) {
            (Value::Tensor(tensor), Some(shape)) if operand.location.root != id => {
                Cow::Owned(tensor.reshaped(shape)?.into())
            }
            (value, _) => Cow::Borrowed(value),
        })
    }

    fn shape(&self, id: TensorId) -> &[usize] {
        self.plan.operands[id].shape.as_deref().unwrap_or_default()
    }

    fn pixels(&self, id: TensorId) -> Result<Pixels<'_>> {
        let location = self.plan.operands[id].location;
        let data = self.buffer(id).tensor("an image")?.as_slice()?;
        Ok(Pixels { data: &data[location.offset..], stride: location.stride })
    }

    /// A step's first input, as a convolution or a pooling takes it.
    fn images(&self, step: &Step) -> Result<Images<&[f32]>> {
        let Pixels { data, stride } = self.pixels(step.inputs[0])?;
        let shape = self.shape(step.inputs[0]);
        if step.action.reads_channels_first() {
            return Ok(Images::dense(data, shape[0], shape[1], Order::ChannelsFirst));
        }
        Ok(Images::interleaved(data, shape[0], shape[shape.len() - 1], stride))
    }

    fn run(&mut self, step: &Step, spans: &[Span]) -> Result<()> {
        let mut outputs: SmallVec<[Value; 2]> = step.outputs.iter().map(|&output| self.take(output)).collect();
        let blame = |error| match step.operators.first() {
            Some(operator) => operator.blame(error),
            None => error,
        };
        let result = match step.action {
            Action::Operator | Action::Gate | Action::Reshape => self.run_operator(step, &mut outputs),
            Action::Rearrange => self.rearrange(step).map(|view| outputs[0] = view).map_err(blame),
            Action::Measure => self.infer(step).map(|fact| outputs[0] = fact.to_value().unwrap_or_default()),
            _ => guarded(|| self.run_fast(step, spans, outputs[0].make_tensor())).map_err(blame),
        };
        for (&output, value) in step.outputs.iter().zip(outputs) {
            match self.plan.operands[output].slot {
                BufferSlot::Shared(buffer) => self.buffers[buffer] = value,
                BufferSlot::Borrowed(slot) => self.borrowed[slot] = value,
                BufferSlot::Input(_) | BufferSlot::Fixed(_) => {}
            }
        }
        result
    }

    fn run_operator(&self, step: &Step, outputs: &mut [Value]) -> Result<()> {
        let inputs: SmallVec<[_; 4]> = step.inputs.iter().map(|&input| self.dense(input)).collect::<Result<_>>()?;
        let mut sources: SmallVec<[_; 4]> = inputs.iter().map(|input| InputLocation::Value(input)).collect();
        if let Action::Reshape = step.action {
            outputs[0].clone_from(&inputs[0]);
            sources[0] = InputLocation::Output(0);
        }
        step.operators[0].run(&sources, &mut outputs.iter_mut().collect::<SmallVec<[_; 4]>>())
    }

    /// What a step's inputs are in this run. The first is described by its shape alone, and the others are given whole.
    fn input_facts(&self, step: &Step) -> Result<Vec<Fact>> {
        let fact = |(position, &input): (usize, &TensorId)| {
            let value = self.dense(input)?;
            Ok(match value.as_object::<Rearranged>() {
                Some(view) => view.fact(),
                None if position == 0 => Fact::like_value(&value),
                None => Fact::from(&*value),
            })
        };
        step.inputs.iter().enumerate().map(fact).collect()
    }

    /// What the first output of a step's operator is in this run.
    fn infer(&self, step: &Step) -> Result<Fact> {
        Ok(step.operators[0].infer(&Vec::from_iter(&self.input_facts(step)?))?.swap_remove(0))
    }

    /// A step's floating-point operations, which a general plan knows only in the run.
    fn flops(&self, step: &Step) -> usize {
        let count = || step.operators[0].cost(&Vec::from_iter(&self.input_facts(step)?));
        if let Action::Operator = step.action { count().map_or(step.flops, |cost| cost.flops) } else { step.flops }
    }

    fn rearrange(&self, step: &Step) -> Result<Value> {
        let operator = &step.operators[0];
        let result = self.infer(step)?;
        let shape = result.known_dims()?.sizes().ok_or_else(|| Error::new(format!("{result} is too large")))?;
        let input = Rearranged::of(&*self.dense(step.inputs[0])?, &operator.definition().input[0])?;
        Ok(Value::Object(Arc::new(operator.rearranged(input, shape)?)))
    }

    fn run_fast(&self, step: &Step, spans: &[Span], buffer: &mut Tensor) -> Result<()> {
        let location = self.plan.operands[step.outputs[0]].location;
        let shape = self.shape(step.outputs[0]);
        // Other steps may have written their channels of this buffer, which a reset to the same shape leaves alone.
        buffer.reset(DType::F32, self.shape(location.root))?;
        let batch = shape[0];
        let target = PixelsMut {
            pixels: buffer.as_mut_slice()?,
            offset: location.offset,
            channels: shape[shape.len() - 1],
            stride: location.stride,
        };
        let input = || self.pixels(step.inputs[0]);
        let addend = || step.addend().map(|addend| self.pixels(addend)).transpose();
        let unpacked = || Error::new("the weights were not packed");
        match &step.action {
            Action::Transpose { rows, columns } => transpose(input()?.data, target.pixels, *rows, *columns),
            Action::Strips(actions) => {
                let links = strips::links(actions, addend()?).ok_or_else(unpacked)?;
                run_chain(&links, self.images(step)?, target.images(batch));
            }
            Action::Conv(conv, own) => {
                let packed = conv.packed.as_ref().ok_or_else(unpacked)?;
                let gate = step.gate().map(|gate| self.buffer(gate).tensor("a gate")?.as_slice().map_err(Error::from));
                let gate = gate.transpose()?;
                packed.run_after(
                    conv.prologue.as_ref().map(|prologue| epilogue::as_prologue(prologue, gate)).as_ref(),
                    &conv.window,
                    self.images(step)?,
                    target.images(batch),
                    &epilogue::for_kernel(own, addend()?),
                );
            }
            Action::MatMul(weights, own) => {
                let Pixels { data, stride } = input()?;
                let rows = shape[..shape.len() - 1].iter().product();
                let left = Matrix::strided(data, rows, weights.shape()[0], stride);
                let output = &mut target.pixels[target.offset..];
                matmul_packed(left, weights, output, target.stride, &epilogue::for_kernel(own, addend()?));
            }
            Action::Pointwise(own) => epilogue::apply(own, input()?, addend()?, target),
            Action::Pool(pooling, window) => pool(*pooling, window, self.images(step)?, target.images(batch)),
            Action::ChannelCopy(_) => {
                let input = |&input: &TensorId| match self.plan.operands[input].location {
                    own if own.root == location.root => Ok(CopyInput::Within(own.offset)),
                    _ => self.pixels(input).map(CopyInput::Apart),
                };
                let inputs: SmallVec<[_; 16]> = step.inputs.iter().map(input).collect::<Result<_>>()?;
                channel_copy::copy(spans, &inputs, target);
            }
            _ => return Err(Error::new("an input was never written")),
        }
        Ok(())
    }
}
