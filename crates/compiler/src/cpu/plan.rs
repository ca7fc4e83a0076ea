//! A stage whose steps and buffers are settled.

use demitasse_runtime::Value;
use demitasse_tensor::Shape;

use super::buffers::{self, Location};
use super::channel_copy::Span;
use super::epilogue;
use super::steps::{Action, Schedule, Step, TensorId};

/// Where a tensor's buffer is during a run.
#[derive(Clone)]
pub(super) enum BufferSlot {
    /// Among the run's buffers, at this position.
    Shared(usize),
    /// It is the input at this position.
    Input(usize),
    /// A constant, or a value that nothing writes.
    Fixed(Value),
}

/// All that a run needs to know of a tensor.
pub(super) struct Operand {
    pub slot: BufferSlot,
    pub location: Location,
    /// Its shape, if that is known.
    pub shape: Option<Shape>,
}

pub(super) struct Plan {
    /// Each step, with the spans that are left to copy if it is a channel copy.
    pub steps: Vec<(Step, Vec<Span>)>,
    pub operands: Vec<Operand>,
    pub outputs: Vec<TensorId>,
    pub buffer_count: usize,
}

impl Plan {
    pub fn new(mut schedule: Schedule) -> Self {
        let locations = buffers::locate(&mut schedule);
        let mut all_spans = Vec::new();
        for mut step in std::mem::take(&mut schedule.steps) {
            let mut spans = Vec::new();
            match &mut step.action {
                Action::Pointwise(own) => epilogue::complete(own, schedule.channels(step.outputs[0])),
                Action::ChannelCopy(copy) => {
                    let is_in_place = |span: &Span| {
                        let from = locations[step.inputs[span.input]].at_channel(span.from);
                        span.step == 1 && from == locations[step.outputs[0]].at_channel(span.to)
                    };
                    spans = copy.spans().into_iter().filter(|span| !is_in_place(span)).collect();
                    if spans.is_empty() {
                        continue;
                    }
                }
                _ => {}
            }
            schedule.steps.push(step);
            all_spans.push(spans);
        }

        let (buffers, buffer_count) = buffers::assign(&schedule, &locations);
        let operand = |(id, location): (TensorId, Location)| {
            let input = schedule.inputs.iter().position(|&input| input == location.root);
            let slot = match (buffers[location.root], input) {
                (Some(buffer), _) => BufferSlot::Shared(buffer),
                (_, Some(input)) => BufferSlot::Input(input),
                _ => BufferSlot::Fixed(schedule.tensors[location.root].to_value().unwrap_or_default()),
            };
            Operand { slot, location, shape: schedule.shape(id).map(Shape::from) }
        };
        let operands = locations.iter().copied().enumerate().map(operand).collect();
        let steps = schedule.steps.into_iter().zip(all_spans).collect();
        Self { steps, operands, outputs: schedule.outputs, buffer_count }
    }
}
