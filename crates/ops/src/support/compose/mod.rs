//! Composes operators into a [`Fragment`] of a graph. Decompositions, rewrites and the ONNX import are written so.

mod builder;
mod fragment;
mod value;

use demitasse_proto::OperatorDef;
use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Call, Fact, Result};

pub use self::builder::Builder;
pub use self::fragment::{Fragment, Origin, Part};
pub use self::value::{Val, resolve};

/// Computes an operator's outputs from its inputs with simpler operators.
pub type Decomposition<A> = for<'b> fn(&A, &[Val<'b>]) -> Result<Vec<Val<'b>>>;

/// An operator without blobs, for [`Builder::emit`].
pub fn op(kind: &str) -> OperatorDef {
    OperatorDef::new(kind, [""; 0], [""; 0])
}

/// The decomposition for inputs of these types and shapes. It holds for any values.
pub(crate) fn decompose<A>(
    rule: Decomposition<A>,
    arguments: &A,
    inputs: &[&Fact],
    output_count: usize,
) -> Result<Fragment> {
    let builder = Builder::new("part");
    let mut values = Vec::new();
    for (position, &fact) in inputs.iter().enumerate() {
        values.push(builder.input(&format!("input {position}"), Fact { value: None, ..fact.clone() }));
    }
    let outputs = rule(arguments, &values)?;
    builder.finish(outputs.into_iter().take(output_count).map(Some))
}

/// The kernel that runs a decomposition, for the inputs that an operator's own kernel does not take.
pub fn run<A>(rule: Decomposition<A>, arguments: &A, call: &Call<'_>) -> Result<()> {
    let inputs = (0..call.input_count()).map(|input| call.value(input).cloned()).collect::<Result<Vec<_>>>()?;
    let facts: Vec<_> = inputs.iter().map(Fact::like_value).collect();
    let fragment = decompose(rule, arguments, &Vec::from_iter(&facts), call.output_count())?;
    for (output, value) in fragment.evaluate(&inputs)?.into_iter().enumerate() {
        *call.output_value(output)? = value;
    }
    Ok(())
}

/// The ONNX form that joins the forms of a decomposition's parts.
pub(crate) fn lower<A>(rule: Decomposition<A>, arguments: &A, form: &Form<'_>) -> Result<()> {
    let wires = lower_values(rule, arguments, form, form.output_count())?;
    wires.into_iter().enumerate().try_for_each(|(output, wire)| form.set(output, wire))
}

/// Adds the nodes that compute the first `count` results of a rule from a form's inputs, and returns those results.
pub(crate) fn lower_values<'f, 'a, A>(
    rule: Decomposition<A>,
    arguments: &A,
    form: &'f Form<'a>,
    count: usize,
) -> Result<Vec<Wire<'f, 'a>>> {
    let inputs: Vec<_> = (0..form.input_count()).map(|input| form.fact(input)).collect();
    decompose(rule, arguments, &inputs, count)?.lower(form)
}
