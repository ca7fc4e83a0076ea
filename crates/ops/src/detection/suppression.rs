//! Dropping boxes that overlap better ones.

use super::boxes::{Geometry, Region};

/// Takes candidates, best first, and keeps up to `most` that overlap no kept one by more than `threshold`.
pub(super) fn suppress<T>(
    geometry: Geometry,
    candidates: impl Iterator<Item = (Region, T)>,
    threshold: f32,
    most: usize,
) -> Vec<(Region, T)> {
    let is_apart = |better: &Region, region: &Region| geometry.overlap(better, region) <= threshold;
    suppress_if(|better, region| !is_apart(better, region), candidates, most)
}

/// [`suppress`], where `hides` tells whether a kept box rules out a later one.
pub(super) fn suppress_if<T>(
    hides: impl Fn(&Region, &Region) -> bool,
    candidates: impl Iterator<Item = (Region, T)>,
    most: usize,
) -> Vec<(Region, T)> {
    let mut kept = Vec::<(Region, T)>::new();
    for (region, tag) in candidates {
        if kept.len() == most {
            break;
        } else if !kept.iter().any(|(better, _)| hides(better, &region)) {
            kept.push((region, tag));
        }
    }
    kept
}

/// Lowers the scores of overlapping boxes by `weight` of the overlap, and drops those that fall below `least`.
///
/// Each candidate is a box, its score and a tag. The result is in the order that they were chosen in.
pub(super) fn soften<T>(
    geometry: Geometry,
    mut pending: Vec<(Region, (f32, T))>,
    weight: impl Fn(f32) -> f32,
    least: f32,
) -> Vec<(Region, (f32, T))> {
    let mut kept = Vec::new();
    while let Some(best) = (0..pending.len()).rev().max_by(|&a, &b| pending[a].1.0.total_cmp(&pending[b].1.0)) {
        let chosen = pending.remove(best);
        pending.retain_mut(|(region, (score, _))| {
            *score *= weight(geometry.overlap(&chosen.0, region));
            *score >= least
        });
        kept.push(chosen);
    }
    kept
}
