//! Tensors whose memory lies on a GPU.
//!
//! Views, copy-on-write and aliases work as on the host, since they need only addresses. The memory itself is opaque:
//! reading it is an error, and an [`Accelerator`] allocates and copies it.

use std::any::Any;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use crate::sharing::{Version, version};
use crate::storage::Storage;
use crate::{DType, Result, Shape, Tensor, TensorError, element_count};

/// The index of a GPU, or `None` for the host.
pub type Place = Option<u16>;

/// A tensor of at most this many integers probably lists sizes or axes, which the host will want to read.
pub const MAX_SHORT_LIST: usize = 64;

/// A block of a GPU's memory.
#[allow(missing_docs)]
pub struct Block {
    pub gpu: u16,
    pub address: usize,
    pub bytes: usize,
    /// The accelerator's own handle on the memory, which keeps it alive.
    pub owner: Box<dyn Any + Send + Sync>,
}

/// Allocates and copies GPU memory. The Python package installs one that uses PyTorch.
pub trait Accelerator: Send + Sync {
    /// Allocates memory with arbitrary contents.
    fn allocate(&self, gpu: u16, bytes: usize) -> Result<Block>;

    /// Writes `source` through `target`, which has its shape. They may differ in type, strides and device.
    fn copy(&self, target: &Tensor, source: &Tensor) -> Result<()>;
}

static ACCELERATOR: OnceLock<&'static dyn Accelerator> = OnceLock::new();
static IS_USED: AtomicBool = AtomicBool::new(false);

/// Sets the process's accelerator, once.
pub fn install(accelerator: &'static dyn Accelerator) {
    ACCELERATOR.get_or_init(|| accelerator);
}

pub(crate) fn accelerator() -> Result<&'static dyn Accelerator> {
    ACCELERATOR.get().copied().ok_or_else(|| TensorError::Device("GPUs can be used only from Python".into()))
}

/// Whether any tensor has ever been on a GPU. If not, callers need not look at each tensor's device.
#[inline]
pub fn is_used() -> bool {
    IS_USED.load(Relaxed)
}

/// As PyTorch names it.
pub fn name(place: Place) -> String {
    place.map_or_else(|| "cpu".into(), |gpu| format!("cuda:{gpu}"))
}

/// A contiguous tensor at the start of a block. If it `is_shared`, another framework can write the block too.
pub fn on_block(block: Block, dtype: DType, shape: &[usize], is_shared: bool) -> Result<Tensor> {
    let len = element_count(dtype, shape)?;
    if dtype == DType::String || len * dtype.size() > block.bytes {
        return Err(TensorError::Device(format!("{} bytes of a GPU cannot hold {dtype} {shape:?}", block.bytes)));
    }
    IS_USED.store(true, Relaxed);
    let data = NonNull::new(std::ptr::without_provenance_mut(block.address)).unwrap_or(NonNull::dangling());
    let mut storage = Storage::foreign(data, block.bytes, true, block.owner);
    storage.gpu = Some(block.gpu);
    storage.aliased = is_shared.into();
    storage.exposed = is_shared.into();
    Ok(Tensor { storage: Arc::new(storage), offset: 0, dtype, shape: Shape::from_slice(shape), len, strides: None })
}

/// The values that a short list was uploaded from, so that reading it back need not wait for the GPU.
pub(crate) struct HostCopy {
    /// The version of the GPU's tensor right after the upload. A later write makes the copy stale.
    uploaded: Option<Version>,
    values: Tensor,
}

#[doc(hidden)]
impl Tensor {
    /// The device that holds the tensor's memory.
    #[inline]
    pub fn place(&self) -> Place {
        self.storage.gpu
    }

    /// A tensor with arbitrary values.
    #[inline]
    pub fn empty(place: Place, dtype: DType, shape: &[usize]) -> Result<Self> {
        let Some(gpu) = place else { return Self::zeros(dtype, shape) };
        on_block(accelerator()?.allocate(gpu, element_count(dtype, shape)? * dtype.size())?, dtype, shape, false)
    }

    /// This tensor if it is on that device already, or else a contiguous copy there.
    #[inline]
    pub fn to(&self, place: Place) -> Result<Self> {
        if self.place() == place { Ok(self.clone()) } else { self.transfer(place) }
    }

    /// Whether the tensor probably lists sizes or axes.
    pub fn is_short_list(&self) -> bool {
        self.dtype.is_integer() && self.len <= MAX_SHORT_LIST
    }

    fn transfer(&self, place: Place) -> Result<Self> {
        if let Some(HostCopy { uploaded, values }) = self.storage.extras.get().and_then(|extras| extras.host_copy.get())
            && place.is_none()
            && uploaded.is_some()
            && *uploaded == version(self)
            && (values.dtype, values.len) == (self.dtype, self.len)
        {
            return values.reshaped(&self.shape);
        }
        let copy = Self::empty(place, self.dtype, &self.shape)?;
        accelerator()?.copy(&copy, self)?;
        if self.place().is_none() && self.is_short_list() {
            let host_copy = HostCopy { uploaded: version(&copy), values: self.deep_copy()? };
            copy.storage.extras.get_or_init(Box::default).host_copy.get_or_init(|| host_copy);
        }
        Ok(copy)
    }

    /// Fails unless the host can read the memory.
    #[inline]
    pub fn require_host(&self) -> Result<()> {
        self.place().map_or(Ok(()), |gpu| Err(TensorError::OnGpu(gpu)))
    }
}
