//! The arithmetic of boxes.
//!
//! An upright box is `[left, top, right, bottom]`. With `legacy_plus_one` its right and bottom pixels lie inside it, so
//! it is one wider than their difference. A rotated box is `[x, y, width, height, degrees]`, turned anticlockwise.

use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Arguments, Call, Error, Result, ensure};
use demitasse_tensor::{Dim, Tensor};

/// A box of either kind. An upright one leaves its last number zero.
pub(super) type Region = [f32; 5];

/// The logarithm of the most that a regression may enlarge a box by, which Detectron sets to 1000 / 16.
const LARGEST_GROWTH: f32 = 4.135_166_6;

pub(super) fn region(values: &[f32]) -> Region {
    std::array::from_fn(|index| values.get(index).copied().unwrap_or(0.0))
}

/// The kind of boxes, and the convention for their width.
#[derive(Clone, Copy)]
pub(super) struct Geometry {
    pub rotated: bool,
    /// The amount that a width adds to the difference of its edges: 1 by the legacy convention, and otherwise 0.
    pub extra: f32,
}

impl Geometry {
    pub fn new(rotated: bool, legacy_plus_one: bool) -> Self {
        Self { rotated, extra: legacy_plus_one.into() }
    }

    /// The number of values in a box.
    pub fn width(self) -> usize {
        4 + usize::from(self.rotated)
    }

    /// A box's centre and size.
    pub fn measure(self, region: &Region) -> [f32; 4] {
        let [a, b, c, d, _] = *region;
        let (width, height) = (c - a + self.extra, d - b + self.extra);
        if self.rotated { [a, b, c, d] } else { [a + 0.5 * width, b + 0.5 * height, width, height] }
    }

    /// The intersection over union of two boxes.
    #[inline]
    pub fn overlap(self, a: &Region, b: &Region) -> f32 {
        if self.rotated {
            let shared = shared_area(a, b);
            let total = a[2] * a[3] + b[2] * b[3];
            return if shared == 0.0 { 0.0 } else { shared / (total - shared) };
        }
        let span = |axis: usize| (a[axis + 2].min(b[axis + 2]) - a[axis].max(b[axis]) + self.extra).max(0.0);
        let area = |region: &Region| (region[2] - region[0] + self.extra) * (region[3] - region[1] + self.extra);
        let shared = span(0) * span(1);
        shared / (area(a) + area(b) - shared)
    }

    /// Fails for rotated boxes, whose overlap ONNX cannot compute.
    pub fn check_onnx(self) -> Result<()> {
        if self.rotated { Err(Error::unsupported("rotated boxes have no ONNX form")) } else { Ok(()) }
    }

    /// Upright boxes with their far edges moved out, so that ONNX measures them as we do.
    pub fn widened<'f, 'a>(self, form: &'f Form<'a>, boxes: Wire<'f, 'a>) -> Wire<'f, 'a> {
        boxes.combine("Add", floats(form, &[0.0, 0.0, self.extra, self.extra]))
    }
}

/// The area that two rotated boxes share. It clips one rectangle by each side of the other, in the frame where that
/// other is upright and centred.
fn shared_area(a: &Region, b: &Region) -> f32 {
    let [ax, ay, a_width, a_height, a_angle] = a.map(f64::from);
    let [bx, by, b_width, b_height, b_angle] = b.map(f64::from);
    let turn = |[x, y]: [f64; 2], degrees: f64| {
        let (sin, cos) = degrees.to_radians().sin_cos();
        [x * cos + y * sin, y * cos - x * sin]
    };
    let centre = turn([ax - bx, ay - by], -b_angle);
    let corner = |[x, y]: [f64; 2]| {
        let offset = turn([x * a_width, y * a_height], a_angle - b_angle);
        [centre[0] + offset[0], centre[1] + offset[1]]
    };
    let mut polygon =
        smallvec::SmallVec::<[_; 8]>::from_iter([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]].map(corner));
    for (axis, sign, size) in [(0, 1.0, b_width), (0, -1.0, b_width), (1, 1.0, b_height), (1, -1.0, b_height)] {
        let uncut = std::mem::take(&mut polygon);
        for (from, to) in uncut.iter().zip(uncut.iter().cycle().skip(1)) {
            let [start, end] = [from, to].map(|point| 0.5 * size - sign * point[axis]);
            polygon.extend((start >= 0.0).then_some(*from));
            if (start >= 0.0) != (end >= 0.0) {
                polygon.push([0, 1].map(|i| from[i] + (to[i] - from[i]) * start / (start - end)));
            }
        }
    }
    let edges = polygon.iter().zip(polygon.iter().cycle().skip(1));
    (0.5 * edges.map(|(from, to)| from[0] * to[1] - to[0] * from[1]).sum::<f64>().abs()) as f32
}

