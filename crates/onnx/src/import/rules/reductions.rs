//! Nodes that work along axes: reductions, softmax, rankings and running totals.

use demitasse_ops::compose::{Val, op};
use demitasse_runtime::{Result, fail};
use demitasse_tensor::DType;

use super::{Node, Rules};

/// The axes of a node, and whether they are kept.
#[derive(Clone, Copy)]
struct Along<'b> {
    axes: Val<'b>,
    keeps: bool,
    none_means_none: bool,
}

impl<'b> Along<'b> {
    fn of(node: &Node<'b>) -> Self {
        let axes = node.list(1, "axes").unwrap_or_else(|| node.builder.integers(&[]));
        Self { axes, keeps: node.int("keepdims") != Some(0), none_means_none: node.flag("noop_with_empty_axes") }
    }

    fn reduce(self, kind: &str, x: Val<'b>) -> Val<'b> {
        match self.axes.integers() {
            Some(axes) if axes.is_empty() && self.none_means_none => x,
            // Over no elements, Caffe2's extremes are finite.
            Some(axes) if !axes.is_empty() && x.is_common() && (kind == "Sum" || kind == "Mean") => {
                x.through(op(&format!("Reduce{kind}")).with("axes", axes).with("keepdims", self.keeps))
            }
            _ => {
                let reduction = op(&format!("onnx::Reduce{kind}")).with("keepdims", self.keeps);
                x.builder.emit(reduction.with("noop_with_empty_axes", self.none_means_none), &[x, self.axes])
            }
        }
    }
}

/// Applies a function of floats, which integers go through as float64.
pub(super) fn in_floats<'b>(x: Val<'b>, function: impl FnOnce(Val<'b>) -> Val<'b>) -> Val<'b> {
    function(if x.dtype().is_float() { x } else { x.cast(DType::F64) }).cast(x.dtype())
}

pub(super) const RULES: Rules = &[
    ("ReduceSum ReduceMean ReduceProd ReduceMax ReduceMin", |node| {
        Ok(Along::of(node).reduce(&node.kind["Reduce".len()..], node.input(0)?))
    }),
    ("ReduceL1", |node| Ok(Along::of(node).reduce("Sum", node.input(0)?.abs()))),
    ("ReduceSumSquare", |node| node.input(0).map(|x| Along::of(node).reduce("Sum", x * x))),
    ("ReduceL2", |node| Ok(in_floats(node.input(0)?, |x| Along::of(node).reduce("Sum", x * x).math("Sqrt")))),
    ("ReduceLogSum", |node| Ok(in_floats(node.input(0)?, |x| Along::of(node).reduce("Sum", x).math("Log")))),
    ("ReduceLogSumExp", |node| {
        let along = Along::of(node);
        Ok(in_floats(node.input(0)?, |x| {
            let most = Along { keeps: true, ..along }.reduce("Max", x);
            let shift = most.abs().less(x.like(f64::INFINITY)).select(most, x.like(0));
            along.reduce("Sum", (x - shift).math("Exp")).math("Log") + along.reduce("Sum", shift)
        }))
    }),
    ("ArgMax ArgMin", |node| {
        let x = node.input(0)?;
        let axis = node.input(0)?.axis(node.int("axis").unwrap_or(0))?;
        let find = op(&node.kind).with("axis", axis).with("keepdims", node.int("keepdims") != Some(0));
        let x = if x.is_common() { x } else { x.cast(DType::F64) };
        Ok(if node.flag("select_last_index") {
            x.size(axis) - node.builder.integer(1) - x.slice(axis, -1, i64::MIN, -1).through(find)
        } else {
            x.through(find)
        })
    }),
    ("Softmax LogSoftmax Hardmax", softmax),
    ("LpNormalization", |node| {
        let x = node.input(0)?;
        let axes = [node.int("axis").unwrap_or(-1)];
        let norm = match node.int("p").unwrap_or(2) {
            1 => x.abs().reduce("Sum", &axes),
            2 => (x * x).reduce("Sum", &axes).math("Sqrt"),
            other => fail!("p is {other}, but 1 or 2 is wanted"),
        };
        Ok(x / norm.equals(x.like(0)).select(x.like(1), norm))
    }),
    ("CumSum CumProd", |node| {
        Ok(node.builder.emit(node.passing(&format!("onnx::{}", node.kind), &["exclusive", "reverse"]), &node.inputs()?))
    }),
    ("LogCumSumExp", |node| {
        Ok(node.input(0)?.combine("onnx::LogCumSumExp", node.builder.integer(node.int("axis").unwrap_or(0))))
    }),
    ("TfIdfVectorizer", |node| {
        let vocabulary = ["pool_int64s", "ngram_counts", "ngram_indexes", "weights"];
        let names = [["mode", "min_gram_length", "max_gram_length", "max_skip_count"], vocabulary].concat();
        Ok(node.builder.emit_inferred(node.passing("onnx::TfIdfVectorizer", &names), &[node.input(0)?], 1)[0])
    }),
    ("TopK", |node| {
        node.ignore(&["sorted"]);
        let count = node.int("k").map_or_else(|| node.input(1), |count| Ok(node.builder.integers(&[count])))?;
        let ranking = node.passing("onnx::TopK", &["axis", "largest"]);
        Ok(node.set_all(&node.builder.emit_all(ranking, &[node.input(0)?, count], 2)))
    }),
];

fn softmax<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    // Before operator set 13, all axes from this one on make a row.
    let x = node.input(0)?;
    let is_old = node.opset < 13;
    let axis = x.axis(node.int("axis").unwrap_or(if is_old { 1 } else { -1 }))?;
    let rank = x.rank()?;
    let axes = Vec::from_iter(axis..if is_old { rank } else { axis + 1 });
    Ok(match node.kind.as_str() {
        "Softmax" => softmax_along(x, &axes)?,
        "LogSoftmax" if axes.len() == 1 => log_softmax(x, axis),
        "LogSoftmax" => log_softmax(x.through(op("Flatten").with("axis", axis)), 1).reshape_to(&[x.shape()]),
        _ => {
            let (rows, axis) = if is_old { (x.through(op("Flatten").with("axis", axis)), 1) } else { (x, axis) };
            let places = rows.size(axis).count_up().unsqueeze(&Vec::from_iter(1..rows.rank()? - axis));
            rows.through(op("ArgMax").with("axis", axis)).equals(places).cast(x.dtype()).reshape_to(&[x.shape()])
        }
    })
}

/// The softmax over some neighbouring axes.
pub fn softmax_along<'b>(x: Val<'b>, axes: &[i64]) -> Result<Val<'b>> {
    if x.is(DType::F32) && axes.last() == Some(&(x.rank()? - 1)) {
        return Ok(x.through(op("Softmax").with("axis", axes[0])));
    }
    let powers = (x - x.reduce("Max", axes)).math("Exp");
    Ok(powers / powers.reduce("Sum", axes))
}

pub(super) fn log_softmax(x: Val<'_>, axis: i64) -> Val<'_> {
    x.through(op("onnx::LogSoftmax").with("axis", axis))
}
