//! Turns a graph with frozen weights into a [`Model`].
//!
//! Once for a set of weights, `rewrite` simplifies the graph and `partition` cuts it into regions. A region runs in a
//! `workspace`, is a branch or a loop, or belongs to the model's back end: `cpu` or `torch`. `stages` has that back end plan
//! its regions for each shape of input, and `program` runs the regions in order.
//!
//! `net_region` runs parts of a workspace's nets as such programs.

mod backend;
mod cpu;
mod model;
mod net_region;
mod outline;
mod partition;
mod program;
mod rewrite;
mod scanned;
mod stages;
mod torch;
mod workspace;

pub use backend::Timing;
pub use model::{Layer, Model, Options, Port};
pub use net_region::find_regions;
pub use outline::{RegionOutline, StepOutline};
