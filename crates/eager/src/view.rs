//! Views, and the copies that only move or convert elements.

use demitasse_runtime::{Error, Result, ensure, fail};
use demitasse_tensor::{DType, Device, Shape, Strides, Tensor, contiguous_strides, element_count};

use crate::function::{cached, define};
use crate::promotion::{promote, working_type};
use crate::tape::{Edge, Output, Saved, TapeNode};
use crate::{Argument, Variable, call};

/// One item of an index, which selects from the next axis.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Index {
    /// One position, which removes the axis.
    At(usize),
    Slice {
        start: isize,
        length: usize,
        step: isize,
    },
    /// A new axis of size one, which takes nothing from the next.
    NewAxis,
}

/// Checks an axis, which counts from the end if it is negative.
pub fn resolve_axis(axis: isize, rank: usize) -> Result<usize> {
    let resolved = if axis < 0 { rank.checked_add_signed(axis) } else { Some(axis.unsigned_abs()) };
    resolved.filter(|&axis| axis < rank).ok_or_else(|| Error::new(format!("there is no dimension {axis} among {rank}")))
}

/// Which elements a view takes: its strides, and its first element relative to that of its source.
type ViewOffsets = (Strides, isize);

/// A saved tensor of which a gradient needs only the device, type and shape. It takes no memory.
fn placeholder(device: Device, dtype: DType, shape: &[usize]) -> Result<Saved> {
    let strides = Strides::from_elem(0, shape.len());
    Ok(Saved::private(Tensor::empty(device, working_type(dtype)?, &[])?.as_strided(shape, &strides, 0)?))
}

/// Records that the elements of `source` have taken another type or shape.
fn record_resize(edge: Edge, source: &Tensor, dtype: DType, shape: &[usize]) -> Result<Output> {
    let saved = [
        placeholder(source.device(), source.dtype(), source.shape())?,
        placeholder(Device::Cpu, dtype, shape)?,
        placeholder(Device::Cpu, dtype, shape)?,
    ];
    Ok(TapeNode::new(cached!(define("ResizeLike", 2)), vec![Some(edge), None], saved.into()).output(0))
}

/// Records that the elements of `source` at these row-major positions were taken.
fn record_gather(edge: Edge, source: &Tensor, positions: Tensor) -> Result<Output> {
    let dtype = source.dtype();
    let flat = [source.len()];
    let flattened = Edge::Computed(record_resize(edge, source, dtype, &flat)?);
    let output = placeholder(Device::Cpu, dtype, positions.shape())?;
    let saved = [placeholder(source.device(), dtype, &flat)?, Saved::private(positions), output];
    Ok(TapeNode::new(cached!(define("Gather", 2)), vec![Some(flattened), None], saved.into()).output(0))
}

/// The position of each element of a view.
fn positions(shape: &[usize], (strides, first): &ViewOffsets) -> Result<Tensor> {
    let mut tensor = Tensor::zeros(DType::I64, shape)?;
    let slots = tensor.as_mut_slice::<i64>()?;
    let mut filled = 1;
    if slots.is_empty() {
        return Ok(tensor);
    }
    slots[0] = *first as i64;
    for (&size, &stride) in shape.iter().zip(strides).rev() {
        for index in filled..filled * size {
            slots[index] = slots[index - filled] + stride as i64;
        }
        filled *= size;
    }
    Ok(tensor)
}

