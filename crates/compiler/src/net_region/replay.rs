//! Computes a region's deferred blobs, by running its plain operators on what one run read.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use demitasse_ir::ValueId;
use demitasse_runtime::{Deferred, Result, Value};
use parking_lot::Mutex;

use super::Plain;

pub(super) struct Replay {
    plain: Arc<Plain>,
    progress: Mutex<Progress>,
}

struct Progress {
    /// The region's inputs, and all that was computed from them so far.
    values: HashMap<ValueId, Value>,
    nodes_run: usize,
}

impl Replay {
    pub fn new(plain: Arc<Plain>, inputs: HashMap<ValueId, Value>) -> Self {
        Self { plain, progress: Mutex::new(Progress { values: inputs, nodes_run: 0 }) }
    }
}

impl Deferred for Replay {
    fn compute(&self, value: ValueId) -> Result<Value> {
        let Plain { graph, reads } = &*self.plain;
        reads[value].fetch_add(1, Relaxed);
        let Progress { values, nodes_run } = &mut *self.progress.lock();
        while !values.contains_key(&value) {
            let node = &graph[graph.body.nodes[*nodes_run]];
            let results = node.operator.evaluate(node.inputs.iter().map(|input| values[input].clone()))?;
            values.extend(node.outputs.iter().copied().zip(results));
            *nodes_run += 1;
        }
        Ok(values[&value].clone())
    }
}
