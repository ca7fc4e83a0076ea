//! A few operators that are not yet part of any graph.

use demitasse_proto::OperatorDef;
use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Fact, Operator, Result, Value};

/// Where a value of a [`Fragment`] comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// The fragment's input at this position.
    Input(usize),
    /// Its fact holds it.
    Constant,
    /// A part writes it.
    Part,
}

/// One operator of a [`Fragment`], with the positions of the values that it reads and writes.
#[allow(missing_docs)]
pub struct Part {
    pub definition: OperatorDef,
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
}

/// Operators that compute some outputs from some inputs.
pub struct Fragment {
    /// Each value's origin, and what is known of it.
    pub values: Vec<(Origin, Fact)>,
    /// The operators in order. The outputs may not need them all.
    pub parts: Vec<Part>,
    /// The value of each output. `None` is an output that the fragment does not compute.
    pub outputs: Vec<Option<usize>>,
    /// The constant inputs whose values went into arguments, shapes or other constants.
    pub inlined_inputs: Vec<usize>,
}

impl Part {
    fn operator(&self) -> Result<Operator> {
        Operator::new(crate::registry(), self.definition.clone(), None)
    }
}

impl Fragment {
    /// Runs the parts.
    pub(crate) fn evaluate(&self, inputs: &[Value]) -> Result<Vec<Value>> {
        let initial = |(origin, fact): &(Origin, Fact)| match origin {
            Origin::Input(input) => inputs[*input].clone(),
            _ => fact.to_value().unwrap_or_default(),
        };
        let mut values: Vec<_> = self.values.iter().map(initial).collect();
        for part in &self.parts {
            let results = part.operator()?.evaluate(part.inputs.iter().map(|&input| values[input].clone()))?;
            for (&output, result) in part.outputs.iter().zip(results) {
                values[output] = result;
            }
        }
        Ok(self.outputs.iter().map(|output| output.map(|value| values[value].clone()).unwrap_or_default()).collect())
    }

    /// Adds the ONNX forms of the parts to `form`, whose inputs are the fragment's, and returns the outputs.
    pub(crate) fn lower<'f, 'a>(&self, form: &'f Form<'a>) -> Result<Vec<Wire<'f, 'a>>> {
        let initial = |(origin, fact): &(Origin, Fact)| match (origin, &fact.value) {
            (Origin::Input(input), _) => form.input(*input),
            (_, Some(value)) => form.constant(value.clone()),
            (_, None) => form.absent(),
        };
        let mut wires: Vec<_> = self.values.iter().map(initial).collect();
        let facts = |values: &[usize]| values.iter().map(|&value| &self.values[value].1).collect::<Vec<_>>();
        for part in &self.parts {
            let output_facts = facts(&part.outputs);
            if output_facts.iter().all(|fact| fact.value.is_some()) {
                continue;
            }
            let inputs: Vec<_> = part.inputs.iter().map(|&input| wires[input]).collect();
            let results = form.lower_part(&part.operator()?, &inputs, &facts(&part.inputs), &output_facts)?;
            for (&output, result) in part.outputs.iter().zip(results) {
                if self.values[output].1.value.is_none() {
                    wires[output] = result;
                }
            }
        }
        Ok(self.outputs.iter().map(|value| value.map_or(form.absent(), |value| wires[value])).collect())
    }
}
