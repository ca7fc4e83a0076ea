//! What can be known of a net's blobs by name, with no operator run.

use std::collections::HashMap;

use demitasse_proto::NetDef;
use demitasse_runtime::{Fact, Operator, Registry, Result};

/// Updates `facts` with what follows for each blob that `net` writes. Blobs that are not listed count as unknown.
pub fn infer_shapes(registry: &Registry, net: NetDef, facts: &mut HashMap<String, Fact>) -> Result<()> {
    let unknown = Fact::default();
    for (position, definition) in net.op.into_iter().enumerate() {
        let operator = Operator::new(registry, definition, Some(position))?;
        let definition = operator.definition();
        let inputs: Vec<_> = definition.input.iter().map(|name| facts.get(name).unwrap_or(&unknown)).collect();
        let outputs = operator.infer(&inputs)?;
        facts.extend(definition.output.iter().cloned().zip(outputs));
    }
    Ok(())
}
