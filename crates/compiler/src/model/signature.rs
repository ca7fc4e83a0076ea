//! Finds a Caffe2 model's real inputs and outputs, which files declare loosely or not at all.

use std::collections::{HashMap, HashSet};

use demitasse_ir::{Graph, Node, ValueId};
use demitasse_ops::roles::Roles;
use demitasse_proto::OperatorDef;
use demitasse_runtime::{Fact, Value};

/// How many element-wise operators a weight may pass through on the way to its layer.
const MAX_STEPS_TO_LAYER: usize = 16;

/// What the init net's operators say about the blobs that they write.
#[derive(Default)]
pub(super) struct Fills {
    /// Exporters fill each input with a single zero, so that the predict net can be created.
    single_zeros: HashSet<String>,
    /// Whether the net makes weights that are yet to be trained. Then a single zero is more likely a bias.
    draws_weights: bool,
}

impl Fills {
    pub fn note(&mut self, operator: &OperatorDef) {
        let is_single = operator.argument("shape").is_some_and(|shape| matches!(shape.ints[..], [] | [..=1]));
        let value = operator.argument("value");
        let is_zero = value.is_none_or(|value| value.f.unwrap_or(0.0) == 0.0 && value.i.unwrap_or(0) == 0);
        // `mobile_exporter` writes a matrix of one zero.
        let is_exported = operator.argument("shape").is_some_and(|shape| shape.ints == [1, 1])
            && operator.argument("values").is_some_and(|values| values.floats == [0.0]);
        match operator.kind() {
            "GivenTensorFill" if is_exported => self.single_zeros.extend(operator.output.iter().cloned()),
            "ConstantFill" if is_single && is_zero => self.single_zeros.extend(operator.output.iter().cloned()),
            "XavierFill" | "MSRAFill" | "GaussianFill" | "UniformFill" => self.draws_weights = true,
            _ => {}
        }
    }
}

/// A node that reads a value, and at which position.
type Use<'g> = (&'g Node, usize);

/// The first use of each value of a graph.
pub(crate) struct Uses<'g> {
    graph: &'g Graph,
    first: HashMap<ValueId, Use<'g>>,
}

impl<'g> Uses<'g> {
    pub fn new(graph: &'g Graph) -> Self {
        let mut first = HashMap::new();
        for node in graph.walk().into_iter().map(|id| &graph[id]) {
            for (position, &input) in node.inputs.iter().enumerate() {
                first.entry(input).or_insert((node, position));
            }
        }
        Self { graph, first }
    }

    /// The first use of a value, past the operators that only rearrange it.
    fn consumer(&self, value: ValueId) -> Option<Use<'g>> {
        let onward = |&(node, position): &Use<'g>| {
            if position == 0 && node.operator.rearranges() { self.first.get(&node.outputs[0]).copied() } else { None }
        };
        std::iter::successors(self.first.get(&value).copied(), onward).last()
    }

    pub fn is_first_operand(&self, value: ValueId) -> bool {
        self.consumer(value).is_some_and(|(_, position)| position == 0)
    }

    fn is_weight(&self, value: ValueId) -> bool {
        self.consumer(value).is_some_and(|(node, position)| node.operator.is_weight(position))
    }

    /// Whether a value is a layer's weight, perhaps after some arithmetic on it.
    pub fn becomes_weight(&self, value: ValueId) -> bool {
        let onward = |&(node, _): &Use<'g>| {
            if node.operator.declaration().is_elementwise { self.consumer(node.outputs[0]) } else { None }
        };
        let mut uses = std::iter::successors(self.consumer(value), onward).take(MAX_STEPS_TO_LAYER);
        uses.any(|(node, position)| node.operator.is_weight(position))
    }

    /// Whether a value is the second operand of a sum or the like, as a bias is.
    fn is_like_bias(&self, value: ValueId) -> bool {
        self.consumer(value).is_some_and(|(node, position)| position > 0 && node.operator.declaration().is_elementwise)
    }

    /// What is known of an input: the shape of a full placeholder, or else what the first layer's weights need.
    pub fn describe(&self, input: ValueId, placeholder: Option<&Value>, facts: &[Fact]) -> Fact {
        if let Some(tensor) = placeholder.and_then(Value::as_tensor).filter(|tensor| tensor.len() > 1) {
            return Fact::like(tensor);
        }
        let mut value = input;
        while let Some(&(node, 0)) = self.first.get(&value) {
            let weights = node.inputs.get(1).and_then(|&weights| facts[weights].dims.as_deref());
            if let Some(expected) = node.operator.expected_input(weights) {
                return expected;
            }
            if !node.operator.keeps_channels() {
                break;
            }
            value = node.outputs[0];
        }
        Fact::default()
    }
}

/// Tells a net's data from its weights.
pub(super) struct InputFinder<'a> {
    pub uses: Uses<'a>,
    /// The net's `external_input`.
    pub declared: &'a [String],
    pub fills: &'a Fills,
    /// What the init net left in each source.
    pub initial: &'a HashMap<ValueId, Value>,
}

