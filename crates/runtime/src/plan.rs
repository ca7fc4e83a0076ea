//! Plans: nets run in loops, in sequence and side by side.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::{self, Scope};
use std::time::Duration;

use demitasse_proto::{ExecutionStep, NetDef, PlanDef};
use demitasse_tensor::{Bool, Device};
use parking_lot::{Condvar, Mutex};

use crate::interrupt::{self, Interrupt};
use crate::operator::guarded;
use crate::{Blob, Error, ErrorKind, Net, Result, Value, Workspace, ensure, fail, fork};

/// How often a thread that only waits for others checks whether it was interrupted.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

impl Workspace {
    /// Runs the steps of a plan in order. Its nets replace any of the same names, and stay in the workspace.
    ///
    /// The first error ends the plan: steps that run beside the failing one are interrupted.
    pub fn run_plan(&self, plan: &PlanDef) -> Result<()> {
        let mut definitions = Definitions::new();
        for net in &plan.network {
            ensure!(definitions.insert(net.name(), net).is_none(), "the plan has two nets named {:?}", net.name());
        }
        let mut binder = Binder::new(self.clone(), &definitions);
        plan.execution_step.iter().try_for_each(|step| binder.bind(step)?.run())
    }
}

type Definitions<'p> = HashMap<&'p str, &'p NetDef>;

/// Creates the nets of steps in one workspace, each net once.
struct Binder<'p> {
    workspace: Workspace,
    definitions: &'p Definitions<'p>,
    created: HashMap<&'p str, Arc<Net>>,
}

/// A net or a substep, ready to run.
enum Part<'p> {
    Net(Arc<Net>),
    Loop(Loop<'p>),
    /// A step that is bound anew, in a new child workspace, each time that it starts.
    Isolated {
        step: &'p ExecutionStep,
        parent: Workspace,
        definitions: &'p Definitions<'p>,
    },
}

/// An execution step whose nets and substeps are bound.
struct Loop<'p> {
    step: &'p ExecutionStep,
    parts: Vec<Part<'p>>,
    /// The parts that run periodically beside the others, each with its interval.
    reporters: Vec<(Duration, Part<'p>)>,
    stop_blob: Option<Blob>,
}

fn name(step: &ExecutionStep) -> &str {
    step.name.as_deref().unwrap_or_default()
}

impl<'p> Binder<'p> {
    fn new(workspace: Workspace, definitions: &'p Definitions<'p>) -> Self {
        Self { workspace, definitions, created: HashMap::new() }
    }

