//! What an operator states its ONNX form with. Forms are written for [`OPSET`].

use std::cell::RefCell;
use std::ops::Range;

use demitasse_tensor::{DType, Dim, Tensor};

use crate::declaration::{OnnxRule, lacks};
use crate::inference::undetermined;
use crate::operator::guarded;
use crate::{Error, Fact, Operator, Result, data_type};

/// The version of ONNX's operator set that forms are written for. The export respells their nodes for any other.
pub const OPSET: i64 = 17;

/// The value of a node's attribute.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Attribute {
    Int(i64),
    Float(f32),
    Text(String),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Texts(Vec<String>),
    Tensor(Tensor),
    /// A sub-graph: its nodes, which may read any earlier value, and its outputs.
    Branch(Vec<Node>, Vec<WireId>),
    /// The body of a `Loop`: a sub-graph as for a branch, and then its inputs.
    Body(Vec<Node>, Vec<WireId>, Vec<WireId>),
    /// The type of a value.
    Type(Fact),
}

macro_rules! attribute_from {
    ($($type:ty => $convert:expr),*) => {$(
        impl From<$type> for Attribute {
            fn from(value: $type) -> Self {
                ($convert as fn($type) -> Self)(value)
            }
        }
    )*};
}

attribute_from! {
    i64 => Self::Int,
    i32 => |value| Self::Int(value.into()),
    usize => |value| Self::Int(value as i64),
    bool => |value| Self::Int(value.into()),
    DType => |value| Self::Int(data_type::to_onnx(value).into()),
    f32 => Self::Float,
    &str => |value| Self::Text(value.into()),
    Vec<i64> => Self::Ints,
    Vec<usize> => |values| values.as_slice().into(),
    &[usize] => |values| Self::Ints(values.iter().map(|&value| value as i64).collect()),
    Vec<f32> => Self::Floats,
    Vec<String> => Self::Texts,
    Fact => Self::Type,
    Tensor => Self::Tensor
}

/// Numbers a value of a [`Graph`].
pub type WireId = usize;

/// An ONNX node. An input that is `None` is left out.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Node {
    pub kind: String,
    pub inputs: Vec<Option<WireId>>,
    pub outputs: Vec<WireId>,
    pub attributes: Vec<(&'static str, Attribute)>,
}

/// Where a value comes from.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Origin {
    Input,
    Constant(Tensor),
    /// The node at this position.
    Node(usize),
}

/// The values that a wire of indices may hold.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct IndexRange {
    pub wire: WireId,
    /// The name of its blob.
    pub name: String,
    pub allowed: Range<i64>,
    /// Whether they are lengths, and it is their sum that must lie in the range.
    pub is_total: bool,
}

/// The nodes that a net is lowered to, in order.
#[derive(Default)]
#[allow(missing_docs)]
pub struct Graph {
    pub nodes: Vec<Node>,
    pub wires: Vec<Origin>,
    /// The operator set of the file that it is for, if one was chosen.
    pub opset: Option<i64>,
    pub index_ranges: Vec<IndexRange>,
}

impl Graph {
    /// The operator set whose nodes forms may use.
    pub fn opset(&self) -> i64 {
        self.opset.unwrap_or(OPSET)
    }

    /// Adds a value.
    pub fn wire(&mut self, origin: Origin) -> WireId {
        self.wires.push(origin);
        self.wires.len() - 1
    }

    /// Adds a node without attributes, and returns its outputs.
    pub fn add(&mut self, kind: &str, inputs: Vec<Option<WireId>>, outputs: usize) -> Vec<WireId> {
        let position = self.nodes.len();
        let outputs: Vec<_> = (0..outputs).map(|_| self.wire(Origin::Node(position))).collect();
        self.nodes.push(Node { kind: kind.into(), inputs, outputs: outputs.clone(), attributes: Vec::new() });
        outputs
    }

    fn cast(&mut self, wire: WireId, dtype: DType) -> WireId {
        let position = self.nodes.len();
        let output = self.add("Cast", vec![Some(wire)], 1)[0];
        self.nodes[position].attributes.push(("to", dtype.into()));
        output
    }
}

