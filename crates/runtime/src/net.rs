//! Nets that are bound to a workspace.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use demitasse_proto::{NetDef, OperatorDef};
use parking_lot::RwLock;

use crate::device::Regions;
use crate::interrupt::Interrupt;
use crate::{Error, ErrorKind, Observer, Operator, Result, Step, Workspace, external, fork, interrupt};

/// Consecutive steps on the CPU that can run as one compiled program.
pub trait CompiledRegion: Send + Sync {
    /// The positions of the steps in their net.
    fn steps(&self) -> Range<usize>;

    /// Leaves the blobs as the steps would. If it returns `false` it has changed nothing, and the steps must be run.
    fn run(&self) -> Result<bool>;
}

/// Finds the regions of a net that are worth compiling, in order. It is called when the net is about to run.
pub type RegionFinder = fn(&Net) -> Vec<Box<dyn CompiledRegion>>;

/// A net that is ready to run: names are resolved and arguments parsed.
///
/// Whatever its `type`, the operators run in order, and each spreads its own work over the threads.
pub struct Net {
    header: NetDef,
    steps: Vec<Step>,
    /// For each step, the regions that begin there. It is empty unless some step is placed on a GPU.
    regions: Vec<Regions>,
    pub(crate) region_finder: Option<RegionFinder>,
    compiled: OnceLock<Vec<Box<dyn CompiledRegion>>>,
    pub(crate) observers: RwLock<Vec<Arc<dyn Observer>>>,
    is_cancelled: Arc<AtomicBool>,
}

impl Net {
    /// Binds `definition` to the blobs of `workspace`. Every input must exist or be written by an earlier operator.
    pub fn new(workspace: &Workspace, mut definition: NetDef) -> Result<Self> {
        let operators = std::mem::take(&mut definition.op).into_iter().enumerate();
        let steps: Vec<_> =
            operators.map(|(index, operator)| bind(workspace, &definition, index, operator)).collect::<Result<_>>()?;
        let uses_gpu = steps.iter().any(|step| step.device().is_gpu());
        let regions = if uses_gpu { steps.iter().map(|_| Regions::default()).collect() } else { Vec::new() };
        Ok(Self {
            header: definition,
            steps,
            regions,
            region_finder: workspace.region_finder(),
            compiled: OnceLock::new(),
            observers: RwLock::default(),
            is_cancelled: Arc::default(),
        })
    }

    /// The net's definition, without its operators.
    pub fn header(&self) -> &NetDef {
        &self.header
    }

    /// The operators, in order.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// Runs each operator once. An interrupt stops the run between two operators, or between two regions on a GPU.
    pub fn run(&self) -> Result<()> {
        if self.is_watched() {
            self.run_watched()
        } else if self.regions.is_empty() {
            self.run_on_cpu()
        } else {
            self.run_regions()
        }
    }

    fn run_on_cpu(&self) -> Result<()> {
        let compiled = self.compiled.get_or_init(|| self.region_finder.map(|find| find(self)).unwrap_or_default());
        let mut regions = compiled.iter().peekable();
        let mut next = 0;
        self.run_with(|index, step| {
            if let Some(region) = regions.next_if(|region| region.steps().start == index)
                && region.run()?
            {
                next = region.steps().end;
            }
            if index < next { Ok(()) } else { step.run() }
        })
    }

    fn run_regions(&self) -> Result<()> {
        let mut next = 0;
        self.run_with(|index, _| {
            if index == next {
                next += self.regions[index].run(&self.steps[index..])?;
            }
            Ok(())
        })
    }

    /// Like [`Self::run`], but leaves running each step to `run`, which can time or observe it.
    pub fn run_with(&self, mut run: impl FnMut(usize, &Step) -> Result<()>) -> Result<()> {
        let interrupt = interrupt::current();
        self.with_borrowed(|| {
            self.steps.iter().enumerate().try_for_each(|(index, step)| {
                fork::safe_point();
                interrupt.check()?;
                run(index, step)
            })
        })
    }

    /// Cancels one run under [`Self::cancellable`]: the one in progress, or else the next.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    /// Returns an interrupt that fires when `outer` does, or after [`Self::cancel`].
    pub fn cancellable(&self, outer: Interrupt) -> Interrupt {
        let is_cancelled = self.is_cancelled.clone();
        Interrupt::new(move || {
            if is_cancelled.load(Relaxed) && is_cancelled.swap(false, Relaxed) {
                Err(Error::of_kind(ErrorKind::Interrupted, "the net was cancelled"))
            } else {
                outer.check()
            }
        })
    }

    /// [`crate::Blob::with_borrowed`] for all of its blobs, so that an external tensor is borrowed once for all steps.
    pub fn with_borrowed<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        external::with_borrowed(self.steps.iter().flat_map(Step::blobs), work)
    }
}

/// Makes a step of an operator, which takes the device and the seed that it does not set from its net.
pub(crate) fn bind(workspace: &Workspace, net: &NetDef, index: usize, mut operator: OperatorDef) -> Result<Step> {
    if let Some(inherited) = &net.device_option {
        let own = operator.device_option.get_or_insert_with(|| inherited.clone());
        own.device_type = own.device_type.or(inherited.device_type);
        own.cuda_gpu_id = own.cuda_gpu_id.or(inherited.cuda_gpu_id);
        own.random_seed = own.random_seed.or(inherited.random_seed);
    }
    Step::new(workspace, Operator::new(workspace.registry(), operator, Some(index))?)
}
