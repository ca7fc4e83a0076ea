//! Joins the forms of some operators into one function on a GPU.

use std::sync::Arc;

use demitasse_tensor::{DType, Extents, Tensor};

use super::differentiation::lower_by_differentiation;
use super::{ADD_ROWS, Compilation, Compiled, Failure, Outcome, PUT_ROWS, ROUNDS, engine};
use crate::onnx::{Attribute, Graph, IndexRange, Node, Origin, WireId};
use crate::{Error, ErrorKind, Fact, Operator, Result, Value};

/// Nodes whose result has the values of their first input.
const KEEP_VALUES: [&str; 5] = ["Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"];

/// Nodes whose result is never a view of a table that they read.
const COPY_ROWS: [&str; 3] = ["Gather", "Shape", "SumBags"];

fn writes_in_place(node: &Node) -> bool {
    [PUT_ROWS, ADD_ROWS].contains(&node.kind.as_str())
}

/// The results of an operator whose inputs are all empty. They are the kernel's, since PyTorch has no maximum of nothing,
/// and its mean of nothing is NaN.
fn results_of_nothing(operator: &Operator, facts: &[&Fact]) -> Option<Vec<Tensor>> {
    if facts.is_empty() || !operator.declaration().is_pure {
        return None;
    }
    let inputs = facts.iter().map(|fact| empty_tensor(fact).map(Value::from)).collect::<Option<Vec<_>>>()?;
    operator.evaluate_narrow(inputs).ok()?.iter().map(|result| result.as_tensor().cloned()).collect()
}

/// The tensor that a fact describes, if that has no elements.
fn empty_tensor(fact: &Fact) -> Option<Tensor> {
    let shape = fact.dims.as_ref()?.sizes().filter(|shape| shape.contains(&0))?;
    Tensor::zeros(fact.dtype?, shape).ok()
}

/// A result as the shape function has it. One without elements is not computed, since many of PyTorch's calls refuse
/// that. One that was computed from 16-bit floats is cast, since forms mix those with float32.
fn conformed(graph: &mut Graph, wire: WireId, fact: &Fact, is_narrow: bool) -> Option<WireId> {
    if matches!(graph.wires[wire], Origin::Input) {
        return Some(wire);
    }
    if let Some(empty) = empty_tensor(fact) {
        return Some(graph.wire(Origin::Constant(empty)));
    }
    match fact.dtype {
        Some(dtype) if is_narrow && dtype.is_float() => {
            let cast = graph.add("Cast", vec![Some(wire)], 1)[0];
            graph.nodes.last_mut()?.attributes.push(("to", dtype.into()));
            Some(cast)
        }
        _ => Some(wire),
    }
}

/// The sizes of the lists of a builder, before an operator was added.
#[derive(Clone, Copy)]
struct Mark {
    wires: usize,
    nodes: usize,
    index_ranges: usize,
}

/// Collects operators for a [`Function`]. They are numbered in the order that they are added.
pub struct FunctionBuilder {
    gpu: u16,
    graph: Graph,
    /// Each parameter, with whether it is given on the host.
    parameters: Vec<(WireId, bool)>,
    operators: Vec<Mark>,
}

impl FunctionBuilder {
    /// Starts a function on this GPU.
    pub fn new(gpu: u16) -> Self {
        Self { gpu, graph: Graph::default(), parameters: Vec::new(), operators: Vec::new() }
    }

    /// Adds a parameter that is given on the GPU.
    pub fn parameter(&mut self) -> WireId {
        let wire = self.graph.wire(Origin::Input);
        self.parameters.push((wire, false));
        wire
    }

    /// Says that a parameter is given on the host.
    pub(super) fn keep_on_host(&mut self, parameter: usize) {
        self.parameters[parameter].1 = true;
    }

    /// Drops the parameters from the nth on, which no node may read.
    pub(super) fn truncate_parameters(&mut self, count: usize) {
        self.parameters.truncate(count);
    }

    /// Adds a constant.
    pub fn constant(&mut self, tensor: Tensor) -> WireId {
        self.graph.wire(Origin::Constant(tensor))
    }