/// The arguments that say how a predicted change is applied to a box.
#[derive(Arguments)]
pub(super) struct Regression {
    #[default(true)]
    legacy_plus_one: bool,
    #[default(true)]
    angle_bound_on: bool,
    #[default(-90)]
    angle_bound_lo: i32,
    #[default(90)]
    angle_bound_hi: i32,
    #[default(1.0)]
    clip_angle_thresh: f32,
}

impl Regression {
    pub fn geometry(&self, rotated: bool) -> Result<Geometry> {
        let period = i64::from(self.angle_bound_hi) - i64::from(self.angle_bound_lo);
        let is_valid = !(rotated && self.angle_bound_on) || (period > 0 && period % 180 == 0);
        ensure!(is_valid, "the angle's bounds span {period} degrees, but a multiple of 180 is wanted");
        Ok(Geometry::new(rotated, self.legacy_plus_one))
    }

    /// Moves and scales a box by `change`, and cuts it to an image of this width and height.
    pub fn apply(&self, geometry: Geometry, region: &Region, change: &Region, image: [f32; 2]) -> Region {
        let measures = geometry.measure(region);
        let extra = geometry.extra;
        let [x, y] = [0, 1].map(|axis| change[axis] * measures[axis + 2] + measures[axis]);
        let [width, height] = [2, 3].map(|axis| change[axis].min(LARGEST_GROWTH).exp() * measures[axis]);
        let cut = |edges: [f32; 4]| [0, 1, 2, 3].map(|edge| edges[edge].min(image[edge % 2] - extra).max(0.0));
        if !geometry.rotated {
            return self::region(&cut([
                x - 0.5 * width,
                y - 0.5 * height,
                x + 0.5 * width - extra,
                y + 0.5 * height - extra,
            ]));
        }
        let low = self.angle_bound_lo as f32;
        let high = self.angle_bound_hi as f32;
        let angle = match region[4] + change[4].to_degrees() {
            angle if self.angle_bound_on && angle < low => angle + (high - low),
            angle if self.angle_bound_on && angle > high => angle - (high - low),
            angle => angle,
        };
        // Only a box that is nearly upright can be cut and stay a rectangle.
        if angle.abs() > self.clip_angle_thresh {
            return [x, y, width, height, angle];
        }
        let reach = [width, height].map(|size| 0.5 * (size - extra));
        let [left, top, right, bottom] = cut([x - reach[0], y - reach[1], x + reach[0], y + reach[1]]);
        [0.5 * (left + right), 0.5 * (top + bottom), right - left + extra, bottom - top + extra, angle]
    }

    /// [`Self::apply`] for upright boxes, which lie along the last axis, as do the image's width and height.
    pub fn onnx<'f, 'a>(
        &self,
        form: &'f Form<'a>,
        boxes: Wire<'f, 'a>,
        change: Wire<'f, 'a>,
        image: Wire<'f, 'a>,
    ) -> Wire<'f, 'a> {
        let [extra, half, zero, growth] =
            [self.legacy_plus_one.into(), 0.5, 0.0, LARGEST_GROWTH].map(|value| floats(form, &[value]));
        let near = columns(form, boxes, &[0, 1]);
        let size = columns(form, boxes, &[2, 3]).combine("Sub", near).combine("Add", extra);
        let centre = columns(form, change, &[0, 1])
            .combine("Mul", size)
            .combine("Add", near.combine("Add", size.combine("Mul", half)));
        let reach = columns(form, change, &[2, 3])
            .combine("Min", growth)
            .apply("Exp")
            .combine("Mul", size)
            .combine("Mul", half);
        let corners = [centre.combine("Sub", reach), centre.combine("Add", reach).combine("Sub", extra)];
        form.node(
            "Concat",
            corners.map(|corner| corner.combine("Min", image.combine("Sub", extra)).combine("Max", zero)),
        )
        .with("axis", -1)
    }
}

