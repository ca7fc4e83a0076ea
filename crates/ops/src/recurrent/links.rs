//! The operators by which Caffe2's own step nets reach their sequences. `RecurrentNetwork` needs neither here.

use demitasse_runtime::{Arguments, Call, Registry, Result, WorkspaceCall, ensure, fail};
use demitasse_tensor::Tensor;

use super::network::share_between_steps;
use crate::control::subnet::tensor;
use crate::support::roles::DeclareRoles;
use crate::support::rows::accumulate;

/// The position `offset` after the step that a tensor of one int32 names.
fn position(timestep: &Tensor, offset: usize) -> Result<usize> {
    match *timestep.as_slice::<i32>()? {
        [step] if step >= 0 => Ok(offset.saturating_add(step as usize)),
        ref other => fail!("the timestep is {other:?}, but one number that is not negative is wanted"),
    }
}

#[derive(Arguments)]
struct ApplyLink {
    offset: usize,
    window: usize,
}

impl ApplyLink {
    fn run(&self, call: &WorkspaceCall<'_>) -> Result<()> {
        let start = position(&tensor(call, 0)?, self.offset)?;
        let sequence = {
            let mut value = call.inputs[1].write();
            value.tensor(&call.definition.input[1])?;
            share_between_steps(value.make_tensor())?
        };
        call.outputs[0].set(sequence.narrow(0, start, self.window)?);
        if call.definition.output[1] != call.definition.input[1] {
            call.outputs[1].set(sequence);
        }
        Ok(())
    }
}

#[derive(Arguments)]
struct AccumulateGradientInput {
    offset: usize,
}

impl AccumulateGradientInput {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let step = position(call.tensor(0)?, 0)?;
        let target = step.saturating_add(self.offset);
        let terms = call.input::<f32>(1)?;
        let shape = call.shape(2)?.to_vec();
        let fits = !shape.is_empty() && terms.shape.get(1..) == shape.get(1..);
        ensure!(
            fits && step < terms.shape[0] && target < shape[0],
            "position {step} of {:?} cannot be added to position {target} of {shape:?}",
            terms.shape
        );
        let width = terms.len() / terms.shape[0];
        accumulate(&mut call.update::<f32>(2, 0)?[target * width..], &terms[step * width..][..width]);
        Ok(())
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<ApplyLink>("rnn_internal_apply_link", "Makes a blob an alias of a window of a sequence.")
        .inputs("timestep, sequence")
        .outputs("window, sequence")
        .shares_memory()
        .run_in_workspace(ApplyLink::run);

    ops.declare_as::<AccumulateGradientInput>(
        "rnn_internal_accumulate_gradient_input",
        "Adds one step of an output's gradient to its state's, `offset` positions later.",
    )
    .inputs("timestep, dY, dState")
    .outputs("dState")
    .updates(&[(2, 0)])
    .run(AccumulateGradientInput::run)
    .shape_like(&[2])
    .example(|e| e.values(&[1], &[1]).floats(&[3, 2]).floats(&[4, 2]).with("offset", 1).not_differentiable());
}
