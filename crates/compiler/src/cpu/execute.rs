//! Runs a plan.

use std::borrow::Cow;

use demitasse_kernels::{Images, Matrix, Order, matmul, matmul_packed, pool, run_chain, transpose};
use demitasse_runtime::{Error, InputLocation, Result, Value, guarded, interrupt};
use demitasse_tensor::{DType, Tensor};
use smallvec::SmallVec;

use super::channel_copy::{self, CopyInput, Span};
use super::images::{Pixels, PixelsMut};
use super::plan::{BufferSlot, Plan};
use super::steps::{Action, Step, TensorId, WeightFormat};
use super::{epilogue, strips};
use crate::backend::{Executable, Run};
use crate::outline::StepOutline;

impl Executable for Plan {
    fn run(&self, inputs: &[Value], run: &mut Run<'_>) -> Result<Vec<Value>> {
        run.buffers.resize_with(run.buffers.len().max(self.buffer_count), Value::default);
        let interrupt = interrupt::current();
        for (step, spans) in &self.steps {
            interrupt.check()?;
            let start = run.start_timing();
            Memory { plan: self, inputs, buffers: run.buffers }.run(step, spans)?;
            run.end_timing(start, step.flops, || step.outline());
        }
        let mut memory = Memory { plan: self, inputs, buffers: run.buffers };
        let outputs = self.outputs.iter().map(|&output| Ok(memory.dense(output)?.into_owned())).collect();
        self.outputs.iter().for_each(|&output| drop(memory.take(output)));
        outputs
    }

    fn outline(&self) -> Vec<StepOutline> {
        self.steps.iter().map(|(step, _)| step.outline()).collect()
    }
}

/// The tensors of one run.
struct Memory<'a> {
    plan: &'a Plan,
    inputs: &'a [Value],
    buffers: &'a mut [Value],
}

impl Memory<'_> {
    fn buffer(&self, id: TensorId) -> &Value {
        match &self.plan.operands[id].slot {
            BufferSlot::Shared(buffer) => &self.buffers[*buffer],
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
            Action::Operator => self.run_operator(step, &mut outputs),
            _ => guarded(|| self.run_fast(step, spans, outputs[0].make_tensor())).map_err(blame),
        };
        for (&output, value) in step.outputs.iter().zip(outputs) {
            if let BufferSlot::Shared(buffer) = self.plan.operands[output].slot {
                self.buffers[buffer] = value;
            }
        }
        result
    }

    fn run_operator(&self, step: &Step, outputs: &mut [Value]) -> Result<()> {
        let inputs: SmallVec<[_; 4]> = step.inputs.iter().map(|&input| self.dense(input)).collect::<Result<_>>()?;
        let sources: SmallVec<[_; 4]> = inputs.iter().map(|input| InputLocation::Value(input)).collect();
        step.operators[0].run(&sources, &mut outputs.iter_mut().collect::<SmallVec<[_; 4]>>())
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
        let addend = || step.inputs.get(1).map(|&addend| self.pixels(addend)).transpose();
        let unpacked = || Error::new("the weights were not packed");
        match &step.action {
            Action::Transpose { rows, columns } => transpose(input()?.data, target.pixels, *rows, *columns),
            Action::Strips(actions) => {
                let links = strips::links(actions, addend()?).ok_or_else(unpacked)?;
                run_chain(&links, self.images(step)?, target.images(batch));
            }
            Action::Conv(conv, own) => {
                let packed = conv.packed.as_ref().ok_or_else(unpacked)?;
                packed.run(
                    &conv.window,
                    self.images(step)?,
                    target.images(batch),
                    &epilogue::for_kernel(own, addend()?),
                );
            }
            Action::MatMul(product, own) => {
                let Pixels { data, stride } = input()?;
                let left = Matrix::strided(data, product.rows, product.depth, stride);
                let output = &mut target.pixels[target.offset..];
                let epilogue = epilogue::for_kernel(own, addend()?);
                match &product.format {
                    WeightFormat::AsGiven => {
                        matmul(left, product.matrix(product.weights.as_slice()?), output, target.stride, &epilogue);
                    }
                    WeightFormat::Panels(panels) => {
                        matmul_packed(left, panels.as_ref().ok_or_else(unpacked)?, output, target.stride, &epilogue);
                    }
                }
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
            Action::Operator | Action::View => return Err(Error::new("an input was never written")),
        }
        Ok(())
    }
}