/// What an operator's ONNX form sees: its inputs, what is known of them, and a graph to add nodes to.
///
/// Sizes may be symbols or unknown. Where a form cannot do without a number it asks [`Form::size`], and the export
/// then fixes more of the model's input sizes.
pub struct Form<'a> {
    graph: RefCell<&'a mut Graph>,
    operator: &'a Operator,
    is_for_device: bool,
    inputs: &'a [WireId],
    input_facts: &'a [&'a Fact],
    output_facts: &'a [&'a Fact],
    outputs: RefCell<Vec<Option<WireId>>>,
}

/// A value within a [`Form`].
#[derive(Clone, Copy)]
pub struct Wire<'f, 'a> {
    form: &'f Form<'a>,
    id: Option<WireId>,
}

impl<'a> Form<'a> {
    fn wrap(&self, id: WireId) -> Wire<'_, 'a> {
        Wire { form: self, id: Some(id) }
    }

    /// The operator set whose nodes it may use. Those that [`OPSET`] has too are spelled as there.
    pub fn opset(&self) -> i64 {
        self.graph.borrow().opset()
    }

    /// Fails unless the operator set is at least this one, which `subject` needs.
    pub fn require_opset(&self, opset: i64, subject: &str) -> Result<()> {
        if self.opset() < opset { Err(needs_opset(opset, subject)) } else { Ok(()) }
    }

    /// The number of inputs.
    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    /// The number of outputs.
    pub fn output_count(&self) -> usize {
        self.output_facts.len()
    }

    /// An input, or [`Self::absent`] if the operator has fewer.
    pub fn input(&self, input: usize) -> Wire<'_, 'a> {
        Wire { form: self, id: self.inputs.get(input).copied() }
    }

    /// An input, converted unless it is known to have this type.
    pub fn input_as(&self, input: usize, dtype: DType) -> Wire<'_, 'a> {
        if self.fact(input).dtype == Some(dtype) { self.input(input) } else { self.input(input).cast(dtype) }
    }

    /// An input that holds indices into an axis of this size. A GPU checks them where it can do so without waiting.
    pub fn indices(&self, input: usize, size: Dim) -> Wire<'_, 'a> {
        self.indices_within(input, size, false)
    }

    /// [`Self::indices`], of which the negative ones count from the end if `may_be_negative`.
    pub fn indices_within(&self, input: usize, size: Dim, may_be_negative: bool) -> Wire<'_, 'a> {
        self.checked(
            input,
            size.known().map(|size| if may_be_negative { -(size as i64) } else { 0 }..size as i64),
            false,
        )
    }

    /// An input that holds the lengths of lists which have so many items in all. It is checked as indices are.
    pub fn lengths(&self, input: usize, items: Dim) -> Wire<'_, 'a> {
        self.checked(input, items.known().map(|items| items as i64..items as i64 + 1), true)
    }

    fn checked(&self, input: usize, allowed: Option<Range<i64>>, is_total: bool) -> Wire<'_, 'a> {
        if let (Some(&wire), Some(allowed)) = (self.inputs.get(input), allowed) {
            let name = self.operator.definition().input.get(input).cloned().unwrap_or_default();
            self.graph.borrow_mut().index_ranges.push(IndexRange { wire, name, allowed, is_total });
        }
        self.input(input)
    }

    /// All the inputs.
    pub fn inputs(&self) -> Vec<Wire<'_, 'a>> {
        self.inputs.iter().map(|&id| self.wrap(id)).collect()
    }

    /// Stands for an optional input of a node that is left out.
    pub fn absent(&self) -> Wire<'_, 'a> {
        Wire { form: self, id: None }
    }

