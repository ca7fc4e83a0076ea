//! Running one operator on variables.

use std::sync::Arc;

use demitasse_ops::registry;
use demitasse_runtime::{Error, Grad, InputLocation, Operator, OperatorDef, Result, Value, Workspace, ensure};
use demitasse_tensor::{Tensor, device, sharing};
use smallvec::SmallVec;

use crate::tape::{Edge, Saved, TapeNode};
use crate::{Variable, aliasing};

/// An operator with its arguments parsed.
#[derive(Clone)]
pub(crate) struct Function(pub Arc<Operator>);

/// Returns the [`Function`] of a fixed definition, which is parsed only on the first use.
macro_rules! cached {
    ($definition:expr) => {{
        static FUNCTION: std::sync::LazyLock<$crate::function::Function> = std::sync::LazyLock::new(|| {
            $crate::function::Function::new($definition).expect("the operator is built in, and its use is fixed")
        });
        &*FUNCTION
    }};
}
pub(crate) use cached;

fn numbered(prefix: &str, count: usize) -> Vec<String> {
    (0..count).map(|index| format!("{prefix} {index}")).collect()
}

/// The definition of an operator with this many inputs and one output.
pub(crate) fn define(kind: &str, inputs: usize) -> OperatorDef {
    OperatorDef::new(kind, numbered("input", inputs), numbered("output", 1))
}

/// Fails unless the inputs are on one device. As in PyTorch, a scalar on the CPU goes with any device.
fn require_one_device<'a>(inputs: impl Iterator<Item = &'a Variable>) -> Result<()> {
    let mut devices = inputs.filter(|input| input.device().is_gpu() || input.values().rank() > 0).map(Variable::device);
    let Some(first) = devices.next() else { return Ok(()) };
    let Some(other) = devices.find(|&other| other != first) else { return Ok(()) };
    Err(Error::new(format!("the tensors lie on {first} and on {other}")).help("move one with to()"))
}

impl Function {
    pub fn new(definition: OperatorDef) -> Result<Self> {
        Ok(Self(Arc::new(Operator::new(registry(), definition, None)?)))
    }

    /// Runs the operator and returns its only output. Nothing goes on the tape.
    #[inline]
    pub fn compute<const N: usize>(&self, inputs: [Tensor; N]) -> Result<Tensor> {
        let inputs = inputs.map(Value::from);
        let mut output = Value::Empty;
        self.0.run(&inputs.each_ref().map(InputLocation::Value), &mut [&mut output])?;
        match output {
            Value::Tensor(tensor) => Ok(tensor),
            other => other.tensor("output 0").cloned(),
        }
    }

    /// Runs the operator and returns its only output. The run goes on the tape if a gradient is to flow through it.
    #[inline]
    pub fn apply<const N: usize>(&self, inputs: [&Variable; N]) -> Result<Variable> {
        if device::is_used() {
            require_one_device(inputs.iter().copied())?;
        }
        let output = self.compute(inputs.map(Variable::values))?;
        let mut edges = SmallVec::<[Option<Edge>; 2]>::new();
        if output.dtype().is_float() {
            for input in inputs {
                edges.push(input.edge()?);
            }
        }
        if edges.iter().all(Option::is_none) {
            return Variable::new(output);
        }
        let output = aliasing::adopt(output)?;
        let values = inputs.iter().map(|input| input.values()).chain([output.clone()]);
        let saved = values.map(|tensor| Saved::new(tensor.into())).collect::<Result<_>>()?;
        Variable::computed(output, Some(TapeNode::new(self, edges.into_vec(), saved).output(0)))
    }

    /// Runs any operator, even one that needs a workspace.
    pub fn evaluate(&self, inputs: &[Value]) -> Result<Vec<Value>> {
        let definition = self.0.definition();
        if self.0.declaration().needs_workspace() {
            let workspace = Workspace::new(registry());
            for (name, value) in definition.input.iter().zip(inputs) {
                workspace.create_blob(name).set(value.clone());
            }
            workspace.run_operator_once(definition.clone())?;
            return definition.output.iter().map(|name| Ok(workspace.blob(name)?.read().clone())).collect();
        }
        let mut outputs = vec![Value::Empty; definition.output.len()];
        self.0.run(
            &inputs.iter().map(InputLocation::Value).collect::<Vec<_>>(),
            &mut outputs.iter_mut().collect::<Vec<_>>(),
        )?;
        for output in &mut outputs {
            if let Value::Tensor(tensor) = output {
                *tensor = sharing::snapshot(tensor)?;
            }
        }
        Ok(outputs)
    }
}

/// An input or an output of [`call`].
#[derive(Clone)]
pub enum Argument {
    /// A tensor.
    Variable(Variable),
    /// Anything else that a blob can hold, such as a counter.
    Other(Value),
}

/// Runs the operator that `definition` gives the type and arguments of. By default it has the fewest outputs allowed.
pub fn call(mut definition: OperatorDef, inputs: &[Argument], output_count: Option<usize>) -> Result<Vec<Argument>> {
    const MAX_OUTPUTS: usize = 1 << 20;
    let mut values = Vec::new();
    let mut edges = Vec::new();
    for input in inputs {
        let (value, edge) = match input {
            Argument::Variable(variable) => (variable.values().into(), variable.edge()?),
            Argument::Other(value) => (value.clone(), None),
        };
        values.push(value);
        edges.push(edge);
    }
    let declaration = registry().get(definition.kind())?;
    let placed = inputs.iter().enumerate().filter(|(position, _)| !declaration.host_inputs.contains(position));
    require_one_device(
        placed.filter_map(|(_, input)| if let Argument::Variable(input) = input { Some(input) } else { None }),
    )?;
    let wanted = output_count.unwrap_or(declaration.outputs.least.max(1).min(declaration.outputs.most));
    ensure!(wanted <= MAX_OUTPUTS, "{wanted} outputs are asked for, but at most {MAX_OUTPUTS} can be");
    definition.input = numbered("input", inputs.len());
    definition.output = numbered("output", wanted);
    let records = edges.iter().any(Option::is_some);
    if records && declaration.outputs.most != usize::MAX {
        // A gradient can need an optional output, such as the mask of `Dropout`.
        let with = |count| OperatorDef { output: numbered("output", count), ..definition.clone() };
        let gradient = [Grad::Dense("gradient".into())];
        let mut candidates = (wanted..=declaration.outputs.most).map(with);
        definition =
            candidates.find(|fuller| declaration.differentiate(fuller, &gradient).is_ok()).unwrap_or(definition);
    }

    let function = Function::new(definition)?;
    let adopt = |value| match value {
        Value::Tensor(tensor) => Ok(aliasing::adopt(tensor)?.into()),
        other => Ok::<_, Error>(other),
    };
    let outputs = function.evaluate(&values)?.into_iter().map(adopt).collect::<Result<Vec<_>>>()?;
    let mut node = None;
    if records {
        let saved = values.into_iter().chain(outputs.clone()).map(Saved::new).collect::<Result<_>>()?;
        node = Some(TapeNode::new(&function, edges, saved));
    }
    let result = |(position, value)| match value {
        Value::Tensor(tensor) => {
            let origin = match &node {
                Some(node) if tensor.dtype().is_float() => Some(node.output(position)),
                _ => None,
            };
            Variable::computed(tensor, origin).map(Argument::Variable)
        }
        other => Ok(Argument::Other(other)),
    };
    outputs.into_iter().take(wanted).enumerate().map(result).collect()
}
