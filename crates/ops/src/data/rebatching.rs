//! Queues of single examples, which go in and come out in batches of any size.

use demitasse_runtime::{Arguments, Registry, Result, Value, WorkspaceCall, ensure};
use demitasse_tensor::Tensor;

use super::feed_all;
use super::queue::{BlobsQueue, closed};
use crate::support::rows::stack;

#[derive(Arguments)]
struct EnqueueRebatchingQueue {
    #[default(false)]
    enqueue_batch: bool,
}

impl EnqueueRebatchingQueue {
    fn run(&self, call: &WorkspaceCall<'_>) -> Result<()> {
        let queue = call.object::<BlobsQueue>(0)?;
        let names = &call.definition.input[1..];
        let tensors = call.inputs[1..].iter().zip(names).map(|(blob, name)| blob.fetch(name));
        let tensors = tensors.collect::<Result<Vec<_>>>()?;
        let push = |record| if queue.push(record)? { Ok(()) } else { Err(closed(call)) };
        if !self.enqueue_batch {
            return push(tensors.into_iter().map(Value::from).collect());
        }
        let count = tensors[0].shape().first().copied().unwrap_or_default();
        for (tensor, name) in tensors.iter().zip(names) {
            ensure!(tensor.shape().first() == Some(&count), "{name:?} is {tensor}, but a batch of {count} is wanted");
        }
        (0..count).try_for_each(|row| {
            let example = |tensor: &Tensor| Ok(tensor.narrow(0, row, 1)?.reshaped(&tensor.shape()[1..])?.into());
            push(tensors.iter().map(example).collect::<Result<_>>()?)
        })
    }
}

#[derive(Arguments)]
struct DequeueRebatchingQueue {
    #[default(1)]
    num_elements: usize,
}

impl DequeueRebatchingQueue {
    fn run(&self, call: &WorkspaceCall<'_>) -> Result<()> {
        let queue = call.object::<BlobsQueue>(0)?;
        queue.expect_width(call.outputs.len())?;
        let columns = queue.pop_columns(self.num_elements)?.ok_or_else(|| closed(call))?;
        feed_all(call.outputs, columns.iter().map(|column| stack(column)).collect::<Result<Vec<_>>>()?)
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<EnqueueRebatchingQueue>("Adds one example to a queue, or with `enqueue_batch` one for each row.")
        .inputs("queue, tensors...")
        .outputs("")
        .no_gradient()
        .run_in_workspace(EnqueueRebatchingQueue::run);

    ops.declare::<DequeueRebatchingQueue>("Stacks the next `num_elements` examples, or the last of a closed queue.")
        .inputs("queue")
        .outputs("batches...")
        .no_gradient()
        .run_in_workspace(DequeueRebatchingQueue::run);
}
