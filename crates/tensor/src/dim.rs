use std::fmt;
use std::iter::{Product, Sum};
use std::ops::{Add, Mul};

use smallvec::SmallVec;

/// The size of one dimension: a number, a symbol, or unknown.
///
/// A number has the bits of the same `usize`, so a real shape is also a slice of `Dim` (see [`Extents`]).
/// One shape function thus serves an operator's kernel and its inference.
#[derive(Clone, Copy, PartialEq, Eq, Hash, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Dim(usize);

/// A shape whose sizes need not be known.
pub type Dims = SmallVec<[Dim; 6]>;

const FIRST_SYMBOL: usize = isize::MAX as usize + 1;

impl Dim {
    /// A size about which nothing is known.
    pub const UNKNOWN: Self = Self(usize::MAX);
    /// The number one.
    pub const ONE: Self = Self(1);

    /// A size that is not known, but is the same wherever this symbol appears.
    pub const fn symbol(index: u16) -> Self {
        Self(FIRST_SYMBOL + index as usize)
    }

    /// The number, if it is one.
    #[inline]
    pub const fn known(self) -> Option<usize> {
        if self.0 < FIRST_SYMBOL { Some(self.0) } else { None }
    }

    /// The symbol's index, if it is one.
    pub fn symbol_index(self) -> Option<u16> {
        u16::try_from(self.0.checked_sub(FIRST_SYMBOL)?).ok()
    }

    /// Applies `change` to a number. Anything else, and a `None` from `change`, becomes unknown.
    #[inline]
    pub fn map(self, change: impl FnOnce(usize) -> Option<usize>) -> Self {
        self.known().and_then(change).map_or(Self::UNKNOWN, Self::from)
    }

    /// What is known of a size that equals both, or `None` if they are different numbers.
    #[inline]
    pub fn unify(self, other: Self) -> Option<Self> {
        match (self.known(), other.known()) {
            (Some(a), Some(b)) if a != b => None,
            _ => Some(Self(self.0.min(other.0))),
        }
    }

    /// Whether the two could be the same size.
    #[inline]
    pub fn may_equal(self, other: impl Into<Self>) -> bool {
        self.unify(other.into()).is_some()
    }
}

impl From<usize> for Dim {
    #[inline]
    fn from(size: usize) -> Self {
        if size < FIRST_SYMBOL { Self(size) } else { Self::UNKNOWN }
    }
}

impl PartialEq<usize> for Dim {
    #[inline]
    fn eq(&self, other: &usize) -> bool {
        self.known() == Some(*other)
    }
}

impl Add for Dim {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        match (self.0, other.0) {
            (0, _) => other,
            (_, 0) => self,
            _ => self.map(|a| a.checked_add(other.known()?)),
        }
    }
}

impl Mul for Dim {
    type Output = Self;

    #[inline]
    fn mul(self, other: Self) -> Self {
        match (self.0, other.0) {
            (0, _) | (_, 1) => self,
            (_, 0) | (1, _) => other,
            _ => self.map(|a| a.checked_mul(other.known()?)),
        }
    }
}

impl Sum for Dim {
    fn sum<I: Iterator<Item = Self>>(dims: I) -> Self {
        dims.fold(Self(0), Add::add)
    }
}

impl Product for Dim {
    fn product<I: Iterator<Item = Self>>(dims: I) -> Self {
        dims.fold(Self::ONE, Mul::mul)
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.known(), self.symbol_index()) {
            (Some(size), _) => write!(f, "{size}"),
            (_, Some(0)) => f.write_str("N"),
            (_, Some(index)) => write!(f, "D{index}"),
            _ => f.write_str("?"),
        }
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A shape written with `usize` or with [`Dim`].
pub trait Extents {
    /// The same shape as dimensions, at no cost.
    fn dims(&self) -> &[Dim];

    /// The shape as numbers, if all are known.
    #[inline]
    fn sizes(&self) -> Option<&[usize]> {
        let dims = self.dims();
        dims.iter().all(|dim| dim.known().is_some()).then(|| bytemuck::cast_slice(dims))
    }

    /// The number of elements.
    #[inline]
    fn volume(&self) -> Dim {
        self.dims().iter().copied().product()
    }
}

macro_rules! extents {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<$($generics)*> Extents for $type {
            #[inline]
            fn dims(&self) -> &[Dim] {
                bytemuck::cast_slice(&self[..])
            }
        }
    )*};
}

extents!([] [usize], [] Vec<usize>, [const N: usize] [usize; N], [const N: usize] SmallVec<[usize; N]>);
extents!([] [Dim], [] Vec<Dim>, [const N: usize] [Dim; N], [const N: usize] SmallVec<[Dim; N]>);

impl<E: Extents + ?Sized> Extents for &E {
    #[inline]
    fn dims(&self) -> &[Dim] {
        (**self).dims()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn symbols_survive_only_neutral_arithmetic() {
        let (n, unknown) = (Dim::symbol(0), Dim::UNKNOWN);
        let cases = [
            (n * 1.into(), n),
            (n * 0.into(), 0.into()),
            (n * 2.into(), unknown),
            (n + 0.into(), n),
            (n + n, unknown),
            (Dim::from(6) * 7.into(), 42.into()),
            (Dim::from(1 << 40) * (1 << 40).into(), unknown),
        ];
        for (found, wanted) in cases {
            assert_eq!(found, wanted);
        }
    }

    #[test]
    fn unifying_keeps_what_is_known() {
        let n = Dim::symbol(0);
        assert_eq!(n.unify(3.into()), Some(3.into()));
        assert_eq!(Dim::UNKNOWN.unify(n), Some(n));
        assert_eq!(Dim::from(2).unify(3.into()), None);
        assert_eq!(format!("{:?}", [n, Dim::symbol(2), Dim::UNKNOWN, 3.into()]), "[N, D2, ?, 3]");
    }
}
