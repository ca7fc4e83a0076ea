//! Compiles lowered operators into Python functions, and calls them.

use std::collections::HashMap;
use std::fmt::Write;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use demitasse_onnx::{Lowered, Terminal};
use demitasse_runtime::device::{Compilation, Engine, Failure, Outcome};
use demitasse_runtime::onnx::{Attribute, Graph, Node, WireId};
use demitasse_runtime::{Error, Fact, Registry, Result};
use demitasse_tensor::device::MAX_SHORT_LIST;
use demitasse_tensor::{DType, Device, Tensor as Values};
use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use super::{Torch, adapter, adopt_result, dtype_named, torch_tensor};
use crate::error::{OrRaise, from_exception};
use crate::lowered;
use crate::torch::with_python;

/// Nodes for which CUDA has only kernels of floats.
const FLOATS_ONLY: &str = "AveragePool Conv ConvTranspose Det Einsum Gemm GlobalAveragePool Linear LpPool MatMul MaxPool \
                           ReduceL1 ReduceL2 ReduceLogSumExp ReduceMean";

/// Nodes that PyTorch refuses for bools, which the kernels take for numbers.
const NOT_FOR_BOOLS: &str = "CumSum Div Pow Sub TopK";

/// The nodes that PyTorch has for unsigned integers of more than 8 bits, which it only stores, converts and views.
const FOR_ANY_TYPE: &str = "Cast Expand Flatten Identity Reshape Shape Size Split Squeeze Transpose Unsqueeze";

/// The most functions that are kept for graphs that may come again.
const MAX_CODES: usize = 4096;

/// For each graph, the `demitasse._cuda.function.Code` or the wire that could not be written.
///
/// Inputs of a new shape mostly lower to the same nodes, and writing Python takes far longer than lowering.
static CODES: LazyLock<Mutex<HashMap<String, Arc<Py<PyAny>>>>> = LazyLock::new(Mutex::default);

/// Text that differs for graphs that differ, or `None` if the graph holds more than a few numbers.
fn fingerprint(gpu: u16, lowered: &Lowered, on_host: &[bool]) -> Option<String> {
    let wires = |terminals: &[Terminal]| terminals.iter().map(|terminal| terminal.wire).collect::<Vec<_>>();
    let mut text = format!("{gpu} {:?} {on_host:?} {:?}", wires(&lowered.inputs), wires(&lowered.outputs));
    let add_tensor = |text: &mut String, values: &Values| {
        let bytes = values.as_bytes().ok().filter(|_| values.len() <= MAX_SHORT_LIST)?;
        write!(text, "{values}{bytes:?}").ok()
    };
    for (wire, values) in &lowered.constants {
        write!(text, " {wire}").ok()?;
        add_tensor(&mut text, values)?;
    }
    for Node { kind, inputs, outputs, attributes } in &lowered.nodes {
        write!(text, " {kind}{inputs:?}{outputs:?}").ok()?;
        for (name, attribute) in attributes {
            text.push_str(name);
            match attribute {
                Attribute::Tensor(values) => add_tensor(&mut text, values)?,
                Attribute::Int(_)
                | Attribute::Float(_)
                | Attribute::Text(_)
                | Attribute::Ints(_)
                | Attribute::Floats(_) => {
                    write!(text, "{attribute:?}").ok()?;
                }
                _ => return None,
            }
        }
    }
    Some(text)
}

fn code(gpu: u16, lowered: &Lowered, on_host: &[bool]) -> Result<Arc<Py<PyAny>>> {
    let codes = || CODES.lock().unwrap_or_else(PoisonError::into_inner);
    let key = fingerprint(gpu, lowered, on_host);
    if let Some(known) = key.as_ref().and_then(|key| codes().get(key).cloned()) {
        return Ok(known);
    }
    let write = |py: Python<'_>| {
        let code = adapter(py)?.call_method1("compiled", (gpu, lowered::fields(py, lowered)?, on_host))?;
        Ok(Arc::new(code.unbind()))
    };
    let code = with_python(write)?;
    if let Some(key) = key {
        let mut codes = codes();
        if codes.len() == MAX_CODES {
            codes.clear();
        }
        codes.insert(key, code.clone());
    }
    Ok(code)
}

