//! The tensor itself: making it, reading it, and writing it with copy-on-write.

#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use crate::device::accelerator;
use crate::storage::Storage;
use crate::{DType, Device, Element, Result, TensorError, by_size};

/// The sizes of a tensor's dimensions.
pub type Shape = SmallVec<[usize; 6]>;

/// The most dimensions that a tensor can have, as in NumPy.
pub const MAX_RANK: usize = 64;

/// Bounds the product of an empty tensor's other sizes. They cost no memory, yet kernels loop and allocate by them.
///
/// The bound lies past `i32`, since programs use an empty tensor to try out sizes that need 64 bits.
pub(crate) const MAX_SIZES_IF_EMPTY: usize = 1 << 32;

/// An n-dimensional array.
///
/// A clone or a view shares the memory until one side is written, so tensors behave as values.
#[derive(Clone)]
pub struct Tensor {
    pub(crate) storage: Arc<Storage>,
    /// Bytes from the start of the storage to the first element.
    pub(crate) offset: usize,
    pub(crate) dtype: DType,
    pub(crate) shape: Shape,
    pub(crate) len: usize,
    /// The strides in elements, or `None` when contiguous. Every element that the view reaches lies inside the storage.
    pub(crate) strides: Option<Box<[isize]>>,
}

/// The number of elements in `shape`, or an error if such a tensor could not be addressed.
///
/// A size of zero counts as one in this check, so the product of any part of a tensor's shape fits an `isize`.
#[inline]
pub fn element_count(dtype: DType, shape: &[usize]) -> Result<usize> {
    if shape.len() > MAX_RANK {
        return Err(TensorError::Rank(shape.len()));
    }
    let bytes = shape.iter().try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size.max(1)));
    let Some(bytes) = bytes.filter(|&bytes| bytes <= isize::MAX as usize) else {
        return Err(TensorError::TooLarge { dtype, shape: shape.to_vec() });
    };
    let count = shape.iter().product();
    if count == 0 && bytes > MAX_SIZES_IF_EMPTY * dtype.size() {
        return Err(TensorError::Hollow(shape.to_vec()));
    }
    Ok(count)
}

