//! Named totals that nets add to and export, and timers.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::{Instant, SystemTime};

use demitasse_runtime::{Arguments, Call, Object, Registry, Result, ensure, fail};
use demitasse_tensor::{ByteString, DType};
use parking_lot::Mutex;

use crate::support::inputs::expect_count;

#[derive(Default)]
struct StatRegistry(Mutex<BTreeMap<ByteString, Arc<AtomicI64>>>);

impl Object for StatRegistry {
    fn description(&self) -> &'static str {
        "a registry of totals"
    }
}

static GLOBAL: LazyLock<Arc<StatRegistry>> = LazyLock::new(Arc::default);

impl StatRegistry {
    /// The registry in an input if the operator has one, and otherwise the process's registry.
    fn of(call: &Call<'_>, input: usize) -> Result<Arc<Self>> {
        if input < call.input_count() { call.object(input) } else { Ok(GLOBAL.clone()) }
    }

    fn total(&self, name: impl Into<ByteString>) -> Arc<AtomicI64> {
        self.0.lock().entry(name.into()).or_default().clone()
    }
}

/// One of the process's totals, which is looked up only once.
#[derive(Default)]
pub(crate) struct Total(OnceLock<Arc<AtomicI64>>);

impl Total {
    pub(crate) fn add(&self, name: impl FnOnce() -> String, amount: i64) {
        self.0.get_or_init(|| GLOBAL.total(name())).fetch_add(amount, Relaxed);
    }
}

#[derive(Arguments)]
struct StatRegistryExport {
    #[default(true)]
    reset: bool,
}

#[derive(Arguments)]
struct Put {
    stat_name: Option<String>,
    /// Totals are integers, so each value is first multiplied by this.
    #[default(1)]
    magnitude_expand: i64,
    /// Whether a value that is too large is clamped and a NaN counts as zero. Otherwise both are errors.
    #[default(false)]
    bound: bool,
    default_value: Option<f32>,
    #[state]
    first: OnceLock<i64>,
    #[state]
    totals: [Total; 4],
}

impl Put {
    /// Adds to the totals with these suffixes: the value, one, and its distance from the first value and the square of that.
    fn run(&self, call: &Call<'_>, suffixes: &[&str]) -> Result<()> {
        let Some(value) = call.tensor(0)?.to_f64s()?.first().copied().or(self.default_value.map(f64::from)) else {
            fail!("{:?} is empty, and there is no default_value", call.name(0));
        };
        let expanded = value * self.magnitude_expand as f64;
        let expanded = if call.dtype(0)? == DType::F32 { f64::from(expanded as f32) } else { expanded };
        let fits = self.bound || expanded.abs() < i64::MAX as f64;
        ensure!(fits, "{:?} is {value}, which times {} does not fit int64", call.name(0), self.magnitude_expand);
        let name = self.stat_name.as_deref().unwrap_or(call.name(0));
        let amount = expanded as i64;
        let offset = amount.wrapping_sub(*self.first.get_or_init(|| amount));
        for ((total, suffix), amount) in
            self.totals.iter().zip(suffixes).zip([amount, 1, offset, offset.wrapping_mul(offset)])
        {
            total.add(|| format!("{name}/stat_value{suffix}"), amount);
        }
        Ok(())
    }
}

#[derive(Arguments)]
struct TimerBegin {
    counter_name: Option<String>,
}

struct Timer {
    name: String,
    /// When the timer started, or `None` once it has ended.
    start: Mutex<Option<Instant>>,
}

impl Object for Timer {
    fn description(&self) -> &'static str {
        "a timer"
    }
}

fn read_timer(call: &Call<'_>, ends: bool) -> Result<()> {
    let timer = call.object::<Timer>(0)?;
    let Some(start) = (if ends { timer.start.lock().take() } else { *timer.start.lock() }) else {
        fail!("the timer {:?} has ended", call.name(0));
    };
    let elapsed = start.elapsed().as_nanos() as i64;
    if ends {
        for (suffix, amount) in [("sum", elapsed), ("count", 1)] {
            GLOBAL.total(format!("{}/time_ns/{suffix}", timer.name)).fetch_add(amount, Relaxed);
        }
    }
    if call.output_count() == 1 { call.output_scalar(0, elapsed) } else { Ok(()) }
}

fn nanoseconds_since_1970() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as i64)
}

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<()>("StatRegistryCreate", "A registry of named totals, apart from the process's own.")
        .inputs("")
        .outputs("registry")
        .impure()
        .run(|(), call| call.output_object(0, StatRegistry::default()));

    ops.declare_as::<()>("StatRegistryUpdate", "Adds to the named totals of a registry, or of the process.")
        .inputs("names, amounts, registry?")
        .outputs("")
        .impure()
        .run(|(), call| {
            let names = call.input::<ByteString>(0)?;
            let registry = StatRegistry::of(call, 2)?;
            expect_count(call, 1, names.len())?;
            for (name, &amount) in names.iter().zip(&*call.integers(1)?) {
                registry.total(name.clone()).fetch_add(amount, Relaxed);
            }
            Ok(())
        });

    ops.declare::<StatRegistryExport>("The totals of a registry, or of the process, which `reset` sets back to zero.")
        .inputs("registry?")
        .outputs("names, totals, times")
        .impure()
        .run(|op, call| {
            let read = |total: &AtomicI64| if op.reset { total.swap(0, Relaxed) } else { total.load(Relaxed) };
            let (names, totals): (Vec<_>, Vec<_>) =
                StatRegistry::of(call, 0)?.0.lock().iter().map(|(name, total)| (name.clone(), read(total))).unzip();
            call.output_vector(0, &names)?;
            call.output_vector(1, &totals)?;
            call.output_vector(2, &vec![nanoseconds_since_1970(); names.len()])
        });

    for (name, suffixes, doc) in [
        ("IncrementPut", &[""][..], "Adds a value to a total of the process."),
        ("AveragePut", &["/sum", "/count"], "Adds a value to a sum and a count of the process."),
        (
            "StdDevPut",
            &["/sum", "/count", "/sumoffset", "/sumsqoffset"],
            "Adds a value to the totals from which a variance follows.",
        ),
    ] {
        ops.declare_as::<Put>(name, doc)
            .inputs("value")
            .outputs("")
            .impure()
            .no_gradient()
            .run(move |op, call| op.run(call, suffixes));
    }

    ops.declare::<TimerBegin>("Starts a timer.").inputs("").outputs("timer").impure().no_gradient().run(|op, call| {
        let name = op.counter_name.as_ref().unwrap_or(&call.definition().output[0]).clone();
        call.output_object(0, Timer { name, start: Some(Instant::now()).into() })
    });
    for (name, outputs, ends, doc) in [
        ("TimerGet", "nanoseconds", false, "The time since a timer began."),
        ("TimerEnd", "", true, "Ends a timer, and adds its time to the process's totals."),
        ("TimerGetAndEnd", "nanoseconds", true, "`TimerGet` and `TimerEnd`."),
    ] {
        ops.declare_as::<()>(name, doc)
            .inputs("timer")
            .outputs(outputs)
            .impure()
            .no_gradient()
            .run(move |(), call| read_timer(call, ends));
    }

    ops.declare_as::<()>("WallClockTime", "The nanoseconds since 1970.")
        .inputs("")
        .outputs("nanoseconds")
        .impure()
        .no_gradient()
        .run(|(), call| call.output_scalar(0, nanoseconds_since_1970()));
}
