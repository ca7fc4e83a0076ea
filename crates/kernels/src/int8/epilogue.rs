//! Turns a layer's sums into its results while they are in registers.

use std::marker::PhantomData;
use std::ops::Range;
use std::slice::from_raw_parts_mut;

use super::lanes::{LANES, Lanes, array};
use super::weights::Packed;
use super::{Bytes, Layer, ROUNDER, Rounding};
use crate::math::Curve;

/// Where a layer's results go, and in which form.
pub enum Target<'a> {
    /// The sums with their offsets. The scales and the bias are not used.
    Sums(&'a mut [i32]),
    /// The addend, which has the results' shape, comes first, then the bounds, and then the curve.
    Floats {
        values: &'a mut [f32],
        addend: Option<&'a [f32]>,
        bounds: [f32; 2],
        curve: Option<Curve>,
    },
    Bytes {
        values: &'a mut [u8],
        rounding: Rounding,
        residual: Option<Residual<'a>>,
    },
}

/// Bytes of the results' shape that are added to them before they are rounded.
#[derive(Clone, Copy)]
pub struct Residual<'a> {
    pub addend: Bytes<'a>,
    /// A rounding that the results go through before the sum, as if they had been stored.
    pub rounding: Option<Rounding>,
}

impl Target<'_> {
    pub(super) fn length(&self) -> usize {
        match self {
            Self::Sums(values) => values.len(),
            Self::Floats { values, .. } => values.len(),
            Self::Bytes { values, .. } => values.len(),
        }
    }
}

/// A [`Residual`] as the steps that apply it.
#[derive(Clone, Copy)]
struct Sum<'a> {
    addend: Bytes<'a>,
    limits: [f32; 2],
    /// Added and taken off again, which rounds. It is zero where nothing is to be rounded.
    rounder: f32,
    /// What turns the result and the addend into steps of the output.
    factors: [f32; 2],
}

/// A [`Rounding`] as a tile applies it.
#[derive(Clone, Copy)]
struct Steps {
    limits: [f32; 2],
    zero_point: u8,
}

impl From<Rounding> for Steps {
    fn from(rounding: Rounding) -> Self {
        Self { limits: rounding.limits(), zero_point: rounding.zero_point }
    }
}

#[derive(Clone, Copy)]
enum Store<'a> {
    Sums(*mut i32),
    Floats(*mut f32, Option<&'a [f32]>, [f32; 2], Option<Curve>),
    Bytes(*mut u8, Steps),
    SumOfBytes(*mut u8, Steps, Sum<'a>),
}

#[derive(Clone, Copy)]
pub(super) struct Epilogue<'a> {
    layer: Layer<'a>,
    weights: Packed<'a>,
    input: Bytes<'a>,
    /// The number that a scaled sum of one stands for.
    unit: f32,
    store: Store<'a>,
    target: PhantomData<&'a mut [u8]>,
}

// SAFETY: only the unsafe methods use the pointers, and their callers keep the threads' parts of the target apart.
unsafe impl Sync for Epilogue<'_> {}

/// What the epilogue needs for the output channels of one vector.
#[derive(Clone, Copy)]
pub(super) struct Channels<L: Lanes> {
    /// What the sums start from: the offset, and the term for the input's zero point.
    pub start: L::Ints,
    /// Those of the weights.
    pub zero_points: L::Ints,
    multiplier: L::Floats,
    shift: L::Floats,
}

