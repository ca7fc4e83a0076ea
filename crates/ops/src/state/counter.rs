//! Counters and locks, which threads share through blobs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};

use demitasse_proto::BlobProto;
use demitasse_runtime::{Arguments, Call, Declare, Object, Registry, Result, Value, ensure, fail, saved, truth};
use demitasse_tensor::{Bool, DType, Element, Number, Tensor};

use crate::state::totals::Total;
use crate::support::axes::SCALAR;

const SAVED_COUNTER: &str = "std::unique_ptr<Counter<int64_t>>";
const SAVED_MUTEX: &str = "std::unique_ptr<std::mutex>";

struct Counter(AtomicI64);

impl Object for Counter {
    fn description(&self) -> &'static str {
        "a counter"
    }

    fn save(&self) -> Result<BlobProto> {
        let count = saved::tensor_to_proto(&Tensor::vector(&[self.0.load(SeqCst)]))?;
        Ok(BlobProto { tensor: Some(count), ..saved::blob_proto(SAVED_COUNTER) })
    }
}

/// A blob that serves as a lock. It holds nothing, since an operator locks all its blobs while it runs.
struct Mutex;

impl Object for Mutex {
    fn description(&self) -> &'static str {
        "a mutex"
    }

    fn save(&self) -> Result<BlobProto> {
        Ok(BlobProto { content: Some(Vec::new()), ..saved::blob_proto(SAVED_MUTEX) })
    }
}

struct Flag(AtomicBool);

impl Object for Flag {
    fn description(&self) -> &'static str {
        "an atomic bool"
    }
}

#[derive(Arguments)]
struct AtomicIter {
    #[state]
    runs: Total,
}

#[derive(Arguments)]
struct StartCount {
    #[default(0)]
    init_count: i64,
}

/// An operator that reads or changes a counter, and may report one value.
fn counting<'r, A: Arguments, T: Element>(
    ops: &'r Registry,
    name: &str,
    doc: &'static str,
    count: fn(&A, &AtomicI64) -> T,
) -> Declare<'r, A> {
    ops.declare_as::<A>(name, doc).inputs("counter").impure().shape(|_, facts| facts.set(0, T::DTYPE, SCALAR)).run(
        move |op, call| {
            let result = count(op, &call.object::<Counter>(0)?.0);
            if let Some([output]) = call.optional_output::<T>(0, SCALAR)? {
                *output = result;
            }
            Ok(())
        },
    )
}

fn advance(iteration: &mut Tensor, name: &str) -> Result<()> {
    ensure!(
        iteration.dtype() == DType::I64 && iteration.len() == 1,
        "{name:?} is {iteration}, but one int64 is wanted"
    );
    let count = &mut iteration.as_mut_slice::<i64>()?[0];
    ensure!((0..i64::MAX).contains(count), "{name:?} is {count}, which cannot be the number of an iteration");
    *count += 1;
    Ok(())
}

fn fetch_add<T: Number>(call: &Call<'_>) -> Result<()> {
    call.object::<Mutex>(0)?;
    let previous = call.scalar::<T>(1)?;
    call.output_scalar(0, previous.plus(call.scalar(2)?))?;
    call.output_scalar(1, previous)
}

pub(super) fn register(ops: &Registry) {
    ops.restore_with(SAVED_MUTEX, |_| Ok(Arc::new(Mutex)));
    ops.restore_with(SAVED_COUNTER, |blob| match blob.tensor.as_ref().map(|tensor| &tensor.int64_data[..]) {
        Some(&[count]) => Ok(Arc::new(Counter(count.into()))),
        _ => fail!("a saved counter must hold one int64"),
    });

    ops.declare_as::<()>("CreateMutex", "A mutex.")
        .inputs("")
        .outputs("mutex")
        .impure()
        .run(|_, call| call.output_object(0, Mutex));

    ops.declare_as::<StartCount>("CreateCounter", "A counter that many threads can change at once.")
        .inputs("")
        .outputs("counter")
        .impure()
        .run(|op, call| call.output_object(0, Counter(op.init_count.into())));

    counting(ops, "CountUp", "Adds one, and gives the count before.", |_: &(), count| count.fetch_add(1, SeqCst));
    counting(ops, "CountDown", "Takes one off, and says whether the count was used up before.", |_: &(), count| {
        Bool::from(count.fetch_sub(1, SeqCst) <= 0)
    });
    counting(ops, "CheckCounterDone", "Whether the count is used up.", |_: &(), count| {
        Bool::from(count.load(SeqCst) <= 0)
    });
    counting(ops, "RetrieveCount", "The count.", |_: &(), count| count.load(SeqCst));
    counting(ops, "ResetCounter", "Sets the count, and gives the one before.", |op: &StartCount, count| {
        count.swap(op.init_count, SeqCst)
    })
    .outputs("previous?");

    ops.declare_as::<()>(
        "Iter",
        "Adds one to the number of the iteration. With no input, its output starts from zero.",
    )
    .inputs("iteration?")
    .outputs("iteration")
    .updates(&[(0, 0)])
    .on_host(&[0], &[0])
    .impure()
    .no_gradient()
    .shape(|_, facts| if facts.input_count() == 0 { facts.set(0, DType::I64, [1usize]) } else { facts.set_like(0, 0) })
    .run(|_, call| {
        if call.input_count() == 1 {
            return advance(call.update_tensor(0, 0)?, call.name(0));
        }
        let output = call.output_value(0)?;
        if matches!(output, Value::Empty) {
            *output = Tensor::vector(&[0i64]).into();
        }
        advance(output.make_tensor(), &call.definition().output[0])
    })
    .example(|example| example.values(&[1], &[4i64]));

    ops.declare::<AtomicIter>("Adds one to the number of the iteration, for many threads at once.")
        .inputs("mutex, iteration")
        .outputs("iteration")
        .updates(&[(1, 0)])
        .on_host(&[0, 1], &[0])
        .impure()
        .no_gradient()
        .shape_like(&[1])
        .run(|op, call| {
            call.object::<Mutex>(0)?;
            op.runs.add(|| format!("atomic_iter/stats/{}/num_iter", call.name(1)), 1);
            advance(call.update_tensor(1, 0)?, call.name(1))
        });

    ops.declare_as::<()>("AtomicFetchAdd", "Adds to an integer in one step, and gives the sum and the value before.")
        .alias("AtomicFetchAdd64")
        .inputs("mutex, value, increment")
        .outputs("value, previous")
        .impure()
        .no_gradient()
        .run(|(), call| by_dtype!(call, 1, [i32, i64], T => fetch_add::<T>(call)));

    ops.declare_as::<()>("CreateAtomicBool", "A bool that many threads can set. It starts as false.")
        .inputs("")
        .outputs("flag")
        .impure()
        .run(|(), call| call.output_object(0, Flag(false.into())));
    ops.declare_as::<()>("ConditionalSetAtomicBool", "Sets an atomic bool if the condition holds.")
        .inputs("flag, condition")
        .outputs("")
        .impure()
        .run(|(), call| {
            call.object::<Flag>(0)?.0.fetch_or(truth(call.tensor(1)?, call.name(1))?, SeqCst);
            Ok(())
        });
    ops.declare_as::<()>("CheckAtomicBool", "The value of an atomic bool.")
        .inputs("flag")
        .impure()
        .run(|(), call| call.output_vector(0, &[Bool::from(call.object::<Flag>(0)?.0.load(SeqCst))]));
}
