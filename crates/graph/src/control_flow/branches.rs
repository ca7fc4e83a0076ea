//! The gradient of `If` is an `If` on the same condition. An input that only the other branch reaches gets zeros.

use std::collections::BTreeSet;

use demitasse_proto::OperatorDef;
use demitasse_runtime::{Result, ensure, fail};

use super::{BodyBackward, DenseGrads, body_of, copy_or_zeros, net_of};
use crate::{Differentiate, ssa};

pub(super) fn differentiate(
    operator: &OperatorDef,
    seeds: &DenseGrads,
    rules: &dyn Differentiate,
    operators: &mut Vec<OperatorDef>,
) -> Result<DenseGrads> {
    let Some((condition, inputs)) = operator.input.split_first() else { fail!("it has no condition") };
    ensure!(
        !operator.output.contains(condition),
        "its gradient needs the condition {condition:?}, which a branch overwrites"
    );

    let prefix = format!("{condition}/if/");
    let backward_of = |branch| -> Result<_> {
        Ok(BodyBackward::new(body_of(operator, branch), seeds, inputs, rules)?.prefixed(&prefix))
    };
    let branches = [backward_of("then_net")?, backward_of("else_net")?];

    let reached = branches.iter().flat_map(|branch| branch.gradients.keys());
    let results: DenseGrads = reached.map(|input| (input.clone(), format!("{prefix}{input}_result"))).collect();
    let [then_net, else_net] = branches.map(|mut branch| {
        for (input, result) in &results {
            branch.operators.push(copy_or_zeros(result, branch.gradients.get(input), input));
        }
        net_of(branch.operators)
    });

    let reads: BTreeSet<_> = [&then_net, &else_net].into_iter().flat_map(|net| ssa::free_inputs(&net.op)).collect();
    let gradient = OperatorDef::new("If", [condition.as_str()].into_iter().chain(reads), results.values());
    operators.push(gradient.with("then_net", then_net).with("else_net", else_net));
    Ok(results)
}
