//! The algorithms on nets. Messages cross as bytes.

use std::collections::HashMap;

use demitasse_graph::ssa::{self, Assignment};
use demitasse_graph::{
    Backward, BodyBackward, DenseGrads, Differentiate, PartialClone, Placement, Renames, differentiate_control_flow,
    is_control_flow,
};
use demitasse_proto::{DeviceOption, Message, NetDef, OperatorDef};
use demitasse_runtime::{Grad, Result, guarded};
use pyo3::exceptions::{PyAssertionError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::error::{OrRaise, from_exception};
use crate::registry;

type Encoded = Vec<Vec<u8>>;

fn decode_all<M: Message>(messages: &[PyBackedBytes]) -> Result<Vec<M>> {
    messages.iter().map(|bytes| Ok(M::decode(bytes)?)).collect()
}

fn encode_all(messages: &[impl Message]) -> Encoded {
    messages.iter().map(Message::encode).collect()
}

/// A gradient in Python is `None`, or one of these.
#[derive(FromPyObject, IntoPyObject)]
pub enum GradientBlobs {
    Dense(String),
    Sparse(String, String),
}

fn to_grad(blobs: Option<GradientBlobs>) -> Grad {
    match blobs {
        None => Grad::None,
        Some(GradientBlobs::Dense(values)) => Grad::Dense(values),
        Some(GradientBlobs::Sparse(indices, values)) => Grad::Sparse { indices, values },
    }
}

fn from_grad(grad: Grad) -> Option<GradientBlobs> {
    match grad {
        Grad::None => None,
        Grad::Dense(values) => Some(GradientBlobs::Dense(values)),
        Grad::Sparse { indices, values } => Some(GradientBlobs::Sparse(indices, values)),
    }
}

/// Gradient functions by operator type. As in Caffe2, a declared gradient comes first, but those of control flow can be
/// replaced.
#[derive(FromPyObject)]
pub struct Makers<'py>(HashMap<String, Bound<'py, PyAny>>);

impl Differentiate for Makers<'_> {
    fn differentiate(&self, operator: &OperatorDef, output_grads: &[Grad]) -> Result<(Vec<OperatorDef>, Vec<Grad>)> {
        let maker = self.0.get(operator.kind());
        if is_control_flow(operator) {
            return match maker {
                Some(maker) => call_maker(maker, operator, output_grads),
                None => differentiate_control_flow(operator, output_grads, self),
            };
        }
        match (registry().differentiate(operator, output_grads), maker) {
            (Err(_), Some(maker)) => call_maker(maker, operator, output_grads),
            (built_in, _) => built_in,
        }
    }
}

fn call_maker(
    maker: &Bound<'_, PyAny>,
    operator: &OperatorDef,
    output_grads: &[Grad],
) -> Result<(Vec<OperatorDef>, Vec<Grad>)> {
    let given: Vec<_> = output_grads.iter().cloned().map(from_grad).collect();
    let made = maker.call1((operator.encode(), given)).and_then(|made| made.extract());
    let (operators, grads): (Vec<PyBackedBytes>, Vec<Option<GradientBlobs>>) = made.map_err(from_exception)?;
    Ok((decode_all(&operators)?, grads.into_iter().map(to_grad).collect()))
}

/// The backward pass of a step net, and the gradients of its inputs.
#[pyfunction]
pub fn body_backward(
    operators: Vec<PyBackedBytes>,
    seeds: DenseGrads,
    inputs: Vec<String>,
    makers: Makers<'_>,
) -> PyResult<(Encoded, DenseGrads)> {
    let backward = guarded(|| BodyBackward::new(&decode_all(&operators)?, &seeds, &inputs, &makers)).or_raise()?;
    Ok((encode_all(&backward.operators), backward.gradients))
}

/// The gradient of one operator. With `is_built_in`, it is a `Do`, `If` or `While`, whose own maker is not asked.
#[pyfunction]
pub fn operator_gradient(
    operator: &[u8],
    output_gradients: Vec<Option<GradientBlobs>>,
    makers: Makers<'_>,
    is_built_in: bool,
) -> PyResult<(Encoded, Vec<Option<GradientBlobs>>)> {
    let given: Vec<_> = output_gradients.into_iter().map(to_grad).collect();
    let differentiate = || {
        let operator = OperatorDef::decode(operator)?;
        if is_built_in {
            differentiate_control_flow(&operator, &given, &makers)
        } else {
            makers.differentiate(&operator, &given)
        }
    };
    let (operators, grads) = guarded(differentiate).or_raise()?;
    Ok((encode_all(&operators), grads.into_iter().map(from_grad).collect()))
}

/// Blob names, each with its gradient.
type Gradients = Vec<(String, Option<GradientBlobs>)>;

