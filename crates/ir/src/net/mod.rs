//! Caffe2's nets as graphs, and back.

mod blob_use;
mod pinned;
mod read;
mod write;

pub use self::pinned::Pinned;
pub use self::read::Surroundings;

/// The arguments that hold the sides of a branch.
const SIDES: [&str; 2] = ["then_net", "else_net"];
