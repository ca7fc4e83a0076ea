//! Steps on the rows of a table that a batch has used.

use demitasse_runtime::{Arguments, Call, Example, Registry, Result, ensure};
use demitasse_tensor::{DType, Number, f16};

use super::adagrad::{Adagrad, RowWiseSparseAdagrad};
use super::update::Update;
use crate::sparse::Lengths;
use crate::support::inputs::{expect_count, rows_and_width};

#[derive(Arguments)]
struct SparseNormalize {
    /// Whether rows with a smaller norm are left alone.
    #[default(true)]
    use_max_norm: bool,
    #[default(1.0)]
    norm: f32,
}

impl SparseNormalize {
    fn run<T: Number>(&self, call: &Call<'_>) -> Result<()> {
        const EPSILON: f64 = 1e-12;
        ensure!(self.norm >= 0.0, "norm is {}, but cannot be negative", self.norm);
        let update = Update::of_rows(call, 0, 1)?;
        let table = call.update::<T>(0, 0)?;
        for (_, row, _) in update.spans() {
            let norm = table[row.clone()].iter().map(|value| value.to_f64().powi(2)).sum::<f64>().sqrt();
            let is_short_enough = self.use_max_norm && norm <= self.norm.into();
            if !is_short_enough {
                let factor = f64::from(self.norm) / (norm + EPSILON);
                table[row].iter_mut().for_each(|value| *value = T::from_f64(value.to_f64() * factor));
            }
        }
        Ok(())
    }
}

#[derive(Arguments)]
struct SparseLpRegularizer {
    #[default(2.0)]
    p: f32,
    #[default(1e-5)]
    reg_lambda: f32,
}

impl SparseLpRegularizer {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let Self { p, reg_lambda } = *self;
        ensure!(p == 1.0 || p == 2.0, "p is {p}, but must be 1 or 2");
        ensure!(0.0 < reg_lambda && reg_lambda < 1.0, "reg_lambda is {reg_lambda}, but must lie between 0 and 1");
        let update = Update::of_rows(call, 0, 1)?;
        let table = call.update::<f32>(0, 0)?;
        for at in update.spans().flat_map(|(_, row, _)| row) {
            table[at] -= if p == 1.0 { table[at].clamp(-reg_lambda, reg_lambda) } else { table[at] * reg_lambda };
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Reducer {
    Sum,
    Mean,
    WeightedSum,
}

impl Reducer {
    /// The rows, the gradient of each as `SparseLengths...Gradient` would give it, and the learning rate.
    fn backward<'a>(self, call: &Call<'a>, table: &[f32]) -> Result<(Update<'a>, Vec<f32>, f32)> {
        let indices = 2 + usize::from(self == Self::WeightedSum);
        let update = Update::of_rows(call, 0, indices)?;
        let lengths = Lengths::covering(call, indices + 3, indices)?;
        let width = update.width;
        let dy = call.input::<f32>(indices + 1)?;
        expect_count(call, indices, lengths.total())?;
        expect_count(call, indices + 1, lengths.count().saturating_mul(width))?;
        let dy_of = |list: usize| &dy[list * width..][..width];
        let factors: Vec<f32> = match self {
            Self::Sum => vec![1.0; lengths.total()],
            Self::Mean => lengths.iter().flat_map(|length| std::iter::repeat_n(1.0 / length as f32, length)).collect(),
            Self::WeightedSum => {
                expect_count(call, 2, lengths.total())?;
                let d_weights = call.output::<f32>(2, call.shape(2)?)?.iter_mut();
                for ((d_weight, list), (_, row, _)) in d_weights.zip(lengths.owners()).zip(update.spans()) {
                    *d_weight = demitasse_kernels::math::dot(dy_of(list), &table[row]);
                }
                call.input::<f32>(2)?.to_vec()
            }
        };
        let mut gradient = Vec::new();
        ensure!(
            gradient.try_reserve_exact(factors.len().saturating_mul(width)).is_ok(),
            "there is no memory for the rows' gradient"
        );
        lengths
            .owners()
            .zip(factors)
            .for_each(|(list, factor)| gradient.extend(dy_of(list).iter().map(|dy| factor * dy)));
        Ok((update, gradient, call.scalar(indices + 2)?))
    }

    fn example(self, example: Example, squares: &[usize]) -> Example {
        let state = example.floats(&[3, 2]).between(squares, 0.1, 1.0);
        let state = if self == Self::WeightedSum { state.floats(&[3]) } else { state };
        state.values(&[3], &[2i64, 0, 1]).floats(&[2, 2]).values(&[1], &[-0.25f32]).values(&[2], &[1, 2])
    }

    fn register<A: Arguments>(self, ops: &Registry, optimizer: &str, squares: &'static [usize], apply: Apply<A>) {
        let name = format!("{optimizer}FusedWithSparseLengths{self:?}Gradient");
        let (inputs, outputs) = match self {
            Self::WeightedSum => ("param, squares, weights, indices, grad, lr, lengths", "param, squares, dWeights"),
            _ => ("param, squares, indices, grad, lr, lengths", "param, squares"),
        };
        ops.declare_as::<A>(
            &name,
            "The gradient of a reduction over lists of a table's rows, and a step on those rows.",
        )
        .alias(format!("{name}Approx"))
        .inputs(inputs)
        .outputs(outputs)
        .updates(&[(0, 0), (1, 1)])
        .shape_like(&[0, 1, 2])
        .run(move |op, call| {
            let (rows, width) = rows_and_width(call, 0)?;
            expect_count(call, 1, if squares.len() == 1 { rows } else { rows * width })?;
            let tables = [call.update(0, 0)?, call.update(1, 1)?];
            let (update, gradient, rate) = self.backward(call, tables[0])?;
            apply(op, update, tables, &gradient, rate);
            Ok(())
        })
        .example(move |example| self.example(example, squares));
    }
}

type Apply<A> = fn(&A, Update<'_>, [&mut [f32]; 2], &[f32], f32);

pub(super) fn register(ops: &Registry) {
    for reducer in [Reducer::Sum, Reducer::Mean, Reducer::WeightedSum] {
        reducer.register(ops, "SparseAdagrad", &[3, 2], |&op: &Adagrad, update, tables, gradient, rate| {
            update.by_elements(tables, gradient, move |state, gradient| op.rule(state, gradient, rate).0);
        });
        reducer.register(
            ops,
            "RowWiseSparseAdagrad",
            &[3],
            |op: &RowWiseSparseAdagrad, update, tables, gradient, rate| {
                op.apply(update, tables, gradient, rate, None);
            },
        );
    }

    let ports = ("param, indices, grad?", "param");
    super::step(ops, "SparseNormalize", "Scales the rows that `indices` names to the length `norm`.", ports, 1)
        .alias("Float16SparseNormalize")
        .example(|example| example.floats(&[3, 2]).cast(DType::F16).values(&[2], &[2, 0]).with("use_max_norm", false))
        .no_gradient()
        .run(|op: &SparseNormalize, call| by_dtype!(call, 0, [f32, f16], T => op.run::<T>(call)));
    super::step(
        ops,
        "SparseLpRegularizer",
        "Shrinks the rows that `indices` names, as an L1 or L2 penalty would.",
        ports,
        1,
    )
    .no_gradient()
    .run(SparseLpRegularizer::run);
}
