//! Runs a program on a GPU, an operator at a time.
//!
//! An operator runs there if any of its inputs lies there. So arithmetic on sizes stays on the host, and never waits.

use std::collections::HashMap;

use demitasse_graph::{Node, ValueId};
use demitasse_runtime::device::moved;
use demitasse_runtime::{Result, Value, interrupt, truth};
use parking_lot::Mutex;

use crate::program::{Program, Structure};

/// The constants that have been uploaded.
#[derive(Default)]
pub(crate) struct Uploads(Mutex<HashMap<ValueId, Value>>);

impl Program {
    fn constant(&self, id: ValueId, gpu: u16) -> Result<Value> {
        let value = self.facts[id].to_value().unwrap_or_default();
        if value.as_tensor().is_none_or(|tensor| tensor.is_short_list()) {
            return Ok(value);
        }
        let known = self.uploads.0.lock().get(&id).cloned();
        let uploaded = known.map_or_else(|| moved(&value, Some(gpu)), Ok)?;
        Ok(self.uploads.0.lock().entry(id).or_insert(uploaded).clone())
    }

    /// [`Self::run`] on a GPU.
    pub fn run_on_gpu(&self, structure: &Structure, variables: Vec<Value>, gpu: u16) -> Result<Vec<Value>> {
        let mut values = HashMap::new();
        for (&id, value) in structure.variables.iter().zip(&variables) {
            values.insert(id, moved(value, Some(gpu))?);
        }
        let get =
            |values: &HashMap<ValueId, Value>, id| values.get(&id).cloned().map_or_else(|| self.constant(id, gpu), Ok);
        for (place, node) in self.order.iter().map(|&position| &structure.flow.nodes[position]).enumerate() {
            interrupt::current().check()?;
            let mut holds = |condition: ValueId| {
                // It is downloaded once, for all the nodes of its branches.
                let value = moved(&get(&values, condition)?, None)?;
                truth(values.entry(condition).insert_entry(value).get().tensor("the condition")?, "of an If")
            };
            let Node { operator, inputs, outputs, guards, is_merge } = node;
            if guards.iter().try_fold(true, |runs, &(condition, wanted)| {
                Ok::<_, demitasse_runtime::Error>(runs && holds(condition)? == wanted)
            })? {
                let results = match is_merge.then(|| holds(inputs[0])).transpose()? {
                    Some(holds) => vec![get(&values, inputs[if holds { 1 } else { 2 }])?],
                    None => {
                        operator.evaluate(inputs.iter().map(|&id| get(&values, id)).collect::<Result<Vec<_>>>()?)?
                    }
                };
                values.extend(outputs.iter().copied().zip(results));
            }
            node.reads().filter(|&id| self.read_until[id] == place + 1).for_each(|id| drop(values.remove(&id)));
        }
        structure.results.iter().map(|&id| moved(&get(&values, id)?, Some(gpu))).collect()
    }
}
