//! Runs a plan.

use std::borrow::Cow;
use std::time::{Duration, Instant};

use demitasse_kernels::{Images, Order, pool, run_chain, transpose};
use demitasse_runtime::{Error, Result, Value, guarded, interrupt};
use demitasse_tensor::{DType, Tensor};
use smallvec::SmallVec;

use crate::chain;
use crate::graph::{Action, Id, Step};
use crate::plan::{Home, Plan};
use crate::route::{self, Feed, Run};

/// How long one step of a run took.
#[derive(Clone, Debug)]
pub struct Timing {
    /// The types of the operators that the step stands for, joined by `+`.
    pub kind: String,
    /// The blob that the last of them writes.
    pub output: String,
    /// When it began.
    pub start: Instant,
    /// How long it ran.
    pub duration: Duration,
    /// Its floating-point operations.
    pub flops: usize,
}

/// Images to read: pixel `p` starts at `p * stride`.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a> {
    pub data: &'a [f32],
    pub stride: usize,
}

impl<'a> Source<'a> {
    /// A pixel's channels, and whatever follows them.
    #[inline(always)]
    pub fn pixel(&self, index: usize) -> &'a [f32] {
        &self.data[index * self.stride..]
    }
}

/// Images to write: some channels of each of the `pixels`, which are `stride` values long.
pub(crate) struct Target<'a> {
    pub pixels: &'a mut [f32],
    pub offset: usize,
    pub channels: usize,
    pub stride: usize,
}

impl<'a> Target<'a> {
    fn images(self, batch: usize) -> Images<&'a mut [f32]> {
        Images::interleaved(&mut self.pixels[self.offset..], batch, self.channels, self.stride)
    }
}

/// The buffers of one run. They keep their memory from run to run, and from plan to plan.
pub(crate) type Arena = Vec<Value>;

impl Plan {
    /// Runs on contiguous inputs of the planned shapes.
    pub fn run(
        &self,
        inputs: &[Value],
        arena: &mut Arena,
        mut timings: Option<&mut Vec<Timing>>,
    ) -> Result<Vec<Value>> {
        arena.resize_with(arena.len().max(self.buffers), Value::default);
        let (mut memory, interrupt) = (Memory { plan: self, inputs, arena }, interrupt::current());
        for (step, runs) in &self.steps {
            interrupt.check()?;
            let start = timings.is_some().then(Instant::now);
            memory.run(step, runs)?;
            if let (Some(timings), Some(start)) = (&mut timings, start) {
                timings.push(timing(step, start));
            }
        }
        let outputs = self.outputs.iter().map(|&output| Ok(memory.dense(output)?.into_owned())).collect();
        self.outputs.iter().for_each(|&output| drop(memory.take(output)));
        outputs
    }
}

fn timing(step: &Step, start: Instant) -> Timing {
    let (duration, definitions) = (start.elapsed(), || step.operators.iter().map(|operator| operator.definition()));
    let kinds: Vec<_> = definitions().map(|definition| definition.kind()).collect();
    let kind = if kinds.is_empty() { "(change of layout)".into() } else { kinds.join("+") };
    let output =
        definitions().next_back().and_then(|definition| definition.output.first().cloned()).unwrap_or_default();
    Timing { kind, output, start, duration, flops: step.flops }
}

struct Memory<'a> {
    plan: &'a Plan,
    inputs: &'a [Value],
    arena: &'a mut Arena,
}

