//! `OpSchema`: an operator's declaration, as Caffe2 showed it to Python.

use demitasse_runtime::{ArgumentInfo, Ports};
use pyo3::prelude::*;

/// Caffe2's number for "any number".
const UNLIMITED: usize = i32::MAX as usize;

/// An operator's inputs, outputs and arguments.
#[pyclass(frozen, get_all, module = "demitasse._native")]
pub struct OpSchema {
    doc: &'static str,
    min_input: usize,
    max_input: usize,
    min_output: usize,
    max_output: usize,
    input_desc: Vec<(&'static str, &'static str)>,
    output_desc: Vec<(&'static str, &'static str)>,
    args: Vec<OpSchemaArgument>,
    private: bool,
}

/// One argument of an operator.
#[pyclass(frozen, get_all, module = "demitasse._native")]
#[derive(Clone)]
pub struct OpSchemaArgument {
    name: &'static str,
    description: String,
    required: bool,
}

impl From<ArgumentInfo> for OpSchemaArgument {
    fn from(ArgumentInfo { name, kind, default, required, .. }: ArgumentInfo) -> Self {
        let description = default.map_or_else(|| kind.into(), |default| format!("{kind}, by default {default}"));
        Self { name, description, required }
    }
}

fn describe(ports: Ports) -> Vec<(&'static str, &'static str)> {
    let remark = |port: &str| match (port.contains('?'), port.contains("...")) {
        (true, true) => "any number",
        (false, true) => "one or more",
        (true, false) => "optional",
        (false, false) => "required",
    };
    let listed = ports.text.split(',').filter(|port| !port.is_empty());
    listed.map(|port| (port.trim_matches([' ', '?', '.']), remark(port))).collect()
}

#[pymethods]
impl OpSchema {
    #[classattr]
    fn inf() -> usize {
        UNLIMITED
    }

    #[staticmethod]
    fn get(op_type: &str) -> Option<Self> {
        let declaration = crate::registry().find(op_type)?;
        let inputs = declaration.inputs;
        let outputs = declaration.outputs;
        Some(Self {
            doc: declaration.doc,
            min_input: inputs.least,
            max_input: inputs.most.min(UNLIMITED),
            min_output: outputs.least,
            max_output: outputs.most.min(UNLIMITED),
            input_desc: describe(inputs),
            output_desc: describe(outputs),
            args: declaration.arguments().into_iter().map(Into::into).collect(),
            private: false,
        })
    }

    fn num_inputs_allowed(&self, count: usize) -> bool {
        (self.min_input..=self.max_input).contains(&count)
    }

    fn num_outputs_allowed(&self, count: usize) -> bool {
        (self.min_output..=self.max_output).contains(&count)
    }

    fn num_inputs_outputs_allowed(&self, inputs: usize, outputs: usize) -> bool {
        self.num_inputs_allowed(inputs) && self.num_outputs_allowed(outputs)
    }

    /// The number of outputs, or -1 if there is a choice.
    #[pyo3(name = "CalculateOutput")]
    fn output_count(&self, _inputs: usize) -> isize {
        if self.min_output == self.max_output { self.min_output as isize } else { -1 }
    }
}
