//! The `Python` operator, which calls a function on its blobs.

use std::sync::OnceLock;

use demitasse_ops::roles::DeclareRoles;
use demitasse_proto::Message;
use demitasse_runtime::{Arguments, Blob, Error, Gradient, Port, Registry, Result, WorkspaceCall, fork};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::error::from_exception;
use crate::tensor_view::TensorView;
use crate::workspace::Workspace;

static FACTORY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

/// Sets, once, the function that finds the function of a serialized operator.
#[pyfunction]
pub fn set_python_operator_factory(py: Python<'_>, factory: Py<PyAny>) {
    FACTORY.get_or_init(py, || factory);
}

#[derive(Arguments)]
struct PythonCall {
    /// The outputs whose gradients the gradient function gets, if not all.
    grad_output_indices: Vec<usize>,
    /// The inputs whose gradients the gradient function writes, if not all.
    grad_input_indices: Vec<usize>,
    /// Whether the function also gets the workspace.
    #[default(false)]
    pass_workspace: bool,
    /// The function is looked up at the first run. That can unpickle, and merely reading a net must not run its code.
    #[state]
    function: OnceLock<Py<PyAny>>,
}

pub fn register(operators: &Registry) {
    let declare = |name, doc| {
        operators
            .declare_as::<PythonCall>(name, doc)
            .inputs("X?...")
            .outputs("Y?...")
            .needs_trust()
            .whole_workspace_if(|op| op.pass_workspace)
            .run_in_workspace(run)
    };
    declare("Python", "Calls a Python function with its inputs and outputs.")
        .gradient(|maker| gradient(maker, "PythonGradient"));
    declare("PythonGradient", "Calls the gradient function of a `Python` operator.");
    declare("PythonDLPack", "`Python`, whose function reads and writes its blobs as DLPack capsules.")
        .gradient(|maker| gradient(maker, "PythonDLPackGradient"));
    declare("PythonDLPackGradient", "Calls the gradient function of a `PythonDLPack` operator.");
}

fn run(operator: &PythonCall, call: &WorkspaceCall<'_>) -> Result<()> {
    let views = |names: &[String], blobs: &[Blob]| -> Vec<_> {
        names.iter().zip(blobs).map(|(name, blob)| TensorView::new(name, blob)).collect()
    };
    let inputs = views(&call.definition.input, call.inputs);
    let outputs = views(&call.definition.output, call.outputs);
    let call_function = |py: Python<'_>| {
        let factory = FACTORY.get(py).ok_or_else(|| Error::new("import caffe2.python.core to run Python operators"))?;
        let function = match operator.function.get() {
            Some(function) => function,
            None => {
                let found = factory.call1(py, (call.definition.encode(),)).map_err(from_exception)?;
                operator.function.get_or_init(|| found)
            }
        };
        function.call1(py, (inputs, outputs, Workspace(call.workspace.clone()))).map(drop).map_err(from_exception)
    };
    fork::idle(|| Python::try_attach(call_function)).unwrap_or_else(|| Err(Error::new("Python is shutting down")))
}

fn gradient(gradient: &mut Gradient<'_>, kind: &str) -> Result<()> {
    let PythonCall { grad_output_indices, grad_input_indices, .. } = gradient.arguments()?;
    let or_all = |chosen: Vec<usize>, count| if chosen.is_empty() { (0..count).collect() } else { chosen }.into_iter();
    let inputs = gradient.input_count();
    let outputs = gradient.output_count();
    let forward = (0..inputs).map(Port::In).chain((0..outputs).map(Port::Out));
    let reads: Vec<_> = forward.chain(or_all(grad_output_indices, outputs).map(Port::OutGrad)).collect();
    let writes: Vec<_> = or_all(grad_input_indices, inputs).map(Port::InGrad).collect();
    gradient.add(kind, &reads, &writes).map(drop)
}
