//! Tensors whose memory lies on a GPU.
//!
//! Views, copy-on-write and aliases work as on the host, since they need only addresses. The memory itself is opaque:
//! reading it is an error, and an [`Accelerator`] allocates and copies it.

use std::any::Any;
use std::fmt;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use crate::sharing::{Version, version};
use crate::storage::Storage;
use crate::{DType, Result, Shape, Tensor, TensorError, element_count};

/// Where a tensor's memory lies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Device {
    /// The host.
    #[default]
    Cpu,
    /// The GPU with this index.
    Cuda(u16),
}

impl Device {
    /// Whether this is the host.
    #[inline]
    pub fn is_cpu(self) -> bool {
        self == Self::Cpu
    }

    /// Whether this is a GPU.
    #[inline]
    pub fn is_gpu(self) -> bool {
        !self.is_cpu()
    }

    /// The GPU's index, or `None` for the host.
    #[inline]
    pub fn gpu(self) -> Option<u16> {
        match self {
            Self::Cpu => None,
            Self::Cuda(gpu) => Some(gpu),
        }
    }
}

impl fmt::Display for Device {
    /// The name that PyTorch uses, such as `cuda:1`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(gpu) => write!(f, "cuda:{gpu}"),
        }
    }
}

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

/// A contiguous tensor at the start of a block. If it `is_shared`, another framework can write the block too.
pub fn on_block(block: Block, dtype: DType, shape: &[usize], is_shared: bool) -> Result<Tensor> {
    let len = element_count(dtype, shape)?;
    if dtype == DType::String || len * dtype.size() > block.bytes {
        return Err(TensorError::Device(format!("{} bytes of a GPU cannot hold {dtype} {shape:?}", block.bytes)));
    }
    IS_USED.store(true, Relaxed);
    let data = NonNull::new(std::ptr::without_provenance_mut(block.address)).unwrap_or(NonNull::dangling());
    let mut storage = Storage::foreign(data, block.bytes, true, block.owner);
    storage.device = Device::Cuda(block.gpu);
    storage.aliased = is_shared.into();
    storage.exposed = is_shared.into();
    Ok(Tensor { storage: Arc::new(storage), offset: 0, dtype, shape: Shape::from_slice(shape), len, strides: None })
}

/// What the host remembers of integers that it uploaded, so that it need not wait for the GPU to read them back.
pub(crate) struct Upload {
    /// The version of the GPU's tensor right after the upload. A later write makes all this stale.
    version: Option<Version>,
    dtype: DType,
    len: usize,
    summary: Option<Summary>,
    /// The values, if they are a short list.
    values: Option<Tensor>,
}

/// What a check of indices or lengths needs to know of them.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Summary {
    pub least: i64,
    pub greatest: i64,
    pub total: i64,
}

fn summary<T: Copy + Ord + Into<i64>>(values: &[T]) -> Option<Summary> {
    Some(Summary {
        least: values.iter().copied().min()?.into(),
        greatest: values.iter().copied().max()?.into(),
        total: values.iter().fold(0, |total: i64, &value| total.wrapping_add(value.into())),
    })
}

#[doc(hidden)]
impl Tensor {
    /// The device that holds the tensor's memory.
    #[inline]
    pub fn device(&self) -> Device {
        self.storage.device
    }

    /// A tensor with arbitrary values.
    #[inline]
    pub fn empty(device: Device, dtype: DType, shape: &[usize]) -> Result<Self> {
        let Device::Cuda(gpu) = device else { return Self::zeros(dtype, shape) };
        on_block(accelerator()?.allocate(gpu, element_count(dtype, shape)? * dtype.size())?, dtype, shape, false)
    }

    /// This tensor if it is on that device already, or else a contiguous copy there.
    #[inline]
    pub fn to(&self, device: Device) -> Result<Self> {
        if self.device() == device { Ok(self.clone()) } else { self.transfer(device) }
    }

    /// Whether the tensor probably lists sizes or axes.
    pub fn is_short_list(&self) -> bool {
        self.dtype.is_integer() && self.len <= MAX_SHORT_LIST
    }

    fn upload(&self) -> Option<&Upload> {
        let upload = self.storage.extras.get()?.upload.get()?;
        let is_current = upload.version.is_some() && upload.version == version(self);
        (is_current && (upload.dtype, upload.len) == (self.dtype, self.len)).then_some(upload)
    }

    /// A copy on the host of a short list, if that needs no waiting for a GPU.
    pub fn known_values(&self) -> Option<Self> {
        match self.device() {
            Device::Cpu if self.is_short_list() => self.deep_copy().ok(),
            Device::Cpu => None,
            Device::Cuda(_) => self.upload()?.values.as_ref()?.reshaped(&self.shape).ok(),
        }
    }

    /// The summary of some integers, if that needs no waiting for a GPU.
    pub fn known_summary(&self) -> Option<Summary> {
        match (self.device(), self.dtype) {
            (Device::Cuda(_), _) => self.upload()?.summary,
            (Device::Cpu, DType::I32) => summary::<i32>(self.contiguous().ok()?.as_slice().ok()?),
            (Device::Cpu, DType::I64) => summary::<i64>(self.contiguous().ok()?.as_slice().ok()?),
            (Device::Cpu, _) => None,
        }
    }

    fn transfer(&self, device: Device) -> Result<Self> {
        if device.is_cpu()
            && let Some(values) = self.known_values()
        {
            return Ok(values);
        }
        let copy = Self::empty(device, self.dtype, &self.shape)?;
        accelerator()?.copy(&copy, self)?;
        if device.is_gpu() && self.dtype.is_integer() {
            let upload = Upload {
                version: version(&copy),
                dtype: self.dtype,
                len: self.len,
                summary: self.known_summary(),
                values: self.known_values(),
            };
            copy.storage.extras.get_or_init(Box::default).upload.get_or_init(|| upload);
        }
        Ok(copy)
    }

    /// A tensor of zeros on any device.
    pub fn zeros_on(device: Device, dtype: DType, shape: &[usize]) -> Result<Self> {
        if device.is_cpu() {
            return Self::zeros(dtype, shape);
        }
        let zero = Self::zeros(dtype, &[])?.to(device)?;
        zero.as_strided(shape, &vec![0; shape.len()], 0)?.deep_copy()
    }

    /// Fails unless the host can read the memory.
    #[inline]
    pub fn require_host(&self) -> Result<()> {
        match self.device() {
            Device::Cpu => Ok(()),
            Device::Cuda(gpu) => Err(TensorError::OnGpu(gpu)),
        }
    }
}
