//! Sizes and shapes, which need not be numbers before a net runs.

mod expression;

use std::fmt;
use std::iter::{Product, Sum};
use std::ops::{Add, Mul};

use smallvec::SmallVec;

use self::expression::Expression;

/// The size of one dimension: a number, an expression in symbols, or unknown.
///
/// A number has the bits of the same `usize`, so a real shape is also a slice of `Dim` (see [`Extents`]).
/// One shape function thus serves an operator's kernel and its inference.
#[derive(Clone, Copy, PartialEq, Eq, Hash, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Dim(usize);

/// A shape whose sizes need not be known.
pub type Dims = SmallVec<[Dim; 6]>;

const FIRST_EXPRESSION: usize = isize::MAX as usize + 1;

impl Dim {
    /// A size about which nothing is known.
    pub const UNKNOWN: Self = Self(usize::MAX);
    /// The number one.
    pub const ONE: Self = Self(1);

    /// A size that is not known, but is the same wherever this symbol appears.
    pub fn symbol(name: &str) -> Self {
        Expression::symbol(name).into_dim()
    }

    /// The number, if it is one.
    #[inline]
    pub const fn known(self) -> Option<usize> {
        if self.0 < FIRST_EXPRESSION { Some(self.0) } else { None }
    }

    /// Whether it is a symbol, or an expression in symbols.
    pub fn is_symbolic(self) -> bool {
        self.expression_index().is_some()
    }

    fn expression_index(self) -> Option<usize> {
        if self == Self::UNKNOWN { None } else { self.0.checked_sub(FIRST_EXPRESSION) }
    }

    fn from_expression_index(index: usize) -> Self {
        Self(FIRST_EXPRESSION + index)
    }

    /// Combines two sizes as expressions. The result is unknown if either is, or if it overflows.
    #[cold]
    fn combine(self, other: Self, operation: fn(Expression, Expression) -> Option<Expression>) -> Self {
        let operands = Expression::of(self).zip(Expression::of(other));
        operands.and_then(|(a, b)| operation(a, b)).map_or(Self::UNKNOWN, Expression::into_dim)
    }

    /// `(self + offset) / divisor`, rounded down. It is unknown if that is negative, or if the divisor is zero.
    pub fn offset_and_divide(self, offset: i64, divisor: usize) -> Self {
        let quotient = || {
            let divisor = i64::try_from(divisor).ok().filter(|&divisor| divisor > 0)?;
            Expression::of(self)?.plus(Expression::number(offset))?.floor_div(divisor)
        };
        quotient().map_or(Self::UNKNOWN, Expression::into_dim)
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
        if size < FIRST_EXPRESSION { Self(size) } else { Self::UNKNOWN }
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
        match (self.known(), other.known()) {
            (Some(a), Some(b)) => a.checked_add(b).map_or(Self::UNKNOWN, Self::from),
            _ => self.combine(other, Expression::plus),
        }
    }
}

impl Mul for Dim {
    type Output = Self;

    #[inline]
    fn mul(self, other: Self) -> Self {
        match (self.known(), other.known()) {
            (Some(a), Some(b)) => a.checked_mul(b).map_or(Self::UNKNOWN, Self::from),
            (Some(0), _) | (_, Some(0)) => Self(0),
            _ => self.combine(other, Expression::times),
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
        match (self.known(), Expression::of(*self)) {
            (Some(size), _) => write!(f, "{size}"),
            (_, Some(expression)) => write!(f, "{expression}"),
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
    fn arithmetic_on_symbols_gives_expressions() {
        let [n, height] = ["N", "height"].map(Dim::symbol);
        let halved = height.offset_and_divide(1, 2);
        let cases = [
            (n * 0.into(), "0"),
            (n + n, "2*N"),
            ((n + 1.into()) * height, "N*height + height"),
            (n * Dim::UNKNOWN, "?"),
            ((n * 12.into()).offset_and_divide(0, 4), "3*N"),
            (height.offset_and_divide(-2, 1), "height - 2"),
            (halved, "floor((height + 1)/2)"),
            (halved.offset_and_divide(1, 2), "floor((height + 3)/4)"),
            (Dim::from(6) * 7.into(), "42"),
            (Dim::from(1 << 40) * (1 << 40).into(), "?"),
        ];
        for (found, wanted) in cases {
            assert_eq!(found.to_string(), wanted);
        }
        assert_eq!(n + height + n, height + n * 2.into());
    }

    #[test]
    fn an_expression_that_grows_without_end_becomes_unknown() {
        let squared = |size: Dim, _| (size + Dim::ONE) * size;
        assert_eq!((0..40).fold(Dim::symbol("N"), squared), Dim::UNKNOWN);
    }

    #[test]
    fn unifying_keeps_what_is_known() {
        let n = Dim::symbol("N");
        assert_eq!(n.unify(3.into()), Some(3.into()));
        assert_eq!(Dim::UNKNOWN.unify(n), Some(n));
        assert_eq!(Dim::from(2).unify(3.into()), None);
    }
}
