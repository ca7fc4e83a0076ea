//! Bounded queues, through which threads pass blobs to each other.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use demitasse_runtime::{
    Arguments, Blob, Error, ErrorKind, Object, Registry, Result, Value, WorkspaceCall, ensure, fail, fork, interrupt,
};
use demitasse_tensor::{Bool, Tensor};
use parking_lot::{Condvar, Mutex, MutexGuard};
use rand::Rng;

use super::feed_all;
use crate::array::sampling::distribution;
use crate::support::rows::join;

/// How often a thread that waits checks whether it was interrupted.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const FOR_EVER: Patience = Patience { timeout_secs: 0.0 };

#[derive(Arguments, Clone, Copy)]
pub(super) struct Patience {
    /// How long to wait, in seconds. Zero waits for ever.
    #[default(0.0)]
    timeout_secs: f32,
}

#[derive(Arguments, Clone, Copy)]
struct Size {
    #[default(1)]
    capacity: usize,
    #[default(1)]
    num_blobs: usize,
}

#[derive(Default)]
struct State {
    records: VecDeque<Vec<Value>>,
    is_closed: bool,
}

/// A queue of records with `num_blobs` values each. A closed queue takes no more records, but still returns those it
/// has.
pub(super) struct BlobsQueue {
    size: Size,
    state: Mutex<State>,
    changed: Condvar,
}

impl Object for BlobsQueue {
    fn description(&self) -> &'static str {
        "a queue"
    }
}

impl BlobsQueue {
    fn wait(&self, patience: Patience, is_ready: impl Fn(&State) -> bool) -> Result<MutexGuard<'_, State>> {
        let start = Instant::now();
        let interrupt = interrupt::current();
        let seconds = patience.timeout_secs;
        loop {
            let mut state = self.state.lock();
            self.changed.wait_while_for(&mut state, |state| !state.is_closed && !is_ready(state), POLL_INTERVAL);
            if state.is_closed || is_ready(&state) {
                return Ok(state);
            }
            // The check may wait for Python's GIL, so no lock is held over it.
            drop(state);
            fork::safe_point();
            interrupt.check()?;
            if seconds > 0.0 && start.elapsed().as_secs_f32() >= seconds {
                return Err(Error::of_kind(ErrorKind::Failed, format!("the queue stayed empty for {seconds} seconds")));
            }
        }
    }

    /// Waits for room, and says whether the queue was still open.
    pub fn push(&self, record: Vec<Value>) -> Result<bool> {
        self.expect_width(record.len())?;
        let mut state = self.wait(FOR_EVER, |state| state.records.len() < self.size.capacity)?;
        if !state.is_closed {
            state.records.push_back(record);
            self.changed.notify_all();
        }
        Ok(!state.is_closed)
    }

    /// Waits for a record, or for the queue to be closed.
    pub fn pop(&self, patience: Patience) -> Result<Option<Vec<Value>>> {
        let record = self.wait(patience, |state| !state.records.is_empty())?.records.pop_front();
        self.changed.notify_all();
        Ok(record)
    }

    /// Up to `count` records of tensors, as a list for each blob. There are fewer only if the queue is closed.
    pub fn pop_columns(&self, count: usize) -> Result<Option<Vec<Vec<Tensor>>>> {
        let mut columns = vec![Vec::new(); self.size.num_blobs];
        for taken in 0..count {
            let Some(record) = self.pop(FOR_EVER)? else { return Ok((taken > 0).then_some(columns)) };
            for (column, value) in columns.iter_mut().zip(record) {
                column.push(value.tensor("a blob in the queue")?.clone());
            }
        }
        Ok(Some(columns))
    }

    pub fn expect_width(&self, count: usize) -> Result<()> {
        ensure!(count == self.size.num_blobs, "there are {count} blobs, but the queue holds {}", self.size.num_blobs);
        Ok(())
    }

    fn close(&self) {
        self.state.lock().is_closed = true;
        self.changed.notify_all();
    }
}

/// The error of an operator whose queue is closed. Loops over a queue end by this error.
pub(super) fn closed(call: &WorkspaceCall<'_>) -> Error {
    Error::of_kind(ErrorKind::Failed, format!("the queue {:?} is closed", call.definition.input[0]))
}

fn enqueue(call: &WorkspaceCall<'_>) -> Result<bool> {
    let record = call.inputs[1..].iter().map(Blob::fetch_value).collect::<Result<_>>()?;
    call.object::<BlobsQueue>(0)?.push(record)
}

/// The outputs before the last, which says whether the queue had ended.
fn with_status(call: &WorkspaceCall<'_>, work: impl FnOnce(&[Blob]) -> Result<bool>) -> Result<()> {
    let Some((status, blobs)) = call.outputs.split_last() else { fail!("it has no output for the status") };
    status.feed(Tensor::scalar(Bool::from(!work(blobs)?)))
}

