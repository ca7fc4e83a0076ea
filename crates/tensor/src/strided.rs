//! Views with any strides, and copying between them.

use smallvec::SmallVec;

use crate::{Element, Result, Shape, Tensor, TensorError, element_count};

/// The distance, in elements, between neighbours along each dimension.
pub type Strides = SmallVec<[isize; 6]>;

/// The strides of a row-major tensor.
pub fn contiguous_strides(shape: &[usize]) -> Strides {
    let mut strides = Strides::from_elem(1, shape.len());
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis].max(1) as isize;
    }
    strides
}

/// Copies a block of `shape` elements. Each side is its slice, the index of its first element, and its strides.
///
/// A stride may be negative, and zero on the source repeats an element.
///
/// # Panics
/// If the block does not lie inside both slices.
pub fn copy_strided<T: Element>(
    shape: &[usize],
    (source, from, source_strides): (&[T], usize, &[isize]),
    (target, to, target_strides): (&mut [T], usize, &[isize]),
) {
    if shape.contains(&0) {
        return;
    }
    // Dimensions that both sides walk as one are merged, so that the innermost run is as long as it can be.
    let mut loops = SmallVec::<[(usize, isize, isize); 6]>::new();
    for ((&size, &read), &write) in shape.iter().zip(source_strides).zip(target_strides) {
        match loops.last_mut() {
            _ if size == 1 => {}
            Some(last) if (last.1, last.2) == (read * size as isize, write * size as isize) => {
                *last = (last.0 * size, read, write);
            }
            _ => loops.push((size, read, write)),
        }
    }
    copy_loops(&loops, source, from, target, to);
}

fn copy_loops<T: Element>(loops: &[(usize, isize, isize)], source: &[T], from: usize, target: &mut [T], to: usize) {
    let at = |first: usize, stride: isize, index: usize| first.wrapping_add_signed(stride * index as isize);
    match *loops {
        [] => target[to].clone_from(&source[from]),
        [(size, 1, 1)] => target[to..to + size].clone_from_slice(&source[from..from + size]),
        [(size, 0, 1)] => target[to..to + size].fill(source[from].clone()),
        [(size, read, write)] => {
            (0..size).for_each(|i| target[at(to, write, i)].clone_from(&source[at(from, read, i)]));
        }
        [(size, read, write), ref inner @ ..] => {
            (0..size).for_each(|i| copy_loops(inner, source, at(from, read, i), target, at(to, write, i)));
        }
    }
}

/// The lowest and highest element index that a non-empty view reaches, relative to its first element.
pub(crate) fn reach(shape: &[usize], strides: &[isize]) -> Option<(isize, isize)> {
    shape.iter().zip(strides).try_fold((0isize, 0isize), |(low, high), (&size, &stride)| {
        let span = stride.checked_mul(size.saturating_sub(1) as isize)?;
        Some((low.checked_add(span.min(0))?, high.checked_add(span.max(0))?))
    })
}

impl Tensor {
    /// The distance, in elements, between neighbours along each dimension.
    #[doc(hidden)]
    pub fn strides(&self) -> Strides {
        self.strides.as_deref().map_or_else(|| contiguous_strides(&self.shape), Strides::from_slice)
    }

    /// The index of the first element in the underlying memory.
    #[doc(hidden)]
    pub fn storage_offset(&self) -> usize {
        self.offset / self.dtype.size()
    }

    /// A view of the same memory with any shape, strides and first element.
    #[doc(hidden)]
    pub fn as_strided(&self, shape: &[usize], strides: &[isize], storage_offset: usize) -> Result<Self> {
        let len = element_count(self.dtype, shape)?;
        let capacity = self.storage.bytes / self.dtype.size();
        let inside = |index| storage_offset.checked_add_signed(index).is_some_and(|index| index < capacity);
        let fits = len == 0 || reach(shape, strides).is_some_and(|(low, high)| inside(low) && inside(high));
        if shape.len() != strides.len() || !fits {
            return Err(TensorError::View(format!(
                "shape {shape:?} with strides {strides:?} from element {storage_offset} does not fit {capacity} elements"
            )));
        }
        let packed = contiguous_strides(shape);
        let contiguous = len == 0 || (0..shape.len()).all(|axis| shape[axis] == 1 || strides[axis] == packed[axis]);
        Ok(Self {
            storage: self.storage.clone(),
            offset: if len == 0 { 0 } else { storage_offset * self.dtype.size() },
            dtype: self.dtype,
            shape: Shape::from_slice(shape),
            len,
            strides: (!contiguous).then(|| strides.into()),
        })
    }

    /// A view with the dimensions in the given order.
    pub fn permute(&self, axes: &[usize]) -> Result<Self> {
        if axes.len() != self.rank() || (0..axes.len()).any(|axis| !axes.contains(&axis)) {
            return Err(TensorError::View(format!("{axes:?} is not an order of the dimensions of {self}")));
        }
        let strides = self.strides();
        let (shape, strides): (Shape, Strides) = axes.iter().map(|&axis| (self.shape[axis], strides[axis])).unzip();
        self.as_strided(&shape, &strides, self.storage_offset())
    }

    /// A view of `length` positions along `axis`, from `start`.
    pub fn narrow(&self, axis: usize, start: usize, length: usize) -> Result<Self> {
        if self.shape.get(axis).is_none_or(|&size| start > size || length > size - start) {
            return Err(TensorError::View(format!("{self} has no {length} positions from {start} along axis {axis}")));
        }
        let mut shape = self.shape.clone();
        let strides = self.strides();
        shape[axis] = length;
        let first = self.storage_offset().wrapping_add_signed(strides[axis].wrapping_mul(start as isize));
        self.as_strided(&shape, &strides, first)
    }

    /// Writes the elements to `target` in row-major order.
    pub(crate) fn gather_into<T: Element>(&self, target: &mut [T]) -> Result<()> {
        match &self.strides {
            None => target.clone_from_slice(self.bits()?),
            Some(strides) => {
                let (source, first) = self.whole_storage()?;
                copy_strided(&self.shape, (source, first, strides), (target, 0, &contiguous_strides(&self.shape)));
            }
        }
        Ok(())
    }
}
