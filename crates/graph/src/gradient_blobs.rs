//! Keeps gradient operators from overwriting gradients that are still needed.
//!
//! Every operator would like to call the gradient of `x` `x_grad`. That goes wrong when `x` has several readers, and
//! when an operator such as `Sum` hands its output's gradient on to its inputs under the same name. So each blob is
//! counted as held while it holds a needed gradient, and a write to a held blob goes to another name.

use std::collections::HashMap;

use demitasse_proto::OperatorDef;
use demitasse_runtime::Grad;

/// The one or two blobs that a gradient consists of.
pub(crate) fn blobs_of(grad: &Grad) -> impl Iterator<Item = &String> {
    let (first, second) = match grad {
        Grad::None => (None, None),
        Grad::Dense(values) => (Some(values), None),
        Grad::Sparse { indices, values } => (Some(indices), Some(values)),
    };
    first.into_iter().chain(second)
}

fn blobs_of_mut(grad: &mut Grad) -> Vec<&mut String> {
    match grad {
        Grad::None => vec![],
        Grad::Dense(values) => vec![values],
        Grad::Sparse { indices, values } => vec![indices, values],
    }
}

#[derive(Default)]
pub(crate) struct GradientBlobs {
    holds: HashMap<String, usize>,
    /// For a wanted name, the number from which to look for a free stand-in. It keeps a wide fan-out linear.
    next_split: HashMap<String, usize>,
}

impl GradientBlobs {
    pub fn hold(&mut self, name: &str) {
        *self.holds.entry(name.into()).or_default() += 1;
    }

    pub fn release(&mut self, name: &str) {
        if let Some(count) = self.holds.get_mut(name) {
            *count -= 1;
            if *count == 0 {
                self.holds.remove(name);
                self.next_split.remove(name);
            }
        }
    }

    /// Holds and returns `wanted` if that is free, and otherwise a stand-in.
    pub fn claim(&mut self, wanted: &str) -> String {
        let mut name = wanted.to_owned();
        while self.holds.contains_key(&name) {
            let split = self.next_split.entry(wanted.into()).or_default();
            name = format!("_{wanted}_autosplit_{split}");
            *split += 1;
        }
        self.hold(&name);
        name
    }

    /// Moves the writes of one operator's gradient to free blobs, updates `grads` to match, and holds those.
    ///
    /// Says for each input whether `operators` write its gradient, as opposed to passing an existing blob on.
    pub fn place(&mut self, operators: &mut [OperatorDef], grads: &mut [Grad]) -> Vec<bool> {
        // For each name, the separate values that are written under it. `Mul(x, x)` writes two under `x_grad`.
        let mut values: HashMap<String, Vec<String>> = HashMap::new();
        for operator in operators {
            let mut updatable = Vec::new();
            for name in &mut operator.input {
                if let Some(latest) = values.get(name).and_then(|written| written.last()) {
                    updatable.push(std::mem::replace(name, latest.clone()));
                }
            }
            for name in &mut operator.output {
                let written = values.entry(name.clone()).or_default();
                if updatable.extract_if(.., |read| read == name).count() == 0 {
                    written.push(self.claim(name));
                }
                name.clone_from(&written[written.len() - 1]);
            }
        }
        let claimed: Vec<_> = values.values().flatten().cloned().collect();

        // Inputs that share a name take its values in order, or share the value if there is only one.
        let mut are_written = vec![false; grads.len()];
        for (grad, is_written) in grads.iter_mut().zip(&mut are_written).rev() {
            for name in blobs_of_mut(grad) {
                if let Some(written) = values.get_mut(name) {
                    name.clone_from(&written[written.len() - 1]);
                    written.truncate((written.len() - 1).max(1));
                    *is_written = true;
                }
                self.hold(name);
            }
        }
        claimed.iter().for_each(|name| self.release(name));
        are_written
    }
}
