//! The backward pass of a net that an operator holds.

use std::collections::HashSet;

use demitasse_proto::OperatorDef;
use demitasse_runtime::{Grad, Result};

use super::{DenseGrads, net_of};
use crate::{Backward, Differentiate, Renames, rename_blobs, ssa};

/// The backward pass of a branch, a loop's body or a step net.
pub struct BodyBackward {
    /// In the order in which they run.
    pub operators: Vec<OperatorDef>,
    /// The gradient of the value that each input has before the body runs. Inputs that none reaches are left out.
    ///
    /// Each gradient lies in a blob of its own, which is no seed.
    pub gradients: DenseGrads,
}

impl BodyBackward {
    /// Differentiates `body` with respect to `inputs`. `seeds` are the gradients of its results.
    pub fn new(body: &[OperatorDef], seeds: &DenseGrads, inputs: &[String], rules: &dyn Differentiate) -> Result<Self> {
        let mut seen = HashSet::new();
        let inputs: Vec<_> = inputs.iter().filter(|input| seen.insert(*input)).collect();

        // The body may overwrite an input, so its first value gets a name. `Alias` hands a gradient on as it is.
        let on_entry = |input: &str| format!("{input} (on entry)");
        let mut forward: Vec<_> =
            inputs.iter().map(|&input| OperatorDef::new("Alias", [on_entry(input)], [input])).collect();
        // The gradient of `Copy` reads its input for the device alone, which would keep a loop from overwriting it.
        forward.extend(body.iter().map(|operator| match operator.kind() {
            "Copy" => OperatorDef::new("Alias", &operator.input, &operator.output),
            _ => operator.clone(),
        }));
        let dense_seeds = seeds.iter().map(|(blob, seed)| (blob.clone(), Grad::Dense(seed.clone())));
        let mut pass = Backward { seeds: dense_seeds.collect(), seed_device: None }.build(&forward, rules)?;

        let mut gradients = DenseGrads::new();
        let mut taken: HashSet<_> = seeds.values().cloned().collect();
        for input in inputs {
            let own = format!("{input}_own_grad");
            let gradient = match pass.gradients.remove(&on_entry(input)).unwrap_or_default() {
                Grad::None => continue,
                Grad::Dense(blob) if !taken.contains(&blob) => blob,
                Grad::Dense(shared) => {
                    pass.operators.push(OperatorDef::new("Copy", [shared], [&own]));
                    own
                }
                Grad::Sparse { indices, values } => {
                    pass.operators.push(OperatorDef::new("SparseToDense", [&indices, &values, input], [&own]));
                    own
                }
            };
            taken.insert(gradient.clone());
            gradients.insert(input.clone(), gradient);
        }
        Ok(Self { operators: pass.operators, gradients })
    }

    /// Puts a prefix before the blobs that the pass makes, so that in the outer workspace it overwrites no gradient.
    pub(super) fn prefixed(mut self, prefix: &str) -> Self {
        let outer: HashSet<_> = ssa::free_inputs(&self.operators).into_iter().collect();
        let written = self.operators.iter().flat_map(|operator| &operator.output);
        let made = written.filter(|blob| !outer.contains(blob.as_str()));
        let renames: Renames = made.map(|blob| (blob.clone(), format!("{prefix}{blob}"))).collect();
        for gradient in self.gradients.values_mut() {
            if let Some(renamed) = renames.get(gradient) {
                gradient.clone_from(renamed);
            }
        }
        let mut net = net_of(self.operators);
        rename_blobs(&mut net, &renames);
        Self { operators: net.op, gradients: self.gradients }
    }
}
