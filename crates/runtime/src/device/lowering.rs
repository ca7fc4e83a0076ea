//! Lowers an operator that runs by itself to a function on a GPU, and caches that for each shape of input.

use std::sync::Arc;

use demitasse_tensor::{DType, Device, Extents, Shape, Tensor, sharing};
use parking_lot::Mutex;

use super::{Function, FunctionBuilder, Outcome, deliver, read};
use crate::onnx::WireId;
use crate::{Fact, InputLocation, Operator, Result, Value};

/// The most lowerings that one operator keeps.
const MAX_LOWERINGS: usize = 32;

/// The inputs that a lowering was made for. A fact has its value only if the lowering needed that.
#[derive(PartialEq)]
struct Key {
    gpu: u16,
    is_placed: bool,
    inputs: Vec<(Fact, Device)>,
}

/// An operator's lowerings, the last used first. `None` means that the operator runs on the CPU.
#[derive(Default)]
pub(crate) struct Lowerings(Mutex<Vec<Remembered>>);

type Remembered = (Arc<Key>, Option<Arc<Lowering>>);

/// Where an output of the operator comes from.
enum Output {
    /// A constant that follows from the shapes.
    Known(Tensor),
    /// The first input in this shape.
    Reshaped(Shape),
    /// The function's next result.
    Computed,
}

pub(super) struct Lowering {
    function: Option<Function>,
    /// For each of the function's parameters: which input it is, where it is wanted, and whether it is overwritten.
    parameters: Vec<(usize, Device, bool)>,
    outputs: Vec<(Output, Device)>,
}

impl Key {
    fn fits(&self, tensors: &[&Tensor]) -> bool {
        self.inputs.iter().zip(tensors).all(|((fact, device), tensor)| {
            (fact.dtype, *device) == (Some(tensor.dtype()), tensor.device())
                && fact.dims.as_deref() == Some(tensor.shape().dims())
                && fact.value.as_ref().is_none_or(|value| tensor.to(Device::Cpu).is_ok_and(|found| found == *value))
        })
    }
}

impl Operator {
    pub(super) fn lowering(&self, gpu: u16, is_placed: bool, inputs: &[&Value]) -> Result<Option<Arc<Lowering>>> {
        let numbers = inputs.iter().map(|value| value.as_tensor().filter(|tensor| tensor.dtype() != DType::String));
        let Some(tensors) = numbers.collect::<Option<Vec<_>>>() else { return Ok(None) };
        // Comparing values can wait for the GPU, so it is done outside the lock.
        let known = self.lowerings.0.lock().clone();
        let fitting =
            known.into_iter().find(|(key, _)| (key.gpu, key.is_placed) == (gpu, is_placed) && key.fits(&tensors));
        let (key, lowering) = fitting.map_or_else(|| self.new_lowering(gpu, is_placed, &tensors), Ok)?;
        let mut lowerings = self.lowerings.0.lock();
        lowerings.retain(|(other, _)| !Arc::ptr_eq(other, &key));
        lowerings.truncate(MAX_LOWERINGS - 1);
        lowerings.insert(0, (key, lowering.clone()));
        Ok(lowering)
    }

    /// Lowers the operator with the shapes alone, and then with the values of the inputs that may be sizes or axes.
    fn new_lowering(
        &self,
        gpu: u16,
        is_placed: bool,
        tensors: &[&Tensor],
    ) -> Result<(Arc<Key>, Option<Arc<Lowering>>)> {
        let inputs = || tensors.iter().map(|tensor| (Fact::like(tensor), tensor.device())).collect();
        let plain = Key { gpu, is_placed, inputs: inputs() };
        if let Some(lowering) = self.plan(&plain, tensors)? {
            return Ok((plain.into(), Some(lowering.into())));
        }
        let mut valued = Key { gpu, is_placed, inputs: inputs() };
        for ((fact, _), tensor) in
            valued.inputs.iter_mut().zip(tensors).skip(1).filter(|(_, tensor)| tensor.is_short_list())
        {
            fact.value = Some(sharing::snapshot(&tensor.to(Device::Cpu)?)?);
        }
        let lowering = if valued == plain { None } else { self.plan(&valued, tensors)? };
        Ok(match lowering {
            Some(lowering) => (valued.into(), Some(lowering.into())),
            None => (plain.into(), None),
        })
    }

