//! What padding and resizing share: each output pixel is a copy of one input pixel, or of none.

use std::ops::Range;

use demitasse_kernels::{Scratch, parallel_chunks_mut};
use demitasse_runtime::{Call, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Element, Extents, element_count};

use crate::support::rows::accumulate;

const NOWHERE: usize = usize::MAX;

/// For each pixel of a new image, the pixel of the old one that it shows.
pub(crate) struct PixelMap {
    sources: Scratch<usize>,
    old_pixels: usize,
    /// The number of values that lie together in one pixel.
    depth: usize,
}

/// Fails unless `dims` is an image with this many spatial axes.
pub(crate) fn expect_image(dims: &[Dim], spatial: usize) -> Result<()> {
    ensure!(dims.len() == spatial + 2, "the shape is {dims:?}, but an image with {} dimensions is wanted", spatial + 2);
    Ok(())
}

impl PixelMap {
    /// A map of the `axes`, which make a pixel. `source(n, index)` gives the old index for a new one along the nth.
    pub(crate) fn new(
        axes: Range<usize>,
        old: &[Dim],
        new: &[Dim],
        source: impl Fn(usize, usize) -> Option<usize>,
    ) -> Result<Self> {
        let (Some(old), Some(new)) = (old.sizes(), new.sizes()) else { fail!("the shape {new:?} is too large") };
        // One of the shapes comes from arguments, and no tensor has it yet.
        let _ = element_count(DType::F32, old)?;
        let count = element_count(DType::F32, new)?;
        let pixels = if count == 0 { 0 } else { new[axes.clone()].iter().product() };
        let mut sources = Scratch::filled(pixels, 0usize);
        let mut filled = usize::from(pixels > 0);
        // Each axis multiplies the table so far, which is rewritten from its end so that it can stay in place.
        for (position, axis) in axes.clone().enumerate() {
            for slot in (0..filled * new[axis]).rev() {
                sources[slot] = match (sources[slot / new[axis]], source(position, slot % new[axis])) {
                    (NOWHERE, _) | (_, None) => NOWHERE,
                    (outer, Some(index)) => outer * old[axis] + index,
                };
            }
            filled *= new[axis];
        }
        Ok(Self { sources, old_pixels: old[axes.clone()].iter().product(), depth: old[axes.end..].iter().product() })
    }

    /// Writes the new images, with `blank` where a pixel has no source.
    pub(crate) fn apply<T: Element>(&self, old: &[T], new: &mut [T], blank: &T) {
        let sources = &self.sources[..];
        let depth = self.depth;
        let old_length = self.old_pixels * depth;
        let new_length = sources.len() * depth;
        parallel_chunks_mut(new, new_length, new_length, |planes, new| {
            for (plane, new) in planes.zip(new.chunks_mut(new_length)) {
                let old = &old[plane * old_length..][..old_length];
                if depth == 1 {
                    new.iter_mut().zip(sources).for_each(|(y, &source)| y.clone_from(old.get(source).unwrap_or(blank)));
                    continue;
                }
                for (pixel, &source) in new.chunks_mut(depth).zip(sources) {
                    if source == NOWHERE {
                        pixel.fill(blank.clone())
                    } else {
                        pixel.clone_from_slice(&old[source * depth..][..depth])
                    }
                }
            }
        });
    }

    /// Writes the gradient of the old images, of the shape `old`, from that of the new ones in input `dy`.
    pub(crate) fn backward(&self, call: &Call<'_>, dy: usize, old: &[Dim]) -> Result<()> {
        let dy = call.input::<f32>(dy)?;
        let dx = call.output::<f32>(0, old)?;
        let depth = self.depth.max(1);
        dx.fill(0.0);
        for (dx, dy) in
            dx.chunks_mut((self.old_pixels * depth).max(1)).zip(dy.chunks((self.sources.len() * depth).max(1)))
        {
            for (dy, &source) in dy.chunks(depth).zip(&self.sources[..]).filter(|(_, source)| **source != NOWHERE) {
                accumulate(&mut dx[source * depth..], dy);
            }
        }
        Ok(())
    }
}
