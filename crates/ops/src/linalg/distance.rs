//! Distances and similarities between the rows of two tensors.

use demitasse_kernels::math::dot;
use demitasse_runtime::Port::{In, InGrad, OutGrad};
use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Arguments, Call, Declare, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim, Tensor};

use crate::support::ordering::maximum;

/// The least squared length that a row counts as having, so that zeros have a cosine.
const LEAST_SQUARE: f32 = 1e-12;

/// A symmetric measure of two rows of one length.
struct Measure {
    name: &'static str,
    doc: &'static str,
    forward: fn(&[f32], &[f32]) -> f32,
    /// Writes the derivative by each element of the first row.
    slope: fn(&[f32], &[f32], &mut [f32]),
    onnx: for<'f, 'a> fn(&'f Form<'a>, Wire<'f, 'a>, Wire<'f, 'a>) -> Result<Wire<'f, 'a>>,
}

const MEASURES: [Measure; 4] = [
    Measure {
        name: "DotProduct",
        doc: "The dot product of each row of `X` with the same row of `Y`.",
        forward: dot,
        slope: |_, y, slope| slope.copy_from_slice(y),
        onnx: |form, x, y| Ok(sum_rows(form, x.combine("Mul", y))),
    },
    Measure {
        name: "SquaredL2Distance",
        doc: "Half the sum of the squared differences of each pair of rows.",
        forward: |x, y| x.iter().zip(y).map(|(x, y)| (x - y) * (x - y)).sum::<f32>() / 2.0,
        slope: |x, y, slope| combine(x, y, slope, |x, y| x - y),
        onnx: |form, x, y| {
            let difference = x.combine("Sub", y);
            Ok(sum_rows(form, difference.combine("Mul", difference)).combine("Mul", form.scalar(0.5)?))
        },
    },
    Measure {
        name: "L1Distance",
        doc: "The sum of the absolute differences of each pair of rows.",
        forward: |x, y| x.iter().zip(y).map(|(x, y)| (x - y).abs()).sum(),
        slope: |x, y, slope| combine(x, y, slope, |x, y| if x == y { 0.0 } else { (x - y).signum() }),
        onnx: |form, x, y| Ok(sum_rows(form, x.combine("Sub", y).apply("Abs"))),
    },
    Measure {
        name: "CosineSimilarity",
        doc: "The cosine of the angle between each pair of rows.",
        forward: |x, y| dot(x, y) / (length(x) * length(y)),
        slope: |x, y, slope| {
            let lengths = length(x) * length(y);
            let along_x = dot(x, y) / length(x).powi(2);
            combine(x, y, slope, |x, y| (y - along_x * x) / lengths);
        },
        onnx: |form, x, y| {
            let least = form.scalar(LEAST_SQUARE)?;
            let [of_x, of_y] = [x, y].map(|v| sum_rows(form, v.combine("Mul", v)).combine("Max", least).apply("Sqrt"));
            Ok(sum_rows(form, x.combine("Mul", y)).combine("Div", of_x.combine("Mul", of_y)))
        },
    },
];

fn length(row: &[f32]) -> f32 {
    maximum(dot(row, row), LEAST_SQUARE).sqrt()
}

fn combine(x: &[f32], y: &[f32], output: &mut [f32], operation: impl Fn(f32, f32) -> f32) {
    output.iter_mut().zip(x.iter().zip(y)).for_each(|(output, (&x, &y))| *output = operation(x, y));
}

fn sum_rows<'f, 'a>(form: &'f Form<'a>, matrix: Wire<'f, 'a>) -> Wire<'f, 'a> {
    matrix.combine("ReduceSum", form.integers([1])).with("keepdims", 0)
}

fn matrix<'f, 'a>(form: &'f Form<'a>, input: usize) -> Result<Wire<'f, 'a>> {
    Ok(form.input(input).apply("Flatten").with("axis", i64::from(!form.dims(input)?.is_empty())))
}

/// A tensor seen as rows. A scalar is one row.
struct Rows<'a> {
    data: &'a [f32],
    count: usize,
    width: usize,
}

impl<'a> Rows<'a> {
    fn of(call: &Call<'a>, input: usize) -> Result<Self> {
        let view = call.input::<f32>(input)?;
        let (&count, rest) = view.shape.split_first().unwrap_or((&1, &[]));
        Ok(Self { data: view.data, count, width: rest.iter().product() })
    }

    /// Both inputs, which have as many rows as each other.
    fn pair(call: &Call<'a>) -> Result<[Self; 2]> {
        let [x, y] = [Self::of(call, 0)?, Self::of(call, 1)?];
        ensure!(x.count == y.count, "{:?} has {} rows, but {:?} has {}", call.name(0), x.count, call.name(1), y.count);
        Ok([x, y])
    }

    fn span(&self, row: usize) -> std::ops::Range<usize> {
        row * self.width..(row + 1) * self.width
    }

    fn row(&self, row: usize) -> &'a [f32] {
        &self.data[self.span(row)]
    }
}

