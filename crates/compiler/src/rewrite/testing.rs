//! Tests a rule on a graph that is written as `Display` prints it.

use demitasse_ir::{Graph, Rule, Surroundings};
use demitasse_proto::OperatorDef;
use demitasse_runtime::Fact;
use demitasse_tensor::{DType, Tensor};

/// A tensor of distinct positive values.
pub(super) fn ramp(shape: &[usize]) -> Tensor {
    let values: Vec<_> = (0..shape.iter().product()).map(|index| 0.1 + (index * 7 % 11) as f32 / 4.0).collect();
    Tensor::from_slice(shape, &values).unwrap()
}

/// Reads a line such as `y = ReduceMean(x, axes=[-1])`. A list holds integers.
fn operator(line: &str) -> OperatorDef {
    let (outputs, call) = line.split_once(" = ").unwrap();
    let (kind, operands) = call.trim_end_matches(')').split_once('(').unwrap();
    let mut is_in_list = false;
    let ends_operand = |character: char| {
        is_in_list = character == '[' || is_in_list && character != ']';
        character == ',' && !is_in_list
    };
    let operands = operands.split(ends_operand).map(str::trim);
    let (arguments, inputs): (Vec<_>, Vec<_>) = operands.partition(|operand| operand.contains('='));
    let mut definition = OperatorDef::new(kind, inputs, outputs.split(", "));
    for (name, value) in arguments.iter().filter_map(|argument| argument.split_once('=')) {
        definition = if let Some(list) = value.strip_prefix('[') {
            let integers = list.trim_end_matches(']').split(',').map(|item| item.trim().parse::<i64>().unwrap());
            definition.with(name, integers.collect::<Vec<_>>())
        } else if let Ok(integer) = value.parse::<i64>() {
            definition.with(name, integer)
        } else {
            definition.with(name, value.parse::<f32>().unwrap())
        };
    }
    definition
}

fn evaluate(graph: &Graph, x: &Tensor) -> Vec<f64> {
    let mut facts = graph.facts.clone();
    facts[graph.blob("x").unwrap()] = Fact::constant(x.clone());
    for node in graph.body.nodes.iter().map(|&node| &graph[node]) {
        let inputs = node.inputs.iter().map(|&input| facts[input].to_value().unwrap());
        for (&output, value) in node.outputs.iter().zip(node.operator.evaluate(inputs).unwrap()) {
            facts[output] = Fact::from(&value);
        }
    }
    graph.body.outputs.iter().flat_map(|&output| facts[output].value.as_ref().unwrap().to_f64s().unwrap()).collect()
}

/// A graph whose input is `x`.
pub(super) struct Case {
    shape: Vec<usize>,
    weights: Vec<(&'static str, Tensor)>,
}

impl Case {
    pub fn new(shape: &[usize]) -> Self {
        Self { shape: shape.into(), weights: Vec::new() }
    }

    pub fn weight(mut self, name: &'static str, tensor: Tensor) -> Self {
        self.weights.push((name, tensor));
        self
    }

    pub fn number(self, name: &'static str, value: f32) -> Self {
        self.weight(name, Tensor::scalar(value))
    }

    /// Checks that the rule turns `before` into `after`, and that both compute the same.
    #[track_caller]
    pub fn check(&self, rule: Rule, before: &[&str], after: &[&str]) {
        let (last, lines) = before.split_last().unwrap();
        let operators = lines.iter().map(|line| operator(line)).collect();
        let mut graph = Graph::from_operators(operators, &Surroundings::default()).unwrap();
        graph.body.outputs = last.trim_start_matches("return ").split(", ").map(|name| graph.read_blob(name)).collect();
        let weights = self.weights.iter().map(|(name, tensor)| (*name, Fact::constant(tensor.clone())));
        for (name, fact) in weights.chain([("x", Fact::new(DType::F32, &self.shape))]) {
            let source = graph.read_blob(name);
            graph.facts[source] = fact;
        }
        graph.simplify().unwrap();
        let x = ramp(&self.shape);
        let wanted = evaluate(&graph, &x);

        graph.rewrite(&[rule]).unwrap();
        assert_eq!(graph.to_string().lines().collect::<Vec<_>>(), after);
        let found = evaluate(&graph, &x);
        assert_eq!(found.len(), wanted.len());
        assert!(found.iter().zip(&wanted).all(|(a, b)| (a - b).abs() < 1e-4), "{found:?} differs from {wanted:?}");
    }

    /// Checks that the rule leaves a graph as it is.
    #[track_caller]
    pub fn check_unchanged(&self, rule: Rule, lines: &[&str]) {
        self.check(rule, lines, lines);
    }
}