    /// Adds the operator's device form, or else its ONNX form, or else the derivative of its forward operator's form.
    ///
    /// Returns the wire of each output that the form states, or `None` if the operator cannot run on a GPU with such
    /// inputs.
    pub fn add(
        &mut self,
        operator: &Operator,
        wires: &[WireId],
        facts: &[&Fact],
        results: &[&Fact],
    ) -> Result<Option<Vec<Option<WireId>>>> {
        let engine = engine()?;
        let graph = &mut self.graph;
        let mark = Mark { wires: graph.wires.len(), nodes: graph.nodes.len(), index_ranges: graph.index_ranges.len() };
        self.operators.push(mark);
        if let Some(constants) = results_of_nothing(operator, facts) {
            return Ok(Some(constants.into_iter().map(|result| Some(graph.wire(Origin::Constant(result)))).collect()));
        }
        let lowered = match operator.lower_for_device(graph, wires, facts, results) {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                lower_by_differentiation(engine.registry(), operator, graph, wires, facts, results)
            }
            lowered => lowered,
        };
        let dtypes: Vec<_> = facts.iter().chain(results).filter_map(|fact| fact.dtype).collect();
        match lowered {
            Ok(outputs) if engine.supports(&graph.nodes[mark.nodes..], &dtypes) => {
                let is_narrow = dtypes.iter().any(|dtype| dtype.is_narrow_float());
                let conform = |(wire, fact): (Option<WireId>, &&Fact)| conformed(graph, wire?, fact, is_narrow);
                return Ok(Some(outputs.into_iter().zip(results).map(conform).collect()));
            }
            Err(error) if !matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::Undetermined) => {
                return Err(error);
            }
            _ => self.undo(),
        }
        Ok(None)
    }

    /// Takes back the last operator.
    pub fn undo(&mut self) {
        if let Some(mark) = self.operators.pop() {
            self.graph.wires.truncate(mark.wires);
            self.graph.nodes.truncate(mark.nodes);
            self.graph.index_ranges.truncate(mark.index_ranges);
        }
    }

    fn nodes_before_and_of_last(&self) -> (&[Node], &[Node]) {
        self.graph.nodes.split_at(self.operators.last().map_or(0, |mark| mark.nodes))
    }

    /// Whether the last operator is a loop, which needs a function of its own.
    pub fn last_is_loop(&self) -> bool {
        self.nodes_before_and_of_last().1.iter().any(|node| node.kind == ROUNDS)
    }

    /// Whether the last operator overwrites the memory of this wire.
    pub fn last_overwrites(&self, wire: WireId) -> bool {
        self.nodes_before_and_of_last().1.iter().any(|node| writes_in_place(node) && node.inputs[0] == Some(wire))
    }

    /// Whether an operator before the last may have made a view of this wire.
    pub(super) fn may_be_viewed(&self, wire: WireId) -> bool {
        let is_constant =
            |input: &Option<WireId>| input.is_some_and(|id| matches!(self.graph.wires[id], Origin::Constant(_)));
        let copies = |node: &Node| COPY_ROWS.contains(&node.kind.as_str()) && !node.inputs.iter().any(is_constant);
        self.nodes_before_and_of_last().0.iter().any(|node| node.inputs.contains(&Some(wire)) && !copies(node))
    }

    /// The position of the parameter whose values a wire has, in whatever shape.
    fn parameter_behind(&self, mut wire: WireId) -> Option<usize> {
        while let Origin::Node(position) = self.graph.wires[wire] {
            let node = &self.graph.nodes[position];
            let to_indices = Attribute::from(DType::I64);
            let widens = node.kind == "Cast" && node.attributes.iter().any(|(_, to)| *to == to_indices);
            if !widens && !KEEP_VALUES.contains(&node.kind.as_str()) {
                return None;
            }
            wire = node.inputs[0]?;
        }
        self.parameters.iter().position(|&(parameter, _)| parameter == wire)
    }

    /// Compiles the function that gives these wires, of which the facts are expected.
    ///
    /// The inner error is the number of the first operator that has a node which the engine lacks.
    pub fn finish(self, results: Vec<(WireId, Fact)>) -> Result<Result<Function, usize>> {
        let first_wires: Vec<_> = self.operators.iter().map(|mark| mark.wires).collect();
        let mut index_checks = Vec::new();
        for (position, range) in self.graph.index_ranges.iter().enumerate() {
            let operator = self.operators.partition_point(|mark| mark.index_ranges <= position) - 1;
            let check = |parameter| IndexCheck { parameter, operator, range: range.clone() };
            index_checks.extend(self.parameter_behind(range.wire).map(check));
        }
        let wires: Vec<_> = results.iter().map(|&(wire, _)| wire).collect();
        Ok(match engine()?.compile(self.gpu, self.graph, &self.parameters, &wires)? {
            Compilation::Done(compiled) => Ok(Function { compiled, results, first_wires, index_checks }),
            Compilation::Lacks(wire) => Err(operator_of(&first_wires, wire)),
        })
    }
}

