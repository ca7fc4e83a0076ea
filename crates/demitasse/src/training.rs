//! Building, differentiating and running nets. Operators and their arguments have Caffe2's names.
//!
//! ```
//! use demitasse::Tensor;
//! use demitasse::training::{Gradient, Net, Workspace};
//!
//! let mut net = Net::new("square");
//! net.add("Mul", &["x", "x"], &["y"]);
//! net.add("Scale", &["y"], &["loss"]).with("scale", 0.5);
//! let gradients = net.differentiate(&["loss"])?;
//! let Gradient::Dense(slope) = &gradients["x"] else { unreachable!() };
//!
//! let workspace = Workspace::new();
//! workspace.feed("x", Tensor::vector(&[3f32, -1.0]))?;
//! workspace.bind(&net)?.run()?;
//! assert_eq!(workspace.fetch(slope)?.as_slice::<f32>()?, [3.0, -1.0]);
//! # Ok::<(), demitasse::Error>(())
//! ```

use std::collections::BTreeMap;
use std::path::Path;

use demitasse_graph::{Backward, extract_predictor, fill_operators, ssa};
use demitasse_ops::registry;
use demitasse_proto::{NetDef, OperatorDef};
use demitasse_runtime::{Grad, Result};
use demitasse_tensor::Tensor;

use crate::writing;

/// A list of operators, which name the blobs that they read and write.
#[derive(Clone, Debug)]
pub struct Net(NetDef);

/// The blobs that hold the gradient of a blob.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Gradient {
    /// A tensor of the blob's shape.
    Dense(String),
    /// Some rows only, as from `Gather` or `SparseLengthsSum`.
    Sparse {
        /// Which rows; one may appear many times.
        indices: String,
        /// Their gradients.
        values: String,
    },
}

/// The value of an operator's argument: a number, a flag, a string, or an array of numbers.
#[derive(Clone, Debug)]
pub struct Argument(demitasse_proto::Argument);

macro_rules! argument_from {
    ($([$($generics:tt)*] $type:ty => $convert:expr;)*) => {$(
        impl<$($generics)*> From<$type> for Argument {
            fn from(value: $type) -> Self {
                Self(demitasse_proto::Argument::new("", $convert(value)))
            }
        }
    )*};
}

argument_from! {
    [] bool => i64::from;
    [] i64 => i64::from;
    [] i32 => i64::from;
    [] f32 => f32::from;
    [] f64 => |value| value as f32;
    [] &str => String::from;
    [] &[i64] => Vec::from;
    [] &[f32] => Vec::from;
    [const N: usize] [i64; N] => Vec::from;
}

/// The operator that was just added to a net.
#[derive(Debug)]
pub struct Added<'a>(&'a mut OperatorDef);

impl Added<'_> {
    /// Sets an argument.
    pub fn with(&mut self, name: &str, value: impl Into<Argument>) -> &mut Self {
        self.0.arg.retain(|argument| argument.name() != name);
        self.0.arg.push(demitasse_proto::Argument { name: Some(name.into()), ..value.into().0 });
        self
    }

    /// Makes a random operator give the same values each time that its net is bound and run.
    pub fn seed(&mut self, seed: u32) -> &mut Self {
        self.0.device_option.get_or_insert_default().random_seed = Some(seed);
        self
    }
}

impl Net {
    /// A net with no operators.
    pub fn new(name: &str) -> Self {
        Self(NetDef { name: Some(name.into()), ..NetDef::default() })
    }

    /// Appends an operator. It is checked when the net is differentiated or bound.
    pub fn add(&mut self, operator: &str, inputs: &[&str], outputs: &[&str]) -> Added<'_> {
        let position = self.0.op.len();
        self.0.op.push(OperatorDef::new(operator, inputs.iter().copied(), outputs.iter().copied()));
        Added(&mut self.0.op[position])
    }

    /// Appends the backward pass for the sum of all elements of `losses`, and says where each blob's gradient lies.
    pub fn differentiate(&mut self, losses: &[&str]) -> Result<BTreeMap<String, Gradient>> {
        let gradients = Backward::of(losses.iter().copied()).append_to(&mut self.0, registry())?;
        let located = gradients.into_iter().filter_map(|(blob, gradient)| match gradient {
            Grad::None => None,
            Grad::Dense(values) => Some((blob, Gradient::Dense(values))),
            Grad::Sparse { indices, values } => Some((blob, Gradient::Sparse { indices, values })),
        });
        Ok(located.collect())
    }

    fn argument_warnings(&self) -> Vec<String> {
        // A gradient operator is given all arguments of its forward operator, whether it reads them or not.
        let written_by_hand = self.0.op.iter().filter(|operator| operator.is_gradient_op != Some(true));
        let warnings = |operator: &OperatorDef| Some(registry().find(operator.kind())?.argument_warnings(operator));
        written_by_hand.filter_map(warnings).flatten().collect()
    }

    fn warn_of_unknown_arguments(&self) {
        for warning in self.argument_warnings() {
            eprintln!("warning: in the net {:?}, {warning}", self.0.name());
        }
    }
}