/// The shape of the view that `indices` select, and where its elements lie.
fn select(shape: &[usize], strides: &[isize], indices: &[Index]) -> Result<(Shape, ViewOffsets)> {
    let mut sizes = Shape::new();
    let mut steps = Strides::new();
    let mut first = 0;
    let mut axes = shape.iter().copied().zip(strides.iter().copied());
    for &index in indices {
        let axis = if matches!(index, Index::NewAxis) { Some((1, 0)) } else { axes.next() };
        let Some((size, stride)) = axis else { fail!("there are too many indices for the shape {shape:?}") };
        let (start, length, step) = match index {
            Index::At(position) => (position as isize, 1, 0),
            Index::Slice { start, length, step } => (start, length, if length > 1 { step } else { 1 }),
            Index::NewAxis => (0, 1, 0),
        };
        let ends = [start as i128, start as i128 + step as i128 * (length as i128 - 1)];
        let fits = length == 0 || ends.iter().all(|end| (0..size as i128).contains(end));
        ensure!(fits, "{index:?} is outside an axis of size {size}");
        first += if length == 0 { 0 } else { start * stride };
        if !matches!(index, Index::At(_)) {
            sizes.push(length);
            steps.push(stride * step);
        }
    }
    for (size, stride) in axes {
        sizes.push(size);
        steps.push(stride);
    }
    Ok((sizes, (steps, first)))
}

/// The strides that show a non-empty tensor in another shape, if there are any.
fn restride(values: &Tensor, shape: &[usize]) -> Option<Strides> {
    let strides = values.strides();
    let mut old = values.shape().iter().copied().zip(strides).filter(|&(size, _)| size != 1).rev();
    let mut new = Strides::from_elem(1, shape.len());
    let mut left = 1;
    let mut stride = 1;
    for (slot, &size) in new.iter_mut().zip(shape).rev() {
        while left % size != 0 {
            let (outer, outer_stride) = old.next()?;
            match left {
                1 => stride = outer_stride,
                _ if outer_stride != stride * left as isize => return None,
                _ => {}
            }
            left *= outer;
        }
        *slot = stride;
        stride = stride.wrapping_mul(size as isize);
        left /= size;
    }
    Some(new)
}

impl Variable {
    /// Makes a view. `rule` works out its shape and offsets from the shape and strides of its source.
    fn view_by(&self, rule: impl Fn(&[usize], &[isize]) -> Result<(Shape, ViewOffsets)>) -> Result<Self> {
        let values = self.values();
        let (shape, (strides, first)) = rule(values.shape(), &values.strides())?;
        let view = values.as_strided(&shape, &strides, values.storage_offset().wrapping_add_signed(first))?;
        let record = |edge| {
            let (_, offsets) = rule(values.shape(), &contiguous_strides(values.shape()))?;
            record_gather(edge, &values, positions(&shape, &offsets)?)
        };
        Ok(self.view_with(view, self.edge()?.map(record).transpose()?))
    }

    /// A view of some positions of the first axes.
    pub fn index(&self, indices: &[Index]) -> Result<Self> {
        self.view_by(|shape, strides| select(shape, strides, indices))
    }

    /// The row-major positions of the elements that [`Self::index`] takes.
    pub(crate) fn positions_of(&self, indices: &[Index]) -> Result<Tensor> {
        let values = self.values();
        let (shape, offsets) = select(values.shape(), &contiguous_strides(values.shape()), indices)?;
        positions(&shape, &offsets)
    }

    /// A view with the dimensions in this order.
    pub fn permute(&self, axes: &[usize]) -> Result<Self> {
        let values = self.values();
        let view = values.permute(axes)?;
        let record = |edge| {
            let function = crate::function::Function::new(define("Transpose", 1).with("axes", axes.to_vec()))?;
            let saved = [
                placeholder(values.device(), values.dtype(), values.shape())?,
                placeholder(Device::Cpu, view.dtype(), view.shape())?,
            ];
            Ok::<_, Error>(TapeNode::new(&function, vec![Some(edge)], saved.into()).output(0))
        };
        let origin = self.edge()?.map(record).transpose()?;
        Ok(self.view_with(view, origin))
    }

