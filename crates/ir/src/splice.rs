//! Adds the operators of a fragment to a graph.

use std::sync::Arc;

use demitasse_ops::compose::{Fragment, Origin};
use demitasse_proto::OperatorDef;
use demitasse_runtime::{Fact, Operator, Result};

use crate::{Graph, Node, NodeId, ValueId};

/// What [`Graph::splice`] added.
pub struct Spliced {
    /// The new nodes, for a block to list.
    pub nodes: Vec<NodeId>,
    /// The value of each of the fragment's outputs. It is not the target if it is an input, or an earlier output.
    pub outputs: Vec<Option<ValueId>>,
}

impl Graph {
    /// Adds a fragment that reads `inputs` and writes `targets`. Its errors will name `replaced`, if that is given.
    pub fn splice(
        &mut self,
        fragment: Fragment,
        inputs: &[ValueId],
        targets: &[ValueId],
        replaced: Option<&Arc<Operator>>,
    ) -> Result<Spliced> {
        let Fragment { values, parts, outputs, .. } = fragment;
        let given =
            |(origin, _): &(Origin, Fact)| if let Origin::Input(input) = origin { Some(inputs[*input]) } else { None };
        let mut ids: Vec<_> = values.iter().map(given).collect();
        for (&output, &target) in outputs.iter().zip(targets) {
            let Some(output) = output.filter(|&output| ids[output].is_none()) else { continue };
            ids[output] = Some(target);
            let (origin, fact) = &values[output];
            if replaced.is_none() || *origin == Origin::Constant {
                self.facts[target] = fact.clone();
            }
            if *origin == Origin::Constant {
                self.writers[target] = None;
                self.sources.push(target);
            }
        }

        let stem = targets.first().map_or(String::new(), |&target| self.names[target].clone());
        let mut nodes = Vec::new();
        for part in parts {
            let mut id_of = |value: usize| {
                *ids[value].get_or_insert_with(|| {
                    let name = self.fresh_name(&format!("{stem}_{}", self.names.len()));
                    match &values[value] {
                        (Origin::Constant, fact) => self.add_source(&name, fact.clone()),
                        (_, fact) => self.add_value(&name, fact.clone()),
                    }
                })
            };
            let inputs: Vec<_> = part.inputs.into_iter().map(&mut id_of).collect();
            let outputs: Vec<_> = part.outputs.into_iter().map(&mut id_of).collect();
            let mut operator = self.operator_between(part.definition, &inputs, &outputs)?;
            if let Some(replaced) = replaced {
                operator = operator.replacing(replaced.clone());
            }
            nodes.push(self.add_node(Node::new(operator.into(), inputs, outputs)));
        }
        Ok(Spliced { nodes, outputs: outputs.into_iter().map(|output| ids[output?]).collect() })
    }

    /// Parses an operator whose blobs are the names of these values.
    pub fn operator_between(
        &self,
        definition: OperatorDef,
        inputs: &[ValueId],
        outputs: &[ValueId],
    ) -> Result<Operator> {
        let definition = OperatorDef { input: self.names_of(inputs), output: self.names_of(outputs), ..definition };
        Operator::new(demitasse_ops::registry(), definition, None)
    }

    /// The name of each value.
    pub fn names_of(&self, values: &[ValueId]) -> Vec<String> {
        values.iter().map(|&value| self.names[value].clone()).collect()
    }
}
