//! What the `onnx::…` operators share.
//!
//! Imported ONNX models use these names where Caffe2 has no operator, or has one with other conventions. They are no
//! part of Caffe2's API. Each is declared beside its Caffe2 twin and runs the twin's kernel. Where the conventions agree
//! too, the name is only an alias.

use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Arguments, Call, Declare, Inference, Registry, Result};
use demitasse_tensor::{Dim, Dims};

/// Starts the declaration of `onnx::<name>`.
pub(crate) fn declare_onnx<'r, A: Arguments>(ops: &'r Registry, name: &str, inputs: &'static str) -> Declare<'r, A> {
    ops.declare_as(onnx_name(name), "ONNX's operator of that name.").inputs(inputs)
}

pub(crate) fn onnx_name(name: &str) -> String {
    format!("onnx::{name}")
}

/// States the first output with the first input's type, and only its rank if `rule` needs a value that is not known.
pub(crate) fn shape_or_rank(facts: &mut Inference<'_>, rule: impl Fn(&Inference<'_>) -> Result<Dims>) -> Result<()> {
    facts.set(0, facts.dtype(0)?, Dims::from_elem(Dim::UNKNOWN, facts.dims(0)?.len()))?;
    facts.set(0, facts.dtype(0)?, rule(facts)?)
}

/// Whether an optional input is there. One that is left out before others is an empty vector.
pub(crate) fn is_given(call: &Call<'_>, input: usize) -> bool {
    input < call.input_count() && !call.shape(input).is_ok_and(|shape| shape == [0])
}

/// [`is_given`] for a form.
pub(crate) fn has_input(form: &Form<'_>, input: usize) -> bool {
    input < form.input_count() && !form.dims(input).is_ok_and(|dims| dims == [Dim::from(0)])
}

/// The inputs of a form, with those that are not given left out.
pub(crate) fn given_inputs<'f, 'a>(form: &'f Form<'a>) -> Vec<Wire<'f, 'a>> {
    (0..form.input_count())
        .map(|input| if has_input(form, input) { form.input(input) } else { form.absent() })
        .collect()
}
