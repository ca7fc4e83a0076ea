//! What imported ONNX models need and Caffe2 cannot say. These are named `onnx::…`, and are no part of Caffe2's API.
//!
//! The importer prefers Caffe2's operators wherever one does the same, so most of these are plain, not tuned.

mod elementwise;
mod exact;
mod indexing;
mod pool;
mod reduce;
mod resize;
mod shapes;

use demitasse_runtime::{Arguments, Call, Declare, Inference, Registry, Result};
use demitasse_tensor::{Dim, Dims, Extents, Tensor, by_size};

pub(crate) fn register(ops: &Registry) {
    elementwise::register(ops);
    indexing::register(ops);
    pool::register(ops);
    reduce::register(ops);
    resize::register(ops);
    shapes::register(ops);
}

fn declare<'r, A: Arguments>(ops: &'r Registry, name: &str, inputs: &'static str) -> Declare<'r, A> {
    ops.declare_as(format!("onnx::{name}"), "ONNX's operator of that name.").inputs(inputs)
}

/// States the first output with the first input's type, and only its rank where `rule` lacks a value.
fn shape_or_rank(facts: &mut Inference<'_>, rule: impl Fn(&Inference<'_>) -> Result<Dims>) -> Result<()> {
    facts.set(0, facts.dtype(0)?, Dims::from_elem(Dim::UNKNOWN, facts.dims(0)?.len()))?;
    facts.set(0, facts.dtype(0)?, rule(facts)?)
}

/// Writes the first output from the elements of `source` at these flat positions.
fn take(call: &Call<'_>, source: &Tensor, shape: impl Extents, positions: impl Iterator<Item = usize>) -> Result<()> {
    let output = call.output_tensor(0, source.dtype(), shape)?;
    by_size!(source.dtype(), T => {
        let source = source.bits::<T>()?;
        output.bits_mut::<T>()?.iter_mut().zip(positions).for_each(|(y, position)| y.clone_from(&source[position]));
    });
    Ok(())
}

/// The coordinates of a flat position in a shape that has elements, the last axis first.
fn coordinates(shape: &[usize], mut position: usize) -> impl Iterator<Item = (usize, usize)> {
    shape.iter().enumerate().rev().map(move |(axis, &size)| {
        let coordinate = position % size;
        position /= size;
        (axis, coordinate)
    })
}
