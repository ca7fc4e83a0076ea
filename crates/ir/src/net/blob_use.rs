//! The blobs that an operator uses through the nets in its arguments.

use std::collections::{BTreeSet, HashSet};

use demitasse_proto::OperatorDef;

/// The operators of the nets in an operator's arguments, one list for each net.
pub(super) fn inner_nets(operator: &OperatorDef) -> impl Iterator<Item = &[OperatorDef]> {
    operator.arg.iter().filter_map(|argument| argument.n.as_deref()).map(|net| net.op.as_slice())
}

/// What the nets in an operator's arguments read and write, at any depth.
#[derive(Default)]
pub(super) struct InnerBlobs<'a> {
    /// The blobs that they may read before they write them.
    pub reads: BTreeSet<&'a str>,
    pub writes: BTreeSet<&'a str>,
}

impl<'a> InnerBlobs<'a> {
    pub fn of(operator: &'a OperatorDef) -> Self {
        let mut blobs = Self::default();
        for net in inner_nets(operator) {
            let mut written = HashSet::new();
            for inner in net {
                let nested = Self::of(inner);
                let reads = inner.input.iter().map(String::as_str).chain(nested.reads);
                blobs.reads.extend(reads.filter(|name| !written.contains(name)));
                blobs.writes.extend(nested.writes);
                written.extend(inner.output.iter().map(String::as_str));
            }
            blobs.writes.extend(written);
        }
        blobs
    }
}
