//! ONNX export: finds which input sizes can stay free, and joins the operators' ONNX forms.

mod file;
mod forms;
mod local_constants;
mod lowered;
mod sizes;
mod versions;

use std::collections::HashMap;

use demitasse_ir::{Graph, ValueId};
use demitasse_runtime::onnx::OPSET;
use demitasse_runtime::{ErrorKind, Fact, Result};

pub use self::lowered::{Lowered, Terminal};
use self::sizes::{FreeSize, Sizes};

/// What the nodes are written as.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    /// A file with this version of the operator set. A size that its source fixed stays fixed, since the source's
    /// constants may hold only for that size.
    Onnx(i64),
    /// A module, which declares no sizes, and so is written to take as many as it can.
    Torch,
}

/// The ONNX nodes that compute a graph's outputs, which get the names `outputs`.
///
/// The graph's facts hold the weights, and the shape of an example for each input. A size stays free if it is free in
/// `declared`, or else if the net takes another. Only one that an operator's form needs as a number is fixed.
pub fn lower_graph(
    mut graph: Graph,
    inputs: &[ValueId],
    declared: &HashMap<ValueId, Fact>,
    outputs: &[String],
    dialect: Dialect,
) -> Result<Lowered> {
    let opset = match dialect {
        Dialect::Onnx(opset) => opset,
        Dialect::Torch => OPSET,
    };
    versions::ir_version(opset)?;
    graph.forget_effects();
    graph.prune();
    let sizes = Sizes::new(&graph, inputs, declared)?;
    let lower = |free: &[FreeSize]| forms::join(&sizes.graph_with(free)?, inputs, outputs, opset);
    let attempt = |free: &[FreeSize]| match lower(free) {
        Err(error) if error.kind() == ErrorKind::Interrupted => Err(error),
        result => Ok(result.ok()),
    };
    // A form can only refuse a size that it knows, so what fails for the examples themselves shows here.
    let mut lowered = lower(&[])?;
    let candidates = sizes.free(dialect == Dialect::Torch);
    if let Some(freest) = attempt(&candidates)? {
        return Ok(freest);
    }
    let mut free = Vec::new();
    for size in candidates {
        free.push(size);
        match attempt(&free)? {
            Some(freer) => lowered = freer,
            None => _ = free.pop(),
        }
    }
    Ok(lowered)
}