/// The number of the operator that made a wire.
fn operator_of(first_wires: &[WireId], wire: WireId) -> usize {
    first_wires.partition_point(|&first| first <= wire).saturating_sub(1)
}

/// A parameter that an operator indexes with.
struct IndexCheck {
    parameter: usize,
    operator: usize,
    range: IndexRange,
}

/// An error of a [`Function`].
pub struct OperatorError {
    /// The number of the operator that caused it. One that no operator caused is put down to the first.
    pub operator: usize,
    #[allow(missing_docs)]
    pub error: Error,
}

/// Some operators, compiled into one call.
pub struct Function {
    compiled: Arc<Compiled>,
    results: Vec<(WireId, Fact)>,
    /// The first wire that each operator made.
    first_wires: Vec<WireId>,
    index_checks: Vec<IndexCheck>,
}

impl Function {
    /// Queues the work, and returns the results.
    pub fn call(&self, inputs: &[Tensor]) -> Result<Vec<Outcome>, OperatorError> {
        self.check_indices(inputs)?;
        let blame = |wire: Option<WireId>, error| {
            let operator = wire.map_or(0, |wire| operator_of(&self.first_wires, wire));
            OperatorError { operator, error }
        };
        let outcomes = (self.compiled)(inputs).map_err(|Failure { wire, error }| blame(wire, error))?;
        for (outcome, (wire, fact)) in outcomes.iter().zip(&self.results) {
            if let Outcome::New(result) = outcome {
                check_result(result, fact).map_err(|error| blame(Some(*wire), error))?;
            }
        }
        Ok(outcomes)
    }

    /// An index out of range would cost the process its GPU. Indices that came from the host are checked without waiting.
    fn check_indices(&self, inputs: &[Tensor]) -> Result<(), OperatorError> {
        for IndexCheck { parameter, operator, range } in &self.index_checks {
            let Some(summary) = inputs[*parameter].known_summary() else { continue };
            let IndexRange { name, allowed, is_total, .. } = range;
            let found = if *is_total { [summary.total; 2] } else { [summary.least, summary.greatest] };
            let message = match found.into_iter().find(|number| !allowed.contains(number)) {
                _ if *is_total && summary.least < 0 => format!("{name:?} holds the length {}", summary.least),
                Some(total) if *is_total => {
                    format!("{name:?} adds up to {total}, but there are {} items", allowed.start)
                }
                Some(index) => format!("{name:?} holds the index {index}, but one in {allowed:?} is wanted"),
                None => continue,
            };
            return Err(OperatorError { operator: *operator, error: Error::new(message) });
        }
        Ok(())
    }
}

/// Checks a result against the shape function, since PyTorch promotes and broadcasts where a kernel would refuse.
fn check_result(result: &Tensor, fact: &Fact) -> Result<()> {
    let fits = fact.dtype.is_none_or(|dtype| dtype == result.dtype())
        && fact.dims.as_ref().and_then(|dims| dims.sizes()).is_none_or(|shape| shape == result.shape());
    crate::ensure!(fits, "its inputs do not fit each other: they give {result}, but {fact} is wanted");
    Ok(())
}
