//! The one graph that a model is read into, rewritten in, run from and written from.
//!
//! A [`Graph`] has values, each written once and described by a fact, and nodes, each a parsed operator. A branch holds
//! its two sides as sub-graphs, and a [`Loop`] its body. A [`Rule`] looks at one node, usually through a [`Pattern`],
//! and returns a [`Patch`].

mod display;
mod graph;
mod infer;
mod loops;
mod net;
mod patch;
mod pattern;
mod prune;
mod rewrite;
mod splice;
mod verify;

pub use graph::{BlobNames, Block, Graph, Node, NodeId, ValueId};
pub use loops::{Invariants, Loop};
pub use net::{Pinned, Surroundings};
pub use patch::{Patch, Unpack};
pub use pattern::{Match, Pattern};
pub use rewrite::Rule;
pub use splice::Spliced;
