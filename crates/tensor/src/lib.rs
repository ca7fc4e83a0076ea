//! Element types, storage and strided views.

mod cast;
pub mod device;
mod dim;
mod dtype;
mod element;
mod error;
mod fallible;
#[cfg(unix)]
pub mod shared_memory;
pub mod sharing;
mod storage;
mod strided;
mod tensor;

pub use device::Device;
pub use dim::{Dim, Dims, Extents};
pub use dtype::DType;
pub use element::{Bool, ByteString, Element, Number};
pub use error::{Result, TensorError};
pub use fallible::{collect_vec, filled_vec};
pub use half::{bf16, f16};
pub use strided::{Strides, contiguous_strides, copy_strided};
pub use tensor::{MAX_RANK, Shape, Tensor, element_count};