    /// All that is known of an input.
    pub fn fact(&self, input: usize) -> &'a Fact {
        self.input_facts[input]
    }

    /// The type of an input.
    pub fn dtype(&self, input: usize) -> Result<DType> {
        self.fact(input).known_dtype()
    }

    /// The shape of an input.
    pub fn dims(&self, input: usize) -> Result<&'a [Dim]> {
        self.fact(input).known_dims()
    }

    /// The shape of an output.
    pub fn output_dims(&self, output: usize) -> Result<&'a [Dim]> {
        self.output_facts[output].known_dims()
    }

    /// The values of a constant input that holds sizes, axes or indices.
    pub fn integer_values(&self, input: usize) -> Result<Vec<i64>> {
        Ok(self.fact(input).known_value()?.cast(DType::I64)?.to_vec()?)
    }

    /// A size as a number, at the price of fixing it.
    pub fn size(&self, dim: Dim) -> Result<usize> {
        dim.known().ok_or_else(|| undetermined("a size that its ONNX form needs"))
    }

    /// A constant.
    pub fn constant(&self, tensor: Tensor) -> Wire<'_, 'a> {
        self.wrap(self.graph.borrow_mut().wire(Origin::Constant(tensor)))
    }

    /// A constant int64 vector: a shape, axes or pads.
    pub fn integers(&self, values: impl IntoIterator<Item = i64>) -> Wire<'_, 'a> {
        self.constant(Tensor::vector(&values.into_iter().collect::<Vec<_>>()))
    }

    /// A constant scalar with the type of the first input.
    pub fn scalar(&self, value: impl Into<f64>) -> Result<Wire<'_, 'a>> {
        Ok(self.constant(Tensor::scalar(value.into()).cast(self.dtype(0)?)?))
    }

    /// Adds a node, and returns its first output.
    pub fn node<'f>(&'f self, kind: &str, inputs: impl IntoIterator<Item = Wire<'f, 'a>>) -> Wire<'f, 'a> {
        let mut inputs: Vec<_> = inputs.into_iter().map(|wire| wire.id).collect();
        while inputs.pop_if(|input| input.is_none()).is_some() {}
        self.wrap(self.graph.borrow_mut().add(kind, inputs, 1)[0])
    }

    /// Adds the form of another operator whose outputs are like this one's, and returns the outputs that it states.
    pub fn lower<'f>(
        &'f self,
        operator: &Operator,
        inputs: &[Wire<'f, 'a>],
        facts: &[&Fact],
    ) -> Result<Vec<Wire<'f, 'a>>> {
        self.lower_part(operator, inputs, facts, self.output_facts)
    }

    /// Adds the form of any other operator, and returns the outputs that it states.
    pub fn lower_part<'f>(
        &'f self,
        operator: &Operator,
        inputs: &[Wire<'f, 'a>],
        facts: &[&Fact],
        output_facts: &[&Fact],
    ) -> Result<Vec<Wire<'f, 'a>>> {
        let inputs: Vec<_> = inputs.iter().filter_map(|wire| wire.id).collect();
        let graph = &mut self.graph.borrow_mut();
        let outputs = if self.is_for_device {
            operator.lower_for_device(graph, &inputs, facts, output_facts)?
        } else {
            operator.lower(graph, &inputs, facts, output_facts)?
        };
        Ok(outputs.into_iter().map(|id| Wire { form: self, id }).collect())
    }

    /// States the outputs in order.
    pub fn set_all<'f>(&'f self, wires: impl IntoIterator<Item = Wire<'f, 'a>>) -> Result<()> {
        wires.into_iter().enumerate().try_for_each(|(output, wire)| self.set(output, wire))
    }

    /// States an output. One that the operator does not have is ignored; one left unset fails only if it is used.
    pub fn set(&self, output: usize, wire: Wire<'_, 'a>) -> Result<()> {
        if let Some(slot) = self.outputs.borrow_mut().get_mut(output) {
            *slot = wire.id;
        }
        Ok(())
    }
}

impl<'f, 'a> Wire<'f, 'a> {
    fn edit_node(self, edit: impl FnOnce(&mut Graph, usize)) {
        let mut graph = self.form.graph.borrow_mut();
        let Some(Origin::Node(position)) = self.id.map(|id| &graph.wires[id]) else { panic!("the wire has no node") };
        let position = *position;
        edit(&mut graph, position);
    }

    /// Sets an attribute of the node that was just added for this value.
    #[must_use]
    pub fn with(self, name: &'static str, value: impl Into<Attribute>) -> Self {
        self.edit_node(|graph, node| graph.nodes[node].attributes.push((name, value.into())));
        self
    }

