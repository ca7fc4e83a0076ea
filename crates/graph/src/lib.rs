//! Algorithms on whole nets: gradients, shapes, ONNX export, copies of nets and their parts, and copies between devices.

mod backward;
mod cloning;
mod dataflow;
mod devices;
mod export;
mod gradient_blobs;
pub mod memory;
mod onnx_file;
mod predictor;
mod shapes;
pub mod ssa;

pub use backward::{Backward, BackwardPass, Differentiate, check_stop_gradients};
pub use cloning::{PartialClone, Renames, clone_net, rename_blobs};
pub use dataflow::{Dataflow, Guard, Node, ValueId};
pub use devices::{Device, Placement, blob_devices};
pub use export::export_onnx;
pub use predictor::extract_predictor;
pub use shapes::infer_shapes;
