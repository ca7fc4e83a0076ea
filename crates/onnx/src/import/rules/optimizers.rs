//! The optimisers of the domain `ai.onnx.preview.training`. A node is one step, which returns the new values and state.

use demitasse_ops::compose::Val;
use demitasse_runtime::{Result, ensure, fail};

use super::arithmetic::power;
use super::{Node, Rules};

pub(super) const DOMAIN: &str = "ai.onnx.preview.training";

pub(super) const RULES: Rules = &[
    ("Adagrad", |node| {
        let decay = node.float("decay_factor").unwrap_or(0.0);
        let epsilon = node.float("epsilon").unwrap_or(1e-6);
        step(node, |Step { x, gradient, rate, count }, [squares]| {
            let squares = squares + gradient * gradient;
            let rate = rate / (x.like(1) + count * x.like(decay));
            (x - rate * gradient / (squares.math("Sqrt") + x.like(epsilon)), [squares])
        })
    }),
    ("Adam", |node| {
        let alpha = node.float("alpha").unwrap_or(0.9);
        let beta = node.float("beta").unwrap_or(0.999);
        let epsilon = node.float("epsilon").unwrap_or(1e-6);
        let shrinkage = node.float("norm_coefficient_post").unwrap_or(0.0);
        step(node, |Step { x, gradient, rate, count }, [mean, squares]| {
            let [one, alpha, beta] = [1.0, alpha, beta].map(|number| x.like(number));
            let mean = alpha * mean + (one - alpha) * gradient;
            let squares = beta * squares + (one - beta) * gradient * gradient;
            let correction = (one - power(beta, count)).math("Sqrt") / (one - power(alpha, count));
            let rate = x.like(0).less(count).select(rate * correction, rate);
            let moved = x - rate * mean / (squares.math("Sqrt") + x.like(epsilon));
            (moved * (one - x.like(shrinkage)), [mean, squares])
        })
    }),
    ("Momentum", |node| {
        let (Some(alpha), Some(beta)) = (node.float("alpha"), node.float("beta")) else {
            fail!("it needs both alpha and beta")
        };
        let looks_ahead = match node.text("mode").as_deref() {
            Some("nesterov") => true,
            Some("standard") => false,
            other => fail!("the mode is {other:?}, but standard or nesterov is wanted"),
        };
        step(node, |Step { x, gradient, rate, count }, [momentum]| {
            let share = x.like(0).less(count).select(x.like(beta), x.like(1));
            let momentum = x.like(alpha) * momentum + share * gradient;
            let direction = if looks_ahead { gradient + x.like(alpha) * momentum } else { momentum };
            (x - rate * direction, [momentum])
        })
    }),
];

/// What the update of one tensor reads, all in that tensor's type.
struct Step<'b> {
    x: Val<'b>,
    /// It includes the regulariser's.
    gradient: Val<'b>,
    rate: Val<'b>,
    /// The number of earlier steps.
    count: Val<'b>,
}

/// Updates each tensor and its `N` states. The node lists all the tensors, then all the gradients, then each state.
fn step<'b, const N: usize>(
    node: &Node<'b>,
    update: impl Fn(Step<'b>, [Val<'b>; N]) -> (Val<'b>, [Val<'b>; N]),
) -> Result<Val<'b>> {
    let inputs = node.inputs()?;
    let lists = inputs.get(2..).unwrap_or_default();
    let tensors = lists.len() / (2 + N);
    let fits = tensors > 0 && lists.len() == tensors * (2 + N);
    ensure!(fits, "it has {} inputs, but 2 and then {} for each tensor are wanted", inputs.len(), 2 + N);
    let regularizer = node.float("norm_coefficient").unwrap_or(0.0);
    let mut outputs = lists[..tensors * (1 + N)].to_vec();
    for (index, &x) in lists[..tensors].iter().enumerate() {
        let gradient = lists[tensors + index] + x.like(regularizer) * x;
        let step = Step { x, gradient, rate: inputs[0].cast(x.dtype()), count: inputs[1].cast(x.dtype()) };
        let (moved, states) = update(step, std::array::from_fn(|state| lists[(2 + state) * tensors + index]));
        for (list, value) in [moved].into_iter().chain(states).enumerate() {
            outputs[list * tensors + index] = value;
        }
    }
    Ok(node.set_all(&outputs))
}
