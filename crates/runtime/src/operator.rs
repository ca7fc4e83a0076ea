//! Running one operator on values, in place or not.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Arc;

use demitasse_proto::OperatorDef;
use demitasse_tensor::{Shape, Tensor, device, sharing};
use parking_lot::Mutex;
use rand_xoshiro::Xoshiro256PlusPlus;
use smallvec::SmallVec;

use crate::call::Input;
use crate::declaration::{Parsed, lacks};
use crate::device::Lowerings;
use crate::random::OperatorRandomness;
use crate::{Arguments, Call, Declaration, Error, Registry, Result, Value, ensure};

/// Where an operator finds one of its inputs.
#[derive(Clone, Copy)]
pub enum InputLocation<'a> {
    /// In a value that is none of the operator's outputs.
    Value(&'a Value),
    /// In the output at this position: the operator runs in place.
    Output(usize),
}

/// One use of an operator, with its arguments parsed. Many threads may run it at once.
pub struct Operator {
    definition: OperatorDef,
    index: Option<usize>,
    /// The operator of the net that a rewrite replaced with this one. Errors name that one.
    replaced: Option<Arc<Operator>>,
    pub(crate) declaration: Arc<Declaration>,
    pub(crate) arguments: Box<Parsed>,
    pub(crate) randomness: OperatorRandomness,
    /// Spare buffers, for outputs that overwrite an input when the kernel cannot work in place.
    spares: Mutex<Vec<Value>>,
    pub(crate) lowerings: Lowerings,
    /// The root folder of the workspace that it is bound to, or else empty.
    pub(crate) root_folder: PathBuf,
}

/// Inputs that the kernel reads from somewhere other than their blob, by position.
type StandIns = SmallVec<[(usize, Value); 1]>;

impl Operator {
    /// Checks `definition` against its declaration. `index` is its position in a net, for errors.
    pub fn new(registry: &Registry, definition: OperatorDef, index: Option<usize>) -> Result<Self> {
        let parse = || -> Result<_> {
            let declaration = registry.get(definition.kind())?;
            declaration.verify(&definition)?;
            Ok(((declaration.parse)(&definition)?, declaration))
        };
        let (arguments, declaration) = parse().map_err(|error| error.in_operator(index, &definition))?;
        let (randomness, spares, lowerings, root_folder) = Default::default();
        Ok(Self {
            definition,
            index,
            replaced: None,
            declaration,
            arguments,
            randomness,
            spares,
            lowerings,
            root_folder,
        })
    }

    /// Makes its errors name `original`, the operator that the user wrote and that this one replaces.
    #[must_use]
    pub fn replacing(self, original: Arc<Self>) -> Self {
        Self { replaced: Some(original), ..self }
    }

    /// The operator's position in its net.
    pub fn index(&self) -> Option<usize> {
        self.index
    }

    /// The operator's definition.
    #[inline]
    pub fn definition(&self) -> &OperatorDef {
        &self.definition
    }

    /// The declaration of the operator's type.
    pub fn declaration(&self) -> &Declaration {
        &self.declaration
    }

    /// The parsed arguments, if they are an `A`.
    pub fn arguments<A: Arguments>(&self) -> Option<&A> {
        self.arguments.downcast_ref()
    }

    /// Adds this operator's position and type to an error.
    pub fn blame(&self, error: Error) -> Error {
        match &self.replaced {
            Some(original) => original.blame(error),
            None => error.in_operator(self.index, &self.definition),
        }
    }

    /// Runs the operator on values, and returns new outputs.
    pub fn evaluate(&self, inputs: impl IntoIterator<Item = impl Into<Value>>) -> Result<Vec<Value>> {
        let inputs: Vec<Value> = inputs.into_iter().map(Into::into).collect();
        let mut outputs = vec![Value::Empty; self.definition.output.len()];
        self.run(
            &inputs.iter().map(InputLocation::Value).collect::<Vec<_>>(),
            &mut outputs.iter_mut().collect::<Vec<_>>(),
        )?;
        Ok(outputs)
    }

