//! Segments in ONNX, which has no word for them.

use demitasse_runtime::onnx::{Form, Wire};
use demitasse_tensor::{DType, Tensor};

use crate::support::axes::column_shape;

fn add_at<'f, 'a>(form: &'f Form<'a>, zero: Tensor, [shape, places, values]: [Wire<'f, 'a>; 3]) -> Wire<'f, 'a> {
    let zeros = form.constant(zero).combine("Expand", shape);
    let places = places.combine("Unsqueeze", form.integers([1]));
    form.node("ScatterND", [zeros, places, values]).with("reduction", "add")
}

/// How often each number below `count` occurs among `numbers`.
pub(super) fn tally<'f, 'a>(form: &'f Form<'a>, numbers: Wire<'f, 'a>, count: Wire<'f, 'a>) -> Wire<'f, 'a> {
    add_at(form, Tensor::scalar(0i64), [count, numbers, form.integers([1]).combine("Expand", numbers.sizes(0..1))])
}

/// The running totals of an int64 vector.
pub(super) fn ends<'f, 'a>(form: &'f Form<'a>, lengths: Wire<'f, 'a>) -> Wire<'f, 'a> {
    lengths.combine("CumSum", form.constant(Tensor::scalar(0i64)))
}

/// The number of each item's list, which is the number of lists that end at or before it.
pub(super) fn owners<'f, 'a>(form: &'f Form<'a>, lengths: Wire<'f, 'a>) -> Wire<'f, 'a> {
    let lengths = lengths.cast(DType::I64);
    owners_of(form, lengths, lengths.apply("ReduceSum"))
}

/// [`owners`] for int64 lengths whose total is known. A GPU then need not wait to learn that.
fn owners_of<'f, 'a>(form: &'f Form<'a>, lengths: Wire<'f, 'a>, total: Wire<'f, 'a>) -> Wire<'f, 'a> {
    let marks = tally(form, ends(form, lengths), total.combine("Add", form.integers([1])));
    form.node("Slice", [ends(form, marks), form.integers([0]), total])
}

/// The sum or mean of the float32 rows that have each number below `count`.
pub(super) fn reduce<'f, 'a>(
    form: &'f Form<'a>,
    (rows, rank): (Wire<'f, 'a>, usize),
    (numbers, count): (Wire<'f, 'a>, Wire<'f, 'a>),
    is_mean: bool,
) -> Wire<'f, 'a> {
    let shape = count.combine("Concat", rows.sizes(1..rank)).with("axis", 0);
    let totals = add_at(form, Tensor::scalar(0f32), [shape, numbers, rows]);
    if !is_mean {
        return totals;
    }
    let sizes = tally(form, numbers, count).combine("Max", form.integers([1]));
    totals.combine("Div", sizes.cast(DType::F32).reshape(column_shape(rank)))
}

/// [`reduce`], over lists.
pub(super) fn reduce_lists<'f, 'a>(
    form: &'f Form<'a>,
    rows: (Wire<'f, 'a>, usize),
    lengths: Wire<'f, 'a>,
    is_mean: bool,
) -> Wire<'f, 'a> {
    let numbers = owners_of(form, lengths.cast(DType::I64), rows.0.sizes(0..1));
    reduce(form, rows, (numbers, lengths.sizes(0..1)), is_mean)
}

/// One more than the largest of some int64 numbers, or zero if there are none.
pub(super) fn count_of<'f, 'a>(form: &'f Form<'a>, numbers: Wire<'f, 'a>) -> Wire<'f, 'a> {
    let numbers = numbers.reshape([-1]).combine("Concat", form.integers([-1])).with("axis", 0);
    numbers.apply("ReduceMax").reshape([1]).combine("Add", form.integers([1]))
}
