//! The Caffe2 runtime, written anew in Rust.
//!
//! ```no_run
//! use demitasse::{DType, Tensor};
//!
//! let model = demitasse::load("squeezenet")?;
//! let outputs = model.run([("data", Tensor::zeros(DType::F32, &[1, 3, 224, 224])?)])?;
//! let scores: &[f32] = outputs[0].as_slice()?;
//! # Ok::<(), demitasse::Error>(())
//! ```

#![deny(missing_docs)]

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod loader;
mod model;
pub mod operator;
#[doc(hidden)]
pub mod quantize;
mod source;
pub mod training;
mod writing;

pub use demitasse_compiler::Port;
pub use demitasse_kernels::Precision;
pub use demitasse_runtime::{Error, ErrorKind, Quantization, Result};
pub use demitasse_tensor::{Bool, DType, Element, Tensor, TensorError, bf16, f16};
pub use loader::{Loader, load};
pub use model::{Model, Outputs};
#[doc(hidden)]
pub use source::OnnxFile;