    /// Gives that node `count` outputs, and returns them.
    pub fn outputs(self, count: usize) -> Vec<Self> {
        let mut outputs = vec![self];
        self.edit_node(|graph, node| {
            for _ in 1..count {
                let id = graph.wire(Origin::Node(node));
                graph.nodes[node].outputs.push(id);
                outputs.push(self.form.wrap(id));
            }
        });
        outputs
    }

    /// The inputs of the node that gives this value, if it is of this type. Its attributes are not looked at.
    pub fn made_by<const N: usize>(self, kind: &str) -> Option<[Self; N]> {
        let graph = self.form.graph.borrow();
        let Origin::Node(position) = graph.wires[self.id?] else { return None };
        let node =
            graph.nodes.get(position).filter(|node| node.kind == kind && node.outputs.first() == self.id.as_ref())?;
        Some(<[_; N]>::try_from(node.inputs.as_slice()).ok()?.map(|id| Self { form: self.form, id }))
    }

    /// Its shape, if it is a constant.
    pub fn constant_shape(self) -> Option<Vec<usize>> {
        match &self.form.graph.borrow().wires[self.id?] {
            Origin::Constant(tensor) => Some(tensor.shape().into()),
            _ => None,
        }
    }

    /// Adds a node with this value as its only input.
    #[must_use]
    pub fn apply(self, kind: &str) -> Self {
        self.form.node(kind, [self])
    }

    /// Adds a node with this value and one more as its inputs.
    #[must_use]
    pub fn combine(self, kind: &str, other: Self) -> Self {
        self.form.node(kind, [self, other])
    }

    /// What is known of it, if it is an input of the operator.
    fn fact(self) -> Option<&'a Fact> {
        self.form.inputs.iter().position(|&wire| Some(wire) == self.id).map(|input| self.form.fact(input))
    }

    /// Adds a `Cast`. On a GPU, an input that has this type is left as it is, and a small constant is cast at once.
    #[must_use]
    pub fn cast(self, dtype: DType) -> Self {
        if let Some(fact) = self.fact().filter(|_| self.form.is_for_device) {
            if fact.dtype == Some(dtype) {
                return self;
            }
            if let Some(Ok(number)) = fact
                .value
                .as_ref()
                .filter(|value| value.len() == 1 || value.is_short_list())
                .map(|value| value.cast(dtype))
            {
                return self.form.constant(number);
            }
        }
        self.apply("Cast").with("to", dtype)
    }

    /// Adds a `Transpose`.
    #[must_use]
    pub fn transpose(self, axes: &[usize]) -> Self {
        self.apply("Transpose").with("perm", axes)
    }

    /// Adds a `Reshape`, in which 0 keeps a size and -1 stands for the rest.
    #[must_use]
    pub fn reshape(self, shape: impl IntoIterator<Item = i64>) -> Self {
        self.combine("Reshape", self.form.integers(shape))
    }

    /// Adds a `Reshape` to a shape that is computed, in which 0 means 0.
    #[must_use]
    pub fn reshape_to(self, shape: Self) -> Self {
        self.combine("Reshape", shape).with("allowzero", 1)
    }

    /// Adds a `Reshape` to the shape of the operator's input at this position.
    pub fn shaped_as(self, input: usize) -> Result<Self> {
        if self.fact().is_some_and(|own| own.dims == self.form.fact(input).dims) {
            return Ok(self);
        }
        let sizes = self.form.dims(input)?.iter().map(|&size| Ok(self.form.size(size)? as i64));
        Ok(self.reshape_to(self.form.integers(sizes.collect::<Result<Vec<_>>>()?)))
    }

    /// Adds a comparison of this kind with a float32 constant.
    #[must_use]
    pub fn compared(self, kind: &str, bound: f32) -> Self {
        self.combine(kind, self.form.constant(Tensor::scalar(bound)))
    }

    /// Adds a `Where` that gives zero unless the condition holds.
    #[must_use]
    pub fn kept_if(self, condition: Self) -> Self {
        condition.select(self, self.form.constant(Tensor::scalar(0f32)))
    }

    /// Adds a `Where`, of which this is the condition.
    #[must_use]
    pub fn select(self, then: Self, otherwise: Self) -> Self {
        self.form.node("Where", [self, then, otherwise])
    }

    /// Adds a `Shape` that gives the sizes of a range of axes.
    #[must_use]
    pub fn sizes(self, axes: Range<usize>) -> Self {
        self.apply("Shape").with("start", axes.start).with("end", axes.end)
    }
}

