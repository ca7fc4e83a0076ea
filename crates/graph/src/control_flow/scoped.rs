//! The gradient of `Do` is a `Do` that runs the backward pass on the blobs that the forward one left in the scope.

use std::collections::{BTreeMap, HashSet};

use demitasse_proto::OperatorDef;
use demitasse_runtime::{Error, Result, fail, read_argument};

use super::{BodyBackward, DenseGrads, body_of, net_of};
use crate::{Differentiate, ssa};

/// How a `Do` connects its net to the outer workspace.
pub(super) struct Links<'a> {
    pub scope: &'a String,
    /// The inputs, without the scope.
    pub inputs: &'a [String],
    /// Whether the scope keeps the values that the outer blobs had in each run.
    pub keeps_copies: bool,
    /// The name inside the net of each outer blob.
    inner_names: BTreeMap<&'a String, String>,
}

impl<'a> Links<'a> {
    pub fn of(operator: &'a OperatorDef) -> Result<Self> {
        let (Some((_, inputs)), Some((scope, outputs))) = (operator.input.split_last(), operator.output.split_last())
        else {
            fail!("a Do needs a scope as its last input and its last output");
        };
        let names: Vec<String> = read_argument(operator, "inner_blobs", Some(Vec::new()))?;
        let positions: Vec<usize> = read_argument(operator, "outer_blobs_idx", Some(Vec::new()))?;
        let outer: Vec<_> = inputs.iter().chain(outputs).collect();
        let mut inner_names = BTreeMap::new();
        for (name, position) in names.into_iter().zip(positions) {
            let Some(&blob) = outer.get(position) else {
                fail!("{name:?} stands for outer blob {position}, but there are {}", outer.len());
            };
            inner_names.insert(blob, name);
        }
        let keeps_copies = read_argument(operator, "copy_external_blobs", Some(false))?;
        Ok(Self { scope, inputs, keeps_copies, inner_names })
    }

    fn inner_name(&self, outer: &String) -> Result<&String> {
        self.inner_names.get(outer).ok_or_else(|| Error::new(format!("inner_blobs has no name for {outer:?}")))
    }
}

pub(super) fn differentiate(
    operator: &OperatorDef,
    seeds: &DenseGrads,
    rules: &dyn Differentiate,
    operators: &mut Vec<OperatorDef>,
) -> Result<DenseGrads> {
    let links = Links::of(operator)?;
    // The outer blobs that the gradient reads and writes, by their inner names.
    let mut reads = BTreeMap::new();
    let mut writes = BTreeMap::new();

    let mut inner_seeds = DenseGrads::new();
    for (output, seed) in seeds {
        let inner = links.inner_name(output)?;
        let inner_seed = format!("{inner}_given_grad");
        reads.insert(inner_seed.clone(), seed);
        inner_seeds.insert(inner.clone(), inner_seed);
    }
    let inner_inputs = links.inputs.iter().map(|input| links.inner_name(input).cloned()).collect::<Result<Vec<_>>>()?;
    let backward = BodyBackward::new(body_of(operator, "net"), &inner_seeds, &inner_inputs, rules)?;

    if !links.keeps_copies {
        let needed: HashSet<_> = ssa::free_inputs(&backward.operators).into_iter().collect();
        for (&outer, inner) in &links.inner_names {
            if needed.contains(inner.as_str()) {
                reads.insert(inner.clone(), outer);
            }
        }
    }
    let mut results = DenseGrads::new();
    for (input, inner) in links.inputs.iter().zip(&inner_inputs) {
        if let Some(gradient) = backward.gradients.get(inner) {
            let result = format!("{}/{input}_grad", links.scope);
            writes.insert(gradient.clone(), result.clone());
            results.insert(input.clone(), result);
        }
    }

    let inner_blobs: Vec<_> = reads.keys().chain(writes.keys()).cloned().collect();
    let positions: Vec<_> = (0..inner_blobs.len()).collect();
    let gradient =
        OperatorDef::new("Do", reads.into_values().chain([links.scope]), writes.values().chain([links.scope]))
            .with("net", net_of(backward.operators))
            .with("inner_blobs", inner_blobs)
            .with("outer_blobs_idx", positions);
    operators.push(gradient);
    Ok(results)
}
