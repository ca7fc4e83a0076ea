//! What the operators that hold a net share.

use std::collections::HashSet;
use std::sync::OnceLock;

use demitasse_proto::NetDef;
use demitasse_runtime::{Net, Result, Workspace, WorkspaceCall};
use demitasse_tensor::Tensor;

/// A net that is bound when it first runs. A branch that never runs may therefore read blobs that do not exist.
#[derive(Default)]
pub(crate) struct LazyNet(OnceLock<Net>);

impl LazyNet {
    pub(crate) fn run(&self, workspace: &Workspace, definition: &NetDef) -> Result<()> {
        match self.0.get() {
            Some(net) => net.run(),
            None => {
                let net = Net::new(workspace, definition.clone())?;
                self.0.get_or_init(|| net).run()
            }
        }
    }
}

/// A snapshot of an input's tensor.
pub(crate) fn tensor(call: &WorkspaceCall<'_>, input: usize) -> Result<Tensor> {
    call.inputs[input].fetch(&call.definition.input[input])
}

/// Whether an operator of `net` writes this blob.
pub(crate) fn writes(net: &NetDef, name: &str) -> bool {
    net.op.iter().flat_map(|operator| &operator.output).any(|output| output == name)
}

fn find_free<'a>(net: &'a NetDef, written: &mut HashSet<&'a String>, free: &mut Vec<&'a String>) {
    for operator in &net.op {
        free.extend(operator.input.iter().filter(|name| !written.contains(name)));
        if operator.kind() != "Do" {
            for inner in operator.arg.iter().filter_map(|argument| argument.n.as_ref()) {
                find_free(inner, &mut written.clone(), free);
            }
        }
        written.extend(&operator.output);
    }
}

/// A workspace for `net`, and the names of the blobs that it shares with `outer`: those that the net reads before it
/// writes them, unless they are among `own`.
///
/// The workspace is not a child of `outer`, since an operator that kept a child would keep its own workspace alive.
pub(crate) fn enclosure(outer: &Workspace, net: &NetDef, own: &[String]) -> (Workspace, HashSet<String>) {
    let inner = Workspace::new(outer.registry());
    let mut free = Vec::new();
    let mut shared = HashSet::new();
    find_free(net, &mut own.iter().collect(), &mut free);
    for (name, blob) in free.into_iter().filter_map(|name| Some((name, outer.find_blob(name)?))) {
        inner.insert_blob(name, blob);
        shared.insert(name.clone());
    }
    own.iter().for_each(|name| drop(inner.create_blob(name)));
    (inner, shared)
}
