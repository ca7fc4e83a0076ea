//! Finds a model's real inputs and outputs, which files declare loosely or not at all.

use std::collections::HashSet;
use std::fmt;

use demitasse_graph::{Dataflow, Node, ValueId};
use demitasse_ops::{Conv, FullyConnected};
use demitasse_proto::{NetDef, OperatorDef};
use demitasse_runtime::{Fact, Value};
use demitasse_tensor::{DType, Dim, Dims, Extents, Tensor};

/// An input or an output of a model.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// The blob's name.
    pub name: String,
    /// The type of its elements, if the net tells.
    pub dtype: Option<DType>,
    /// Its shape, if the net tells at least the rank. A size that is free or not known is `None`.
    pub shape: Option<Vec<Option<usize>>>,
}

impl Port {
    pub(crate) fn new(name: &str, fact: &Fact) -> Self {
        let shape = fact.dims.as_ref().map(|dims| dims.iter().map(|size| size.known()).collect());
        Self { name: name.into(), dtype: fact.dtype, shape }
    }

    pub(crate) fn admits(&self, tensor: &Tensor) -> bool {
        let fits = |shape: &Vec<Option<usize>>| {
            let mut sizes = shape.iter().zip(tensor.shape());
            shape.len() == tensor.rank() && sizes.all(|(wanted, found)| wanted.is_none_or(|wanted| wanted == *found))
        };
        self.dtype.is_none_or(|dtype| dtype == tensor.dtype()) && self.shape.as_ref().is_none_or(fits)
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dims =
            self.shape.as_ref().map(|shape| shape.iter().map(|size| size.map_or(Dim::UNKNOWN, Dim::from)).collect());
        write!(f, "{:?} {}", self.name, Fact { dtype: self.dtype, dims, ..Fact::default() })
    }
}

/// What the init net's operators say about the blobs that they write.
#[derive(Default)]
pub(crate) struct Fills {
    /// Exporters fill each input with a single zero, so that the predict net can be created.
    zeros: HashSet<String>,
    /// Whether the net makes weights that are yet to be trained. Then a single zero is more likely a bias.
    draws_weights: bool,
}

impl Fills {
    pub fn note(&mut self, operator: &OperatorDef) {
        let is_single = operator
            .argument("shape")
            .is_some_and(|shape| shape.ints.iter().all(|&size| size <= 1) && shape.ints.len() <= 1);
        let is_zero =
            operator.argument("value").is_none_or(|value| value.f.unwrap_or(0.0) == 0.0 && value.i.unwrap_or(0) == 0);
        match operator.kind() {
            "ConstantFill" if is_single && is_zero => self.zeros.extend(operator.output.iter().cloned()),
            "XavierFill" | "MSRAFill" | "GaussianFill" | "UniformFill" => self.draws_weights = true,
            _ => {}
        }
    }
}

/// The first operator that reads each value, and at which position.
pub(crate) struct Readers<'a>(Vec<Option<(&'a Node, usize)>>);

impl<'a> Readers<'a> {
    pub fn new(flow: &'a Dataflow) -> Self {
        let mut readers = vec![None; flow.names.len()];
        for node in &flow.nodes {
            node.inputs
                .iter()
                .enumerate()
                .for_each(|(position, &input)| _ = readers[input].get_or_insert((node, position)));
        }
        Self(readers)
    }

    /// The first operator that reads a value, past those that only rearrange a lone input.
    fn consumer(&self, mut value: ValueId) -> Option<(&'a Node, usize)> {
        loop {
            let (node, position) = self.0[value]?;
            let rearranges =
                node.operator.declaration().only_reshapes || node.operator.definition().kind() == "Transpose";
            if !rearranges || position != 0 || self.0[node.outputs[0]].is_none() {
                return Some((node, position));
            }
            value = node.outputs[0];
        }
    }

