//! Follow the regularised leader: each weight is solved for from two running sums, and is often exactly zero.

use demitasse_runtime::{Arguments, Call, Registry, Result, ensure};

use super::step;
use super::update::{Update, state};
use crate::support::inputs::rows_and_width;

#[derive(Arguments, Clone, Copy)]
struct Ftrl {
    alpha: Option<f32>,
    #[default(1.0)]
    beta: f32,
    #[default(0.001)]
    lambda1: f32,
    #[default(0.001)]
    lambda2: f32,
}

impl Ftrl {
    fn alpha(self, call: &Call<'_>, input: usize) -> Result<f32> {
        if input >= call.input_count() {
            return Ok(self.alpha.unwrap_or(0.005));
        }
        ensure!(self.alpha.is_none(), "alpha is given both as an argument and as the input {:?}", call.name(input));
        call.scalar(input)
    }

    fn curvature(self, alpha: f32, squares: f32) -> f32 {
        (self.beta + squares.sqrt()) / alpha + self.lambda2
    }

    fn run(self, call: &Call<'_>, indices: Option<usize>, gradient: usize) -> Result<()> {
        let update = Update::new(call, 0, indices, gradient)?;
        let alpha = self.alpha(call, gradient + 1)?;
        let tables = [call.update(0, 0)?, state(call, 1, 1, 2 * update.rows * update.width)?];
        update.by_rows(tables, &call.input(gradient)?, |_, [weights, pairs], gradient| {
            for ((weight, pair), &gradient) in weights.iter_mut().zip(pairs.as_chunks_mut().0).zip(gradient) {
                let [squares, sum] = accumulate(pair, alpha, *weight, gradient);
                *weight = if sum.abs() <= self.lambda1 {
                    0.0
                } else {
                    (self.lambda1 * sum.signum() - sum) / self.curvature(alpha, squares)
                };
            }
        });
        Ok(())
    }

    fn run_grouped(&self, call: &Call<'_>) -> Result<()> {
        let update = Update::new(call, 0, None, 2)?;
        let alpha = self.alpha(call, 3)?;
        let (rows, columns) = rows_and_width(call, 0)?;
        let gradient = call.input::<f32>(2)?;
        let weights = call.update::<f32>(0, 0)?;
        let pairs = state(call, 1, 1, 2 * update.width)?.as_chunks_mut().0;
        let threshold = self.lambda1 * (rows as f32).sqrt();
        for column in 0..columns.min(weights.len()) {
            let members = (column..weights.len()).step_by(columns);
            let sums = members.clone().map(|at| accumulate(&mut pairs[at], alpha, weights[at], gradient[at])[1]);
            let norm = sums.map(|sum| sum * sum).sum::<f32>().sqrt();
            let shrinkage = if norm <= threshold { 0.0 } else { threshold / norm - 1.0 };
            members.for_each(|at| weights[at] = pairs[at][1] * shrinkage / self.curvature(alpha, pairs[at][0]));
        }
        Ok(())
    }
}

#[inline(always)]
fn accumulate(pair: &mut [f32; 2], alpha: f32, weight: f32, gradient: f32) -> [f32; 2] {
    let [old_squares, sum] = *pair;
    let squares = old_squares + gradient * gradient;
    *pair = [squares, sum + gradient - (squares.sqrt() - old_squares.sqrt()) / alpha * weight];
    *pair
}

pub(super) fn register(ops: &Registry) {
    let dense = "param, squares_and_sums, grad, alpha?";
    let outputs = "param, squares_and_sums";
    step::<Ftrl>(ops, "Ftrl", "The FTRL-Proximal step, with L1 and L2 penalties.", (dense, outputs), 2)
        .run(|op, call| op.run(call, None, 2));
    let ports = ("param, squares_and_sums, indices, grad, alpha?", outputs);
    step::<Ftrl>(ops, "SparseFtrl", "`Ftrl` on the rows that `indices` names.", ports, 2)
        .run(|op, call| op.run(call, Some(2), 3));
    step(ops, "GFtrl", "`Ftrl` with a group lasso, which zeroes whole columns.", (dense, outputs), 2)
        .run(Ftrl::run_grouped);
}
