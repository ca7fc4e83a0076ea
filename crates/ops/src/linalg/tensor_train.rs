//! A fully connected layer whose weights are a tensor train.

use demitasse_kernels::{Epilogue, Matrix, matmul};
use demitasse_runtime::{Arguments, Call, Registry, Result, ensure};
use demitasse_tensor::{DType, Extents, Tensor};

use crate::support::inputs::{expect_count, rows_and_width, rows_of};
use crate::support::rows::accumulate;

#[derive(Arguments)]
struct TT {
    inp_sizes: Vec<usize>,
    out_sizes: Vec<usize>,
    tt_ranks: Vec<usize>,
}

/// Moves the last `size` of a tensor's values, seen as a matrix, to the front.
fn rotated(values: &Tensor, size: usize) -> Result<Tensor> {
    Ok(values.reshaped(&[values.len() / size.max(1), size])?.permute(&[1, 0])?.contiguous()?)
}

impl TT {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let Self { inp_sizes: inputs, out_sizes: outputs, tt_ranks: ranks } = self;
        let fits = outputs.len() == inputs.len()
            && ranks.len() == inputs.len() + 1
            && ranks[0] == 1
            && ranks[inputs.len()] == 1;
        let are_positive = inputs.iter().chain(outputs).chain(ranks).all(|size| (1..1 << 30).contains(size));
        ensure!(
            fits && are_positive,
            "the sizes {inputs:?} and {outputs:?} do not make a train with the ranks {ranks:?}"
        );
        let (batch, width) = rows_and_width(call, 0)?;
        ensure!(inputs.volume() == width, "{:?} has rows of {width} values, but inp_sizes is {inputs:?}", call.name(0));
        call.expect_shape(1, [outputs.volume()])?;
        let shapes =
            || (0..inputs.len()).rev().map(|core| (core, inputs[core] * ranks[core + 1], ranks[core] * outputs[core]));
        expect_count(
            call,
            2,
            shapes().map(|(_, rows, columns)| rows.saturating_mul(columns)).fold(0, usize::saturating_add),
        )?;

        let mut values = call.tensor(0)?.clone();
        let mut cores = call.input::<f32>(2)?.data;
        for (core, depth, columns) in shapes() {
            let rows = values.len() / depth;
            let (weights, rest) = cores.split_at(depth * columns);
            let mut product = Tensor::zeros(DType::F32, &[rows, columns])?;
            let left = Matrix::new(values.as_slice()?, rows, depth);
            let right = Matrix::new(weights, depth, columns);
            matmul(left, right, product.as_mut_slice()?, columns, &Epilogue::default());
            values = rotated(&product, outputs[core])?;
            cores = rest;
        }
        let bias = call.input::<f32>(1)?;
        let y = call.output::<f32>(0, [batch.into(), outputs.volume()])?;
        y.copy_from_slice(rotated(&values, batch)?.as_slice()?);
        y.chunks_mut(bias.len()).for_each(|row| accumulate(row, &bias));
        Ok(())
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<TT>(
        "`FC` with weights that are factored into cores, the last one first. `caffe2.python.tt_core` makes them.",
    )
    .inputs("X, b, cores")
    .run(TT::run)
    .shape(|op, facts| facts.set(0, DType::F32, [rows_of(facts, 0)?, op.out_sizes.volume()]))
    .example(|e| {
        let e = e.floats(&[2, 6]).floats(&[2]).floats(&[14]);
        e.with("inp_sizes", [2, 3]).with("out_sizes", [2, 1]).with("tt_ranks", [1, 2, 1])
    });
}
