//! Memory that more than one tensor or framework writes.
//!
//! These are functions, not methods, because they are for the runtime alone.
//!
//! # The aliasing rule
//!
//! An ordinary tensor is copied before a write if any other tensor views its memory, so Rust's borrows hold. An *alias*
//! is written where it lies, and so are its clones and views. The borrow checker cannot see that two of them overlap.
//! Each function that makes an alias, or writes through a shared reference, is therefore `unsafe`, and its caller
//! promises this of every tensor on that memory: **while one is being written, or lends a mutable slice, no other is
//! read or written in the same bytes.**
//!
//! The executor keeps the rule within an operator, by checking [`overlap`] and copying inputs. It cannot keep it
//! between threads that use different aliases of one memory at once. There the program must take turns, as with NumPy's
//! views.
#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError};

use crate::storage::Storage;
use crate::strided::reach;
use crate::{DType, Result, Shape, Strides, Tensor, TensorError, by_number, copy_strided, element_count};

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
///
/// # Safety
/// The caller keeps [the aliasing rule](self#the-aliasing-rule) for this memory.
pub unsafe fn alias(tensor: &mut Tensor) -> Result<Tensor> {
    share_writes(tensor).map(|()| tensor.clone())
}

#[inline]
fn share_writes(tensor: &mut Tensor) -> Result<()> {
    if tensor.dtype != DType::String && !tensor.storage.read_only && !tensor.is_alias() {
        tensor.prepare_write()?;
        tensor.storage.aliased.store(true, Relaxed);
    }
    Ok(())
}

/// A clone through which a device may write the tensor. Memory that other clones rely on is copied first.
pub fn for_writing(tensor: &mut Tensor) -> Result<Tensor> {
    tensor.prepare_write()?;
    Ok(tensor.clone())
}

