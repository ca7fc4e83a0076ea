//! Operators that make blobs share memory.
#![allow(unsafe_code)]

use demitasse_runtime::{Blob, Registry, Result, WorkspaceCall, ensure};

use demitasse_tensor::{DType, Dim, Extents, Tensor, sharing};

use crate::support::roles::DeclareRoles;

fn alias_of(blob: &Blob, name: &str) -> Result<Tensor> {
    let mut value = blob.write();
    value.tensor(name)?;
    // SAFETY: the aliases live in blobs, where the executor keeps an operator's inputs and outputs apart.
    Ok(unsafe { sharing::alias(value.make_tensor()) }?)
}

fn coalesce(call: &WorkspaceCall<'_>) -> Result<()> {
    let count = call.inputs.len();
    let names = &call.definition.input;
    ensure!(
        call.outputs.len() == count + 1,
        "it has {} outputs, but {count} inputs need {}",
        call.outputs.len(),
        count + 1
    );
    let parts = call
        .inputs
        .iter()
        .zip(names)
        .map(|(blob, name)| Ok(blob.read().tensor(name)?.clone()))
        .collect::<Result<Vec<_>>>()?;
    let dtype = parts[0].dtype();
    ensure!(dtype != DType::String, "strings cannot share a buffer");
    for (part, name) in parts.iter().zip(names) {
        ensure!(
            part.dtype() == dtype,
            "{name:?} is {part}, but {:?} is {dtype}, and one buffer holds one type",
            names[0]
        );
    }

    // The last run's buffer stays if each part still lies where that run put it, so that its other views hold.
    let length = parts.iter().map(Tensor::len).sum();
    let starts = || parts.iter().scan(0, |next, part| Some(std::mem::replace(next, *next + part.len())));
    let holds_parts = |buffer: &Tensor| {
        let in_position = |(part, start): (&Tensor, usize)| {
            part.is_empty()
                || (sharing::overlap(part, buffer) && part.storage_offset() == buffer.storage_offset() + start)
        };
        sharing::is_alias(buffer)
            && (buffer.dtype(), buffer.shape()) == (dtype, &[length])
            && parts.iter().zip(starts()).all(in_position)
    };
    let kept = call.outputs[count].read().as_tensor().filter(|buffer| holds_parts(buffer)).cloned();
    let mut buffer = kept.clone().map_or_else(|| Tensor::empty(parts[0].device(), dtype, &[length]), Ok)?;
    // SAFETY: the aliases live in blobs, where the executor keeps an operator's inputs and outputs apart.
    let shared = unsafe { sharing::alias(&mut buffer) }?;
    for ((part, start), output) in parts.iter().zip(starts()).zip(call.outputs) {
        let mut view = shared.narrow(0, start, part.len())?.reshaped(part.shape())?;
        if kept.is_none() {
            view.copy_from(&part.to(shared.device())?)?;
        }
        output.set(view);
    }
    call.outputs[count].set(buffer);
    Ok(())
}

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<()>("Alias", "A second blob on the same memory: a write to either shows in both.")
        .only_reshapes()
        .shares_memory()
        .identity_if(|_| true)
        .shape_like(&[0])
        .run_in_workspace(|_, call| {
            call.outputs[0].set(alias_of(&call.inputs[0], &call.definition.input[0])?);
            Ok(())
        })
        .gradient(|gradient| {
            gradient.set_input_grad(0, gradient.output_grad(0).clone());
            Ok(())
        })
        .onnx(|_, form| form.set(0, form.input(0)))
        .example(|example| example.floats(&[3]));

    ops.declare_as::<()>(
        "UnsafeCoalesce",
        "Moves tensors of one type into one buffer, and gives a view of each part and then the whole. A view that is \
         later given another size leaves the buffer.",
    )
    .inputs("X...")
    .outputs("Y..., buffer")
    .shares_memory()
    .shape(|_, facts| {
        let count = facts.input_count();
        (0..count).try_for_each(|part| facts.set_like(part, part))?;
        let length = (0..count).map(|part| Ok(facts.dims(part)?.volume())).sum::<Result<Dim>>()?;
        facts.set(count, facts.dtype(0)?, [length])
    })
    .run_in_workspace(|_, call| coalesce(call))
    .example(|example| example.floats(&[2, 2]).floats(&[0]).floats(&[3]).outputs(4));
}
