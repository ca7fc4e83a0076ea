//! Runs consecutive steps of a net that are placed on one GPU as one function.
//!
//! A region is planned for the types and shapes that its blobs have when the run reaches it. Every blob that a step
//! writes is a result of the function, so afterwards the workspace is as if each step had run by itself.

mod planner;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use demitasse_tensor::{Device, Extents, Shape, Tensor, sharing};
use parking_lot::{Mutex, RwLockReadGuard, RwLockWriteGuard};

use super::{Function, OperatorError, Outcome, deliver};
use crate::{Blob, Fact, Result, Step, Value};

/// The most regions that are kept for one first step.
const MAX_REGIONS: usize = 32;

/// What a blob must hold for a region to apply. The fact has a value only if the plan needed that.
struct Expectation {
    slot: usize,
    fact: Fact,
    device: Device,
    /// Whether one of the steps that are run first writes the blob.
    is_prepared: bool,
}

/// A parameter of the function.
struct Parameter {
    slot: usize,
    is_overwritten: bool,
}

/// Where the last value of a blob comes from.
enum Source {
    Known(Tensor),
    /// The function's nth parameter, in this shape.
    Parameter(usize, Shape),
    /// The function's nth result, in this shape.
    Result(usize, Shape),
}

/// A blob that a region uses.
struct Slot {
    blob: Blob,
    is_written: bool,
}

struct Region {
    gpu: u16,
    /// The steps that work on the host alone, such as a counter and a learning rate. They are run first.
    prologue: Vec<usize>,
    /// The steps that the function stands for.
    body: Vec<usize>,
    /// In the order of their ids, in which all steps lock blobs.
    slots: Vec<Slot>,
    expectations: Vec<Expectation>,
    parameters: Vec<Parameter>,
    outputs: Vec<(usize, Source)>,
    /// The slots that are written and not read, whose old values can be freed before the call.
    overwritten: Vec<usize>,
    /// `None` if the steps only rename, reshape and measure their inputs.
    function: Option<Function>,
    has_run: AtomicBool,
}

enum Guard<'a> {
    Read(RwLockReadGuard<'a, Value>),
    Write(RwLockWriteGuard<'a, Value>),
}

impl Guard<'_> {
    fn value(&self) -> &Value {
        match self {
            Self::Read(value) => value,
            Self::Write(value) => value,
        }
    }

    fn value_mut(&mut self) -> &mut Value {
        match self {
            Self::Read(_) => unreachable!("a region locks each blob that it writes for writing"),
            Self::Write(value) => value,
        }
    }
}

impl Expectation {
    fn holds(&self, value: &Value) -> bool {
        value.as_tensor().is_some_and(|tensor| {
            (self.fact.dtype, self.device) == (Some(tensor.dtype()), tensor.device())
                && self.fact.dims.as_deref() == Some(tensor.shape().dims())
                && (self.fact.value.is_none() || self.fact.value == tensor.known_values())
        })
    }
}

