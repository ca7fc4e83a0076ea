//! A fully connected layer whose weights are a tensor train.

use demitasse_kernels::{Epilogue, Matrix, matmul};
use demitasse_runtime::Port::{In, InGrad, OutGrad};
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

fn product(left: Matrix<'_>, right: Matrix<'_>, [rows, columns]: [usize; 2]) -> Result<Tensor> {
    let mut result = Tensor::zeros(DType::F32, &[rows, columns])?;
    matmul(left, right, result.as_mut_slice()?, columns, &Epilogue::default());
    Ok(result)
}

/// One matrix of the train.
struct Core<'a> {
    weights: Matrix<'a>,
    depth: usize,
    columns: usize,
    /// The factor of the result's width that it makes.
    size: usize,
}

impl TT {
    /// Checks the inputs. Returns the batch size, and the cores in the order in which they apply.
    fn cores<'a>(&self, call: &Call<'a>) -> Result<(usize, Vec<Core<'a>>)> {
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

        let mut rest = call.input::<f32>(2)?.data;
        let cores = shapes().map(|(core, depth, columns)| {
            let weights;
            (weights, rest) = rest.split_at(depth * columns);
            Core { weights: Matrix::new(weights, depth, columns), depth, columns, size: outputs[core] }
        });
        Ok((batch, cores.collect()))
    }

    /// The input, and what each core makes of it in turn.
    fn stages(x: &Tensor, cores: &[Core<'_>]) -> Result<Vec<Tensor>> {
        let mut stages = vec![x.clone()];
        for (index, core) in cores.iter().enumerate() {
            let rows = stages[index].len() / core.depth;
            let values = Matrix::new(stages[index].as_slice()?, rows, core.depth);
            stages.push(rotated(&product(values, core.weights, [rows, core.columns])?, core.size)?);
        }
        Ok(stages)
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (batch, cores) = self.cores(call)?;
        let stages = Self::stages(call.tensor(0)?, &cores)?;
        let bias = call.input::<f32>(1)?;
        let y = call.output::<f32>(0, [batch, bias.len()].as_slice())?;
        y.copy_from_slice(rotated(&stages[cores.len()], batch)?.as_slice()?);
        y.chunks_mut(bias.len()).for_each(|row| accumulate(row, &bias));
        Ok(())
    }

    fn run_backward(&self, call: &Call<'_>) -> Result<()> {
        let (batch, cores) = self.cores(call)?;
        let stages = Self::stages(call.tensor(0)?, &cores)?;
        let width = call.input::<f32>(1)?.len();
        call.expect_shape(3, [batch, width].as_slice())?;
        let d_bias = call.output::<f32>(1, call.shape(1)?)?;
        d_bias.fill(0.0);
        call.input::<f32>(3)?.chunks(width).for_each(|row| accumulate(d_bias, row));

        let mut d_cores = call.output::<f32>(2, call.shape(2)?)?;
        let mut gradient = rotated(call.tensor(3)?, width)?;
        for (core, values) in cores.iter().zip(&stages).rev() {
            let rows = values.len() / core.depth;
            let d_product = rotated(&gradient, gradient.len() / core.size)?;
            let d_product = Matrix::new(d_product.as_slice()?, rows, core.columns);
            let d_weights;
            (d_cores, d_weights) = d_cores.split_at_mut(d_cores.len() - core.depth * core.columns);
            let values = Matrix::new(values.as_slice()?, rows, core.depth);
            matmul(values.transposed(), d_product, d_weights, core.columns, &Epilogue::default());
            gradient = product(d_product, core.weights.transposed(), [rows, core.depth])?;
        }
        call.output::<f32>(0, call.shape(0)?)?.copy_from_slice(gradient.as_slice()?);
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
    .gradient(|gradient| {
        gradient
            .add("TTLinearGradient", &[In(0), In(1), In(2), OutGrad(0)], &[InGrad(0), InGrad(1), InGrad(2)])
            .map(drop)
    })
    .example(|e| {
        let e = e.floats(&[2, 6]).floats(&[2]).floats(&[14]);
        e.with("inp_sizes", [2, 3]).with("out_sizes", [2, 1]).with("tt_ranks", [1, 2, 1])
    });

    ops.declare_as::<TT>("TTLinearGradient", "The gradient of `TT`.")
        .inputs("X, b, cores, dY")
        .outputs("dX, db, dCores")
        .run(TT::run_backward)
        .shape_like(&[0, 1, 2]);
}
