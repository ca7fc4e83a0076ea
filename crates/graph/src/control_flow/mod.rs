//! The gradients of `Do`, `If` and `While`.
//!
//! Each runs the backward pass of the nets that the operator holds. That takes the rules for all other operators, so
//! these gradients cannot stand in the declarations.

mod body;
mod branches;
mod loops;
mod scoped;

use std::collections::BTreeMap;

pub use body::BodyBackward;
use demitasse_proto::{NetDef, OperatorDef};
use demitasse_runtime::{Grad, Result, ensure};

use crate::Differentiate;

/// For each blob, the blob that holds its dense gradient.
pub type DenseGrads = BTreeMap<String, String>;

/// Appends the operators of a gradient, given those of the outputs. Returns where they leave those of the inputs.
type Rule = fn(&OperatorDef, &DenseGrads, &dyn Differentiate, &mut Vec<OperatorDef>) -> Result<DenseGrads>;

fn rule_for(operator: &OperatorDef) -> Option<Rule> {
    match operator.kind() {
        "Do" => Some(scoped::differentiate),
        "If" => Some(branches::differentiate),
        "While" => Some(loops::differentiate),
        _ => None,
    }
}

/// Whether the operator is a `Do`, an `If` or a `While`.
pub fn is_control_flow(operator: &OperatorDef) -> bool {
    rule_for(operator).is_some()
}

/// [`Differentiate::differentiate`] for a `Do`, an `If` or a `While`. `rules` serve the operators inside it.
pub fn differentiate_control_flow(
    operator: &OperatorDef,
    output_grads: &[Grad],
    rules: &dyn Differentiate,
) -> Result<(Vec<OperatorDef>, Vec<Grad>)> {
    build(operator, output_grads, rules).map_err(|error| error.in_operator(None, operator))
}

fn build(
    operator: &OperatorDef,
    output_grads: &[Grad],
    rules: &dyn Differentiate,
) -> Result<(Vec<OperatorDef>, Vec<Grad>)> {
    let Some(rule) = rule_for(operator) else { demitasse_runtime::fail!("it is no Do, If or While") };
    let outputs = operator.output.len();
    ensure!(output_grads.len() == outputs, "there are {} gradients for its {outputs} outputs", output_grads.len());

    let mut operators = Vec::new();
    let seeds = dense_seeds(operator, output_grads, &mut operators);
    let mut results = rule(operator, &seeds, rules, &mut operators)?;

    // The backward pass may rename the usual names of gradients, which it could not do inside a net. So they are given
    // only now. An input that is listed twice gets its gradient once.
    let mut input_grads = Vec::new();
    for input in &operator.input {
        let Some(result) = results.remove(input) else {
            input_grads.push(Grad::None);
            continue;
        };
        let grad = format!("{input}_grad");
        operators.push(OperatorDef::new("Copy", [&result], [&grad]));
        input_grads.push(Grad::Dense(grad));
    }
    for operator in &mut operators {
        operator.is_gradient_op = Some(true);
    }
    Ok((operators, input_grads))
}

/// The gradient of each output that has one. `operators` gain those that make sparse ones dense.
fn dense_seeds(operator: &OperatorDef, output_grads: &[Grad], operators: &mut Vec<OperatorDef>) -> DenseGrads {
    let mut seeds = DenseGrads::new();
    for (output, grad) in operator.output.iter().zip(output_grads) {
        let seed = match grad {
            Grad::None => continue,
            Grad::Dense(blob) => blob.clone(),
            Grad::Sparse { indices, values } => {
                let dense = format!("{output}_dense_grad");
                operators.push(OperatorDef::new("SparseToDense", [indices, values, output], [&dense]));
                dense
            }
        };
        seeds.insert(output.clone(), seed);
    }
    seeds
}

/// The operators of the net in an argument. An absent net has none.
fn body_of<'a>(operator: &'a OperatorDef, argument: &str) -> &'a [OperatorDef] {
    operator.argument(argument).and_then(|argument| argument.n.as_ref()).map_or(&[], |net| &net.op)
}

fn net_of(operators: Vec<OperatorDef>) -> NetDef {
    NetDef { op: operators, ..NetDef::default() }
}

/// An operator that copies `source` to `target`. Without a source it writes zeros in the shape of `like`.
fn copy_or_zeros(target: &str, source: Option<&String>, like: &str) -> OperatorDef {
    match source {
        Some(source) => OperatorDef::new("Copy", [source], [target]),
        None => OperatorDef::new("ConstantFill", [like], [target]),
    }
}
