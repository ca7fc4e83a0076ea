//! Ordering values by size. Unlike `f32::max`, nothing here loses a NaN.

use std::cmp::Ordering;

use demitasse_tensor::Number;

#[inline(always)]
fn is_nan<T: Number>(value: T) -> bool {
    value.partial_cmp(&value).is_none()
}

/// The larger value, or NaN if either is NaN.
#[inline(always)]
pub(crate) fn maximum<T: Number>(a: T, b: T) -> T {
    if b > a || is_nan(b) { b } else { a }
}

/// The smaller value, or NaN if either is NaN.
#[inline(always)]
pub(crate) fn minimum<T: Number>(a: T, b: T) -> T {
    if b < a || is_nan(b) { b } else { a }
}

/// Whether `value` replaces `best` in a search for the first maximum. The first NaN wins.
#[inline(always)]
pub(crate) fn is_new_maximum<T: Number>(value: T, best: T) -> bool {
    value > best || (is_nan(value) && !is_nan(best))
}

/// Whether `value` replaces `best` in a search for the first minimum. The first NaN wins.
#[inline(always)]
pub(crate) fn is_new_minimum<T: Number>(value: T, best: T) -> bool {
    value < best || (is_nan(value) && !is_nan(best))
}

/// The order of a sort, in which the two zeros are equal and a NaN of either sign comes last.
#[inline]
pub(crate) fn ascending<T: Number>(a: T, b: T) -> Ordering {
    a.partial_cmp(&b).unwrap_or_else(|| is_nan(a).cmp(&is_nan(b)))
}

/// The positions of the first `count` of `length` values in `order`. Among equals the earlier position comes first.
pub(crate) fn first_in_order(length: usize, count: usize, order: impl Fn(usize, usize) -> Ordering) -> Vec<usize> {
    let mut positions: Vec<_> = (0..length).collect();
    let compare = |&a: &usize, &b: &usize| order(a, b).then(a.cmp(&b));
    if count < length {
        positions.select_nth_unstable_by(count, compare);
        positions.truncate(count);
    }
    positions.sort_unstable_by(compare);
    positions
}

/// The positions of the `count` largest scores, largest first.
pub(crate) fn largest(scores: &[f32], count: usize) -> Vec<usize> {
    first_in_order(scores.len(), count, |a, b| ascending(scores[b], scores[a]))
}