#[pyfunction]
pub fn backward_pass(
    operators: Vec<PyBackedBytes>,
    seeds: Gradients,
    seed_device: Option<&[u8]>,
    makers: Makers<'_>,
) -> PyResult<(Encoded, Gradients)> {
    let forward = decode_all(&operators).or_raise()?;
    demitasse_graph::check_stop_gradients(&forward).map_err(|error| PyValueError::new_err(error.to_string()))?;
    let backward = Backward {
        seeds: seeds.into_iter().map(|(name, blobs)| (name, to_grad(blobs))).collect(),
        seed_device: seed_device.map(DeviceOption::decode).transpose().or_raise()?,
    };
    let pass = guarded(|| backward.build(&forward, &makers)).or_raise()?;
    Ok((encode_all(&pass.operators), pass.gradients.into_iter().map(|(name, grad)| (name, from_grad(grad))).collect()))
}

type Versions = Vec<(String, usize)>;
type Ssa = Vec<(Versions, Versions)>;

fn borrowed(versions: &Versions) -> Vec<ssa::Versioned<'_>> {
    versions.iter().map(|(name, version)| (name.as_str(), *version)).collect()
}

fn owned<'a>(versions: impl IntoIterator<Item = ssa::Versioned<'a>>) -> Versions {
    versions.into_iter().map(|(name, version)| (name.into(), version)).collect()
}

#[pyfunction]
pub fn single_assignment(net: &[u8], versions: HashMap<String, usize>) -> PyResult<(Ssa, Versions)> {
    let net = NetDef::decode(net).or_raise()?;
    let inputs = net.external_input.iter().map(|name| (name.as_str(), 0));
    let mut versions = inputs.chain(versions.iter().map(|(name, &version)| (name.as_str(), version))).collect();
    let assignments = ssa::assignments(&net.op, &mut versions);
    let mut last = owned(versions);
    last.sort();
    Ok((assignments.into_iter().map(|each| (owned(each.inputs), owned(each.outputs))).collect(), last))
}

#[pyfunction]
pub fn operators_between(ssa: Ssa, inputs: Versions, outputs: Versions) -> Vec<usize> {
    let assignments: Vec<_> = ssa
        .iter()
        .map(|(inputs, outputs)| Assignment { inputs: borrowed(inputs), outputs: borrowed(outputs) })
        .collect();
    ssa::operators_between(&assignments, &borrowed(&inputs), &borrowed(&outputs)).into_iter().collect()
}

#[pyfunction]
pub fn clone_net(
    net: &[u8],
    renames: Renames,
    positions: Vec<usize>,
    update_external_blobs: bool,
) -> PyResult<Vec<u8>> {
    let net = NetDef::decode(net).or_raise()?;
    Ok(demitasse_graph::clone_net(&net, &positions, &renames, update_external_blobs).or_raise()?.encode())
}

type Names = Vec<String>;

/// Programs expect an `AssertionError` where the part cannot be cut out.
#[pyfunction]
pub fn plan_partial_clone(
    net: &[u8],
    prefix: &str,
    inputs: Vec<(String, String)>,
    outputs: Names,
) -> PyResult<(Vec<usize>, Renames, Names, Names)> {
    let part = PartialClone::new(&NetDef::decode(net).or_raise()?, prefix, &inputs, &outputs);
    let part = part.map_err(|error| PyAssertionError::new_err(error.to_string()))?;
    Ok((part.positions, part.renames, part.external_inputs, part.external_outputs))
}

#[pyfunction]
pub fn extract_predictor(
    net: &[u8],
    inputs: Names,
    outputs: Names,
    disabled: Names,
    renames: Renames,
) -> PyResult<Vec<u8>> {
    let net = NetDef::decode(net).or_raise()?;
    let mut predictor = demitasse_graph::extract_predictor(&net, &inputs, &outputs, &disabled).or_raise()?;
    demitasse_graph::rename_blobs(&mut predictor, &renames);
    Ok(predictor.encode())
}

#[pyfunction]
pub fn operator_devices(operator: &[u8]) -> PyResult<(Encoded, Encoded)> {
    let operator = OperatorDef::decode(operator).or_raise()?;
    let [inputs, outputs] = demitasse_graph::blob_devices(registry(), &operator).or_raise()?;
    Ok((encode_all(&inputs), encode_all(&outputs)))
}

type Devices = Vec<(String, Vec<u8>)>;
type Copies = Vec<(String, Vec<u8>, String)>;

#[pyfunction]
pub fn inject_copies(
    net: &[u8],
    devices: Devices,
    copies: Copies,
    placeholders: Names,
) -> PyResult<(Vec<u8>, Devices, Copies)> {
    let mut placement = Placement::default();
    for (name, device) in devices {
        placement.devices.insert(name, DeviceOption::decode(&device).or_raise()?);
    }
    for (name, device, copy) in copies {
        placement.copies.entry(name).or_default().insert((&DeviceOption::decode(&device).or_raise()?).into(), copy);
    }
    let net = placement.inject_copies(registry(), NetDef::decode(net).or_raise()?, &placeholders).or_raise()?;
    let devices = placement.devices.into_iter().map(|(name, device)| (name, device.encode())).collect();
    let copies = placement.copies.into_iter().flat_map(|(name, copies)| {
        copies.into_iter().map(move |(device, copy)| (name.clone(), DeviceOption::from(device).encode(), copy))
    });
    Ok((net.encode(), devices, copies.collect()))
}
