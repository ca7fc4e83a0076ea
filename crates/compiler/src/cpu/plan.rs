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
    /// Among the values that borrow another's memory, at this position. They do not outlive a run.
    Borrowed(usize),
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
    /// For each step, the borrowed values to drop after it, so that their lenders' buffers can be written again.
    pub returns: Vec<Vec<usize>>,
    pub borrow_count: usize,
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

        let last_use = buffers::last_uses(&schedule, &locations);
        let (buffers, buffer_count) = buffers::assign(&schedule, &locations, &last_use);
        let mut slots: Vec<_> = buffers.into_iter().map(|buffer| buffer.map(BufferSlot::Shared)).collect();
        for (position, &input) in schedule.inputs.iter().enumerate() {
            slots[input] = Some(BufferSlot::Input(position));
        }
        let mut returns = vec![Vec::new(); schedule.steps.len()];
        let mut borrow_count = 0;
        for borrower in schedule.steps.iter().filter(|step| step.action.borrows()).map(|step| step.outputs[0]) {
            slots[borrower] = Some(BufferSlot::Borrowed(borrow_count));
            if let Some(returned) = returns.get_mut(last_use[borrower]) {
                returned.push(borrow_count);
            }
            borrow_count += 1;
        }
        let operand = |(id, location): (TensorId, Location)| {
            let constant = || BufferSlot::Fixed(schedule.tensors[location.root].to_value().unwrap_or_default());
            let slot = slots[location.root].clone().unwrap_or_else(constant);
            Operand { slot, location, shape: schedule.shape(id).map(Shape::from) }
        };
        let operands = locations.iter().copied().enumerate().map(operand).collect();
        let steps = schedule.steps.into_iter().zip(all_spans).collect();
        Self { steps, operands, outputs: schedule.outputs, buffer_count, returns, borrow_count }
    }
}
