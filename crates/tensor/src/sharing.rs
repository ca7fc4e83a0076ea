//! Memory that more than one tensor or framework writes.
//!
//! These are functions, not methods, because they are for the runtime alone: an alias suspends copy-on-write, and
//! whoever holds one must not borrow overlapping views for writing and reading at once. The executor checks
//! [`overlap`] before each operator. Between threads, aliases race as NumPy's views do.
#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::storage::Storage;
use crate::strided::reach;
use crate::{DType, Result, Shape, Tensor, TensorError, element_count};

/// Identifies the values of a tensor: two equal versions of one shape mean equal contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Version {
    storage: u64,
    writes: u64,
    offset: usize,
}

/// The version of the tensor's values, or `None` if they can change unseen, and so must never be cached.
#[inline]
pub fn version(tensor: &Tensor) -> Option<Version> {
    let storage = &tensor.storage;
    (tensor.is_contiguous() && !storage.exposed.load(Relaxed)).then(|| Version {
        storage: storage.id,
        writes: storage.writes.load(Relaxed),
        offset: tensor.offset,
    })
}

/// A second tensor on the same memory: from now on a write to either, or to their views, shows in both.
///
/// Clones made earlier keep their values. Strings and read-only memory are never aliased, only cloned.
pub fn alias(tensor: &mut Tensor) -> Result<Tensor> {
    if tensor.dtype != DType::String && !tensor.storage.read_only && !tensor.is_alias() {
        tensor.prepare_write()?;
        tensor.storage.aliased.store(true, Relaxed);
    }
    Ok(tensor.clone())
}

/// Whether writes to this tensor show through another.
#[inline]
pub fn is_alias(tensor: &Tensor) -> bool {
    tensor.is_alias()
}

/// A contiguous tensor whose values nobody else can change: a clone where that is enough, and otherwise a copy.
pub fn snapshot(tensor: &Tensor) -> Result<Tensor> {
    let storage = &tensor.storage;
    if storage.aliased.load(Relaxed) || storage.exposed.load(Relaxed) {
        tensor.deep_copy()
    } else {
        tensor.contiguous()
    }
}

/// Hands the memory to other code, which may write it for as long as the returned tensor lives.
///
/// Gives that tensor and the address of its first element. Read-only memory is copied first.
pub fn export(tensor: &mut Tensor) -> Result<(Tensor, *mut u8)> {
    if tensor.dtype == DType::String {
        return Err(TensorError::View("strings cannot be shared with other frameworks".into()));
    }
    if tensor.storage.read_only {
        *tensor = tensor.deep_copy()?;
    }
    let held = alias(tensor)?;
    held.storage.exposed.store(true, Relaxed);
    let first = held.first();
    Ok((held, first))
}

/// Whether the two may have a byte in common.
#[inline]
pub fn overlap(a: &Tensor, b: &Tensor) -> bool {
    let (a, b) = (addresses(a), addresses(b));
    a.start < b.end && b.start < a.end && !a.is_empty() && !b.is_empty()
}

#[inline]
fn addresses(tensor: &Tensor) -> Range<usize> {
    let (start, bytes) = match tensor.strides {
        None => (tensor.first().addr(), tensor.len * tensor.dtype.size()),
        Some(_) => (tensor.storage.data.addr().get(), tensor.storage.bytes),
    };
    start..start + bytes
}

/// Memory that belongs to someone else.
pub struct Foreign<'a> {
    /// The address of the first element.
    pub first: *mut u8,
    /// Any type but strings.
    pub dtype: DType,
    /// The size of each dimension.
    pub shape: &'a [usize],
    /// In elements. They may be negative or overlap.
    pub strides: &'a [isize],
    /// If not, a write makes a private copy.
    pub writable: bool,
    /// Keeps the memory alive, and is dropped after the last view.
    pub owner: Box<dyn Any + Send + Sync>,
}

/// A tensor on foreign memory.
///
/// # Safety
/// Every byte from the lowest to the highest element must stay readable, and writable if so declared, until the
/// owner is dropped.
pub unsafe fn import(memory: Foreign<'_>) -> Result<Tensor> {
    let Foreign { first, dtype, shape, strides, writable, owner } = memory;
    let refuse = |reason: &str| TensorError::View(format!("{dtype} {shape:?} cannot be shared: {reason}"));
    if element_count(dtype, shape)? == 0 {
        return Tensor::zeros(dtype, shape);
    }
    let size = dtype.size();
    if dtype == DType::String || first.addr() % size != 0 {
        return Err(refuse("its memory does not hold aligned numbers"));
    }
    let (low, len) = reach(shape, strides)
        .and_then(|(low, high)| Some((low, high.checked_sub(low)?.checked_add(1)? as usize)))
        .ok_or_else(|| refuse("its strides overflow"))?;
    element_count(dtype, &[len])?;
    let start =
        NonNull::new(first.wrapping_offset(low * size as isize)).ok_or_else(|| refuse("its address is null"))?;
    let storage = Arc::new(Storage::foreign(start, len * size, writable, owner));
    Tensor { storage, offset: 0, dtype, shape: Shape::from_slice(&[len]), len, strides: None }.as_strided(
        shape,
        strides,
        low.unsigned_abs(),
    )
}

/// The owner that [`import`] was given, if the memory is foreign.
pub fn foreign_owner(tensor: &Tensor) -> Option<&(dyn Any + Send + Sync)> {
    tensor.storage.foreign_owner()
}