impl Memory<'_> {
    fn buffer(&self, id: Id) -> &Value {
        match &self.plan.operands[id].home {
            Home::Arena(buffer) => &self.arena[*buffer],
            Home::Input(input) => &self.inputs[*input],
            Home::Fixed(value) => value,
        }
    }

    /// Takes a buffer out of the arena, so that it can be written while the others are read.
    fn take(&mut self, id: Id) -> Value {
        match self.plan.operands[id].home {
            Home::Arena(buffer) => std::mem::take(&mut self.arena[buffer]),
            _ => Value::Empty,
        }
    }

    /// A value that fills its buffer.
    fn dense(&self, id: Id) -> Result<Cow<'_, Value>> {
        let operand = &self.plan.operands[id];
        Ok(match (self.buffer(id), &operand.shape) {
            (Value::Tensor(tensor), Some(shape)) if operand.place.root != id => {
                Cow::Owned(tensor.reshaped(shape)?.into())
            }
            (value, _) => Cow::Borrowed(value),
        })
    }

    fn shape(&self, id: Id) -> &[usize] {
        self.plan.operands[id].shape.as_deref().unwrap_or_default()
    }

    fn source(&self, id: Id) -> Result<Source<'_>> {
        let place = self.plan.operands[id].place;
        Ok(Source { data: &self.buffer(id).tensor("an image")?.as_slice()?[place.offset..], stride: place.stride })
    }

    fn images(&self, id: Id) -> Result<Images<&[f32]>> {
        let (Source { data, stride }, shape) = (self.source(id)?, self.shape(id));
        Ok(Images::interleaved(data, shape[0], shape[shape.len() - 1], stride))
    }

    fn run(&mut self, step: &Step, runs: &[Run]) -> Result<()> {
        let mut outputs: SmallVec<[Value; 2]> = step.outputs.iter().map(|&output| self.take(output)).collect();
        let result = match step.action {
            Action::Operator => self.run_operator(step, &mut outputs),
            _ => guarded(|| self.run_fast(step, runs, outputs[0].make_tensor())).map_err(|error| {
                match step.operators.first() {
                    Some(operator) => operator.blame(error),
                    None => error,
                }
            }),
        };
        for (&output, value) in step.outputs.iter().zip(outputs) {
            if let Home::Arena(buffer) = self.plan.operands[output].home {
                self.arena[buffer] = value;
            }
        }
        result
    }

    fn run_operator(&self, step: &Step, outputs: &mut [Value]) -> Result<()> {
        let inputs: SmallVec<[_; 4]> = step.inputs.iter().map(|&input| self.dense(input)).collect::<Result<_>>()?;
        let sources: SmallVec<[_; 4]> = inputs.iter().map(|input| demitasse_runtime::Source::Value(input)).collect();
        step.operators[0].run(&sources, &mut outputs.iter_mut().collect::<SmallVec<[_; 4]>>())
    }

    fn run_fast(&self, step: &Step, runs: &[Run], buffer: &mut Tensor) -> Result<()> {
        let (first, place, shape) =
            (step.inputs[0], self.plan.operands[step.outputs[0]].place, self.shape(step.outputs[0]));
        // Other steps may have written their channels of this buffer, which a reset to the same shape leaves alone.
        buffer.reset(DType::F32, self.shape(place.root))?;
        let (batch, channels) = (shape[0], shape[shape.len() - 1]);
        let target = Target { pixels: buffer.as_mut_slice()?, offset: place.offset, channels, stride: place.stride };
        let addend = || step.inputs.get(1).map(|&addend| self.source(addend)).transpose();
        let input = || match step.action.reads_planes() {
            true => Ok(Images::dense(self.source(first)?.data, batch, self.shape(first)[1], Order::ChannelsFirst)),
            false => self.images(first),
        };
        match &step.action {
            Action::Transpose { rows, columns } => transpose(self.source(first)?.data, target.pixels, *rows, *columns),
            Action::Chain(actions) => {
                let links = chain::links(actions, addend()?).ok_or_else(|| Error::new("a chain is broken"))?;
                run_chain(&links, input()?, target.images(batch));
            }
            Action::Conv(conv, tail) => {
                let packed = conv.packed.as_ref().ok_or_else(|| Error::new("the weights were not packed"))?;
                packed.run(&conv.window, input()?, target.images(batch), &tail.epilogue(addend()?));
            }
            Action::Pointwise(tail) => tail.apply(self.source(first)?, addend()?, target),
            Action::Pool(pooling, window) => pool(*pooling, window, input()?, target.images(batch)),
            Action::Route(_) => {
                let feed = |&input: &Id| match self.plan.operands[input].place {
                    own if own.root == place.root => Ok(Feed::Within(own.offset)),
                    _ => self.source(input).map(Feed::Apart),
                };
                route::copy(runs, &step.inputs.iter().map(feed).collect::<Result<SmallVec<[_; 16]>>>()?, target);
            }
            Action::Operator | Action::View => return Err(Error::new("an input was never written")),
        }
        Ok(())
    }
}
