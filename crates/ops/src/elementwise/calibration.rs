//! Curves that are applied to each feature: percentiles, pieces of lines, powers and steps.

use demitasse_runtime::{Arguments, Call, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim, Number};

use crate::array::one_hot::feature_spans;
use crate::support::inputs::{expect_count, matrix, rows_and_width};
use crate::support::ordering::maximum;
use crate::support::picking::spans_of;
use crate::support::unary::{DeclareUnary, Unary};

/// A known value, with the percentiles just below it, at it and just above it.
type Knot = [f32; 4];

fn percentile(knots: &[Knot], value: f32) -> f32 {
    let next = knots.partition_point(|knot| knot[0] < value);
    match (knots[..next].last(), knots.get(next)) {
        (_, Some(&[known, _, at, _])) if known == value => at,
        (Some(&[left, _, _, low]), Some(&[right, high, _, _])) => low + (high - low) * (value - left) / (right - left),
        (None, _) => 0.0,
        (_, None) => 1.0,
    }
}

/// Replaces each value of a matrix by its percentile among its column's knots.
fn write_percentiles(call: &Call<'_>, knots: &[Knot], spans: &[std::ops::Range<usize>]) -> Result<()> {
    let values = call.update::<f32>(0, 0)?.iter_mut().zip(spans.iter().cycle());
    values.for_each(|(value, span)| *value = percentile(&knots[span.clone()], *value));
    Ok(())
}

#[derive(Arguments)]
struct BisectPercentile {
    percentile_raw: Vec<f32>,
    percentile_lower: Vec<f32>,
    percentile_mapping: Vec<f32>,
    percentile_upper: Vec<f32>,
    lengths: Vec<usize>,
}

impl BisectPercentile {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let lists = [&self.percentile_raw, &self.percentile_lower, &self.percentile_mapping, &self.percentile_upper];
        let count = lists[0].len();
        ensure!(lists.iter().all(|list| list.len() == count), "the lists of percentiles differ in length");
        call.expect_shape(0, [matrix(call, 0)?[0], self.lengths.len()])?;
        let knots: Vec<_> = (0..count).map(|index| lists.map(|list| list[index])).collect();
        write_percentiles(call, &knots, &spans_of(&self.lengths, count, "percentile_raw")?)
    }
}

#[derive(Arguments)]
struct PiecewiseLinearTransform {
    bounds: Vec<f32>,
    slopes: Vec<f32>,
    intercepts: Vec<f32>,
    #[default(false)]
    binary: bool,
}

impl PiecewiseLinearTransform {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let [bounds, slopes, intercepts] = match call.input_count() {
            1 => [&self.bounds, &self.slopes, &self.intercepts].map(Vec::as_slice),
            _ => [call.input::<f32>(1)?.data, call.input(2)?.data, call.input(3)?.data],
        };
        let columns = if self.binary && call.shape(0)?.len() == 1 { 1 } else { matrix(call, 0)?[1] };
        ensure!(!self.binary || columns <= 2, "with binary=1 there are one or two columns, not {columns}");
        let curves = if self.binary { 1 } else { columns };
        let pieces = slopes.len() / curves.max(1);
        let counts = [bounds.len(), slopes.len(), intercepts.len()];
        let wanted = [(pieces + 1) * curves, pieces * curves, pieces * curves];
        ensure!(pieces > 0 && counts == wanted, "{counts:?} bounds, slopes and intercepts do not make {curves} curves");
        ensure!(bounds.chunks(pieces + 1).all(<[f32]>::is_sorted), "the bounds of a curve do not rise");
        let apply = |curve: usize, x: f32| {
            let bounds = &bounds[curve * (pieces + 1)..][..=pieces];
            let piece = curve * pieces + bounds[1..pieces].partition_point(|&bound| bound < x);
            slopes[piece] * crate::clamp(x, bounds[0], bounds[pieces]) + intercepts[piece]
        };
        for row in call.update::<f32>(0, 0)?.chunks_mut(columns.max(1)) {
            match row {
                [no, yes] if self.binary => {
                    *yes = apply(0, *yes);
                    *no = 1.0 - *yes;
                }
                _ => row.iter_mut().enumerate().for_each(|(curve, value)| *value = apply(curve, *value)),
            }
        }
        Ok(())
    }
}