    fn bind(&mut self, step: &'p ExecutionStep) -> Result<Part<'p>> {
        Ok(match step.create_workspace {
            Some(true) => Part::Isolated { step, parent: self.workspace.clone(), definitions: self.definitions },
            _ => Part::Loop(self.bind_loop(step)?),
        })
    }

    fn bind_loop(&mut self, step: &'p ExecutionStep) -> Result<Loop<'p>> {
        let in_step = |error: Error| error.within(format_args!("step {:?}", name(step)));
        verify(step).map_err(in_step)?;
        let mut parts = step.network.iter().map(|net| self.bind_net(net)).collect::<Result<Vec<_>>>()?;
        // Reporters read what the others write, so they are bound last.
        let (periodic, ordinary): (Vec<_>, _) = step.substep.iter().partition(|step| step.run_every_ms.is_some());
        for substep in ordinary {
            parts.push(self.bind(substep)?);
        }
        let mut reporters = Vec::new();
        for substep in periodic {
            let interval = Duration::from_millis(substep.run_every_ms.unwrap_or(0).max(0).unsigned_abs());
            reporters.push((interval, self.bind(substep)?));
        }
        if let (Some(net), Some(seconds)) = (&step.report_net, step.report_interval) {
            reporters.push((Duration::from_secs(seconds.max(0).unsigned_abs().into()), self.bind_net(net)?));
        }
        let stop_blob = step.should_stop_blob.as_ref().map(|blob| self.workspace.blob(blob)).transpose();
        Ok(Loop { step, parts, reporters, stop_blob: stop_blob.map_err(in_step)? })
    }

    fn bind_net(&mut self, name: &'p str) -> Result<Part<'p>> {
        if let Some(net) = self.created.get(name) {
            return Ok(Part::Net(net.clone()));
        }
        let net = match self.definitions.get(name) {
            Some(&definition) => self.workspace.create_net(definition.clone(), true).map_err(in_net(name))?,
            None => self.workspace.net(name).map_err(|error| error.note("the plan does not define it either"))?,
        };
        self.created.insert(name, net.clone());
        Ok(Part::Net(net))
    }
}

fn in_net(name: &str) -> impl Fn(Error) -> Error {
    move |error| error.note(format!("in the net {name:?}"))
}

fn verify(step: &ExecutionStep) -> Result<()> {
    ensure!(step.network.is_empty() || step.substep.is_empty(), "it has both nets and substeps, but can have only one");
    ensure!(step.criteria_network.is_none(), "criteria_network is not supported; use should_stop_blob");
    ensure!(step.report_net.is_none() || step.report_interval.is_some(), "its report net needs a report_interval");
    ensure!(step.should_stop_blob.is_none() || step.num_iter.is_none(), "it has both num_iter and should_stop_blob");
    ensure!(step.should_stop_blob.is_some() || step.only_once != Some(true), "only_once needs a should_stop_blob");
    Ok(())
}

impl Part<'_> {
    fn run(&self) -> Result<()> {
        match self {
            Self::Net(net) => net.run().map_err(in_net(net.header().name())),
            Self::Loop(inner) => inner.run(),
            Self::Isolated { step, parent, definitions } => {
                let mut binder = Binder::new(parent.child(), definitions);
                binder.bind_loop(step)?.run()
            }
        }
    }
}

impl Loop<'_> {
    fn run(&self) -> Result<()> {
        if self.reporters.is_empty() {
            return self.iterate();
        }
        let group = ThreadGroup::new();
        thread::scope(|scope| {
            for (interval, reporter) in &self.reporters {
                group.spawn(scope, || {
                    while !group.wait_until(*interval, |state| state.is_closing) {
                        reporter.run()?;
                    }
                    reporter.run()
                });
            }
            let own = group.interrupt();
            let outer = interrupt::current();
            let either = Interrupt::new(move || own.check().and_then(|()| outer.check()));
            group.report(guarded(|| either.govern(|| self.iterate())));
            group.finish()
        })
    }

    fn iterate(&self) -> Result<()> {
        if self.parts.is_empty() {
            return Ok(());
        }
        let step = self.step;
        let iterations = match (&self.stop_blob, step.only_once) {
            (Some(_), Some(false) | None) => i64::MAX,
            _ => step.num_iter.unwrap_or(1),
        };
        let instances = step.num_concurrent_instances.unwrap_or(1).max(1);
        let is_concurrent = instances > 1 || (step.concurrent_substeps == Some(true) && self.parts.len() > 1);
        let interrupt = interrupt::current();
        for _ in 0..iterations {
            interrupt.check()?;
            if is_concurrent && step.network.is_empty() {
                let group = ThreadGroup::new();
                thread::scope(|scope| {
                    for part in (0..instances).flat_map(|_| &self.parts) {
                        if group.has_failed() {
                            break;
                        }
                        group.spawn(scope, || part.run());
                    }
                    group.finish()
                })?;
                if self.should_stop()? {
                    return Ok(());
                }
                continue;
            }
            for part in &self.parts {
                part.run()?;
                if self.should_stop()? {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Whether the stop blob is true. One that nothing has written yet is false.
    fn should_stop(&self) -> Result<bool> {
        let Some(blob) = &self.stop_blob else { return Ok(false) };
        blob.with_borrowed(|| self.read_stop(&blob.read()))
    }

    fn read_stop(&self, value: &Value) -> Result<bool> {
        let value = &crate::device::moved(value, Device::Cpu)?;
        match (value, value.as_tensor().map(|tensor| tensor.as_slice::<Bool>())) {
            (Value::Empty, _) => Ok(false),
            (_, Some(Ok([stop]))) => Ok(stop.get()),
            (other, _) => {
                let blob = self.step.should_stop_blob.as_deref().unwrap_or_default();
                fail!("step {:?}: its stop blob {blob:?} holds {other}, but one bool is wanted", name(self.step))
            }
        }
    }
}

/// Threads that work side by side, and all stop when one fails.
#[derive(Clone)]
struct ThreadGroup(Arc<SharedGroup>);

#[derive(Default)]
struct SharedGroup {
    state: Mutex<GroupState>,
    changed: Condvar,
}

#[derive(Default)]
struct GroupState {
    working: usize,
    first_error: Option<Error>,
    /// No more threads will start, and those that repeat should end.
    is_closing: bool,
}

impl ThreadGroup {
    fn new() -> Self {
        Self(Arc::default())
    }

    fn change(&self, change: impl FnOnce(&mut GroupState)) {
        change(&mut self.0.state.lock());
        self.0.changed.notify_all();
    }

    /// Waits for a condition, and says whether it came before the timeout.
    fn wait_until(&self, timeout: Duration, condition: impl Fn(&GroupState) -> bool) -> bool {
        fork::idle(|| {
            let mut state = self.0.state.lock();
            self.0.changed.wait_while_for(&mut state, |state| !condition(state), timeout);
            condition(&state)
        })
    }

    fn report(&self, result: Result<()>) {
        if let Err(error) = result {
            self.change(|state| _ = state.first_error.get_or_insert(error));
        }
    }

    fn has_failed(&self) -> bool {
        self.0.state.lock().first_error.is_some()
    }

    fn interrupt(&self) -> Interrupt {
        let group = self.clone();
        Interrupt::new(move || {
            if group.has_failed() {
                Err(Error::of_kind(ErrorKind::Interrupted, "another step of the plan failed"))
            } else {
                Ok(())
            }
        })
    }

    fn spawn<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        work: impl FnOnce() -> Result<()> + Send + 'scope,
    ) {
        self.change(|state| state.working += 1);
        let end = |result| {
            self.report(result);
            self.change(|state| state.working -= 1);
        };
        let thread = thread::Builder::new().name("demitasse-plan".into());
        let run = move || end(fork::busy(|| guarded(|| self.interrupt().govern(work))));
        if let Err(error) = thread.spawn_scoped(scope, run) {
            end(Err(Error::new(format!("no thread could be started for a step of the plan: {error}"))));
        }
    }

    /// Waits for all threads, and passes this thread's interrupt on to them.
    fn finish(&self) -> Result<()> {
        self.change(|state| state.is_closing = true);
        let interrupt = interrupt::current();
        while !self.wait_until(POLL_INTERVAL, |state| state.working == 0) {
            self.report(interrupt.check());
        }
        self.0.state.lock().first_error.take().map_or(Ok(()), Err)
    }
}
