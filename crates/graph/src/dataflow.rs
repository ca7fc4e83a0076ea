//! A net as values that are each written once, and what is known of them before it runs.
//!
//! The branches of an `If` are laid out in line. Their nodes carry a guard, and for each blob that either writes, a
//! *merge* after them picks the value of the branch that ran.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use demitasse_proto::OperatorDef;
use demitasse_runtime::{Error, ErrorKind, Fact, Operator, Registry, Result, interrupt, truth};
use demitasse_tensor::Dim;

/// Numbers a value of a [`Dataflow`].
pub type ValueId = usize;

/// A condition, and the value that it must have.
pub type Guard = (ValueId, bool);

/// An operator with the values that it reads and writes.
#[allow(missing_docs)]
pub struct Node {
    pub operator: Arc<Operator>,
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<ValueId>,
    /// It runs only if all of these hold, the outermost first.
    pub guards: Vec<Guard>,
    /// If so, the operator is an `If`, and the inputs are its condition and one blob after each branch.
    pub is_merge: bool,
}

/// The operators of a net, in order, joined by values in place of blob names.
#[derive(Default)]
pub struct Dataflow {
    /// The operators as the net lists them.
    pub operators: Vec<Arc<Operator>>,
    /// The same, with each `If` replaced by its branches and merges.
    pub nodes: Vec<Node>,
    /// The blob that holds each value.
    pub names: Vec<String>,
    /// The values that are read before any operator writes their blob, in the order of their first use.
    pub sources: Vec<ValueId>,
    /// The value that each blob holds at the end.
    last: HashMap<String, ValueId>,
    /// For each value, the one that its blob held before.
    previous: Vec<Option<ValueId>>,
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
        flow.operators = flow.append(registry, operators, &[])?;
        Ok(flow)
    }

    fn append(
        &mut self,
        registry: &Registry,
        definitions: Vec<OperatorDef>,
        guards: &[Guard],
    ) -> Result<Vec<Arc<Operator>>> {
        let mut operators = Vec::new();
        for (index, definition) in definitions.into_iter().enumerate() {
            let operator = Arc::new(Operator::new(registry, definition, Some(index))?);
            let definition = operator.definition();
            if definition.kind() == "If" {
                self.append_branches(registry, &operator, guards).map_err(|error| operator.blame(error))?;
            } else {
                let inputs = definition.input.iter().map(|name| self.read(name)).collect();
                let outputs = definition.output.iter().map(|name| self.write(name)).collect();
                self.nodes.push(Node {
                    operator: operator.clone(),
                    inputs,
                    outputs,
                    guards: guards.into(),
                    is_merge: false,
                });
            }
            operators.push(operator);
        }
        Ok(operators)
    }

    fn append_branches(&mut self, registry: &Registry, operator: &Arc<Operator>, guards: &[Guard]) -> Result<()> {
        let (definition, mut written) = (operator.definition(), BTreeMap::<String, [Option<ValueId>; 2]>::new());
        let condition = self.read(&definition.input[0]);
        for (side, name) in ["then_net", "else_net"].into_iter().enumerate() {
            let (first, net) = (self.names.len(), definition.argument(name).and_then(|argument| argument.n.as_ref()));
            self.append(
                registry,
                net.map(|net| net.op.clone()).unwrap_or_default(),
                &[guards, &[(condition, side == 0)]].concat(),
            )?;
            // Undoes the branch's writes, so that the other starts from the same blobs.
            for value in (first..self.names.len()).rev().filter(|value| self.sources.binary_search(value).is_err()) {
                let name = self.names[value].clone();
                written.entry(name.clone()).or_default()[side].get_or_insert(value);
                match self.previous[value] {
                    Some(previous) => self.last.insert(name, previous),
                    None => self.last.remove(&name),
                };
            }
        }
        for (name, sides) in written {
            let [then, otherwise] = sides.map(|value| value.unwrap_or_else(|| self.read(&name)));
            let (inputs, outputs) = (vec![condition, then, otherwise], vec![self.write(&name)]);
            self.nodes.push(Node {
                operator: operator.clone(),
                inputs,
                outputs,
                guards: guards.into(),
                is_merge: true,
            });
        }
        Ok(())
    }

    /// The value that a blob holds at the end. One that the net never names becomes a source.
    pub fn read(&mut self, name: &str) -> ValueId {
        self.last(name).unwrap_or_else(|| {
            self.sources.push(self.names.len());
            self.write(name)
        })
    }

    fn write(&mut self, name: &str) -> ValueId {
        self.previous.push(self.last.insert(name.into(), self.names.len()));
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

    /// The positions of the nodes that `outputs` depend on, in order. A value whose fact is a constant depends on none.
    ///
    /// Nodes without outputs exist for their effects, and are included if `with_effects`.
    pub fn needed_positions(&self, outputs: &[ValueId], facts: &[Fact], with_effects: bool) -> Vec<usize> {
        let mut wanted = vec![false; self.names.len()];
        outputs.iter().for_each(|&output| wanted[output] = true);
        let mut positions = Vec::new();
        for (position, node) in self.nodes.iter().enumerate().rev() {
            let computes_wanted = node.outputs.iter().any(|&output| wanted[output] && facts[output].value.is_none());
            if (computes_wanted || (with_effects && node.outputs.is_empty()))
                && !matches!(node.runs(facts), Ok(Some(false)))
            {
                node.reads().for_each(|value| wanted[value] = true);
                positions.push(position);
            }
        }
        positions.reverse();
        positions
    }

    /// The nodes at [`Self::needed_positions`].
    pub fn needed(&self, outputs: &[ValueId], facts: &[Fact], with_effects: bool) -> Vec<&Node> {
        self.needed_positions(outputs, facts, with_effects).into_iter().map(|position| &self.nodes[position]).collect()
    }

    /// Completes `facts`, one for each value, for what `outputs` depend on. Pure operators on constants are run.
    pub fn propagate(&self, outputs: &[ValueId], facts: &mut [Fact], with_effects: bool) -> Result<()> {
        for node in self.needed(outputs, facts, with_effects) {
            match node.runs(facts)? {
                Some(true) => node.propagate(facts)?,
                Some(false) => {}
                // A branch may well be guarded against the very inputs that would make it fail.
                None => node
                    .propagate(facts)
                    .or_else(|error| if error.kind() == ErrorKind::Interrupted { Err(error) } else { Ok(()) })?,
            }
        }
        Ok(())
    }
}

