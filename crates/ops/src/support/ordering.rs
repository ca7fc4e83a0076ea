//! Ordering values by size.

/// The positions of the `most` largest scores, largest first, and the earlier first among equals.
pub(crate) fn largest(scores: &[f32], most: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..scores.len()).collect();
    // Adding zero makes a negative zero equal to a positive one.
    let compare = |a: &usize, b: &usize| (scores[*b] + 0.0).total_cmp(&(scores[*a] + 0.0)).then(a.cmp(b));
    if most < order.len() {
        order.select_nth_unstable_by(most, compare);
        order.truncate(most);
    }
    order.sort_unstable_by(compare);
    order
}