    /// The sources that the user is meant to feed, in the order of `external_input` and then of first use.
    ///
    /// They are those that the init net leaves out or fills with a single zero. If there are none, the data has a
    /// placeholder of its full size, and is told from the weights by being the first operand of its operator.
    /// A detector's `im_info` is an input however it is filled.
    pub fn inputs(&self, flow: &Dataflow, header: &NetDef, fills: &Fills, values: &[Option<Value>]) -> Vec<ValueId> {
        let position = |source: ValueId| self.consumer(source).map(|(_, position)| position);
        let is_placeholder = |source: ValueId| {
            let is_bias = || self.consumer(source).is_some_and(|(node, position)| position > 0 && has_weights(node));
            fills.zeros.contains(&flow.names[source])
                && !is_bias()
                && (!fills.draws_weights || position(source) == Some(0))
        };
        let sources = || flow.sources.iter().copied();
        let mut inputs: Vec<_> =
            sources().filter(|&source| values[source].is_none() || is_placeholder(source)).collect();
        // A filled blob that the net overwrites is state, unless nothing else could be the input.
        let is_state = |source: &ValueId| values[*source].is_some() && flow.successor(*source).is_some();
        if !inputs.iter().all(is_state) {
            inputs.retain(|source| !is_state(source));
        }
        if inputs.is_empty() {
            let operands = || sources().filter(|&source| position(source) == Some(0));
            inputs.extend(operands().find(|source| !is_state(source)).or_else(|| operands().next()));
        }
        let describes_image = |source: &ValueId| {
            let kind = self.0[*source]
                .filter(|(_, position)| *position == 2)
                .map(|(node, _)| node.operator.definition().kind());
            kind.is_some_and(|kind| kind.starts_with("GenerateProposals") || kind == "BBoxTransform")
                && !inputs.contains(source)
        };
        inputs.extend(sources().filter(describes_image).collect::<Vec<_>>());
        inputs.sort_by_key(|&input| {
            header.external_input.iter().position(|name| *name == flow.names[input]).unwrap_or(usize::MAX)
        });
        inputs
    }

    /// What is known of an input: the shape of a full placeholder, or else what the first layer's weights need.
    pub fn describe(&self, input: ValueId, placeholder: Option<&Value>, facts: &[Fact]) -> Fact {
        if let Some(tensor) = placeholder.and_then(Value::as_tensor).filter(|tensor| tensor.len() > 1) {
            return Fact::like(tensor);
        }
        let mut value = input;
        while let Some((node, 0)) = self.0[value] {
            let weights =
                node.inputs.get(1).and_then(|&weights| facts[weights].dims.as_ref()).filter(|dims| dims.len() >= 2);
            if let (Some(op), Some(weights)) = (node.operator.arguments::<Conv>(), weights) {
                let (mut dims, axis) =
                    (Dims::from_elem(Dim::UNKNOWN, weights.len()), op.window.order.channel_axis(weights.len()));
                dims[axis] = weights[axis] * op.group.into();
                return Fact::new(DType::F32, dims);
            } else if let (Some(FullyConnected { axis: 1, axis_w: 1, .. }), Some(weights), "FC") =
                (node.operator.arguments(), weights, node.operator.definition().kind())
            {
                return Fact::new(DType::F32, [Dim::UNKNOWN, weights[1..].volume()]);
            } else if node.operator.definition().kind().starts_with("PackedInt8BGRANHWC") {
                return Fact::new(DType::U8, [Dim::UNKNOWN, Dim::UNKNOWN, Dim::UNKNOWN, 4.into()]);
            } else if !node.operator.declaration().is_elementwise
                && !["SpatialBN", "StopGradient", "Copy", "PadImage"].contains(&node.operator.definition().kind())
            {
                break;
            }
            value = node.outputs[0];
        }
        Fact::default()
    }

    /// The declared outputs, or else the blobs that nothing reads. Operators' bookkeeping outputs are left out.
    pub fn outputs(&self, flow: &Dataflow, header: &NetDef) -> Vec<String> {
        let (mut unread, mut bookkeeping) = (Vec::new(), HashSet::new());
        for node in &flow.nodes {
            let is_read_within = |value: &ValueId| self.0[*value].is_some_and(|(reader, _)| !reader.is_merge);
            let is_temporary = node.is_merge && node.inputs[1..].iter().any(is_read_within);
            let has_bookkeeping = ["Concat", "DepthConcat", "Reshape", "Dropout", "SpatialBN", "LRN"]
                .contains(&node.operator.definition().kind());
            for (position, &output) in
                node.outputs.iter().enumerate().filter(|(_, output)| flow.last(&flow.names[**output]) == Some(**output))
            {
                if position > 0 && has_bookkeeping {
                    bookkeeping.insert(&flow.names[output]);
                } else if self.0[output].is_none() && !is_temporary {
                    unread.push(flow.names[output].clone());
                }
            }
        }
        let declared: Vec<_> =
            header.external_output.iter().filter(|name| !bookkeeping.contains(name)).cloned().collect();
        if declared.is_empty() { unread } else { declared }
    }
}

fn has_weights(node: &Node) -> bool {
    ["Conv", "FC", "SpatialBN", "InstanceNorm", "Affine", "PRelu"]
        .iter()
        .any(|kind| node.operator.definition().kind().starts_with(kind))
}
