//! The gradient of `While` is a `While` that takes the passes back out of the body's scope, from the last to the first.
//!
//! Each blob that a gradient reaches has a total. For a blob that the body writes, the total is handed from one pass to
//! the pass before. For one that it only reads, the total is the sum over all passes.

use demitasse_proto::OperatorDef;
use demitasse_runtime::{Error, Result};

use super::scoped::Links;
use super::{BodyBackward, DenseGrads, body_of, copy_or_zeros, net_of};
use crate::{Differentiate, ssa};

pub(super) fn differentiate(
    operator: &OperatorDef,
    seeds: &DenseGrads,
    rules: &dyn Differentiate,
    operators: &mut Vec<OperatorDef>,
) -> Result<DenseGrads> {
    let (body, links) = scoped_body(operator)?;
    let prefix = format!("{}/while/", links.scope);
    let with_total = |blob: &String| (blob.clone(), format!("{prefix}{blob}_total"));
    let is_carried = |blob: &String| body.output.contains(blob);

    // A gradient that reaches a carried blob seeds the pass before, and may reach further blobs from there.
    let mut totals: DenseGrads = seeds.keys().map(with_total).collect();
    let mut backward = loop {
        let mut carried = totals.clone();
        carried.retain(|blob, _| is_carried(blob));
        let backward = BodyBackward::new(std::slice::from_ref(body), &carried, links.inputs, rules)?;
        if backward.gradients.keys().all(|blob| totals.contains_key(blob)) {
            break backward.prefixed(&prefix);
        }
        totals.extend(backward.gradients.keys().map(with_total));
    };

    let mut written_by_condition = body_of(operator, "cond_net").iter().flat_map(|operator| &operator.output);
    if let Some(lost) = written_by_condition.find(|blob| totals.contains_key(*blob)) {
        return Err(Error::new(format!("a gradient reaches {lost:?}, which the condition of a While writes"))
            .help("move that to the body"));
    }

    for (blob, total) in &totals {
        operators.push(copy_or_zeros(total, seeds.get(blob), blob));
        let of_this_pass = backward.gradients.get(blob);
        if is_carried(blob) {
            backward.operators.push(copy_or_zeros(total, of_this_pass, total));
        } else if let Some(gradient) = of_this_pass {
            backward.operators.push(OperatorDef::new("Sum", [total, gradient], [total]));
        }
    }

    let has_passes = format!("{prefix}has_passes");
    let check = OperatorDef::new("HasScope", [links.scope], [&has_passes]);
    let inputs = [has_passes.as_str()].into_iter().chain(ssa::free_inputs(&backward.operators));
    let gradient = OperatorDef::new("While", inputs, totals.values())
        .with("cond_net", net_of(vec![check.clone()]))
        .with("loop_net", net_of(backward.operators));
    operators.extend([check, gradient]);
    Ok(totals)
}

/// The `Do` that is the loop's whole body. Only such a body leaves each pass's values behind.
fn scoped_body(operator: &OperatorDef) -> Result<(&OperatorDef, Links<'_>)> {
    if let [body] = body_of(operator, "loop_net")
        && body.kind() == "Do"
    {
        let links = Links::of(body)?;
        if links.keeps_copies {
            return Ok((body, links));
        }
    }
    Err(Error::unsupported("a While has a gradient only if its body is one Do with copy_external_blobs")
        .help("build it with brew.loop"))
}