fn dequeue(queue: &BlobsQueue, patience: Patience, outputs: &[Blob]) -> Result<bool> {
    queue.expect_width(outputs.len())?;
    queue.pop(patience)?.map_or(Ok(false), |record| feed_all(outputs, record).map(|()| true))
}

#[derive(Arguments)]
struct SafeDequeueBlobs {
    /// The number of records to take. Several are joined along their first axis.
    #[default(1)]
    num_records: usize,
}

impl SafeDequeueBlobs {
    fn take(&self, queue: &BlobsQueue, outputs: &[Blob]) -> Result<bool> {
        ensure!(self.num_records > 0, "num_records is 0, but must be positive");
        if self.num_records == 1 {
            return dequeue(queue, FOR_EVER, outputs);
        }
        queue.expect_width(outputs.len())?;
        let Some(columns) = queue.pop_columns(self.num_records)? else { return Ok(false) };
        feed_all(outputs, columns.iter().map(|column| join(column)).collect::<Result<Vec<_>>>()?).map(|()| true)
    }
}

#[derive(Arguments)]
struct WeightedSampleDequeueBlobs {
    weights: Vec<f32>,
    /// The output that is replaced by the number of the chosen queue.
    #[default(-1)]
    table_idx_blob: i64,
}

impl WeightedSampleDequeueBlobs {
    fn take(&self, call: &WorkspaceCall<'_>, outputs: &[Blob]) -> Result<bool> {
        let count = call.inputs.len();
        let weights = if self.weights.is_empty() { &vec![1.0; count] } else { &self.weights };
        ensure!(weights.len() == count, "weights is {weights:?}, but there are {count} queues");
        let chosen = call.random().sample(distribution(weights, "weights")?);
        let is_open = dequeue(&*call.object(chosen)?, FOR_EVER, outputs)?;
        if let Ok(position) = usize::try_from(self.table_idx_blob) {
            ensure!(position < outputs.len(), "table_idx_blob is {position}, but there are {} blobs", outputs.len());
            outputs[position].feed(Tensor::vector(&[chosen as i32]))?;
        }
        Ok(is_open)
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<Size>("CreateBlobsQueue", "A queue of up to `capacity` records, each of `num_blobs` blobs.")
        .alias("CreateRebatchingQueue")
        .inputs("")
        .outputs("queue")
        .impure()
        .no_gradient()
        .run(|&size, call| {
            ensure!(size.capacity > 0, "capacity is 0, but must be positive");
            call.output_object(0, BlobsQueue { size, state: Mutex::default(), changed: Condvar::new() })
        });

    ops.declare_as::<()>("CloseBlobsQueue", "Closes a queue, which wakes all who wait for it.")
        .alias("CloseRebatchingQueue")
        .inputs("queue")
        .outputs("")
        .impure()
        .no_gradient()
        .run(|(), call| call.object::<BlobsQueue>(0).map(|queue| queue.close()));

    ops.declare_as::<()>(
        "EnqueueBlobs",
        "Waits for room in a queue and adds a record. It fails if the queue is closed.",
    )
    .inputs("queue, blobs...")
    .outputs("blobs...")
    .no_gradient()
    .run_in_workspace(|(), call| if enqueue(call)? { Ok(()) } else { Err(closed(call)) });

    ops.declare_as::<()>("SafeEnqueueBlobs", "`EnqueueBlobs`, whose last output says whether the queue was closed.")
        .inputs("queue, blobs...")
        .outputs("blobs..., is_closed")
        .no_gradient()
        .run_in_workspace(|(), call| with_status(call, |_| enqueue(call)));

    ops.declare_as::<Patience>("DequeueBlobs", "Waits for a queue's next record. It fails if there will be none.")
        .inputs("queue")
        .outputs("blobs...")
        .no_gradient()
        .run_in_workspace(
            |&patience, call| {
                if dequeue(&*call.object(0)?, patience, call.outputs)? { Ok(()) } else { Err(closed(call)) }
            },
        );

    ops.declare::<SafeDequeueBlobs>("`DequeueBlobs`, whose last output says whether the queue had ended.")
        .inputs("queue")
        .outputs("blobs..., has_ended")
        .no_gradient()
        .run_in_workspace(|op, call| with_status(call, |outputs| op.take(&*call.object(0)?, outputs)));

    ops.declare::<WeightedSampleDequeueBlobs>("`SafeDequeueBlobs` from one of several queues, chosen at random.")
        .inputs("queues...")
        .outputs("blobs..., has_ended")
        .no_gradient()
        .run_in_workspace(|op, call| with_status(call, |outputs| op.take(call, outputs)));
}
