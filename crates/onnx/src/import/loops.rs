//! `Loop`, `Scan` and `SequenceMap`, which all become the graph's one kind of loop.

use std::cell::RefCell;
use std::collections::BTreeSet;

use demitasse_ir::{Block, Invariants, Node as GraphNode, ValueId};
use demitasse_ops::compose::{Builder, Val, op, resolve};
use demitasse_proto::onnx::{AttributeProto, GraphProto, NodeProto};
use demitasse_runtime::{Error, ErrorKind, Fact, Result, data_type, ensure, fail};
use demitasse_tensor::{Bool, Tensor};

use super::scope::{Importer, Scope};
use super::tensors;

/// The types of node that hold a body.
pub(super) const KINDS: [&str; 3] = ["Loop", "Scan", "SequenceMap"];

/// A body is translated a few times to find what holds in all its passes, and each loop around it multiplies that.
const MAX_NESTING: usize = 6;

/// Adds a body's nodes, given its parameters, and returns its outputs. [`demitasse_ir::Loop`] lists both.
type Body<'f, 'a> = dyn Fn(&mut Importer<'a>, &mut Scope, &[ValueId]) -> Result<Vec<ValueId>> + 'f;

/// A body that runs a fixed number of times. It turns the number of the pass and the carried values into the next
/// carried values and the scanned ones.
type CountedBody<'f, 'a> = dyn Fn(&mut Importer<'a>, &mut Scope, ValueId, &[ValueId]) -> Result<Vec<ValueId>> + 'f;

/// The axis that a `Scan` walks along in an input, or stacks an output on.
#[derive(Clone, Copy)]
struct ScanAxis {
    axis: i64,
    is_reversed: bool,
}

struct Scan {
    body: GraphProto,
    inputs: Vec<ScanAxis>,
    outputs: Vec<ScanAxis>,
}

/// The attributes of a node with a body, which are removed as they are read.
pub(super) struct Attributes(pub NodeProto);

impl Attributes {
    pub fn take(&mut self, name: &str) -> Option<AttributeProto> {
        let position = self.0.attribute.iter().position(|attribute| attribute.name.as_deref() == Some(name))?;
        Some(self.0.attribute.remove(position))
    }

    fn scan_axes(&mut self, count: usize, axes: &str, directions: &str) -> Result<Vec<ScanAxis>> {
        let mut list = |name: &str| {
            let values = self.take(name).map_or_else(|| vec![0; count], |attribute| attribute.ints);
            ensure!(values.len() == count, "{name} is {values:?}, but {count} values are wanted");
            Ok(values)
        };
        let pairs = list(axes)?.into_iter().zip(list(directions)?);
        Ok(pairs.map(|(axis, direction)| ScanAxis { axis, is_reversed: direction != 0 }).collect())
    }

    pub fn finish(self) -> Result<()> {
        let unread: Vec<_> = self.0.attribute.into_iter().filter_map(|attribute| attribute.name).collect();
        if unread.is_empty() {
            return Ok(());
        }
        Err(Error::unsupported(format!("its attributes {unread:?} cannot be imported")))
    }
}

fn body_scope(outer: &Scope) -> Result<Scope> {
    if outer.loop_depth >= MAX_NESTING {
        return Err(Error::unsupported(format!("more than {MAX_NESTING} loops lie inside one another")));
    }
    let mut scope = outer.inner();
    scope.loop_depth += 1;
    Ok(scope)
}

fn all_given(inputs: &[Option<ValueId>]) -> Result<Vec<ValueId>> {
    inputs.iter().copied().collect::<Option<_>>().ok_or_else(|| Error::new("one of its inputs is missing"))
}

/// Exporters often give a count or a condition the shape `[1]`.
fn scalar(value: Val<'_>) -> Val<'_> {
    if value.rank().is_ok_and(|rank| rank == 0) { value } else { value.reshape(&[]) }
}

/// The largest of some lengths. Reading past the end of a shorter input then fails, as unequal lengths should.
fn longest<'b>(lengths: impl Iterator<Item = Val<'b>>) -> Result<Val<'b>> {
    lengths.reduce(Val::max).ok_or_else(|| Error::new("it has nothing to walk along"))
}

impl<'a> Importer<'a> {
    /// Adds a node of one of the [`KINDS`], and returns its outputs.
    pub(super) fn add_looping_node(
        &mut self,
        scope: &mut Scope,
        proto: NodeProto,
        inputs: &[Option<ValueId>],
    ) -> Result<Vec<ValueId>> {
        let kind = proto.op_type.clone().unwrap_or_default();
        let mut attributes = Attributes(proto);
        let Some(body) = attributes.take("body").and_then(|attribute| attribute.g) else { fail!("it has no body") };
        let outputs = match kind.as_str() {
            "Loop" => self.add_onnx_loop(scope, &body, inputs)?,
            "Scan" => self.add_any_scan(scope, body, &mut attributes, inputs)?,
            _ => self.add_sequence_map(scope, &body, &all_given(inputs)?)?,
        };
        attributes.finish()?;
        Ok(outputs)
    }

    /// Adds the operators that `formula` composes of some values, and returns its result.
    pub(super) fn compute(
        &mut self,
        scope: &mut Scope,
        inputs: &[ValueId],
        formula: impl for<'b> FnOnce(&'b Builder, &[Val<'b>]) -> Result<Val<'b>>,
    ) -> Result<ValueId> {
        let builder = Builder::new("loop");
        let operand = |&value: &ValueId| builder.input(&self.graph.names[value], self.graph.facts[value].clone());
        let operands: Vec<_> = inputs.iter().map(operand).collect();
        let fragment = builder.finish([Some(formula(&builder, &operands)?)])?;
        let target = self.add_unnamed(Fact::default());
        let spliced = self.graph.splice(fragment, inputs, &[target], None)?;
        scope.nodes.extend(spliced.nodes);
        Ok(spliced.outputs[0].unwrap_or(target))
    }

    /// Adds one operator on sequences or optionals, and returns its result.
    fn apply(&mut self, scope: &mut Scope, kind: &str, inputs: &[ValueId]) -> Result<ValueId> {
        self.compute(scope, inputs, |builder, given| Ok(builder.emit_inferred(op(kind), given, 1)[0]))
    }

    fn add_unnamed(&mut self, fact: Fact) -> ValueId {
        self.graph.add_value(&self.graph.fresh_name("loop"), fact)
    }

    fn add_constant(&mut self, tensor: Tensor) -> ValueId {
        self.graph.add_source(&self.graph.fresh_name("loop"), Fact::constant(tensor))
    }

    /// Adds the nodes of an ONNX graph whose inputs are these values, and returns its outputs.
    pub(super) fn call(
        &mut self,
        scope: &mut Scope,
        graph: &GraphProto,
        arguments: &[ValueId],
    ) -> Result<Vec<ValueId>> {
        let wanted = arguments.len();
        ensure!(graph.input.len() == wanted, "its body has {} inputs, but {wanted} are wanted", graph.input.len());
        for (input, &argument) in graph.input.iter().zip(arguments) {
            scope.values.insert(input.name.clone().unwrap_or_default(), argument);
        }
        self.add_graph(scope, graph.clone())
    }

    /// Adds a loop with these inputs, and returns its outputs.
    ///
    /// Rules rely on ranks and sizes. So the body is translated again until it assumes only what holds in every pass.
    fn add_loop(&mut self, scope: &mut Scope, inputs: Vec<ValueId>, body: &Body<'_, 'a>) -> Result<Vec<ValueId>> {
        let carried = inputs.len() - 2;
        let mut invariants = Invariants::new(&inputs[2..], &self.graph.facts);
        let (parameters, block) = loop {
            let parameters: Vec<_> = invariants.parameters().map(|fact| self.add_unnamed(fact)).collect();
            let mut inner = body_scope(scope)?;
            let outputs = match body(self, &mut inner, &parameters) {
                // A branch in the body may keep a node from the sizes of the first pass.
                Err(error) if error.kind() == ErrorKind::Invalid && invariants.forget_sizes() => continue,
                outputs => outputs?,
            };
            ensure!(outputs.len() > carried, "its body has too few outputs for {carried} carried values");
            if invariants.admit(&outputs[1..=carried], &self.graph.facts) {
                break (parameters, Block { nodes: inner.nodes, outputs });
            }
        };
        let facts = invariants.outputs(&block.outputs[1 + carried..], &self.graph.facts);
        let outputs: Vec<_> = facts.into_iter().map(|fact| self.add_unnamed(fact)).collect();
        let operator = self.graph.operator_between(op("onnx::Loop"), &inputs, &outputs)?;
        let node = GraphNode::looping(operator.into(), inputs, parameters, block, outputs.clone());
        scope.nodes.push(self.graph.add_node(node));
        Ok(outputs)
    }

    fn add_counted_loop(
        &mut self,
        scope: &mut Scope,
        count: ValueId,
        carried: &[ValueId],
        body: &CountedBody<'_, 'a>,
    ) -> Result<Vec<ValueId>> {
        let always = self.add_constant(Tensor::scalar(Bool::from(true)));
        self.add_loop(scope, [&[count, always], carried].concat(), &|importer, scope, parameters| {
            let results = body(importer, scope, parameters[0], &parameters[2..])?;
            Ok([&[always], results.as_slice()].concat())
        })
    }

    fn add_onnx_loop(
        &mut self,
        scope: &mut Scope,
        body: &GraphProto,
        inputs: &[Option<ValueId>],
    ) -> Result<Vec<ValueId>> {
        let mut operands = Vec::new();
        for (position, default) in [Tensor::scalar(i64::MAX), Tensor::scalar(Bool::from(true))].into_iter().enumerate()
        {
            operands.push(match inputs.get(position).copied().flatten() {
                Some(given) => self.compute(scope, &[given], |_, given| Ok(scalar(given[0])))?,
                None => self.add_constant(default),
            });
        }
        operands.extend(all_given(inputs.get(2..).unwrap_or_default())?);
        // A carried value may enter as an optional, and leave the body as what it held. The loop then keeps it wrapped.
        let unwrapped = RefCell::new(BTreeSet::new());
        let mut results = self.add_loop(scope, operands, &|importer, scope, parameters| {
            let mut arguments = parameters.to_vec();
            // As in ONNX Runtime, the number of the pass and the condition are vectors if the body declares them so.
            for (argument, input) in arguments[..2].iter_mut().zip(&body.input) {
                if tensors::declared(input).is_ok_and(|fact| fact.dims.is_some_and(|dims| dims.len() == 1)) {
                    *argument = importer.compute(scope, &[*argument], |_, given| Ok(given[0].reshape(&[1])))?;
                }
            }
            let mut outputs = importer.call(scope, body, &arguments)?;
            let Some((condition, carried)) = outputs.split_first_mut() else { fail!("its body has no output") };
            *condition = importer.compute(scope, &[*condition], |_, given| Ok(scalar(given[0])))?;
            for (position, (next, &parameter)) in carried.iter_mut().zip(&parameters[2..]).enumerate() {
                if importer.graph.facts[parameter].is_optional() && !importer.graph.facts[*next].is_optional() {
                    *next = importer.apply(scope, "onnx::Optional", &[*next])?;
                    unwrapped.borrow_mut().insert(position);
                }
            }
            Ok(outputs)
        })?;
        for position in unwrapped.into_inner() {
            results[position] = self.apply(scope, "onnx::OptionalGetElement", &[results[position]])?;
        }
        Ok(results)
    }

    fn add_any_scan(
        &mut self,
        scope: &mut Scope,
        body: GraphProto,
        attributes: &mut Attributes,
        inputs: &[Option<ValueId>],
    ) -> Result<Vec<ValueId>> {
        // Operator set 8 has the lengths as its first input, and a batch axis on all the others.
        let has_batch = self.opset < 9;
        if has_batch && inputs.first().is_some_and(Option::is_some) {
            return Err(Error::unsupported("a Scan with sequence_lens cannot be imported"));
        }
        let inputs = all_given(inputs.get(usize::from(has_batch)..).unwrap_or_default())?;
        let count = attributes.take("num_scan_inputs").and_then(|count| usize::try_from(count.i?).ok()).unwrap_or(0);
        ensure!((1..=inputs.len()).contains(&count), "num_scan_inputs is {count}, but it has {} inputs", inputs.len());
        let states = inputs.len() - count;
        ensure!(body.output.len() >= states, "its body has too few outputs for {states} states");
        let directions = if has_batch { "directions" } else { "scan_input_directions" };
        let scan = Scan {
            inputs: attributes.scan_axes(count, "scan_input_axes", directions)?,
            outputs: attributes.scan_axes(body.output.len() - states, "scan_output_axes", "scan_output_directions")?,
            body,
        };
        if !has_batch {
            return self.add_scan(scope, &scan, &inputs);
        }
        let batch = self.compute(scope, &inputs, |_, inputs| longest(inputs.iter().map(|input| input.size(0))))?;
        self.add_counted_loop(scope, batch, &[], &|importer, scope, row, _| {
            let of_row = |&input| importer.compute(scope, &[input, row], |_, given| Ok(given[0].gather(0, given[1])));
            let rows = inputs.iter().map(of_row).collect::<Result<Vec<_>>>()?;
            importer.add_scan(scope, &scan, &rows)
        })
    }

    fn add_scan(&mut self, scope: &mut Scope, scan: &Scan, inputs: &[ValueId]) -> Result<Vec<ValueId>> {
        let (states, walked) = inputs.split_at(inputs.len() - scan.inputs.len());
        let count = self.compute(scope, walked, |_, walked| {
            longest(walked.iter().zip(&scan.inputs).map(|(input, along)| input.size(along.axis)))
        })?;
        let mut outputs = self.add_counted_loop(scope, count, states, &|importer, scope, pass, states| {
            let mut arguments = states.to_vec();
            for (&input, along) in walked.iter().zip(&scan.inputs) {
                arguments.push(importer.compute(scope, &[input, pass], |builder, given| {
                    let index = if along.is_reversed { builder.integer(-1) - given[1] } else { given[1] };
                    Ok(given[0].gather(along.axis, index))
                })?);
            }
            importer.call(scope, &scan.body, &arguments)
        })?;
        for (output, along) in outputs[states.len()..].iter_mut().zip(&scan.outputs) {
            *output = self.compute(scope, &[*output], |_, given| arranged(given[0], *along))?;
        }
        Ok(outputs)
    }

    fn add_sequence_map(&mut self, scope: &mut Scope, body: &GraphProto, inputs: &[ValueId]) -> Result<Vec<ValueId>> {
        let sequences: Vec<_> =
            inputs.iter().copied().filter(|&input| self.graph.facts[input].container.is_some()).collect();
        let count = self.compute(scope, &sequences, |_, sequences| {
            longest(sequences.iter().map(|sequence| sequence.apply("onnx::SequenceLength")))
        })?;
        let apply_body = |importer: &mut Self, scope: &mut Scope, position: ValueId| {
            let mut arguments = inputs.to_vec();
            for argument in arguments.iter_mut().filter(|argument| sequences.contains(argument)) {
                *argument = importer.apply(scope, "onnx::SequenceAt", &[*argument, position])?;
            }
            importer.call(scope, body, &arguments)
        };

        // A trial, whose nodes no block lists, tells the types of the results.
        let mut trial = body_scope(scope)?;
        let mut empty = Vec::new();
        for result in apply_body(self, &mut trial, count)? {
            let dtype = data_type::to_onnx(self.graph.facts[result].known_dtype()?);
            let operator = op("onnx::SequenceEmpty").with("dtype", dtype);
            empty.push(self.compute(scope, &[], |builder, _| Ok(builder.emit(operator, &[])))?);
        }
        self.add_counted_loop(scope, count, &empty, &|importer, scope, position, collected| {
            let mut results = apply_body(importer, scope, position)?;
            for (result, &sequence) in results.iter_mut().zip(collected) {
                *result = importer.apply(scope, "onnx::SequenceInsert", &[sequence, *result])?;
            }
            Ok(results)
        })
    }
}

/// Moves the passes of a scanned output from its first axis to where the `Scan` wants them.
fn arranged(stacked: Val<'_>, along: ScanAxis) -> Result<Val<'_>> {
    let ordered = if along.is_reversed { stacked.slice(0, -1, i64::MIN, -1) } else { stacked };
    if along.axis == 0 {
        return Ok(ordered);
    }
    let rank = stacked.rank()?;
    let mut axes: Vec<_> = (1..rank).collect();
    axes.insert(resolve(along.axis, rank)? as usize, 0);
    Ok(ordered.transpose(&axes))
}
