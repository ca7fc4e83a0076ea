//! A net as values that are each written once, and what is known of them before it runs.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use demitasse_proto::OperatorDef;
use demitasse_runtime::{Error, Fact, Operator, Registry, Result, interrupt};

/// Numbers a value of a [`Dataflow`].
pub type ValueId = usize;

/// An operator with the values that it reads and writes.
#[allow(missing_docs)]
pub struct Node {
    pub operator: Arc<Operator>,
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<ValueId>,
}

/// The operators of a net, in order, joined by values in place of blob names.
#[derive(Default)]
pub struct Dataflow {
    /// The operators.
    pub nodes: Vec<Node>,
    /// The blob that holds each value.
    pub names: Vec<String>,
    /// The values that are read before any operator writes their blob, in the order of their first use.
    pub sources: Vec<ValueId>,
    /// The value that each blob holds at the end.
    last: HashMap<String, ValueId>,
}

impl Dataflow {
    /// Parses every operator. An error names all the types that the registry lacks.
    pub fn new(registry: &Registry, operators: Vec<OperatorDef>) -> Result<Self> {
        let unknown: BTreeSet<_> =
            operators.iter().map(OperatorDef::kind).filter(|kind| registry.find(kind).is_none()).collect();
        if unknown.len() > 1 {
            return Err(Error::unsupported(format!(
                "the net uses operators that Demitasse does not have: {unknown:?}"
            )));
        }
        let mut flow = Self::default();
        for (index, definition) in operators.into_iter().enumerate() {
            let inputs = definition.input.iter().map(|name| flow.read(name)).collect();
            let outputs = definition.output.iter().map(|name| flow.write(name)).collect();
            flow.nodes.push(Node {
                operator: Arc::new(Operator::new(registry, definition, Some(index))?),
                inputs,
                outputs,
            });
        }
        Ok(flow)
    }

    /// The value that a blob holds at the end. One that the net never names becomes a source.
    pub fn read(&mut self, name: &str) -> ValueId {
        self.last(name).unwrap_or_else(|| {
            self.sources.push(self.names.len());
            self.write(name)
        })
    }

    fn write(&mut self, name: &str) -> ValueId {
        self.last.insert(name.into(), self.names.len());
        self.names.push(name.into());
        self.names.len() - 1
    }

    /// The value that a blob holds at the end, if the net names it.
    pub fn last(&self, name: &str) -> Option<ValueId> {
        self.last.get(name).copied()
    }

    /// What a source's blob holds at the end, if the net overwrites it.
    pub fn successor(&self, source: ValueId) -> Option<ValueId> {
        self.last(&self.names[source]).filter(|&last| last != source)
    }

    /// The nodes that `outputs` depend on, in order. A value whose fact is a constant depends on none.
    ///
    /// Nodes without outputs exist for their effects, and are included if `with_effects`.
    pub fn needed(&self, outputs: &[ValueId], facts: &[Fact], with_effects: bool) -> Vec<&Node> {
        let mut wanted = vec![false; self.names.len()];
        outputs.iter().for_each(|&output| wanted[output] = true);
        let mut nodes = Vec::new();
        for node in self.nodes.iter().rev() {
            let computes_wanted = node.outputs.iter().any(|&output| wanted[output] && facts[output].value.is_none());
            if computes_wanted || (with_effects && node.outputs.is_empty()) {
                node.inputs.iter().for_each(|&input| wanted[input] = true);
                nodes.push(node);
            }
        }
        nodes.reverse();
        nodes
    }

    /// Completes `facts`, one for each value, for what `outputs` depend on. Pure operators on constants are run.
    pub fn propagate(&self, outputs: &[ValueId], facts: &mut [Fact], with_effects: bool) -> Result<()> {
        let interrupt = interrupt::current();
        for node in self.needed(outputs, facts, with_effects) {
            interrupt.check()?;
            let inputs = node.input_facts(facts);
            let constants: Option<Vec<_>> = inputs.iter().map(|fact| fact.value.clone()).collect();
            let found = match constants.filter(|_| node.operator.declaration().is_pure) {
                Some(constants) => node.operator.evaluate(constants)?.iter().map(Fact::from).collect(),
                None => node.operator.infer(&inputs)?,
            };
            node.outputs.iter().zip(found).for_each(|(&output, fact)| facts[output] = fact);
        }
        Ok(())
    }
}

impl Node {
    /// The facts of its inputs, out of those of all values.
    pub fn input_facts<'a>(&self, facts: &'a [Fact]) -> Vec<&'a Fact> {
        self.inputs.iter().map(|&input| &facts[input]).collect()
    }
}