    fn plan(&self, key: &Key, tensors: &[&Tensor]) -> Result<Option<Lowering>> {
        let declaration = self.declaration();
        let facts = key.inputs.iter().map(|(fact, _)| fact).collect::<Vec<_>>();
        let results = self.infer(&facts)?;
        let mut builder = FunctionBuilder::new(key.gpu);
        let wire = |fact: &&Fact| match &fact.value {
            Some(value) => builder.constant(value.clone()),
            None => builder.parameter(),
        };
        let wires: Vec<WireId> = facts.iter().map(wire).collect();
        let needs_nodes = !declaration.only_reshapes && results.iter().any(|result| result.value.is_none());
        let lowered = if needs_nodes {
            builder.add(self, &wires, &facts, &Vec::from_iter(&results))?.unwrap_or_default()
        } else {
            Vec::new()
        };

        let mut outputs = Vec::new();
        let mut computed = Vec::new();
        for (position, fact) in results.into_iter().enumerate() {
            let device = match tensors {
                _ if declaration.host_outputs.contains(&position) || (fact.value.is_some() && !key.is_placed) => {
                    Device::Cpu
                }
                [_, like] if declaration.takes_any_device => like.device(),
                _ => Device::Cuda(key.gpu),
            };
            let sizes = fact.dims.as_ref().and_then(|dims| dims.sizes().map(Shape::from));
            let output = match (&fact.value, lowered.get(position).copied().flatten(), sizes) {
                (Some(value), ..) => Output::Known(value.to(device)?),
                (_, _, Some(shape)) if declaration.only_reshapes && position == 0 => Output::Reshaped(shape),
                (_, Some(wire), _) if fact.quantization.is_none() && fact.dtype != Some(DType::String) => {
                    computed.push((wire, fact));
                    Output::Computed
                }
                _ => return Ok(None),
            };
            outputs.push((output, device));
        }
        if computed.is_empty() {
            return Ok((!outputs.is_empty()).then_some(Lowering { function: None, parameters: Vec::new(), outputs }));
        }

        let mut parameters = Vec::new();
        for (input, tensor) in tensors.iter().enumerate().filter(|&(input, _)| facts[input].value.is_none()) {
            let is_overwritten = builder.last_overwrites(wires[input]);
            let lists_sizes = tensor.is_short_list() || declaration.host_inputs.contains(&input);
            let stays_on_host = tensor.device().is_cpu() && lists_sizes && !is_overwritten;
            if stays_on_host {
                builder.keep_on_host(parameters.len());
            }
            parameters.push((input, if stays_on_host { Device::Cpu } else { Device::Cuda(key.gpu) }, is_overwritten));
        }
        Ok(builder.finish(computed)?.ok().map(|function| Lowering { function: Some(function), parameters, outputs }))
    }
}

impl Lowering {
    pub(super) fn call(&self, sources: &[InputLocation<'_>], outputs: &mut [&mut Value]) -> Result<()> {
        let mut inputs = Vec::new();
        for &(input, device, is_written) in &self.parameters {
            let source = &sources[input];
            inputs.push(match (*source, read(source, outputs).tensor("an input")?.device()) {
                (InputLocation::Output(output), found) if is_written && found == device => {
                    sharing::for_writing(outputs[output].make_tensor())?
                }
                _ if is_written => read(source, outputs).tensor("an input")?.to(device)?.deep_copy()?,
                _ => read(source, outputs).tensor("an input")?.to(device)?,
            });
        }
        let outcomes = self.function.as_ref().map_or(Ok(Vec::new()), |function| function.call(&inputs));
        let mut outcomes = outcomes.map_err(|failure| failure.error)?.into_iter();
        // All results are taken before any is written, since an output may be an input too.
        let mut results = Vec::new();
        for (position, (output, device)) in self.outputs.iter().enumerate() {
            let is_own = |input: usize, outputs: &[&mut Value]| {
                matches!(sources[input], InputLocation::Output(own) if own == position)
                    && outputs[position].as_tensor().is_some_and(|tensor| tensor.device() == *device)
            };
            results.push(match output {
                Output::Known(value) => Some(value.clone()),
                Output::Reshaped(shape) if is_own(0, outputs) => {
                    outputs[position].make_tensor().reshape(shape).map(|()| None)?
                }
                Output::Reshaped(shape) => Some(
                    sharing::snapshot(&read(&sources[0], outputs).tensor("the input")?.to(*device)?)?
                        .reshaped(shape)?,
                ),
                Output::Computed => match outcomes.next() {
                    Some(Outcome::Input(input)) if is_own(self.parameters[input].0, outputs) => None,
                    Some(Outcome::Input(input)) => Some(sharing::snapshot(&inputs[input].to(*device)?)?),
                    Some(Outcome::New(result)) => Some(result.to(*device)?),
                    None => None,
                },
            });
        }
        drop(inputs);
        outputs
            .iter_mut()
            .zip(results)
            .try_for_each(|(output, result)| result.map_or(Ok(()), |result| deliver(output, result.into())))
    }
}