fn call(function: &Bound<'_, PyAny>, gpu: u16, inputs: &[Values]) -> PyResult<Vec<Outcome>> {
    let py = function.py();
    let argument = |input: &Values| match input.device() {
        Device::Cuda(_) => torch_tensor(py, input),
        Device::Cpu => torch_tensor(py, &input.deep_copy().or_raise()?),
    };
    let outcome = |result: PyResult<Bound<'_, PyAny>>| {
        let result = result?;
        if result.is_exact_instance_of::<pyo3::types::PyInt>() {
            return Ok(Outcome::Input(result.extract()?));
        }
        let (tensor, address, dtype, shape): (Bound<'_, PyAny>, usize, PyBackedStr, Vec<usize>) = result.extract()?;
        adopt_result(tensor, gpu, address, dtype_named(&dtype)?, &shape).map(Outcome::New)
    };
    let arguments = inputs.iter().map(argument).collect::<PyResult<Vec<_>>>()?;
    function.call1((arguments,))?.try_iter()?.map(outcome).collect()
}

/// An exception of PyTorch's becomes an error of the operator. Any other, such as Ctrl-C, is raised again as it was.
fn failure(function: &Bound<'_, PyAny>, exception: PyErr) -> Failure {
    let py = function.py();
    if !exception.is_instance_of::<PyException>(py) {
        return Failure { wire: None, error: from_exception(exception) };
    }
    let exception = exception.into_value(py).into_bound(py);
    let wire = function.call_method1(intern!(py, "failed_wire"), (&exception,)).and_then(|wire| wire.extract());
    Failure { wire: wire.unwrap_or_default(), error: Error::new(format!("PyTorch says: {exception}")) }
}

impl Engine for Torch {
    fn registry(&self) -> &Registry {
        crate::registry()
    }

    fn require(&self, gpu: u16) -> Result<()> {
        with_python(|py| py.import("demitasse._gpus")?.call_method1("require", (gpu,)).map(drop))
    }

    fn supports(&self, nodes: &[Node], dtypes: &[DType]) -> bool {
        let is_among = |node: &Node, kinds: &str| kinds.split(' ').any(|kind| kind == node.kind);
        if dtypes.iter().any(|dtype| matches!(dtype, DType::U16 | DType::U32 | DType::U64)) {
            return nodes.iter().all(|node| is_among(node, FOR_ANY_TYPE));
        }
        if dtypes.first() == Some(&DType::Bool) && nodes.iter().any(|node| is_among(node, NOT_FOR_BOOLS)) {
            return false;
        }
        if dtypes.iter().any(|dtype| dtype.is_narrow_float()) && nodes.iter().any(|node| node.kind == "Det") {
            return false;
        }
        let makes_floats = |node: &Node| node.kind == "Cast" && node.attributes[0].1 == DType::F64.into();
        let has_floats = dtypes.iter().any(|dtype| dtype.is_float()) || nodes.iter().any(makes_floats);
        has_floats || !nodes.iter().any(|node| is_among(node, FLOATS_ONLY))
    }

    fn compile(&self, gpu: u16, graph: Graph, inputs: &[(WireId, bool)], outputs: &[WireId]) -> Result<Compilation> {
        let terminal = |&wire: &WireId| Terminal { name: String::new(), wire, fact: Fact::default() };
        let (wires, on_host): (Vec<_>, Vec<_>) = inputs.iter().copied().unzip();
        let blobs = vec![None; graph.wires.len()];
        let lowered =
            Lowered::new(graph, blobs, wires.iter().map(terminal).collect(), outputs.iter().map(terminal).collect());
        let code = code(gpu, &lowered, &on_host)?;
        with_python(|py| {
            if let Ok(wire) = code.extract(py) {
                return Ok(Compilation::Lacks(wire));
            }
            let function = code.call_method0(py, intern!(py, "instance"))?;
            Ok(Compilation::Done(Arc::new(move |inputs: &[Values]| {
                let run = |py: Python<'_>| {
                    let function = function.bind(py);
                    Ok(call(function, gpu, inputs).map_err(|exception| failure(function, exception)))
                };
                with_python(run).map_err(|error| Failure { wire: None, error })?
            })))
        })
    }

    fn warn(&self, message: &str) -> Result<()> {
        with_python(|py| adapter(py)?.call_method1("warn", (message,)).map(drop))
    }
}