macro_rules! arithmetic {
    ($($name:ident $method:ident),*) => {$(
        impl std::ops::$name for Wire<'_, '_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.combine(stringify!($name), other)
            }
        }

        /// With a float32 constant.
        impl std::ops::$name<f32> for Wire<'_, '_> {
            type Output = Self;

            fn $method(self, other: f32) -> Self {
                self.combine(stringify!($name), self.form.constant(Tensor::scalar(other)))
            }
        }
    )*};
}

arithmetic!(Add add, Sub sub, Mul mul, Div div);

fn needs_opset(opset: i64, subject: &str) -> Error {
    Error::unsupported(format!("{subject} can only be written as ONNX of the operator set {opset} or later"))
}

impl Operator {
    /// Adds its ONNX form to `graph`, and returns the value of each output that the form states.
    pub fn lower(
        &self,
        graph: &mut Graph,
        inputs: &[WireId],
        input_facts: &[&Fact],
        output_facts: &[&Fact],
    ) -> Result<Vec<Option<WireId>>> {
        let rule = match (&self.declaration.later_onnx, &self.declaration.onnx) {
            (Some((first, rule)), _) if graph.opset() >= *first => rule,
            (_, Some(rule)) => rule,
            (Some((first, _)), None) => return Err(self.blame(needs_opset(*first, "it"))),
            (None, None) => return Err(self.blame(lacks(&self.declaration, "ONNX form"))),
        };
        let opset = graph.opset();
        let stand_in = |fact: &Fact| self.declaration.onnx_stand_in?(fact.dtype?, opset);
        let widened = |&fact: &&Fact| Fact { dtype: stand_in(fact).or(fact.dtype), ..fact.clone() };
        let mut inputs = inputs.to_vec();
        for (wire, fact) in inputs.iter_mut().zip(input_facts) {
            *wire = stand_in(fact).map_or(*wire, |dtype| graph.cast(*wire, dtype));
        }
        let wide_facts: Vec<_> = input_facts.iter().map(widened).collect();
        let mut outputs =
            self.lower_by(rule.as_ref(), false, graph, &inputs, &Vec::from_iter(&wide_facts), output_facts)?;
        for (output, fact) in outputs.iter_mut().zip(output_facts).filter(|(_, fact)| stand_in(fact).is_some()) {
            *output = output.zip(fact.dtype).map(|(wire, dtype)| graph.cast(wire, dtype));
        }
        Ok(outputs)
    }

    /// Adds its device form or, if that refuses these inputs, its ONNX form.
    ///
    /// If both refuse, the error is of the kind `Unsupported`: the kernel then takes the inputs, or says what is wrong
    /// with them. Any other error is a fault of a form.
    pub(crate) fn lower_for_device(
        &self,
        graph: &mut Graph,
        inputs: &[WireId],
        input_facts: &[&Fact],
        output_facts: &[&Fact],
    ) -> Result<Vec<Option<WireId>>> {
        for rule in [&self.declaration.device, &self.declaration.onnx].into_iter().flatten() {
            match self.lower_by(rule.as_ref(), true, graph, inputs, input_facts, output_facts) {
                Err(error) if !error.is_internal() => {}
                lowered => return lowered,
            }
        }
        Err(lacks(&self.declaration, "form for such inputs"))
    }

    fn lower_by(
        &self,
        rule: &OnnxRule,
        is_for_device: bool,
        graph: &mut Graph,
        inputs: &[WireId],
        input_facts: &[&Fact],
        output_facts: &[&Fact],
    ) -> Result<Vec<Option<WireId>>> {
        let outputs = vec![None; output_facts.len()].into();
        let form =
            Form { graph: graph.into(), operator: self, is_for_device, inputs, input_facts, output_facts, outputs };
        guarded(|| rule(&*self.arguments, &form)).map_err(|error| self.blame(error))?;
        Ok(form.outputs.into_inner())
    }
}