/// Declares the gradient operator, and starts the declaration of the operator, which still needs its kernel.
fn pairwise<'r, A: Arguments>(
    ops: &'r Registry,
    name: &str,
    doc: &'static str,
    backward: impl Fn(&A, &Call<'_>) -> Result<()> + Send + Sync + 'static,
) -> Declare<'r, A> {
    ops.declare_as::<A>(format!("{name}Gradient"), "The gradients of both rows.")
        .inputs("X, Y, dZ")
        .outputs("dX, dY")
        .shape_like(&[0, 1])
        .run(move |op, call| {
            call.expect_shape(2, [Rows::of(call, 0)?.count])?;
            backward(op, call)
        });
    ops.declare_as::<A>(name, doc)
        .inputs("X, Y")
        .outputs("Z")
        .shape(|_, facts| facts.set(0, DType::F32, [facts.dims(0)?.first().copied().unwrap_or(Dim::ONE)]))
        .gradient_operator(&[In(0), In(1), OutGrad(0)], &[InGrad(0), InGrad(1)])
}

fn declare_measure(ops: &Registry, measure: &'static Measure) {
    let backward = |_: &(), call: &Call<'_>| {
        call.expect_shape(1, call.shape(0)?)?;
        let [x, y] = Rows::pair(call)?;
        let scales = call.input::<f32>(2)?;
        for (output, own, other) in [(0, &x, &y), (1, &y, &x)] {
            let gradient = call.output::<f32>(output, call.shape(0)?)?;
            for (row, scale) in scales.iter().enumerate() {
                (measure.slope)(own.row(row), other.row(row), &mut gradient[own.span(row)]);
                gradient[own.span(row)].iter_mut().for_each(|value| *value *= scale);
            }
        }
        Ok(())
    };
    pairwise(ops, measure.name, measure.doc, backward)
        .run(|_, call| {
            call.expect_shape(1, call.shape(0)?)?;
            let [x, y] = Rows::pair(call)?;
            let results = call.output(0, [x.count])?.iter_mut().enumerate();
            results.for_each(|(row, result)| *result = (measure.forward)(x.row(row), y.row(row)));
            Ok(())
        })
        .onnx(|_, form| form.set(0, (measure.onnx)(form, matrix(form, 0)?, matrix(form, 1)?)?))
        .example(|example| example.between(&[3, 2, 2], 0.5, 1.0).between(&[3, 2, 2], -1.0, 0.3));
}

#[derive(Arguments)]
struct DotProductWithPadding {
    #[default(0.0)]
    pad_value: f32,
    #[default(false)]
    replicate: bool,
}

impl DotProductWithPadding {
    /// The element of a row of `width` that stands at `position` once the row is extended, or `None` for padding.
    fn source(&self, position: usize, width: usize) -> Option<usize> {
        if self.replicate { position.checked_rem(width) } else { Some(position).filter(|&position| position < width) }
    }

    fn at(&self, row: &[f32], position: usize) -> f32 {
        self.source(position, row.len()).map_or(self.pad_value, |source| row[source])
    }

    fn common_width(&self, first: usize, second: usize) -> Result<usize> {
        let (short, long) = (first.min(second), first.max(second));
        ensure!(!self.replicate || long.is_multiple_of(short), "rows of {short} cannot be repeated to fill {long}");
        Ok(long)
    }

    fn forward(&self, call: &Call<'_>) -> Result<()> {
        let [x, y] = Rows::pair(call)?;
        let width = self.common_width(x.width, y.width)?;
        for (row, result) in call.output::<f32>(0, [x.count])?.iter_mut().enumerate() {
            *result = (0..width).map(|position| self.at(x.row(row), position) * self.at(y.row(row), position)).sum();
        }
        Ok(())
    }

    fn backward(&self, call: &Call<'_>) -> Result<()> {
        let [x, y] = Rows::pair(call)?;
        let scales = call.input::<f32>(2)?;
        let width = self.common_width(x.width, y.width)?;
        for (output, own, other) in [(0, &x, &y), (1, &y, &x)] {
            let gradient = call.output::<f32>(output, call.shape(output)?)?;
            gradient.fill(0.0);
            for (row, position) in (0..own.count).flat_map(|row| (0..width).map(move |position| (row, position))) {
                if let Some(source) = self.source(position, own.width) {
                    gradient[row * own.width + source] += scales[row] * self.at(other.row(row), position);
                }
            }
        }
        Ok(())
    }

    fn lower(&self, form: &Form<'_>) -> Result<()> {
        let width = |input| form.dims(input)?.iter().skip(1).map(|&dim| form.size(dim)).product::<Result<usize>>();
        let common = self.common_width(width(0)?, width(1)?)?;
        let extended = |input| -> Result<_> {
            let rows = matrix(form, input)?;
            let width = width(input)?;
            let pads = form.integers([0, 0, 0, (common - width) as i64]);
            Ok(if self.replicate {
                rows.combine("Tile", form.integers([1, (common / width.max(1)) as i64]))
            } else {
                form.node("Pad", [rows, pads, form.constant(Tensor::scalar(self.pad_value))])
            })
        };
        form.set(0, sum_rows(form, extended(0)?.combine("Mul", extended(1)?)))
    }
}

pub(super) fn register(ops: &Registry) {
    MEASURES.iter().for_each(|measure| declare_measure(ops, measure));

    let doc = "The dot products of rows of two lengths. The shorter is padded with `pad_value`, or repeated.";
    pairwise(ops, "DotProductWithPadding", doc, DotProductWithPadding::backward)
        .run(DotProductWithPadding::forward)
        .onnx(DotProductWithPadding::lower)
        .example(|example| example.floats(&[2, 3]).floats(&[2, 5]).with("pad_value", 0.5))
        .example(|example| example.floats(&[2, 4]).floats(&[2, 2]).with("replicate", true));
}