    /// Runs the operator, reusing the outputs' memory. Inputs may be strided, and may overlap the outputs.
    ///
    /// The device option is ignored: it runs on the GPU of the first input that lies on one, and otherwise on the CPU.
    #[inline]
    pub fn run(&self, sources: &[InputLocation<'_>], outputs: &mut [&mut Value]) -> Result<()> {
        match device::is_used().then(|| Self::gpu_of_inputs(sources, outputs)).flatten() {
            Some(gpu) => self.run_on_gpu(gpu, false, sources, outputs),
            None => self.run_here(sources, outputs),
        }
    }

    pub(crate) fn run_here(&self, sources: &[InputLocation<'_>], outputs: &mut [&mut Value]) -> Result<()> {
        let (mut stand_ins, mut displaced) = (StandIns::new(), StandIns::new());
        let result = self
            .separate(sources, outputs, &mut stand_ins, &mut displaced)
            .and_then(|()| self.call_kernel(sources, outputs, &stand_ins));
        drop(stand_ins);
        for (output, value) in displaced {
            match result {
                Ok(()) => self.spares.lock().push(value),
                Err(_) => *outputs[output] = value,
            }
        }
        result.map_err(|error| self.blame(error))
    }

    /// Copies each input that is strided or that an output would overwrite, or moves the output to a spare buffer.
    ///
    /// `displaced` receives the values that such outputs held, which are put back if the kernel fails.
    fn separate(
        &self,
        sources: &[InputLocation<'_>],
        outputs: &mut [&mut Value],
        stand_ins: &mut StandIns,
        displaced: &mut StandIns,
    ) -> Result<()> {
        let aliases: SmallVec<[&Tensor; 4]> =
            outputs.iter().filter_map(|output| output.as_tensor()).filter(|tensor| sharing::is_alias(tensor)).collect();
        for (index, alias) in aliases.iter().enumerate() {
            ensure!(!aliases[..index].iter().any(|other| sharing::overlap(alias, other)), "two outputs share memory");
        }
        let mut to_displace = SmallVec::<[usize; 4]>::new();
        for (input, source) in sources.iter().enumerate() {
            let value = match *source {
                InputLocation::Value(value) => value,
                InputLocation::Output(output) if self.stays_in_place(sources, input, output, outputs[output]) => {
                    continue;
                }
                InputLocation::Output(output) => &*outputs[output],
            };
            match (value, *source) {
                (Value::Tensor(tensor), _)
                    if !tensor.is_contiguous() || aliases.iter().any(|alias| sharing::overlap(alias, tensor)) =>
                {
                    stand_ins.push((input, tensor.deep_copy()?.into()));
                }
                (_, InputLocation::Output(output)) => {
                    stand_ins.push((input, value.clone()));
                    if value.parts().is_some() && !to_displace.contains(&output) {
                        to_displace.push(output);
                    }
                }
                _ => {}
            }
        }
        drop(aliases);
        for output in to_displace {
            let spare = self.spares.lock().pop().unwrap_or_default();
            displaced.push((output, std::mem::replace(outputs[output], spare)));
        }
        Ok(())
    }

    fn stays_in_place(&self, sources: &[InputLocation<'_>], input: usize, output: usize, value: &Value) -> bool {
        let readers =
            || sources.iter().filter(|source| matches!(source, InputLocation::Output(other) if *other == output));
        self.declaration.updates(input, output) && value.as_tensor().is_some() && readers().count() == 1
    }

    fn call_kernel(
        &self,
        sources: &[InputLocation<'_>],
        outputs: &mut [&mut Value],
        stand_ins: &StandIns,
    ) -> Result<()> {
        let kernel =
            self.declaration.kernel.as_ref().ok_or_else(|| lacks(&self.declaration, "kernel that runs here"))?;
        let mut call = Call { operator: self, inputs: SmallVec::new(), outputs: SmallVec::new() };
        let mut stand_ins = stand_ins.iter().peekable();
        for (input, source) in sources.iter().enumerate() {
            call.inputs.push(match (stand_ins.next_if(|(position, _)| *position == input), *source) {
                (Some((_, value)), _) | (None, InputLocation::Value(value)) => Input::Value(value),
                (None, InputLocation::Output(output)) => {
                    let tensor = outputs[output].make_tensor();
                    Input::InOutput(tensor.dtype(), Shape::from_slice(tensor.shape()))
                }
            });
        }
        for output in outputs {
            call.outputs.push(Cell::new(Some(&mut **output)));
        }
        guarded(|| kernel(&*self.arguments, &call)).map_err(|error| list_inputs(error, &call))
    }

    pub(crate) fn next_generator(&self) -> Xoshiro256PlusPlus {
        self.randomness.next(&self.definition, self.index)
    }
}

/// Turns a panic into an error: a fault in one operator must not take the process or the workspace with it.
#[inline]
pub fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        if let Some(refusal) = panic.downcast_ref::<std::io::Error>() {
            return Err(Error::new(refusal.to_string()));
        }
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error::internal(text.unwrap_or("unknown")))
    })
}

#[cold]
fn list_inputs(error: Error, call: &Call<'_>) -> Error {
    const MAX_LISTED: usize = 12;
    let count = call.input_count();
    let mut inputs: Vec<_> =
        (0..count.min(MAX_LISTED)).map(|input| format!("{:?} {}", call.name(input), call.describe(input))).collect();
    if count > MAX_LISTED {
        inputs.push(format!("and {} more", count - MAX_LISTED));
    }
    if count == 0 { error } else { error.note(format!("inputs: {}", inputs.join(", "))) }
}