/// Named blobs, which nets read and write. Threads can share one.
pub struct Workspace(demitasse_runtime::Workspace);

/// A net whose names are resolved in a workspace, ready to run many times.
pub struct BoundNet<'a>(demitasse_runtime::Net, std::marker::PhantomData<&'a Workspace>);

impl BoundNet<'_> {
    /// Runs each operator once, in order.
    pub fn run(&self) -> Result<()> {
        self.0.run()
    }
}

impl Default for Workspace {
    fn default() -> Self {
        Self::new()
    }
}

impl Workspace {
    /// A workspace with no blobs.
    pub fn new() -> Self {
        Self(demitasse_runtime::Workspace::with_compiler(registry(), demitasse_compiler::find_regions))
    }

    /// Sets a blob.
    pub fn feed(&self, name: &str, tensor: Tensor) -> Result<()> {
        self.0.feed(name, tensor)
    }

    /// The value of a blob, which later runs do not change.
    pub fn fetch(&self, name: &str) -> Result<Tensor> {
        self.0.fetch(name)
    }

    /// Checks a net and prepares it. Every blob that it reads before writing must exist already.
    ///
    /// An argument that its operator does not have is ignored, with a warning on standard error.
    pub fn bind(&self, net: &Net) -> Result<BoundNet<'_>> {
        net.warn_of_unknown_arguments();
        Ok(BoundNet(demitasse_runtime::Net::new(&self.0, net.0.clone())?, std::marker::PhantomData))
    }

    /// Writes `init_net.pb` and `predict_net.pb` into a folder, for [`load`](crate::load) or Caffe2 to read.
    ///
    /// They hold the operators of `net` that lead from `inputs` to `outputs`, as they stand, and the present values of
    /// the other blobs that those read. So pass a net built with `is_test` if it has dropout or batch normalisation.
    pub fn save(&self, folder: impl AsRef<Path>, net: &Net, inputs: &[&str], outputs: &[&str]) -> Result<()> {
        net.warn_of_unknown_arguments();
        let owned = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect::<Vec<_>>();
        let mut predictor = extract_predictor(&net.0, &owned(inputs), &owned(outputs), &[])?;
        predictor.name.clone_from(&net.0.name);
        let weights = ssa::free_inputs(&predictor.op).into_iter().filter(|name| !inputs.contains(name));
        let mut init = Net::new(&format!("{}_init", net.0.name())).0;
        for name in weights {
            init.op.extend(fill_operators(name, &self.0.blob(name)?.fetch_value()?)?);
        }

        writing::nets(&init, &predictor, folder.as_ref(), false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_argument_is_reported_once() -> Result<()> {
        let mut net = Net::new("misspelt");
        net.add("LeakyRelu", &["x"], &["y"]).with("alhpa", 0.5);
        net.add("Scale", &["y"], &["z"]).with("scale", 2.0);
        net.differentiate(&["z"])?;
        let wanted = "LeakyRelu has no argument \"alhpa\", so it is ignored\nhelp: did you mean \"alpha\"?";
        assert_eq!(net.argument_warnings(), [wanted]);
        Ok(())
    }

    #[test]
    fn weights_of_any_type_are_saved() -> Result<()> {
        let folder = std::env::temp_dir().join(format!("demitasse-saved-{}", std::process::id()));
        let mut net = Net::new("lookup");
        let workspace = Workspace::new();
        net.add("Gather", &["table", "rows"], &["found"]);
        workspace.feed("table", Tensor::vector(&[7u8, 8, 9]))?;
        workspace.save(&folder, &net, &["rows"], &["found"])?;
        let model = crate::load(&folder);
        std::fs::remove_dir_all(folder).unwrap();
        assert_eq!(model?.run([("rows", Tensor::vector(&[2, 0]))])?["found"], Tensor::vector(&[9u8, 7]));
        Ok(())
    }
}
