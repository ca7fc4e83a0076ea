//! The part of a training net that is needed to predict.

use std::collections::HashSet;

use demitasse_proto::NetDef;
use demitasse_runtime::{Error, Result};

use crate::{clone_net, ssa};

/// The forward operators that compute `outputs` once `inputs` are given.
///
/// The external inputs of the result are `inputs` and then the parameters. Operators that read a blob in `disabled`
/// are left out, and so are readers that write an input from something else.
pub fn extract_predictor(net: &NetDef, inputs: &[String], outputs: &[String], disabled: &[String]) -> Result<NetDef> {
    // Later operators belong to the backward pass and the optimizer, whose updates must not count as the outputs.
    let forward = net.op.iter().position(|operator| operator.is_gradient_op == Some(true)).unwrap_or(net.op.len());
    let first_read = |name: &String| net.op.iter().position(|operator| operator.input.contains(name));
    let given: Vec<_> = inputs.iter().map(|name| (name, first_read(name).unwrap_or(forward))).collect();

    let mut needed: HashSet<_> = outputs.iter().collect();
    let mut positions = Vec::new();
    for (position, operator) in net.op[..forward].iter().enumerate().rev() {
        let is_given = |name| given.iter().any(|&(input, read_at)| input == name && position < read_at);
        let is_needed = operator.output.iter().any(|name| needed.contains(name) && !is_given(name));
        if !is_needed || operator.input.iter().any(|name| disabled.contains(name)) {
            continue;
        }
        if operator.argument("is_test").is_some_and(|argument| argument.i == Some(0)) {
            return Err(Error::new("it has is_test=0, and so would go on training")
                .help("extract the predictor from a model that was built for testing")
                .in_operator(Some(position), operator));
        }
        operator.output.iter().for_each(|name| _ = needed.remove(name));
        needed.extend(&operator.input);
        positions.push(position);
    }
    let written: HashSet<_> = positions.iter().flat_map(|&position| &net.op[position].output).chain(inputs).collect();
    if let Some(name) = outputs.iter().find(|name| !written.contains(name)) {
        let known = net.op[..forward].iter().flat_map(|operator| &operator.output);
        return Err(Error::new(format!("no forward operator writes the output {name:?}")).suggest(name, known));
    }

    positions.reverse();
    let mut predictor = clone_net(net, &positions, &Default::default(), false)?;
    for operator in predictor.op.iter_mut().filter(|operator| operator.kind() == "RecurrentNetwork") {
        operator.arg.retain(|argument| argument.name() != "backward_step_net");
    }
    let mut listed = HashSet::new();
    let read = inputs.iter().map(String::as_str).chain(ssa::free_inputs(&predictor.op));
    predictor.external_input = read.filter(|&name| listed.insert(name)).map(Into::into).collect();
    predictor.external_output = outputs.to_vec();
    Ok(predictor)
}
