//! Algorithms on whole nets: gradients, shapes, ONNX both ways, cloning, sharing memory and copies between devices.

mod backward;
mod cloning;
mod dataflow;
mod devices;
mod export;
mod fills;
mod gradient_blobs;
mod import;
mod lowered;
pub mod memory;
mod onnx_file;
mod predictor;
mod shapes;
pub mod ssa;

pub use backward::{Backward, BackwardPass, Differentiate, check_stop_gradients};
pub use cloning::{PartialClone, Renames, clone_net, rename_blobs};
pub use dataflow::{Dataflow, Guard, Node, ValueId};
pub use devices::{Device, Placement, blob_devices};
pub use export::lower_net;
pub use fills::fill_operators;
pub use import::{ExternalData, Imported, import_onnx, importable_operators};
pub use lowered::{Lowered, Terminal};
pub use predictor::extract_predictor;
pub use shapes::infer_shapes;
