//! Building the operators that compute a gradient.

use demitasse_proto::OperatorDef;

use crate::declaration::lacks;
use crate::{Arguments, Declaration, Error, Result, fail};

/// The blobs that hold the gradient of a blob.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Grad {
    /// No gradient reaches the blob.
    #[default]
    None,
    /// A tensor of the blob's shape.
    Dense(String),
    /// The gradients of some rows only.
    Sparse {
        /// The blob of the rows' indices, in which one may appear many times.
        indices: String,
        /// The blob of the rows' gradients.
        values: String,
    },
}

/// A blob that a gradient operator reads or writes, named by its part in the forward operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Port<'a> {
    /// An input.
    In(usize),
    /// An output.
    Out(usize),
    /// The dense gradient of an output, which must exist.
    OutGrad(usize),
    /// The dense gradient of an input, `<input>_grad`. Using this port records it as the input's gradient.
    InGrad(usize),
    /// Any other blob.
    Named(&'a str),
}

/// What an operator's one gradient operator reads and writes.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct GradientPorts {
    pub inputs: Vec<Port<'static>>,
    pub outputs: Vec<Port<'static>>,
}

impl GradientPorts {
    /// The gradient operator with these inputs and outputs.
    pub fn new(
        inputs: impl IntoIterator<Item = Port<'static>>,
        outputs: impl IntoIterator<Item = Port<'static>>,
    ) -> Self {
        Self { inputs: inputs.into_iter().collect(), outputs: outputs.into_iter().collect() }
    }
}

/// Collects the operators that compute one operator's gradient.
///
/// As in Caffe2, each gets the forward operator's device, engine and arguments.
pub struct Gradient<'a> {
    definition: &'a OperatorDef,
    output_grads: &'a [Grad],
    input_grads: Vec<Grad>,
    operators: Vec<OperatorDef>,
    copies_arguments: bool,
}

impl<'a> Gradient<'a> {
    /// The forward operator.
    pub fn definition(&self) -> &'a OperatorDef {
        self.definition
    }

    /// The forward operator's arguments.
    pub fn arguments<A: Arguments>(&self) -> Result<A> {
        A::parse(self.definition)
    }

    /// The number of forward inputs.
    pub fn input_count(&self) -> usize {
        self.definition.input.len()
    }

    /// The number of forward outputs.
    pub fn output_count(&self) -> usize {
        self.definition.output.len()
    }

    /// The gradient that reaches an output.
    pub fn output_grad(&self, output: usize) -> &'a Grad {
        self.output_grads.get(output).unwrap_or(&Grad::None)
    }

    /// Records the blobs that hold an input's gradient, whatever their names.
    pub fn set_input_grad(&mut self, input: usize, grad: Grad) {
        self.input_grads[input] = grad;
    }

    /// Keeps the forward arguments off the gradient operators.
    pub fn omit_arguments(&mut self) -> &mut Self {
        self.copies_arguments = false;
        self
    }

    /// The name of a blob.
    pub fn name(&mut self, port: Port<'_>) -> Result<String> {
        let at = |names: &'a [String], index: usize| {
            names.get(index).ok_or_else(|| Error::new(format!("its gradient needs a blob after {names:?}")))
        };
        let OperatorDef { input, output, .. } = self.definition;
        Ok(match port {
            Port::In(index) => at(input, index)?.clone(),
            Port::Out(index) => at(output, index)?.clone(),
            Port::Named(name) => name.into(),
            Port::InGrad(index) => {
                let name = format!("{}_grad", at(input, index)?);
                self.input_grads[index] = Grad::Dense(name.clone());
                name
            }
            Port::OutGrad(index) => match (self.output_grad(index), at(output, index)?) {
                (Grad::Dense(name), _) => name.clone(),
                (Grad::None, blob) => fail!("Gradient of output {blob} is not provided"),
                (Grad::Sparse { .. }, blob) => fail!("Gradient of output {blob} is sparse (expected dense)"),
            },
        })
    }

    /// Adds an operator, and returns it so that arguments can be pushed.
    pub fn add(&mut self, kind: &str, inputs: &[Port<'_>], outputs: &[Port<'_>]) -> Result<&mut OperatorDef> {
        let mut names = |ports: &[Port<'_>]| ports.iter().map(|&port| self.name(port)).collect::<Result<Vec<_>>>();
        let (inputs, outputs) = (names(inputs)?, names(outputs)?);
        let index = self.operators.len();
        self.operators.push(OperatorDef::new(kind, inputs, outputs));
        Ok(&mut self.operators[index])
    }
}

impl Declaration {
    /// The operators that compute the gradient of `definition`, and where they leave that of each input.
    pub fn differentiate(
        &self,
        definition: &OperatorDef,
        output_grads: &[Grad],
    ) -> Result<(Vec<OperatorDef>, Vec<Grad>)> {
        let input_grads = vec![Grad::None; definition.input.len()];
        let mut gradient =
            Gradient { definition, output_grads, input_grads, operators: Vec::new(), copies_arguments: true };
        let rule = self.gradient.as_ref().ok_or_else(|| lacks(self, "gradient"));
        self.verify(definition)
            .and_then(|()| rule?(&mut gradient))
            .map_err(|error| error.in_operator(None, definition))?;
        for operator in &mut gradient.operators {
            operator.name = Some(String::new());
            operator.is_gradient_op = Some(true);
            operator.device_option = operator.device_option.take().or_else(|| definition.device_option.clone());
            operator.engine.clone_from(&definition.engine);
            if !gradient.copies_arguments {
                continue;
            }
            for argument in &definition.arg {
                if operator.argument(argument.name()).is_none() {
                    operator.arg.push(argument.clone());
                }
            }
        }
        Ok((gradient.operators, gradient.input_grads))
    }
}