/// A view of the host's memory that can be exported for one call, without the tensor itself counting as exposed.
///
/// # Safety
/// The caller keeps [the aliasing rule](self#the-aliasing-rule) for this memory.
pub unsafe fn lend(tensor: &Tensor) -> Tensor {
    let mut storage = Storage::foreign(tensor.storage.data, tensor.storage.bytes, true, Box::new(tensor.clone()));
    storage.device = tensor.device();
    Tensor { storage: Arc::new(storage), ..tensor.clone() }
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
/// Read-only memory is copied first.
///
/// # Safety
/// The caller keeps [the aliasing rule](self#the-aliasing-rule) for this memory.
pub unsafe fn export(tensor: &mut Tensor) -> Result<Tensor> {
    if tensor.dtype == DType::String {
        return Err(TensorError::View("strings cannot be shared with other frameworks".into()));
    }
    if tensor.storage.read_only {
        *tensor = tensor.deep_copy()?;
    }
    share_writes(tensor)?;
    let held = tensor.clone();
    expose(&held);
    Ok(held)
}

/// [`export`] for a tensor from [`adopt`] or [`import`], which is handed over as it lies, strided or read-only.
#[inline]
pub fn expose(tensor: &Tensor) {
    tensor.storage.exposed.store(true, Relaxed);
}

/// The address of the first element. Only exposed memory may be written through it.
#[inline]
pub fn address(tensor: &Tensor) -> *mut u8 {
    tensor.first()
}

/// Makes the tensor one whose views all see each other's writes. Memory that clones rely on is copied first.
///
/// # Safety
/// The caller keeps [the aliasing rule](self#the-aliasing-rule) for this memory.
#[inline]
pub unsafe fn adopt(mut tensor: Tensor) -> Result<Tensor> {
    share_writes(&mut tensor).map(|()| tensor)
}

/// Whether the memory must never be written.
#[inline]
pub fn is_read_only(tensor: &Tensor) -> bool {
    tensor.storage.read_only
}

/// Whether code that does not count its writes can reach the memory.
#[inline]
pub fn is_exposed(tensor: &Tensor) -> bool {
    tensor.storage.exposed.load(Relaxed)
}

/// How often the memory has been written through any tensor on it.
#[inline]
pub fn write_count(tensor: &Tensor) -> u64 {
    tensor.storage.writes.load(Relaxed)
}

/// How many tensors keep the memory alive.
pub fn view_count(tensor: &Tensor) -> usize {
    Arc::strong_count(&tensor.storage)
}

/// Whether two tensors view one storage.
pub fn same_storage(a: &Tensor, b: &Tensor) -> bool {
    Arc::ptr_eq(&a.storage, &b.storage)
}

/// Drops `guard` once the last view of the memory has gone and the memory has been given back.
pub fn add_drop_guard(tensor: &Tensor, guard: Arc<dyn Any + Send + Sync>) {
    let extras = tensor.storage.extras.get_or_init(Box::default);
    extras.drop_guards.lock().unwrap_or_else(PoisonError::into_inner).push(guard);
}

/// Fails unless [`assign`] can write to this view.
pub fn check_writable(target: &Tensor) -> Result<()> {
    let reason = match target.dtype {
        _ if target.storage.read_only => "its memory is read-only",
        _ if !target.storage.aliased.load(Relaxed) => "its values are not shared with its views",
        _ if may_repeat_elements(target) => "several of its elements may lie at one address",
        _ => return Ok(()),
    };
    Err(TensorError::View(format!("the tensor, {target}, cannot be written in place: {reason}\nhelp: clone it first")))
}

fn may_repeat_elements(tensor: &Tensor) -> bool {
    let Some(strides) = &tensor.strides else { return false };
    let mut axes: Vec<_> = strides.iter().map(|stride| stride.unsigned_abs()).zip(tensor.shape.clone()).collect();
    axes.retain(|&(_, size)| size > 1);
    axes.sort_unstable();
    // Elements are distinct if each axis steps past all that the axes with smaller strides reach.
    let mut reached = 0;
    for (stride, size) in axes {
        if stride <= reached {
            return true;
        }
        reached += stride * (size - 1);
    }
    false
}

/// Writes `source` through a view of any strides. Both have one type and one shape, and they may overlap.
///
/// # Safety
/// No slice of the bytes that `target` spans may be in use, and no other thread may read or write them meanwhile.
pub unsafe fn assign(target: &Tensor, source: &Tensor) -> Result<()> {
    check_writable(target)?;
    if (target.dtype, &target.shape) != (source.dtype, &source.shape) {
        return Err(TensorError::View(format!("{source} cannot be written to {target}")));
    }
    if overlap(target, source) {
        // SAFETY: this is the caller's promise.
        return unsafe { assign(target, &source.deep_copy()?) };
    }
    target.storage.writes.fetch_add(1, Relaxed);
    if target.device().is_gpu() || source.device().is_gpu() {
        return crate::device::accelerator()?.copy(target, source);
    }
    let (from_strides, to_strides): (Strides, Strides) = (source.strides(), target.strides());
    let span = addresses(target);
    let start = target.storage.data.as_ptr().with_addr(span.start);
    by_number!(target.dtype, T => {
        let (values, from) = if source.is_contiguous() { (source.bits::<T>()?, 0) } else { source.whole_storage()? };
        // SAFETY: the span lies inside writable, aligned storage. The caller vouches that nothing else uses it, and
        // `values` has no byte in it.
        let slots = unsafe { std::slice::from_raw_parts_mut(start.cast::<T>(), span.len() / size_of::<T>()) };
        let to = (target.first().addr() - span.start) / size_of::<T>();
        copy_strided(&target.shape, (values, from, &from_strides), (slots, to, &to_strides));
        Ok(())
    }, else Err(TensorError::View("strings cannot be written in place".into())))
}

/// The same view of the memory that this tensor's contents have moved to, if they have.
#[inline]
pub fn moved(tensor: &Tensor) -> Option<Tensor> {
    let successor = tensor.storage.extras.get()?.successor.get()?;
    Some(Tensor { storage: successor.clone(), ..tensor.clone() })
}

/// Whether two tensors may have a byte in common.
#[inline]
pub fn overlap(a: &Tensor, b: &Tensor) -> bool {
    let a = addresses(a);
    let b = addresses(b);
    a.start < b.end && b.start < a.end && !a.is_empty() && !b.is_empty()
}

/// The addresses that a tensor may have bytes at.
#[inline]
pub fn addresses(tensor: &Tensor) -> Range<usize> {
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
    /// The type of the elements, which cannot be strings.
    pub dtype: DType,
    /// The size of each dimension.
    pub shape: &'a [usize],
    /// The strides in elements. They may be negative, and elements may overlap.
    pub strides: &'a [isize],
    /// Whether the memory may be written. If not, a write makes a private copy.
    pub writable: bool,
    /// Keeps the memory alive, and is dropped after the last view.
    pub owner: Box<dyn Any + Send + Sync>,
}

/// A tensor on foreign memory.
///
/// # Safety
/// Every byte from the lowest to the highest element must stay readable, and writable if so declared, until the
/// owner is dropped. The caller keeps [the aliasing rule](self#the-aliasing-rule) for writable memory.
#[inline]
pub unsafe fn import(memory: Foreign<'_>) -> Result<Tensor> {
    let Foreign { first, dtype, shape, strides, writable, owner } = memory;
    let refuse = |reason: &str| TensorError::View(format!("{dtype} {shape:?} cannot be shared: {reason}"));
    let count = element_count(dtype, shape)?;
    if count == 0 {
        return Tensor::zeros(dtype, shape);
    }
    let size = dtype.size();
    if dtype == DType::String || first.addr() % size != 0 {
        return Err(refuse("its memory does not hold aligned numbers"));
    }
    let packs =
        |step: isize, (&size, &stride): (&usize, &isize)| (size == 1 || stride == step).then(|| step * size as isize);
    let is_contiguous = shape.len() == strides.len() && shape.iter().zip(strides).rev().try_fold(1, packs).is_some();
    if is_contiguous && let Some(start) = NonNull::new(first) {
        let storage = Arc::new(Storage::foreign(start, count * size, writable, owner));
        return Ok(Tensor { storage, offset: 0, dtype, shape: Shape::from_slice(shape), len: count, strides: None });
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

/// A read-only view of the memory: writing to it, or to a clone of it, makes a private copy.
pub fn protect(tensor: Tensor) -> Tensor {
    let view = tensor.clone();
    let mut storage = Storage::foreign(view.storage.data, view.storage.bytes, false, Box::new(tensor));
    storage.device = view.device();
    Tensor { storage: Arc::new(storage), ..view }
}

/// The owner that [`import`] was given, if the memory is foreign.
pub fn foreign_owner(tensor: &Tensor) -> Option<&(dyn Any + Send + Sync)> {
    tensor.storage.foreign_owner()
}
