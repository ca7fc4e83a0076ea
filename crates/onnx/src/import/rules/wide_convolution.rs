//! Convolution of float64, for which there is no kernel: the windows are gathered, and multiplied with the weights.

use demitasse_ops::compose::Val;

pub(super) struct Geometry<'a> {
    pub kernels: &'a [i64],
    pub strides: &'a [i64],
    pub dilations: &'a [i64],
    /// First before each spatial axis, then after each. A negative one crops.
    pub pads: &'a [i64],
    pub groups: i64,
}

impl Geometry<'_> {
    fn rank(&self) -> i64 {
        self.kernels.len() as i64
    }

    pub fn convolve<'b>(&self, x: Val<'b>, weights: Val<'b>) -> Val<'b> {
        let builder = x.builder;
        let rank = self.rank();
        let (before, after) = self.pads.split_at(self.kernels.len());
        let mut windows = x.pad(builder.integers(&[&[0, 0], before, &[0, 0], after].concat()), 0.0);
        // Each spatial axis becomes two: the tap, and the position of the window.
        for index in (0..self.kernels.len()).rev() {
            let axis = index as i64 + 2;
            let [kernel, stride, dilation] =
                [self.kernels, self.strides, self.dilations].map(|sizes| builder.integer(sizes[index]));
            let one = builder.integer(1);
            let positions = (windows.size(axis) - (kernel - one) * dilation - one + stride) / stride;
            let taps = (kernel.count_up() * dilation).unsqueeze(&[1]);
            windows = windows.gather(axis, taps + positions.count_up() * stride);
        }
        let taps = (0..rank).map(|index| 2 + 2 * index);
        let order = [0, 1].into_iter().chain(taps.clone()).chain(taps.map(|axis| axis + 1));
        let windows = windows.transpose(&Vec::from_iter(order));
        let positions = windows.shape().slice(0, 2 + rank, i64::MAX, 1);

        let groups = builder.integer(self.groups);
        let product_of =
            |x: Val<'b>, axes: std::ops::Range<i64>| axes.fold(groups.like(1), |size, axis| size * x.size(axis));
        let depth = product_of(weights, 1..2 + rank);
        let columns = windows.reshape_to(&[x.size(0), groups, depth, product_of(windows, 2 + rank..2 + 2 * rank)]);
        let rows = weights.reshape_to(&[groups, weights.size(0) / groups, depth]);
        rows.matmul(columns).reshape_to(&[x.size(0), weights.size(0), positions])
    }

    /// The transposed convolution, without dilation, and with `extra` more positions at the end of each axis.
    ///
    /// It is the convolution of the image, with zeros between its pixels, and the mirrored weights.
    pub fn convolve_transposed<'b>(&self, mut x: Val<'b>, mut weights: Val<'b>, extra: &[i64]) -> Val<'b> {
        let builder = x.builder;
        let rank = self.rank();
        for (axis, &stride) in (2..).zip(self.strides) {
            x = with_gaps(x, axis, stride, rank + 2);
            weights = weights.slice(axis, -1, i64::MIN, -1);
        }
        let groups = builder.integer(self.groups);
        let kernel = builder.integers(self.kernels);
        let inputs = weights.size(0) / groups;
        let by_groups = weights.reshape_to(&[groups, inputs, weights.size(1), kernel]);
        let swapped = by_groups.transpose(&Vec::from_iter([0, 2, 1].into_iter().chain(3..3 + rank)));
        let weights = swapped.reshape_to(&[groups * weights.size(1), inputs, kernel]);

        let ones = vec![1; self.kernels.len()];
        let extras = std::iter::repeat_n(&0, ones.len()).chain(extra);
        let ends = self.kernels.iter().cycle().zip(self.pads).zip(extras);
        let pads: Vec<_> = ends.map(|((kernel, pad), extra)| kernel - 1 - pad + extra).collect();
        Geometry { strides: &ones, dilations: &ones, pads: &pads, ..*self }.convolve(x, weights)
    }
}

/// `x`, of this rank, with `step - 1` zeros between its neighbours along an axis.
pub(super) fn with_gaps(x: Val<'_>, axis: i64, step: i64, rank: i64) -> Val<'_> {
    if step == 1 {
        return x;
    }
    let step = x.builder.integer(step);
    let one = step.like(1);
    let places = ((x.size(axis) - one) * step + one).count_up();
    let is_kept = places.combine("onnx::Mod", step).equals(step.like(0)).unsqueeze(&Vec::from_iter(1..rank - axis));
    is_kept.select(x.gather(axis, places / step), x.like(0))
}