impl Tensor {
    /// A tensor of zeros, or of empty strings.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        let len = element_count(dtype, shape)?;
        let storage =
            Storage::zeroed(dtype, len).ok_or_else(|| TensorError::TooLarge { dtype, shape: shape.into() })?;
        Ok(Self { storage: Arc::new(storage), offset: 0, dtype, shape: Shape::from_slice(shape), len, strides: None })
    }

    /// A copy of `values`, in row-major order.
    pub fn from_slice<T: Element>(shape: &[usize], values: &[T]) -> Result<Self> {
        let wanted = element_count(T::DTYPE, shape)?;
        if wanted != values.len() {
            return Err(TensorError::Length { found: values.len(), wanted, shape: shape.to_vec() });
        }
        let mut tensor = Self::zeros(T::DTYPE, shape)?;
        tensor.as_mut_slice()?.clone_from_slice(values);
        Ok(tensor)
    }

    /// A one-dimensional copy of `values`.
    pub fn vector<T: Element>(values: &[T]) -> Self {
        Self::from_slice(&[values.len()], values).expect("out of memory")
    }

    /// A tensor with no dimensions.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self::from_slice(&[], &[value]).expect("out of memory")
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each dimension.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of dimensions.
    #[inline]
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether the elements lie side by side in row-major order.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.strides.is_none()
    }

    /// The elements of a contiguous tensor of type `T`.
    #[inline]
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.check_dtype::<T>(self.dtype == T::DTYPE)?;
        self.bits()
    }

    /// The elements, for writing. Memory that other tensors view is copied first.
    #[inline]
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        self.check_dtype::<T>(self.dtype == T::DTYPE)?;
        self.bits_mut()
    }

    /// A copy of the elements in row-major order, whatever the strides.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        crate::collect_vec(self.contiguous()?.as_slice()?.iter().cloned())
    }

    /// The elements of a contiguous tensor, reinterpreted as any type of the same size.
    #[doc(hidden)]
    #[inline]
    pub fn bits<T: Element>(&self) -> Result<&[T]> {
        self.check_dtype::<T>(self.dtype.size() == size_of::<T>())?;
        self.require_host()?;
        if !self.is_contiguous() {
            return Err(TensorError::Strided);
        }
        // SAFETY: the view lies inside the storage and is aligned to the element size. Numbers accept any bits, and
        // no number is as wide as a string.
        Ok(unsafe { std::slice::from_raw_parts(self.first().cast(), self.len) })
    }

    /// [`Self::bits`], for writing.
    #[doc(hidden)]
    #[inline]
    pub fn bits_mut<T: Element>(&mut self) -> Result<&mut [T]> {
        self.check_dtype::<T>(self.dtype.size() == size_of::<T>())?;
        self.require_host()?;
        self.prepare_write()?;
        // SAFETY: as in `bits`. Either no other tensor views the storage, or whoever made the alias promised
        // to keep the aliasing rule of `sharing`.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.first().cast(), self.len) })
    }

    /// The bytes of a contiguous tensor of numbers, in the machine's byte order.
    pub fn as_bytes(&self) -> Result<&[u8]> {
        crate::by_number!(self.dtype, T => Ok(bytemuck::cast_slice(self.bits::<T>()?)), else Err(self.not_bytes()))
    }

    /// [`Self::as_bytes`], for writing.
    pub fn as_mut_bytes(&mut self) -> Result<&mut [u8]> {
        crate::by_number!(self.dtype, T => Ok(bytemuck::cast_slice_mut(self.bits_mut::<T>()?)), else Err(self.not_bytes()))
    }

    /// Gives the tensor a new type and shape, and reuses its memory where possible. The values are then arbitrary.
    ///
    /// An alias stays an alias only while its size in bytes is unchanged, so it can never grow into a neighbour.
    #[doc(hidden)]
    #[inline]
    pub fn reset(&mut self, dtype: DType, shape: &[usize]) -> Result<()> {
        self.reset_in(Device::Cpu, dtype, shape)
    }

    #[inline]
    fn reset_in(&mut self, device: Device, dtype: DType, shape: &[usize]) -> Result<()> {
        let len = element_count(dtype, shape)?;
        let same_kind = dtype == self.dtype || (dtype != DType::String && self.dtype != DType::String);
        let keeps_memory = if self.is_alias() {
            self.is_contiguous() && len == self.len && dtype.size() == self.dtype.size()
        } else {
            same_kind && self.offset == 0 && len * dtype.size() <= self.storage.bytes && self.is_sole_owner()
        };
        if !keeps_memory || self.device() != device {
            *self = Self::empty(device, dtype, shape)?;
            return Ok(());
        }
        self.storage.writes.fetch_add(1, Relaxed);
        self.dtype = dtype;
        self.len = len;
        self.strides = None;
        self.shape.clear();
        self.shape.extend_from_slice(shape);
        Ok(())
    }

    /// Gives the tensor the type, shape and values of `source`, and reuses its memory where possible.
    #[doc(hidden)]
    pub fn copy_from(&mut self, source: &Self) -> Result<()> {
        if crate::sharing::overlap(self, source) && self.is_alias() {
            return self.copy_from(&source.deep_copy()?);
        }
        self.reset_in(source.device(), source.dtype, &source.shape)?;
        self.fill_from(source)
    }

    /// Copies `source` into this tensor, which must be contiguous, writable, and alike in device, type and shape.
    #[inline]
    fn fill_from(&mut self, source: &Self) -> Result<()> {
        match self.device() {
            Device::Cuda(_) => accelerator()?.copy(self, source),
            Device::Cpu => by_size!(source.dtype, T => source.gather_into(self.bits_mut::<T>()?)),
        }
    }

    /// Adds rows of the same type and shape at the end. Room is kept for more, so that many appends take linear time.
    #[doc(hidden)]
    pub fn append(&mut self, rows: &Self) -> Result<()> {
        if rows.dtype != self.dtype {
            return Err(TensorError::DType { found: rows.dtype, wanted: self.dtype });
        } else if self.rank() == 0 || rows.shape.get(1..) != self.shape.get(1..) {
            return Err(TensorError::Rows { found: rows.shape.to_vec(), wanted: self.shape.to_vec() });
        }
        let old_len = self.len;
        let mut shape = self.shape.clone();
        shape[0] += rows.shape[0];
        let len = element_count(self.dtype, &shape)?;
        let has_room = self.offset == 0 && self.is_contiguous() && len * self.dtype.size() <= self.storage.bytes;
        if !has_room || self.is_alias() || !self.is_sole_owner() {
            let mut roomy = Self::zeros(self.dtype, &[len + len / 2])?;
            by_size!(self.dtype, T => self.gather_into(&mut roomy.bits_mut::<T>()?[..old_len]))?;
            *self = roomy;
        }
        self.shape = shape;
        self.len = len;
        by_size!(self.dtype, T => rows.gather_into(&mut self.bits_mut::<T>()?[old_len..]))
    }

    /// A contiguous copy that shares nothing.
    pub fn deep_copy(&self) -> Result<Self> {
        let mut copy = Self::empty(self.device(), self.dtype, &self.shape)?;
        copy.fill_from(self)?;
        Ok(copy)
    }

    /// This tensor if it is contiguous, or else a contiguous copy.
    pub fn contiguous(&self) -> Result<Self> {
        if self.is_contiguous() { Ok(self.clone()) } else { self.deep_copy() }
    }

    /// Changes the shape, and keeps the elements and their order.
    pub fn reshape(&mut self, shape: &[usize]) -> Result<()> {
        let wanted = element_count(self.dtype, shape)?;
        if wanted != self.len {
            return Err(TensorError::Length { found: self.len, wanted, shape: shape.to_vec() });
        }
        if !self.is_contiguous() {
            *self = self.deep_copy()?;
        }
        self.shape = Shape::from_slice(shape);
        Ok(())
    }

    /// A tensor with the same elements in another shape.
    pub fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        let mut view = self.clone();
        view.reshape(shape)?;
        Ok(view)
    }

    /// Every element of the storage as a `T`, and the index of this view's first one.
    pub(crate) fn whole_storage<T: Element>(&self) -> Result<(&[T], usize)> {
        self.check_dtype::<T>(self.dtype.size() == size_of::<T>())?;
        self.require_host()?;
        let data = self.storage.data.as_ptr();
        let size = size_of::<T>();
        // SAFETY: as in `bits`; the storage's start is aligned to the element size too, and all of it is initialised.
        Ok((unsafe { std::slice::from_raw_parts(data.cast(), self.storage.bytes / size) }, self.offset / size))
    }

    #[inline]
    pub(crate) fn first(&self) -> *mut u8 {
        self.storage.data.as_ptr().wrapping_add(self.offset)
    }

    /// Whether writes are meant to show through other views. Once those are gone, our own memory is ordinary again.
    #[inline]
    pub(crate) fn is_alias(&self) -> bool {
        self.storage.aliased.load(Relaxed)
            && (Arc::strong_count(&self.storage) > 1 || self.storage.exposed.load(Relaxed))
    }

    /// Whether no other tensor views the memory and it may be written. A former alias becomes ordinary here.
    #[inline]
    fn is_sole_owner(&mut self) -> bool {
        let Some(storage) = Arc::get_mut(&mut self.storage) else { return false };
        if !*storage.exposed.get_mut() {
            *storage.aliased.get_mut() = false;
        }
        !storage.read_only
    }

    /// Makes the tensor contiguous and safe to write, by copying it if others rely on its values, and counts the write.
    #[inline]
    pub(crate) fn prepare_write(&mut self) -> Result<()> {
        if !(self.is_contiguous() && (self.is_alias() || self.is_sole_owner())) {
            *self = self.deep_copy()?;
        }
        self.storage.writes.fetch_add(1, Relaxed);
        Ok(())
    }

    #[inline]
    fn check_dtype<T: Element>(&self, fits: bool) -> Result<()> {
        if fits { Ok(()) } else { Err(TensorError::DType { found: self.dtype, wanted: T::DTYPE }) }
    }

    fn not_bytes(&self) -> TensorError {
        TensorError::DType { found: self.dtype, wanted: DType::U8 }
    }
}

impl Default for Tensor {
    /// An empty float32 vector.
    fn default() -> Self {
        Self::vector::<f32>(&[])
    }
}

impl PartialEq for Tensor {
    /// Whether type, shape and values are equal.
    fn eq(&self, other: &Self) -> bool {
        fn equal<T: Element>(a: &Tensor, b: &Tensor) -> Result<bool> {
            Ok(a.contiguous()?.as_slice::<T>()? == b.contiguous()?.as_slice::<T>()?)
        }
        self.dtype == other.dtype
            && self.shape == other.shape
            && crate::by_number!(self.dtype, T => equal::<T>(self, other), else equal::<crate::ByteString>(self, other))
                .unwrap_or(false)
    }
}

impl fmt::Display for Tensor {
    /// The type and shape, as in `float32 [1, 3]`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_SHOWN: usize = 32;
        write!(f, "{self}")?;
        if self.len <= MAX_SHOWN
            && let Ok(values) = self.to_f64s()
        {
            write!(f, " {values:?}")?;
        }
        Ok(())
    }
}
