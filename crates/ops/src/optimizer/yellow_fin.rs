//! Momentum that tunes its own rate and decay (Zhang and Mitliagkas, "YellowFin and the Art of Momentum Tuning").

use demitasse_runtime::{Arguments, Call, Registry, Result, ensure};

use super::momentum::Momentum;
use super::update::{Update, state};
use super::{iteration, squared_norm, step, warmed_up};

#[derive(Arguments)]
struct YellowFin {
    #[default(20)]
    curv_win_width: usize,
    #[default(false)]
    nesterov: bool,
    #[default(true)]
    zero_debias: bool,
    #[default(1e-6)]
    epsilon: f32,
    #[default(0.999)]
    beta: f32,
}

/// The rate and the momentum that minimise the expected distance to the optimum after one step.
fn tune(distance: f32, variance: f32, least_curvature: f32, most_curvature: f32) -> (f32, f32) {
    // The root of the momentum solves a cubic, here by Vieta's substitution.
    let p = f64::from(distance * least_curvature).powi(2) / (2.0 * f64::from(variance));
    let w = (-((p * p + 4.0 / 27.0 * p.powi(3)).sqrt() + p) / 2.0).cbrt();
    let root = ((w - p / (3.0 * w) + 1.0) as f32).min(1.0 - 1e-6);
    let spread = (most_curvature / least_curvature).sqrt();
    let root = root.abs().max((spread - 1.0) / (spread + 1.0));
    ((1.0 - root).powi(2) / least_curvature, root * root)
}

impl YellowFin {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let Self { curv_win_width: width, beta, epsilon, .. } = *self;
        let update = Update::new(call, 0, None, 8)?;
        let steps = iteration(call, 9)?;
        let gradient = call.input::<f32>(8)?;
        ensure!(steps > 0, "{:?} is 0, but the iterations must be counted from 1", call.name(9));
        ensure!(width > 0, "curv_win_width is 0, but must be positive");
        let rate = &mut state::<f32>(call, 2, 2, 1)?[0];
        let decay = &mut state::<f32>(call, 3, 3, 1)?[0];
        let curvatures = state::<f32>(call, 4, 4, width)?;
        let averages = state::<f32>(call, 7, 7, 5)?;
        let [weights, moments, means, squares] = update.tables(call, [(0, 0), (1, 1), (5, 5), (6, 6)])?;

        let blend = move |average: f32, value: f32| beta * average + (1.0 - beta) * value;
        let momentum = Momentum { momentum: *decay, nesterov: self.nesterov };
        let step_rate = *rate;
        let tables = [weights, moments, &mut *means, &mut *squares];
        update.by_elements(tables, &gradient, move |[weight, moment, mean, square], gradient| {
            let [_, moment, weight] = momentum.advance(step_rate, [gradient, moment, weight]);
            [weight, moment, blend(mean, gradient), blend(square, gradient * gradient)]
        });

        let debias = if self.zero_debias { 1.0 / warmed_up(beta, steps) } else { 1.0 };
        let mut average = |slot: usize, value: f32| {
            averages[slot] = blend(averages[slot], value);
            averages[slot] * debias
        };
        let total = squared_norm(&gradient).max(epsilon);
        curvatures[(steps as usize - 1) % width] = total.ln();
        let seen = curvatures.iter().take(steps as usize).copied();
        let reach = average(0, total.sqrt()) / average(1, total);
        let least = average(2, seen.clone().fold(f32::INFINITY, f32::min)).exp().max(epsilon);
        let most = average(3, seen.fold(f32::NEG_INFINITY, f32::max)).exp().max(epsilon);
        let distance = average(4, reach);
        if steps > 1 {
            let variances = means.iter().zip(&*squares).map(|(mean, square)| debias * square - (debias * mean).powi(2));
            let (best_rate, best_decay) = tune(distance, variances.sum::<f32>().max(epsilon), least, most);
            *rate = blend(*rate, best_rate);
            *decay = blend(*decay, best_decay);
        }
        Ok(())
    }
}

pub(super) fn register(ops: &Registry) {
    let inputs = "param, moment, lr, mu, curvatures, mean, squares, averages, grad, iteration";
    let outputs = "param, moment, lr, mu, curvatures, mean, squares, averages";
    let doc = "A momentum step, after which `lr` and `mu` are tuned from the gradients' curvature and variance.";
    step(ops, "YellowFin", doc, (inputs, outputs), 8).on_host(&[9], &[]).run(YellowFin::run);
}