fn box_cox<T: Number>(call: &Call<'_>) -> Result<()> {
    const LEAST_BASE: f64 = 1e-6;
    let width = rows_and_width(call, 0)?.1;
    (1..3).try_for_each(|input| expect_count(call, input, width))?;
    let (powers, shifts) = (call.input::<T>(1)?, call.input::<T>(2)?);
    for (value, (power, &shift)) in call.update::<T>(0, 0)?.iter_mut().zip(powers.iter().zip(shifts.data).cycle()) {
        let logarithm = maximum(value.plus(shift).to_f64(), LEAST_BASE).ln();
        let power = power.to_f64();
        *value = T::from_f64(if power == 0.0 { logarithm } else { (power * logarithm).exp_m1() / power });
    }
    Ok(())
}

#[derive(Arguments)]
struct StumpFunc {
    #[default(0.0)]
    threshold: f32,
    #[default(0.0)]
    low_value: f32,
    #[default(0.0)]
    high_value: f32,
}

impl StumpFunc {
    fn positions(&self, call: &Call<'_>) -> Result<()> {
        let x = call.input::<f32>(0)?;
        let (low, high): (Vec<i64>, _) =
            (0..x.len() as i64).partition(|&position| x[position as usize] <= self.threshold);
        [low, high].iter().enumerate().try_for_each(|(output, found)| call.output_vector(output, found))
    }
}

pub(super) fn register(ops: &Registry) {
    let curve = |e: demitasse_runtime::Example| e.floats(&[4, 1]);
    ops.declare_as::<()>(
        "Percentile",
        "Interpolates each value's percentile among its column's pairs of value and percentile.",
    )
    .inputs("X, pairs, lengths")
    .updates(&[(0, 0)])
    .run(|(), call| {
        call.expect_shape(1, [matrix(call, 1)?[0], 2])?;
        let knots: Vec<_> =
            call.input::<f32>(1)?.as_chunks().0.iter().map(|&[value, at]| [value, at, at, at]).collect();
        write_percentiles(call, &knots, &feature_spans(call, 2, matrix(call, 0)?[1], 1)?)
    })
    .shape_like(&[0])
    .no_gradient()
    .example(move |e| curve(e).values(&[2, 2], &[-1f32, 0.2, 1.0, 0.7]).values(&[1], &[2]));

    ops.declare::<BisectPercentile>(
        "`Percentile`, where each known value has a percentile below it, at it and above it.",
    )
    .updates(&[(0, 0)])
    .run(BisectPercentile::run)
    .shape_like(&[0])
    .no_gradient()
    .example(move |e| {
        let e = curve(e).with("lengths", [2]).with("percentile_raw", [-1.0, 1.0]).with("percentile_lower", [0.1, 0.6]);
        e.with("percentile_mapping", [0.2, 0.7]).with("percentile_upper", [0.3, 0.8])
    });

    ops.declare::<PiecewiseLinearTransform>(
        "Passes each column through its own curve of straight pieces, which is flat outside its bounds. With `binary`, \
         one curve serves the last column, and any before it is its complement.",
    )
    .inputs("X, bounds?, slopes?, intercepts?")
    .updates(&[(0, 0)])
    .run(PiecewiseLinearTransform::run)
    .shape_like(&[0])
    .example(move |e| curve(e).values(&[3], &[-1f32, 0.0, 1.0]).floats(&[2]).floats(&[2]));

    ops.declare_as::<()>(
        "BatchBoxCox",
        "`((x + shift)^power - 1) / power` in each column, or the logarithm for a power of zero.",
    )
    .inputs("X, powers, shifts")
    .updates(&[(0, 0)])
    .run(|(), call| by_dtype!(call, 0, [f32, f64], T => box_cox::<T>(call)))
    .shape_like(&[0])
    .example(|e| e.floats(&[3, 2]).values(&[2], &[0f32, 0.5]).floats(&[2]));

    ops.unary::<StumpFunc>("`low_value` up to the threshold, and `high_value` above it.")
        .forward(|op, x| if x <= op.threshold { op.low_value } else { op.high_value })
        .no_gradient()
        .onnx(|op, form| {
            let is_low = form.input(0).combine("LessOrEqual", form.scalar(op.threshold)?);
            form.set(0, form.node("Where", [is_low, form.scalar(op.low_value)?, form.scalar(op.high_value)?]))
        })
        .example(|e| e.floats(&[4]).with("low_value", 2.0).with("high_value", 3.0));
    ops.declare_as::<StumpFunc>(
        "StumpFuncIndex",
        "The positions of the values up to the threshold, and of those above it.",
    )
    .outputs("low, high")
    .run(StumpFunc::positions)
    .shape(|_, facts| (0..2).try_for_each(|output| facts.set(output, DType::I64, [Dim::UNKNOWN])))
    .no_gradient()
    .example(|e| e.floats(&[4]));
}
