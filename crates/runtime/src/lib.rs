//! Workspaces, blobs and nets, and everything that an operator is declared with.
//!
//! An operator's life: its [`Declaration`] stands in a [`Registry`]; an `OperatorDef` makes it an [`Operator`] with
//! parsed arguments; a [`Workspace`] binds that to blobs as a [`Step`]; and each run hands its kernel a [`Call`].

extern crate self as demitasse_runtime;

mod arguments;
mod blob;
mod call;
mod container;
pub mod data_type;
mod declaration;
mod deferred;
pub mod device;
mod error;
mod example;
mod external;
pub mod fork;
mod gradient;
mod inference;
pub mod interrupt;
mod net;
mod observer;
pub mod onnx;
mod operator;
mod plan;
mod quantized;
mod random;
mod registry;
pub mod saved;
mod step;
mod workspace;

pub use arguments::{ArgumentInfo, Arguments, FromArgument, read_argument};
pub use blob::{Blob, Object, Value, truth};
pub use call::{Call, Transform, View};
pub use container::{Container, Sequence};
pub use declaration::{Declaration, Declare, Ports};
pub use deferred::Deferred;
pub use demitasse_derive::Arguments;
pub use demitasse_proto::OperatorDef;
pub use error::{Error, ErrorKind, Result, nearest};
pub use example::Example;
pub use external::ExternalTensor;
pub use gradient::{Grad, Gradient, GradientPorts, Port};
pub use inference::{Cost, Fact, Inference};
pub use net::{CompiledRegion, Net, RegionFinder};
pub use observer::{Observer, require_finite_results};
pub use operator::{InputLocation, Operator, guarded};
pub use quantized::{Quantization, Quantized};
pub use random::Generators;
pub use registry::Registry;
pub use step::{Step, WorkspaceCall};
pub use workspace::Workspace;
