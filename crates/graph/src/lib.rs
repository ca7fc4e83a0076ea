//! Net in, net out: gradients, copies of nets and their parts, and copies between devices.

mod backward;
mod cloning;
mod devices;
mod gradient_blobs;
pub mod ssa;

pub use backward::{Backward, BackwardPass, Differentiate, check_stop_gradients};
pub use cloning::{PartialClone, Renames, clone_net, rename_blobs};
pub use devices::{Device, Placement, blob_devices};
