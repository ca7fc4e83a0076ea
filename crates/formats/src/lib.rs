//! Model files, weights, arrays, images and labels. A file's format is told from its content, never from its name.

mod archive;
mod content;
pub mod database;
mod draft;
mod error;
mod labels;
mod listing;
mod nets;
mod npy;
mod onnx;
mod pickle;
mod picture;
mod predictor;
mod room;
mod text;
mod weights;

pub use content::Content;
pub use draft::write_atomically;
pub use error::{Error, Result};
pub use labels::read_labels;
pub use listing::{Bytes, Listing, ModelFile};
pub use nets::{NetFile, NetFiles};
pub use npy::{read_npy, read_npz, write_npy, write_npz};
pub use onnx::{onnx_files, read_external_data, read_onnx};
pub use picture::Picture;
pub use weights::{read_weights, write_safetensors};