/// Whether a blob that is written shares memory with another. The function would not see such a write.
fn has_overlap(guards: &[Guard<'_>]) -> bool {
    let mut aliases: Vec<(Range<usize>, bool)> = Vec::new();
    for guard in guards {
        if let Some(tensor) = guard.value().as_tensor().filter(|tensor| sharing::is_alias(tensor) && !tensor.is_empty())
        {
            aliases.push((sharing::addresses(tensor), matches!(guard, Guard::Write(_))));
        }
    }
    aliases.sort_unstable_by_key(|(addresses, _)| addresses.start);
    let mut end_of_any = 0;
    let mut end_of_written = 0;
    for (addresses, is_written) in aliases {
        if addresses.start < if is_written { end_of_any } else { end_of_written } {
            return true;
        }
        end_of_any = end_of_any.max(addresses.end);
        if is_written {
            end_of_written = end_of_written.max(addresses.end);
        }
    }
    false
}

impl Region {
    fn step_count(&self) -> usize {
        self.prologue.len() + self.body.len()
    }

    /// Whether the blobs are as it was planned for, leaving aside those that its prologue has yet to write.
    fn applies(&self) -> bool {
        let holds = |expected: &Expectation| expected.holds(&self.slots[expected.slot].blob.read());
        self.expectations.iter().all(|expected| expected.is_prepared || holds(expected))
    }

    fn lock(&self) -> Vec<Guard<'_>> {
        let lock = |slot| match slot {
            &Slot { ref blob, is_written: true } => Guard::Write(blob.write()),
            Slot { blob, .. } => Guard::Read(blob.read()),
        };
        self.slots.iter().map(lock).collect()
    }

    fn run(&self, steps: &[Step]) -> Result<()> {
        let one_by_one = |positions: &[usize]| positions.iter().try_for_each(|&position| steps[position].run());
        if !self.prologue.is_empty() && has_overlap(&self.lock()) {
            return steps[..self.step_count()].iter().try_for_each(Step::run);
        }
        one_by_one(&self.prologue)?;

        let mut guards = self.lock();
        let applies = self.expectations.iter().all(|expected| expected.holds(guards[expected.slot].value()));
        if !applies || has_overlap(&guards) {
            drop(guards);
            return one_by_one(&self.body);
        }
        let Err(OperatorError { operator, error }) = self.call(&mut guards) else { return Ok(()) };
        drop(guards);
        if !self.parameters.iter().any(|parameter| parameter.is_overwritten) {
            // The steps before the one that failed still write their blobs, which is where a user will look.
            one_by_one(&self.body[..operator])?;
        }
        Err(steps[self.body[operator]].operator().blame(error))
    }

    fn call(&self, guards: &mut [Guard<'_>]) -> Result<(), OperatorError> {
        let unplaced = |error| OperatorError { operator: 0, error };
        let inputs = self.inputs(guards).map_err(unplaced)?;
        if self.has_run.load(Relaxed) {
            // Otherwise each activation would be held twice during the call.
            for &slot in &self.overwritten {
                let value = guards[slot].value_mut();
                if value.as_tensor().is_some_and(|tensor| !sharing::is_alias(tensor)) {
                    *value = Value::Empty;
                }
            }
        }
        let outcomes = self.function.as_ref().map_or(Ok(Vec::new()), |function| function.call(&inputs))?;
        self.has_run.store(true, Relaxed);
        self.store(guards, inputs, &outcomes).map_err(unplaced)
    }

    fn inputs(&self, guards: &mut [Guard<'_>]) -> Result<Vec<Tensor>> {
        let mut inputs = Vec::with_capacity(self.parameters.len());
        for &Parameter { slot, is_overwritten } in &self.parameters {
            inputs.push(if is_overwritten {
                sharing::for_writing(guards[slot].value_mut().make_tensor())?
            } else {
                guards[slot].value().tensor("an input")?.to(Device::Cuda(self.gpu))?
            });
        }
        Ok(inputs)
    }

    fn store(&self, guards: &mut [Guard<'_>], inputs: Vec<Tensor>, outcomes: &[Outcome]) -> Result<()> {
        // All results are taken before any is written, since an output may be an input too.
        let mut results = Vec::with_capacity(self.outputs.len());
        for (slot, source) in &self.outputs {
            let (parameter, shape) = match source {
                Source::Known(value) => {
                    results.push((*slot, value.clone()));
                    continue;
                }
                Source::Parameter(parameter, shape) => (*parameter, shape),
                Source::Result(result, shape) => match &outcomes[*result] {
                    Outcome::Input(parameter) => (*parameter, shape),
                    Outcome::New(result) => {
                        results.push((*slot, result.reshaped(shape)?));
                        continue;
                    }
                },
            };
            let input = &inputs[parameter];
            let held = guards[*slot].value().as_tensor();
            if self.parameters[parameter].slot == *slot && held.is_some_and(|held| held.device() == input.device()) {
                guards[*slot].value_mut().make_tensor().reshape(shape)?;
            } else {
                results.push((*slot, sharing::snapshot(input)?.reshaped(shape)?));
            }
        }
        drop(inputs);
        results.into_iter().try_for_each(|(slot, result)| deliver(guards[slot].value_mut(), result.into()))
    }
}

/// The regions that begin at one step, the last used first.
#[derive(Default)]
pub(crate) struct Regions(Mutex<Vec<Arc<Region>>>);

impl Regions {
    /// Runs the first of `steps`, and as many more as make a region with it. Returns their number.
    pub(crate) fn run(&self, steps: &[Step]) -> Result<usize> {
        // Blobs are never locked while this list is.
        let known = self.0.lock().clone();
        let region = match known.into_iter().find(|region| region.applies()) {
            Some(region) => region,
            None => match planner::plan(steps)? {
                Some(region) => Arc::new(region),
                None => return steps[0].run().map(|()| 1),
            },
        };
        let mut regions = self.0.lock();
        regions.retain(|other| !Arc::ptr_eq(other, &region));
        regions.truncate(MAX_REGIONS - 1);
        regions.insert(0, region.clone());
        drop(regions);
        region.run(steps).map(|()| region.step_count())
    }
}
