//! Turns a net with frozen weights into a [`Model`].
//!
//! For each shape of input, the net (or each stage of it: see `program`) becomes a plan in six passes:
//!
//! 1. `Dataflow::propagate` finds every shape and folds the constants.
//! 2. `lower` picks a fast form for each operator that has one, with the channels last.
//! 3. `route` composes chains of concatenations, splits and shuffles.
//! 4. `fuse` moves normalisation, sums and activations into the convolutions before them.
//! 5. `chain` joins steps whose large images can pass between them a few lines at a time.
//! 6. `memory` lets values lie inside one another, and shares buffers between those that do not live together.

mod chain;
mod execute;
mod fuse;
mod gpu;
mod graph;
mod interpreter;
mod lower;
mod memory;
mod model;
mod plan;
mod program;
mod route;
mod signature;
mod tail;

pub use execute::Timing;
pub use model::{Layer, Model, Options};
pub use signature::Port;
