//! Algorithms on whole nets: gradients, shapes, cloning, sharing memory and copies between devices.

mod backward;
mod cloning;
mod control_flow;
mod devices;
mod fills;
mod gradient_blobs;
pub mod memory;
mod predictor;
mod shapes;
pub mod ssa;

pub use backward::{Backward, BackwardPass, Differentiate, check_stop_gradients};
pub use cloning::{PartialClone, Renames, clone_net, rename_blobs};
pub use control_flow::{BodyBackward, DenseGrads, differentiate_control_flow, is_control_flow};
pub use devices::{DeviceKey, Placement, blob_devices};
pub use fills::fill_operators;
pub use predictor::extract_predictor;
pub use shapes::infer_shapes;
