//! Indices, checked against what they pick from.

use demitasse_runtime::{Call, Result, fail};
use demitasse_tensor::DType;

/// How many rows ahead of the one in hand to prefetch.
pub(crate) const PREFETCH_DISTANCE: usize = 8;

/// Indices or lengths that have been checked, read where they lie in either integer type.
#[derive(Clone, Copy)]
pub(crate) enum Indices<'a> {
    Narrow(&'a [i32]),
    Wide(&'a [i64]),
}

impl<'a> Indices<'a> {
    /// An input whose values must all lie in `0..limit`.
    pub(crate) fn below(call: &Call<'a>, input: usize, limit: usize) -> Result<Self> {
        let indices = match call.dtype(input)? {
            DType::I32 => Self::Narrow(call.input(input)?.data),
            DType::I64 => Self::Wide(call.input(input)?.data),
            _ => return Err(call.wrong_dtype(input, &[DType::I32, DType::I64])),
        };
        let is_outside = |&value: &i64| !usize::try_from(value).is_ok_and(|value| value < limit);
        let outside = match indices {
            Self::Narrow(values) => values.iter().map(|&value| value.into()).find(is_outside),
            Self::Wide(values) => values.iter().copied().find(is_outside),
        };
        match outside {
            Some(value) => fail!("{:?} holds {value}, which is outside the range 0..{limit}", call.name(input)),
            None => Ok(indices),
        }
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        match self {
            Self::Narrow(values) => values.len(),
            Self::Wide(values) => values.len(),
        }
    }

    #[inline(always)]
    pub(crate) fn at(self, position: usize) -> usize {
        match self {
            Self::Narrow(values) => values[position] as usize,
            Self::Wide(values) => values[position] as usize,
        }
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = usize> + Clone {
        (0..self.len()).map(move |position| self.at(position))
    }
}

/// An index into an axis of this size.
#[inline]
pub(crate) fn checked_index(index: i64, size: usize) -> Result<usize> {
    match usize::try_from(index) {
        Ok(index) if index < size => Ok(index),
        _ => fail!("the index {index} is outside an axis of size {size}"),
    }
}
