//! Lowers one operator to a function on a GPU, and caches that for each shape of input.

use std::sync::Arc;

use demitasse_tensor::{DType, Device, Extents, Shape, Tensor, sharing};
use parking_lot::Mutex;

use super::differentiation::lower_by_differentiation;
use super::{Function, Outcome, PUT_ROWS, deliver, engine, read};
use crate::onnx::{Graph, Origin, WireId};
use crate::{ErrorKind, Fact, InputLocation, Operator, Result, Value, ensure};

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
    /// The function's next result, with what is expected of it.
    Computed(Fact),
}

pub(super) struct Lowering {
    function: Option<Box<Function>>,
    /// Where the function wants each input, and whether it writes to it.
    inputs: Vec<(Device, bool)>,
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
        let mut graph = Graph::default();
        let wire = |fact: &&Fact| graph.wire(fact.value.clone().map_or(Origin::Input, Origin::Constant));
        let wires: Vec<_> = facts.iter().map(wire).collect();
        let needs_nodes = !declaration.only_reshapes && results.iter().any(|result| result.value.is_none());
        let lowered = if needs_nodes {
            self.lower_for_device(&mut graph, &wires, &facts, &Vec::from_iter(&results))?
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
                    computed.push(wire);
                    Output::Computed(fact)
                }
                _ => return Ok(None),
            };
            outputs.push((output, device));
        }
        let is_written = |wire| graph.nodes.iter().any(|node| node.kind == PUT_ROWS && node.inputs[0] == Some(wire));
        let input = |(position, (tensor, &wire)): (usize, (&&Tensor, &WireId))| {
            let stays =
                tensor.device().is_cpu() && (tensor.is_short_list() || declaration.host_inputs.contains(&position));
            let is_written = is_written(wire);
            let device = if stays && !is_written { Device::Cpu } else { Device::Cuda(key.gpu) };
            (device, is_written)
        };
        let inputs: Vec<_> = tensors.iter().zip(&wires).enumerate().map(input).collect();
        if computed.is_empty() {
            return Ok((!outputs.is_empty()).then_some(Lowering { function: None, inputs, outputs }));
        }
        let terminals: Vec<_> = wires.iter().zip(&inputs).map(|(&wire, (device, _))| (wire, device.is_cpu())).collect();
        let function = engine()?.compile(key.gpu, graph, &terminals, &computed)?;
        Ok(function.map(|function| Lowering { function: Some(function), inputs, outputs }))
    }

    /// Adds the operator's device form, or else its ONNX form, or else the derivative of its forward operator's form.
    ///
    /// Returns the wire of each output, or nothing if the form does not take these inputs.
    pub fn lower_for_device(
        &self,
        graph: &mut Graph,
        wires: &[WireId],
        facts: &[&Fact],
        results: &[&Fact],
    ) -> Result<Vec<Option<WireId>>> {
        let declaration = self.declaration();
        let lowered = match declaration.device.as_ref().or(declaration.onnx.as_ref()) {
            Some(rule) => self.lower_by(rule.as_ref(), graph, wires, facts, results),
            None => lower_by_differentiation(engine()?.registry(), self, graph, wires, facts, results),
        };
        // If the inputs are wrong, the kernel says how.
        lowered.or_else(|error| if error.kind() == ErrorKind::Interrupted { Err(error) } else { Ok(Vec::new()) })
    }
}

impl Lowering {
    pub(super) fn call(&self, sources: &[InputLocation<'_>], outputs: &mut [&mut Value]) -> Result<()> {
        let mut inputs = Vec::new();
        let wanted = if self.function.is_some() { &self.inputs[..] } else { &[] };
        for (source, &(device, is_written)) in sources.iter().zip(wanted) {
            inputs.push(match (*source, read(source, outputs).tensor("an input")?.device()) {
                (InputLocation::Output(output), found) if is_written && found == device => {
                    sharing::for_writing(outputs[output].make_tensor())?
                }
                _ if is_written => read(source, outputs).tensor("an input")?.to(device)?.deep_copy()?,
                _ => read(source, outputs).tensor("an input")?.to(device)?,
            });
        }
        let mut outcomes = self.function.as_ref().map(|function| function(&inputs)).transpose()?.into_iter().flatten();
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
                Output::Computed(fact) => match outcomes.next() {
                    Some(Outcome::Input(input)) if is_own(input, outputs) => None,
                    Some(Outcome::Input(input)) => Some(sharing::snapshot(&inputs[input].to(*device)?)?),
                    Some(Outcome::New(result)) => Some(expected(result, fact)?.to(*device)?),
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

/// Checks a result against the shape function, since PyTorch promotes and broadcasts where a kernel would refuse.
pub fn expected(result: Tensor, fact: &Fact) -> Result<Tensor> {
    let fits = fact.dtype.is_none_or(|dtype| dtype == result.dtype())
        && fact.dims.as_ref().and_then(|dims| dims.sizes()).is_none_or(|shape| shape == result.shape());
    ensure!(fits, "its inputs do not fit each other: they give {result}, but {fact} is wanted");
    Ok(result)
}