impl<'a> Epilogue<'a> {
    pub(super) fn new(layer: &Layer<'a>, weights: Packed<'a>, input: Bytes<'a>, target: Target<'a>) -> Self {
        let outputs = layer.layout.outputs;
        assert!([1, outputs].contains(&layer.scales.len()));
        assert!([0, outputs].contains(&layer.offsets.len()) && [0, outputs].contains(&layer.bias.len()));
        let (unit, store) = match target {
            Target::Sums(values) => (1.0, Store::Sums(values.as_mut_ptr())),
            Target::Floats { values, addend, bounds, curve } => {
                assert!(addend.is_none_or(|addend| addend.len() == values.len()));
                (1.0, Store::Floats(values.as_mut_ptr(), addend, bounds, curve))
            }
            Target::Bytes { values, rounding, residual: None } => {
                (rounding.scale, Store::Bytes(values.as_mut_ptr(), rounding.into()))
            }
            Target::Bytes { values, rounding, residual: Some(Residual { addend, rounding: first }) } => {
                assert_eq!(addend.values.len(), values.len());
                let unit = first.unwrap_or(rounding).scale;
                let sum = Sum {
                    addend,
                    limits: first.map_or([f32::NEG_INFINITY, f32::INFINITY], Rounding::limits),
                    rounder: first.map_or(0.0, |_| ROUNDER),
                    factors: [unit / rounding.scale, addend.scale / rounding.scale],
                };
                (unit, Store::SumOfBytes(values.as_mut_ptr(), rounding.into(), sum))
            }
        };
        Self { layer: *layer, weights, input, unit, store, target: PhantomData }
    }

    /// The constants for the sixteen channels from `first` on.
    #[inline(always)]
    pub(super) fn channels<L: Lanes>(&self, lanes: L, first: usize) -> Channels<L> {
        let Layer { scales, offsets, bias, .. } = self.layer;
        let scales = match scales {
            [scale] => lanes.splat_float(*scale),
            _ => lanes.read_floats(&scales[first..]),
        };
        let unit = lanes.splat_float(self.unit);
        let centering = lanes.splat(L::SHIFT - i32::from(self.input.zero_point));
        let centering = lanes.mul(lanes.read(&self.weights.sums[first..]), centering);
        Channels {
            start: lanes.add(lanes.read(offsets.get(first..).unwrap_or_default()), centering),
            zero_points: lanes.read(self.weights.zero_points.map_or(&[], |zero_points| &zero_points[first..])),
            multiplier: lanes.div_floats(lanes.mul_floats(scales, lanes.splat_float(self.input.scale)), unit),
            shift: lanes.div_floats(lanes.read_floats(bias.get(first..).unwrap_or_default()), unit),
        }
    }

    /// Stores `count` channels of each row of a tile, from that row's position in the target on.
    ///
    /// # Safety
    /// Those values must lie in the target, and no other thread may use them. `count` must reach into the last vector.
    #[inline(always)]
    pub(super) unsafe fn store<L: Lanes, const R: usize, const N: usize>(
        &self,
        lanes: L,
        sums: [[L::Ints; N]; R],
        channels: &[Channels<L>; N],
        positions: [usize; R],
        count: usize,
    ) {
        // The number of values in a vector.
        let width = |vector: usize| if vector + 1 < N { LANES } else { count - vector * LANES };
        macro_rules! scaled {
            ($row:expr, $vector:expr) => {{
                let Channels { multiplier, shift, .. } = channels[$vector];
                lanes.mul_add(lanes.to_floats(sums[$row][$vector]), multiplier, shift)
            }};
        }
        // A loop this long would not be unrolled, and the sums would then go through memory.
        macro_rules! each_row {
            (|$row:ident| $body:block) => {
                each_row!($row, $body, 0 1 2 3 4 5)
            };
            ($row:ident, $body:block, $($index:literal)*) => {{$(
                if $index < R {
                    let $row = $index % R;
                    $body
                }
            )*}};
        }
        const { assert!(R <= 6) };
        // SAFETY: the caller vouches for these parts of the target, and the addend is as long as the target.
        unsafe {
            match self.store {
                Store::Sums(target) => each_row!(|row| {
                    for (vector, &sums) in sums[row].iter().enumerate() {
                        let start = target.add(positions[row] + vector * LANES);
                        lanes.write(from_raw_parts_mut(start, width(vector)), sums);
                    }
                }),
                Store::Floats(target, addend, [low, high], _) => each_row!(|row| {
                    for vector in 0..N {
                        let start = positions[row] + vector * LANES;
                        let mut values = scaled!(row, vector);
                        if let Some(addend) = addend {
                            let other = lanes.read_floats(addend.get_unchecked(start..start + width(vector)));
                            values = lanes.add_floats(values, other);
                        }
                        let values = lanes.min(lanes.splat_float(high), lanes.max(lanes.splat_float(low), values));
                        lanes.write_floats(from_raw_parts_mut(target.add(start), width(vector)), values);
                    }
                }),
                Store::Bytes(target, rounding) => each_row!(|row| {
                    let steps = array!(|vector in N| lanes.round(lanes.clamp(scaled!(row, vector), rounding.limits)));
                    lanes.write_bytes(
                        from_raw_parts_mut(target.add(positions[row]), count),
                        steps,
                        rounding.zero_point,
                    );
                }),
                Store::SumOfBytes(target, rounding, Sum { addend, limits, rounder, factors }) => each_row!(|row| {
                    let steps = array!(|vector in N| {
                        let result = lanes.clamp(scaled!(row, vector), limits);
                        let result = lanes.add_floats(result, lanes.splat_float(rounder));
                        let result = lanes.add_floats(result, lanes.splat_float(-rounder));
                        let start = positions[row] + vector * LANES;
                        let bytes = addend.values.get_unchecked(start..start + width(vector));
                        let other = lanes.read_centered(bytes, addend.zero_point);
                        let other = lanes.mul_floats(other, lanes.splat_float(factors[1]));
                        let sum = lanes.mul_add(result, lanes.splat_float(factors[0]), other);
                        lanes.round(lanes.clamp(sum, rounding.limits))
                    });
                    lanes.write_bytes(
                        from_raw_parts_mut(target.add(positions[row]), count),
                        steps,
                        rounding.zero_point,
                    );
                }),
            }
        }
    }

