//! Axes and layouts, as arguments name them.

use demitasse_proto::Argument;
use demitasse_runtime::{FromArgument, Result, ensure, fail};
use demitasse_tensor::{Dim, MAX_RANK, Shape};

/// The shape of a scalar.
pub(crate) const SCALAR: [usize; 0] = [];

/// The position of the channels among an image's axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// The channels follow the batch.
    Nchw,
    /// The channels come last.
    Nhwc,
}

impl Order {
    /// The channels' axis in a tensor of this rank.
    pub fn channel_axis(self, rank: usize) -> usize {
        match self {
            Self::Nchw => 1,
            Self::Nhwc => rank.saturating_sub(1),
        }
    }

    /// The axes that are neither batch nor channels.
    pub fn spatial_axes(self, rank: usize) -> std::ops::Range<usize> {
        match self {
            Self::Nchw => 2..rank,
            Self::Nhwc => 1..rank.saturating_sub(1),
        }
    }

    /// The transposition that gives this order from the other one, for a rank of at least 2.
    pub fn permutation(self, rank: usize) -> Shape {
        match self {
            Self::Nchw => [0, rank - 1].into_iter().chain(1..rank - 1).collect(),
            Self::Nhwc => [0].into_iter().chain(2..rank).chain([1]).collect(),
        }
    }
}

impl FromArgument for Order {
    const KIND: &'static str = "\"NCHW\" or \"NHWC\"";

    fn read(argument: &Argument) -> Option<Self> {
        match argument.s.as_deref()? {
            b"NCHW" | b"nchw" => Some(Self::Nchw),
            b"NHWC" | b"nhwc" => Some(Self::Nhwc),
            _ => None,
        }
    }
}

/// An axis of a tensor of this rank. A negative one counts from the end.
#[inline]
pub(crate) fn resolve_axis(axis: i64, rank: usize) -> Result<usize> {
    match usize::try_from(if axis < 0 { axis + rank as i64 } else { axis }) {
        Ok(resolved) if resolved < rank => Ok(resolved),
        _ => fail!("there is no axis {axis} in {rank} dimensions"),
    }
}

/// [`resolve_axis`] for several, sorted and each once.
pub(crate) fn resolve_axes(axes: &[i64], rank: usize) -> Result<Shape> {
    let mut resolved: Shape = axes.iter().map(|&axis| resolve_axis(axis, rank)).collect::<Result<_>>()?;
    resolved.sort_unstable();
    resolved.dedup();
    Ok(resolved)
}

/// [`resolve_axes`], for a list in which no axis may come twice.
pub(crate) fn distinct_axes(axes: &[i64], rank: usize) -> Result<Shape> {
    let resolved = resolve_axes(axes, rank)?;
    ensure!(resolved.len() == axes.len(), "the axes {axes:?} name one twice");
    Ok(resolved)
}

/// The rank to resolve these axes in. Where the shape is not known, any will do unless an axis counts from the end.
pub(crate) fn rank_for(axes: &[i64], dims: Result<&[Dim]>) -> Result<usize> {
    match dims {
        Err(_) if axes.iter().all(|&axis| axis >= 0) => Ok(MAX_RANK),
        dims => Ok(dims?.len()),
    }
}

/// A shape seen as three dimensions: all before `axis`, the axis, and all after it.
#[inline]
pub(crate) fn around(shape: &[usize], axis: usize) -> (usize, usize, usize) {
    (shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product())
}

/// Converts sizes or axes to int64, as ONNX wants them.
pub(crate) fn signed(values: &[usize]) -> Vec<i64> {
    values.iter().map(|&value| value as i64).collect()
}

/// The shape that makes a vector broadcast along the rows of a tensor of this rank.
pub(crate) fn column_shape(rank: usize) -> impl Iterator<Item = i64> {
    [-1].into_iter().chain(std::iter::repeat_n(1, rank.saturating_sub(1)))
}

/// The number of rows and their length, when the dimensions from `axis` on make a row.
#[inline]
pub(crate) fn rows_from(shape: &[usize], axis: i64) -> Result<(usize, usize)> {
    let (before, after) = shape.split_at(resolve_axis(axis, shape.len())?);
    Ok((before.iter().product(), after.iter().product()))
}
