//! Operators that run other nets.

use std::sync::OnceLock;

use demitasse_proto::NetDef;
use demitasse_runtime::{Arguments, Net, Registry, Result, WorkspaceCall, truth};

#[derive(Arguments)]
struct If {
    then_net: NetDef,
    else_net: Option<NetDef>,
    /// Each is bound when it is first taken, so the other may read blobs that never come to exist.
    #[state]
    bound: [OnceLock<Net>; 2],
}

impl If {
    fn run(&self, call: &WorkspaceCall<'_>) -> Result<()> {
        let name = &call.definition.input[0];
        let holds = truth(&call.inputs[0].fetch(name)?, name)?;
        let (definition, bound) =
            (if holds { Some(&self.then_net) } else { self.else_net.as_ref() }, &self.bound[usize::from(holds)]);
        match (bound.get(), definition) {
            (Some(net), _) => net.run(),
            (None, Some(definition)) => {
                let net = Net::new(call.workspace, definition.clone())?;
                bound.get_or_init(|| net).run()
            }
            (None, None) => Ok(()),
        }
    }
}

pub(crate) fn register(ops: &Registry) {
    ops.declare::<If>("Runs `then_net` if the condition holds, and otherwise `else_net`, in the same workspace.")
        .inputs("condition, read?...")
        .outputs("written?...")
        .inline_nets()
        .run_in_workspace(If::run);
}