    /// Stores a vector of channels for each pixel from `first_pixel` on, given the sums of its products alone.
    ///
    /// # Safety
    /// As for [`Self::store`].
    #[inline(never)]
    pub(super) unsafe fn store_column<L: Lanes>(
        &self,
        lanes: L,
        products: &[[i32; LANES]],
        centered: Option<&[i32]>,
        first_pixel: usize,
        channels: Range<usize>,
    ) {
        lanes.enter(
            #[inline(always)]
            || {
                let constants = [self.channels(lanes, channels.start)];
                let outputs = self.layer.layout.outputs;
                // Each use is a loop in which the kind of store is known, and its constants stay in registers.
                macro_rules! store_all {
                    ($store:expr, $count:expr) => {{
                        let own = Self { store: $store, ..*self };
                        let mut position = first_pixel * outputs + channels.start;
                        for (pixel, products) in products.iter().enumerate() {
                            let mut sums = lanes.add(lanes.read(products), constants[0].start);
                            if let Some(centered) = centered {
                                sums =
                                    lanes.sub(sums, lanes.mul(constants[0].zero_points, lanes.splat(centered[pixel])));
                            }
                            // SAFETY: this is the caller's promise.
                            unsafe { own.store(lanes, [[sums]], &constants, [position], $count) };
                            position += outputs;
                        }
                    }};
                }
                match (self.store, channels.len()) {
                    (Store::Bytes(target, steps), LANES) => store_all!(Store::Bytes(target, steps), LANES),
                    (Store::SumOfBytes(target, steps, sum), LANES) => {
                        store_all!(Store::SumOfBytes(target, steps, sum), LANES)
                    }
                    (Store::Floats(target, addend, bounds, _), LANES) => {
                        store_all!(Store::Floats(target, addend, bounds, None), LANES)
                    }
                    (store, count) => store_all!(store, count),
                }
            },
        );
    }

    /// Applies the curve, if there is one, to some channels of some pixels that have been stored.
    ///
    /// # Safety
    /// Those values must lie in the target, and no other thread may use them.
    pub(super) unsafe fn finish(&self, pixels: Range<usize>, channels: Range<usize>) {
        let Store::Floats(target, _, _, Some(curve)) = self.store else { return };
        for pixel in pixels {
            let start = pixel * self.layer.layout.outputs + channels.start;
            // SAFETY: the caller vouches for the values.
            curve.apply(unsafe { from_raw_parts_mut(target.add(start), channels.len()) });
        }
    }
}
