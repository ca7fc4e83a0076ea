use crate::DType;

/// The result of an operation on a tensor.
pub type Result<T> = std::result::Result<T, TensorError>;

/// Why a tensor could not be made, read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum TensorError {
    #[error("the tensor holds {found}, but {wanted} is wanted")]
    DType { found: DType, wanted: DType },
    #[error("there are {found} values, but the shape {shape:?} needs {wanted}")]
    Length { found: usize, wanted: usize, shape: Vec<usize> },
    #[error("there is no memory for a {dtype} tensor of shape {shape:?}")]
    TooLarge { dtype: DType, shape: Vec<usize> },
    #[error("there is no memory for {0} values to work with")]
    NoMemory(usize),
    #[error("the shape {0:?} is empty, so its other sizes may multiply to at most {most}", most = crate::tensor::MAX_SIZES_IF_EMPTY)]
    Hollow(Vec<usize>),
    #[error("the shape has {0} dimensions, but at most {max} are supported", max = crate::MAX_RANK)]
    Rank(usize),
    #[error("the tensor is a strided view, but contiguous memory is wanted; call `contiguous` first")]
    Strided,
    #[error("shared memory could not be had: {0}")]
    SharedMemory(#[from] std::io::Error),
    #[error("the tensor lies on cuda:{0}, but one on the CPU is wanted")]
    OnGpu(u16),
    #[error("{0}")]
    Device(String),
    #[error("{0}")]
    View(String),
    #[error("the rows of the shape {found:?} cannot follow those of {wanted:?}")]
    Rows { found: Vec<usize>, wanted: Vec<usize> },
}