    /// A view in which axes of size one, and new ones before the first, repeat.
    pub fn expand(&self, wanted: &[usize]) -> Result<Self> {
        if self.values().shape() == wanted {
            return self.reshape(wanted);
        }
        self.view_by(|shape, strides| {
            let refuse = || Error::new(format!("the shape {shape:?} cannot be broadcast to {wanted:?}"));
            let mut steps = Strides::from_elem(0, wanted.len().checked_sub(shape.len()).ok_or_else(refuse)?);
            for ((&size, &stride), &target) in shape.iter().zip(strides).zip(&wanted[steps.len()..]) {
                if size != target && size != 1 {
                    return Err(refuse());
                }
                steps.push(if size == target { stride } else { 0 });
            }
            Ok((wanted.into(), (steps, 0)))
        })
    }

    /// A view in another shape, if the strides allow one.
    pub fn view(&self, shape: &[usize]) -> Result<Option<Self>> {
        let values = self.values();
        ensure!(element_count(values.dtype(), shape)? == values.len(), "{values} cannot take the shape {shape:?}");
        let strides = if values.is_contiguous() { Some(contiguous_strides(shape)) } else { restride(&values, shape) };
        let Some(strides) = strides else { return Ok(None) };
        let origin = self.edge()?.map(|edge| record_resize(edge, &values, values.dtype(), shape)).transpose()?;
        Ok(Some(self.view_with(values.as_strided(shape, &strides, values.storage_offset())?, origin)))
    }

    /// [`Self::view`], or else a copy.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        self.view(shape)?.map_or_else(|| self.converted(self.values().reshaped(shape)?), Ok)
    }

    /// [`Self::reshape`] for a result that nothing else holds, and that therefore does not count as a view.
    pub(crate) fn into_shape(self, shape: &[usize]) -> Result<Self> {
        self.converted(self.values().reshaped(shape)?)
    }

    /// Wraps `result`, which holds this variable's elements in their order, and records that for gradients.
    fn converted(&self, result: Tensor) -> Result<Self> {
        let edge = if result.dtype().is_float() { self.edge()? } else { None };
        let origin =
            edge.map(|edge| record_resize(edge, &self.values(), result.dtype(), result.shape())).transpose()?;
        Self::computed(result, origin)
    }

    /// A contiguous copy, through which gradients flow.
    pub fn copy(&self) -> Result<Self> {
        self.converted(self.values().deep_copy()?)
    }

    /// This variable if it has that type, or else a converted copy.
    #[inline]
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        if self.dtype() == dtype { Ok(self.clone()) } else { self.converted(self.values().cast(dtype)?) }
    }

    /// This variable if it is on that device, or else a copy, through which gradients flow.
    pub fn to(&self, device: Device) -> Result<Self> {
        if self.device() == device { Ok(self.clone()) } else { self.converted(self.values().to(device)?) }
    }

    /// A copy of the elements at these row-major positions, in their shape.
    pub fn take(&self, positions: &Tensor) -> Result<Self> {
        let values = self.values();
        let positions = demitasse_tensor::sharing::snapshot(positions)?;
        let taken = cached!(define("Gather", 2)).compute([values.reshaped(&[values.len()])?, positions.clone()])?;
        Self::computed(taken, self.edge()?.map(|edge| record_gather(edge, &values, positions)).transpose()?)
    }

    /// The parts joined along an axis, in the type that they promote to.
    pub fn concatenate(parts: &[Self], axis: isize) -> Result<Self> {
        let Some(first) = parts.first() else { fail!("there are no tensors to join") };
        let axis = resolve_axis(axis, first.values().rank())?;
        let dtype = parts.iter().try_fold(first.dtype(), |dtype, part| promote(dtype, part.dtype()))?;
        let parts = parts.iter().map(|part| part.cast(dtype).map(Argument::Variable)).collect::<Result<Vec<_>>>()?;
        match call(define("Concat", 0).with("axis", axis), &parts, None)?.into_iter().next() {
            Some(Argument::Variable(joined)) => Ok(joined),
            _ => fail!("Concat gave no tensor"),
        }
    }
}