pub(super) fn floats<'f, 'a>(form: &'f Form<'a>, values: &[f32]) -> Wire<'f, 'a> {
    form.constant(Tensor::vector(values))
}

/// Some positions of the last axis.
pub(super) fn columns<'f, 'a>(form: &'f Form<'a>, wire: Wire<'f, 'a>, picked: &[i64]) -> Wire<'f, 'a> {
    wire.combine("Gather", form.integers(picked.iter().copied())).with("axis", -1)
}

/// The largest `most` of a vector, largest first, and their positions. Zero stands for no limit.
pub(super) fn top<'f, 'a>(form: &'f Form<'a>, scores: Wire<'f, 'a>, most: i64) -> Vec<Wire<'f, 'a>> {
    let count = scores.apply("Shape").combine("Min", form.integers([if most > 0 { most } else { i64::MAX }]));
    scores.combine("TopK", count).outputs(2)
}

/// The positions of the largest `most` scores, largest first. Zero stands for no limit.
pub(super) fn ranked(scores: &[f32], most: i64) -> Vec<usize> {
    crate::support::ordering::largest(scores, usize::try_from(most).ok().filter(|&most| most > 0).unwrap_or(usize::MAX))
}

/// Whether a matrix of boxes with `width` numbers each has the image's index before them.
pub(super) fn has_image_index(dims: &[Dim], width: usize) -> Result<bool> {
    // An empty list of boxes, as from `np.array([])`, has no columns.
    if matches!(dims, [count] if *count == 0) {
        return Ok(false);
    }
    let fits = dims.len() == 2 && (dims[1].may_equal(width) || dims[1].may_equal(width + 1));
    ensure!(fits, "the boxes are {dims:?}, but [count, {width}] or [count, {}] is wanted", width + 1);
    Ok(dims[1] != width)
}

/// The boxes of an input, each with the index of its image, of which there are `images`.
pub(super) fn indexed_regions(
    call: &Call<'_>,
    input: usize,
    width: usize,
    images: usize,
) -> Result<Vec<(usize, Region)>> {
    let skipped = usize::from(has_image_index(call.dims(input)?, width)?);
    let read = |row: &[f32]| {
        let image = if skipped == 1 { row[0] } else { 0.0 };
        ensure!((0.0..images as f32).contains(&image), "a box is in image {image}, but there are {images} images");
        Ok((image as usize, region(&row[skipped..])))
    };
    call.input::<f32>(input)?.data.chunks(width + skipped).map(read).collect()
}

/// Writes a matrix, or a vector if there are no `columns`, whose rows are only counted once they are all known.
pub(super) fn write_rows<T: demitasse_tensor::Element>(
    call: &Call<'_>,
    output: usize,
    columns: Option<usize>,
    values: &[T],
) -> Result<()> {
    let shape: Vec<_> = [values.len() / columns.unwrap_or(1).max(1)].into_iter().chain(columns).collect();
    call.optional_output::<T>(output, shape)?.into_iter().for_each(|rows| rows.clone_from_slice(values));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rotated_overlaps_match_plane_geometry() {
        let geometry = Geometry::new(true, false);
        let octagon = 8.0 * (2f32.sqrt() - 1.0);
        let cases = [
            ([0.0, 0.0, 2.0, 2.0, 45.0], [0.0, 0.0, 2.0, 2.0, 0.0], octagon / (8.0 - octagon)),
            ([5.0, 5.0, 4.0, 2.0, 30.0], [5.0, 5.0, 2.0, 4.0, 120.0], 1.0),
            ([0.0, 0.0, 2.0, 2.0, 0.0], [1.0, 0.0, 2.0, 2.0, 90.0], 1.0 / 3.0),
            // Anticlockwise on the screen is up and to the right, so this bar passes through the small square.
            ([0.0, 0.0, 20.0, 2.0, 45.0], [3.0, -3.0, 1.0, 1.0, 0.0], 1.0 / 40.0),
            ([0.0, 0.0, 20.0, 2.0, 45.0], [3.0, 3.0, 1.0, 1.0, 0.0], 0.0),
        ];
        for (a, b, wanted) in cases {
            assert!((geometry.overlap(&a, &b) - wanted).abs() < 1e-6, "{a:?} and {b:?}");
        }
    }
}
