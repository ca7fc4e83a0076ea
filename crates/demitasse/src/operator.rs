//! Operators of your own, for [nets that you build](crate::training) and for models that you load.
//!
//! ```
//! use demitasse::operator::{Arguments, Operator, register};
//! use demitasse::training::{Net, Workspace};
//! use demitasse::{Result, Tensor};
//!
//! struct Times(f32);
//!
//! impl Operator for Times {
//!     fn new(arguments: &Arguments) -> Result<Self> {
//!         Ok(Self(arguments.number("factor")?.unwrap_or(1.0)))
//!     }
//!
//!     fn run(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
//!         let values: Vec<_> = inputs[0].as_slice::<f32>()?.iter().map(|value| self.0 * value).collect();
//!         Ok(vec![Tensor::from_slice(inputs[0].shape(), &values)?])
//!     }
//!
//!     fn gradient(&self, _: &[&Tensor], output_gradients: &[&Tensor]) -> Result<Vec<Tensor>> {
//!         self.run(output_gradients)
//!     }
//! }
//!
//! register::<Times>("Times")?;
//! let mut net = Net::new("example");
//! net.add("Times", &["x"], &["y"]).with("factor", 3.0);
//! net.differentiate(&["y"])?;
//!
//! let workspace = Workspace::new();
//! workspace.feed("x", Tensor::vector(&[2f32]))?;
//! workspace.bind(&net)?.run()?;
//! assert_eq!(workspace.fetch("y")?.as_slice::<f32>()?, [6.0]);
//! assert_eq!(workspace.fetch("x_grad")?.as_slice::<f32>()?, [3.0]);
//! # Ok::<(), demitasse::Error>(())
//! ```

use demitasse_ops::registry;
use demitasse_runtime::{ArgumentInfo, Call, Error, FromArgument, OperatorDef, Port, Result, ensure, read_argument};
use demitasse_tensor::{Tensor, sharing};

/// A type of operator. One value is made for each place where a net uses it.
pub trait Operator: Sized + Send + Sync + 'static {
    /// Reads the arguments, once, when the net is bound or loaded.
    fn new(arguments: &Arguments) -> Result<Self>;

    /// Gives one tensor for each output. The inputs are contiguous.
    fn run(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>>;

    /// Gives the gradient of each input, from that of each output. By default this is an error.
    fn gradient(&self, inputs: &[&Tensor], output_gradients: &[&Tensor]) -> Result<Vec<Tensor>> {
        let _ = (inputs, output_gradients);
        Err(Error::unsupported(format!("{} has no gradient", std::any::type_name::<Self>())))
    }
}

/// The arguments that a net gives an operator. Each reads as `None` if it is absent, and fails if it is mistyped.
#[derive(Debug)]
pub struct Arguments(OperatorDef);

impl Arguments {
    fn read<T: FromArgument>(&self, name: &str) -> Result<Option<T>> {
        read_argument(&self.0, name, Some(None))
    }

    /// A number.
    pub fn number(&self, name: &str) -> Result<Option<f32>> {
        self.read(name)
    }

    /// An integer, or a flag as 0 or 1.
    pub fn integer(&self, name: &str) -> Result<Option<i64>> {
        self.read(name)
    }

    /// A list of integers.
    pub fn integers(&self, name: &str) -> Result<Option<Vec<i64>>> {
        self.read(name)
    }

    /// A string.
    pub fn text(&self, name: &str) -> Result<Option<String>> {
        self.read(name)
    }
}

struct Parsed<O>(O);

impl<O: Operator> demitasse_runtime::Arguments for Parsed<O> {
    const NAME: &'static str = "";

    fn parse(definition: &OperatorDef) -> Result<Self> {
        O::new(&Arguments(definition.clone())).map(Self)
    }

    fn describe(_: &mut Vec<ArgumentInfo>) {}
}

fn run(call: &Call<'_>, kernel: impl FnOnce(&[&Tensor]) -> Result<Vec<Tensor>>) -> Result<()> {
    // The kernel may keep an input or write a clone of it, so it must not get an alias.
    let snapshots = (0..call.input_count()).map(|input| Ok(sharing::snapshot(call.tensor(input)?)?));
    let inputs = snapshots.collect::<Result<Vec<_>>>()?;
    let results = kernel(&inputs.iter().collect::<Vec<_>>())?;
    ensure!(
        results.len() == call.output_count(),
        "it gave {} tensors for {} outputs",
        results.len(),
        call.output_count()
    );
    for (output, result) in results.iter().enumerate() {
        call.output_value(output)?.make_tensor().copy_from(result)?;
    }
    Ok(())
}

/// Makes an operator known to this process under `name`, and its gradient under `name` followed by `Gradient`.
///
/// It fails if either name is taken.
pub fn register<O: Operator>(name: &str) -> Result<()> {
    let backward = format!("{name}Gradient");
    for name in [name, &backward] {
        ensure!(registry().find(name).is_none(), "there is already an operator {name:?}");
    }
    // Nothing is known of its effects, so it is never folded or dropped.
    let declare = |name: &str| {
        let declaration = registry().declare_as::<Parsed<O>>(name, "An operator that the program has registered.");
        declaration.inputs("inputs?...").outputs("outputs?...").any_arguments().impure()
    };
    declare(&backward).run(|operator, call| {
        run(call, |tensors| match tensors.split_at_checked(call.output_count()) {
            Some((inputs, output_gradients)) => operator.0.gradient(inputs, output_gradients),
            None => Err(Error::new("it has more outputs than inputs")),
        })
    });
    declare(name).run(|operator, call| run(call, |inputs| operator.0.run(inputs))).gradient(move |gradient| {
        let inputs = 0..gradient.input_count();
        let outputs = 0..gradient.output_count();
        let read: Vec<_> = inputs.clone().map(Port::In).chain(outputs.map(Port::OutGrad)).collect();
        gradient.add(&backward, &read, &inputs.map(Port::InGrad).collect::<Vec<_>>()).map(drop)
    });
    Ok(())
}