impl InputFinder<'_> {
    /// The sources that the user is meant to feed, in the order of `external_input` and then of first use.
    ///
    /// Where it is open which of several sources is the data, all are listed, so that the user must name one.
    pub fn inputs(&self) -> Vec<ValueId> {
        let graph = self.uses.graph;
        let mut inputs = self.sources(|source| !self.initial.contains_key(&source) || self.is_marked(source));
        if !inputs.iter().all(|&input| self.is_state(input)) {
            inputs.retain(|&input| !self.is_state(input));
        }
        if inputs.iter().all(|input| self.initial.contains_key(input)) {
            inputs = self.among_filled(inputs);
        }
        // A detector's `im_info` is an input however it is filled.
        let describes_image =
            |&(node, position): &Use<'_>| node.operator.declaration().inputs.name(position) == Some("im_info");
        inputs.extend(self.sources(|source| self.uses.first.get(&source).is_some_and(describes_image)));

        let position = |input: ValueId| self.declared.iter().position(|name| *name == graph.names[input]);
        inputs.sort_by_cached_key(|&input| (position(input).unwrap_or(usize::MAX), input));
        inputs.dedup();
        inputs
    }

    /// The sources that pass a test, in the order of their first use.
    fn sources(&self, test: impl Fn(ValueId) -> bool) -> Vec<ValueId> {
        self.uses.graph.sources.iter().copied().filter(|&source| test(source)).collect()
    }

    /// Whether a source has the single zero by which exporters mark an input.
    fn is_marked(&self, source: ValueId) -> bool {
        self.fills.single_zeros.contains(&self.uses.graph.names[source])
            && !self.uses.is_weight(source)
            && (!self.fills.draws_weights || self.uses.is_first_operand(source))
    }

    /// Whether a source holds only zeros, as a placeholder of the data's full size does.
    fn is_blank(&self, source: ValueId) -> bool {
        let Some(tensor) = self.initial.get(&source).and_then(Value::as_tensor) else { return false };
        match tensor.as_slice::<f32>() {
            Ok(values) => values.iter().all(|&value| value == 0.0),
            Err(_) => tensor.as_bytes().is_ok_and(|bytes| bytes.iter().all(|&byte| byte == 0)),
        }
    }

    /// Whether a source is filled, and overwritten by the net.
    fn is_state(&self, source: ValueId) -> bool {
        self.initial.contains_key(&source) && self.uses.graph.successor(source).is_some()
    }

    /// Whether a source is where data would be: an operator's first operand, or blank indices into one.
    fn leads(&self, source: ValueId) -> bool {
        let holds_integers =
            self.initial.get(&source).and_then(Value::as_tensor).is_some_and(|x| x.dtype().is_integer());
        self.uses.is_first_operand(source) || (holds_integers && self.is_blank(source))
    }

    /// The source that `external_input` names first, unless the graph shows that it is no data.
    fn declared_first(&self) -> Option<ValueId> {
        let graph = self.uses.graph;
        let name = self.declared.first()?;
        let source = graph.sources.iter().copied().find(|&source| graph.names[source] == *name)?;
        let is_data =
            self.uses.first.contains_key(&source) && !self.uses.becomes_weight(source) && !self.is_state(source);
        is_data.then_some(source)
    }

    /// The inputs of a net whose init net fills every source, given those that it marks.
    fn among_filled(&self, mut marked: Vec<ValueId>) -> Vec<ValueId> {
        match self.declared_first() {
            Some(first) if marked.contains(&first) => marked,
            Some(first) if self.leads(first) && self.is_blank(first) => {
                marked.retain(|&other| !self.uses.is_like_bias(other));
                [vec![first], marked].concat()
            }
            Some(first) if self.leads(first) && marked.iter().all(|&other| self.uses.is_like_bias(other)) => {
                [vec![first], marked].concat()
            }
            _ if !marked.is_empty() => marked,
            Some(first) => {
                let leaders = self.leaders();
                match (self.is_blank(first), leaders.iter().any(|&leader| self.is_blank(leader))) {
                    (true, false) => vec![first],
                    (false, true) => leaders,
                    _ => [vec![first], leaders].concat(),
                }
            }
            None => self.leaders(),
        }
    }

    /// The sources that the graph alone suggests: those that lead, and of those the blank ones if there are any.
    fn leaders(&self) -> Vec<ValueId> {
        let mut leaders = self.sources(|source| self.leads(source) && !self.uses.becomes_weight(source));
        let preferences: [&dyn Fn(ValueId) -> bool; 2] =
            [&|source| !self.is_state(source), &|source| self.is_blank(source)];
        for is_preferred in preferences {
            if leaders.iter().any(|&leader| is_preferred(leader)) {
                leaders.retain(|&leader| is_preferred(leader));
            }
        }
        leaders
    }
}

/// The declared outputs, or else the blobs that nothing reads. What an operator keeps for its gradient is left out.
pub(super) fn output_names(graph: &Graph, declared: &[String]) -> Vec<String> {
    // For each blob whose last write is unread, when that was.
    let mut unread = HashMap::new();
    let mut auxiliary = HashSet::new();
    for (time, node) in graph.walk().into_iter().map(|id| &graph[id]).enumerate() {
        let definition = node.operator.definition();
        if node.is_branch() {
            unread.remove(&definition.input[0]);
            for (position, &output) in node.outputs.iter().enumerate() {
                unread.entry(&graph.names[output]).and_modify(|written| *written = (time, position));
            }
            continue;
        }
        definition.input.iter().for_each(|name| _ = unread.remove(name));
        for (position, name) in definition.output.iter().enumerate() {
            if position > 0 && node.operator.has_auxiliary_outputs() {
                auxiliary.insert(name);
                unread.remove(name);
            } else {
                auxiliary.remove(name);
                unread.insert(name, (time, position));
            }
        }
    }
    let declared: Vec<_> = declared.iter().filter(|name| !auxiliary.contains(name)).cloned().collect();
    if !declared.is_empty() {
        return declared;
    }
    let mut names: Vec<_> = unread.keys().copied().cloned().collect();
    names.sort_by_key(|name| unread[name]);
    names
}
