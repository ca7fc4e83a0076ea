//! Model files, weights, arrays, images and labels. A file's format is told from its content, never from its name.

mod archive;
mod caffe;
mod content;
pub mod database;
mod draft;
mod error;
mod labels;
mod listing;
mod nets;
mod npy;
mod onnx;
mod os;
mod pickle;
mod picture;
mod predictor;
mod weights;

pub use caffe::CaffeFiles;
pub use content::Content;
pub use draft::Draft;
pub use error::{Error, Result};
pub use labels::read_labels;
pub use listing::{Bytes, Listing, ModelFile};
pub use nets::{NetFile, NetFiles};
pub use npy::{read_npy, read_npz, write_npy, write_npz};
pub use onnx::{onnx_files, read_external_data, read_onnx};
pub use picture::Picture;
pub use weights::{draft_safetensors, read_arrays, read_weights};