impl Node {
    /// The facts of its inputs, out of those of all values.
    pub fn input_facts<'a>(&self, facts: &'a [Fact]) -> Vec<&'a Fact> {
        self.inputs.iter().map(|&input| &facts[input]).collect()
    }

    /// Its inputs, and the conditions of its guards.
    pub fn reads(&self) -> impl Iterator<Item = ValueId> {
        self.inputs.iter().copied().chain(self.guards.iter().map(|&(condition, _)| condition))
    }

    /// Whether it runs, and for a merge also which value it takes, if the facts tell.
    pub fn runs(&self, facts: &[Fact]) -> Result<Option<bool>> {
        let mut is_decided = true;
        for &(condition, wanted) in &self.guards {
            match decision(&facts[condition])? {
                Some(found) if found != wanted => return Ok(Some(false)),
                found => is_decided &= found.is_some(),
            }
        }
        Ok((is_decided && (!self.is_merge || self.merged(facts)?.is_some())).then_some(true))
    }

    /// The value that a merge takes, if the facts tell.
    pub fn merged(&self, facts: &[Fact]) -> Result<Option<ValueId>> {
        let holds = decision(&facts[self.inputs[0]]).map_err(|error| self.operator.blame(error))?;
        Ok(holds.map(|holds| self.inputs[if holds { 1 } else { 2 }]))
    }

    /// Sets the facts of its outputs from those of its inputs.
    pub fn propagate(&self, facts: &mut [Fact]) -> Result<()> {
        interrupt::current().check()?;
        let inputs = self.input_facts(facts);
        let constants: Option<Vec<_>> = inputs.iter().map(|fact| fact.to_value()).collect();
        let found = match constants.filter(|_| self.operator.declaration().is_pure) {
            _ if self.is_merge => {
                vec![self.merged(facts)?.map_or_else(|| either(inputs[1], inputs[2]), |value| facts[value].clone())]
            }
            Some(constants) => self.operator.evaluate(constants)?.iter().map(Fact::from).collect(),
            None => self.operator.infer(&inputs)?,
        };
        self.outputs.iter().zip(found).for_each(|(&output, fact)| facts[output] = fact);
        Ok(())
    }
}

fn decision(condition: &Fact) -> Result<Option<bool>> {
    condition.value.as_ref().map(|value| truth(value, "of an If")).transpose()
}

/// What holds of a value that is one of two.
pub(crate) fn either(a: &Fact, b: &Fact) -> Fact {
    let shapes = a.dims.as_ref().zip(b.dims.as_ref()).filter(|(a, b)| a.len() == b.len());
    let dims = shapes.map(|(a, b)| a.iter().zip(b).map(|(&a, &b)| if a == b { a } else { Dim::UNKNOWN }).collect());
    let quantization = a.quantization.filter(|_| a.quantization == b.quantization);
    Fact { dtype: a.dtype.filter(|_| a.dtype == b.dtype), dims, value: None, quantization }
}
