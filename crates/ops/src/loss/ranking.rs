//! Losses on pairs and on ranked lists.

use std::ops::Range;

use demitasse_runtime::Port::{In, InGrad, Out, OutGrad};
use demitasse_runtime::{Arguments, Call, Inference, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim, Extents};

use crate::elementwise::activation::{sigmoid, softplus};
use crate::support::inputs::expect_count;
use crate::support::ordering::{largest, maximum};
use crate::support::picking::spans;

/// Writes a function of the elements at each position of the first `N` inputs, which may have any type of number.
fn zip_inputs<const N: usize>(call: &Call<'_>, output: usize, function: impl Fn([f32; N]) -> f32) -> Result<()> {
    let y = call.output::<f32>(output, call.shape(0)?)?;
    let mut inputs = Vec::new();
    for input in 0..N {
        expect_count(call, input, y.len())?;
        inputs.push(call.tensor(input)?.cast(DType::F32)?);
    }
    let inputs = inputs.iter().map(|input| Ok(input.as_slice::<f32>()?)).collect::<Result<Vec<_>>>()?;
    y.iter_mut().enumerate().for_each(|(at, y)| *y = function(std::array::from_fn(|input| inputs[input][at])));
    Ok(())
}

#[derive(Arguments)]
struct MarginRankingCriterion {
    #[default(1.0)]
    margin: f32,
}

#[derive(Arguments)]
struct CosineEmbeddingCriterion {
    #[default(0.0)]
    margin: f32,
}

fn entropy(p: f32) -> f32 {
    [p, 1.0 - p].iter().filter(|&&p| p > 0.0 || p.is_nan()).map(|p| -p * p.ln()).sum()
}

fn logit(p: f32) -> f32 {
    let p = crate::clamp(p, f32::MIN_POSITIVE, 1.0 - f32::EPSILON / 2.0);
    (p / (1.0 - p)).ln()
}

fn register_elementwise(ops: &Registry) {
    let signs = [1, -1, -1, 1];
    ops.declare::<MarginRankingCriterion>("`max(0, margin - sign * (A - B))`, where the sign is 1 or -1.")
        .inputs("A, B, sign")
        .run(|op, call| zip_inputs(call, 0, |[a, b, sign]| maximum(op.margin - sign * (a - b), 0.0)))
        .shape_like(&[0])
        .gradient_operator(&[In(0), In(1), In(2), OutGrad(0)], &[InGrad(0), InGrad(1)])
        .onnx(|op, form| {
            ensure!(form.dtype(0)? == DType::F32, "the scores are not float32");
            let lead = form.input(0).combine("Sub", form.input(1)).combine("Mul", form.input(2).cast(DType::F32));
            form.set(0, form.scalar(op.margin)?.combine("Sub", lead).apply("Relu"))
        })
        .example(move |e| e.floats(&[4]).floats(&[4]).values(&[4], &signs));
    ops.declare_as::<MarginRankingCriterion>("MarginRankingCriterionGradient", "The gradients of both scores.")
        .inputs("A, B, sign, dY")
        .outputs("dA, dB")
        .run(|op, call| {
            [-1.0, 1.0].into_iter().enumerate().try_for_each(|(output, side)| {
                zip_inputs(
                    call,
                    output,
                    |[a, b, sign, dy]| if op.margin < sign * (a - b) { 0.0 } else { side * sign * dy },
                )
            })
        })
        .shape_like(&[0, 0]);

    ops.declare::<CosineEmbeddingCriterion>(
        "`1 - cosine` where the sign is 1, and `max(0, cosine - margin)` elsewhere.",
    )
    .inputs("cosine, sign")
    .run(|op, call| {
        zip_inputs(call, 0, |[cosine, sign]| if sign == 1.0 { 1.0 - cosine } else { maximum(cosine - op.margin, 0.0) })
    })
    .shape_like(&[0])
    .gradient_operator(&[In(0), In(1), OutGrad(0)], &[InGrad(0)])
    .onnx(|op, form| {
        ensure!(form.dtype(0)? == DType::F32, "the cosines are not float32");
        let cosine = form.input(0);
        let one = form.scalar(1)?;
        let apart = cosine.combine("Sub", form.scalar(op.margin)?).apply("Relu");
        let is_alike = form.input(1).cast(DType::F32).combine("Equal", one);
        form.set(0, form.node("Where", [is_alike, one.combine("Sub", cosine), apart]))
    })
    .example(move |e| e.floats(&[4]).values(&[4], &signs));
    ops.declare_as::<CosineEmbeddingCriterion>("CosineEmbeddingCriterionGradient", "The gradient of the cosine.")
        .inputs("cosine, sign, dY")
        .run(|op, call| {
            zip_inputs(
                call,
                0,
                |[cosine, sign, dy]| if sign == 1.0 { -dy } else { dy * f32::from(cosine >= op.margin) },
            )
        })
        .shape_like(&[0]);

    ops.declare_as::<()>("BernoulliJSD", "The Jensen-Shannon divergence between each pair of probabilities.")
        .inputs("p, target")
        .run(|(), call| zip_inputs(call, 0, |[p, q]| entropy(p.midpoint(q)) - entropy(p).midpoint(entropy(q))))
        .shape_like(&[0])
        .gradient_operator(&[OutGrad(0), In(0), In(1)], &[InGrad(0)])
        .example(|e| e.between(&[4], 0.1, 0.9).between(&[4], 0.0, 1.0));
    ops.declare_as::<()>("BernoulliJSDGradient", "The gradient of `p`.")
        .inputs("dY, p, target")
        .run(|(), call| zip_inputs(call, 0, |[dy, p, q]| dy * (logit(p) - logit(p.midpoint(q))) / 2.0))
        .shape_like(&[1]);
}

/// The scores and the labels, one for each row, and the rows of each list.
type Lists<'a> = (&'a [f32], &'a [f32], Vec<Range<usize>>);

fn lists<'a>(call: &Call<'a>, lengths: usize) -> Result<Lists<'a>> {
    let spans = spans(call, 0, lengths)?;
    (0..2).try_for_each(|input| expect_count(call, input, call.shape(0)?[0]))?;
    Ok((call.input(0)?.data, call.input(1)?.data, spans))
}

/// The pairs of a list whose first has the higher label.
fn ordered_pairs(labels: &[f32], list: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
    let all = list.clone().flat_map(move |better| list.clone().map(move |worse| (better, worse)));
    all.filter(|&(better, worse)| labels[better] - labels[worse] >= f32::EPSILON)
}

fn pairwise(call: &Call<'_>) -> Result<()> {
    let (scores, labels, lists) = lists(call, 2)?;
    for (loss, list) in call.output::<f32>(0, [lists.len()])?.iter_mut().zip(lists) {
        let terms = ordered_pairs(labels, list).map(|(better, worse)| softplus(scores[worse] - scores[better]));
        let (total, count) = terms.fold((0.0, 0usize), |(total, count), term| (total + term, count + 1));
        *loss = total / count.max(1) as f32;
    }
    Ok(())
}

fn pairwise_backward(call: &Call<'_>) -> Result<()> {
    let (scores, labels, lists) = lists(call, 3)?;
    let dx = call.output::<f32>(0, call.shape(0)?)?;
    expect_count(call, 2, lists.len())?;
    dx.fill(0.0);
    for (list, dy) in lists.into_iter().zip(call.input::<f32>(2)?.data) {
        let share = dy / ordered_pairs(labels, list.clone()).count() as f32;
        for (better, worse) in ordered_pairs(labels, list) {
            let slope = share * sigmoid(scores[worse] - scores[better]);
            dx[better] -= slope;
            dx[worse] += slope;
        }
    }
    Ok(())
}

#[derive(Arguments)]
struct LambdaRankNdcg {
    #[default(false)]
    use_ndcg_as_loss: bool,
    #[default(true)]
    use_idcg_normalization: bool,
    #[default(true)]
    use_exp_gain: bool,
}

impl LambdaRankNdcg {
    /// The loss of one list. The gradient of each of its scores is added to `lambdas`.
    fn rank(&self, scores: &[f32], relevance: &[f32], lambdas: &mut [f32]) -> f64 {
        if relevance.iter().map(|value| value.abs()).sum::<f32>() < 1e-6 {
            return 0.0;
        }
        let is_linear = self.use_ndcg_as_loss && !self.use_exp_gain;
        let gains: Vec<_> =
            relevance.iter().map(|&value| f64::from(if is_linear { value } else { value.exp2() })).collect();
        let discounts = |keys: &[f32]| {
            let mut discounts = vec![0.0; keys.len()];
            (2..)
                .zip(largest(keys, keys.len()))
                .for_each(|(rank, item)| discounts[item] = f64::from(rank).log2().recip());
            discounts
        };
        let total =
            |discounts: &[f64]| gains.iter().zip(discounts).map(|(gain, discount)| gain * discount).sum::<f64>();
        let ideal = total(&discounts(relevance));
        let discounts = discounts(scores);
        let scale = if self.use_idcg_normalization { ideal.max(1e-5) } else { 1.0 };
        let mut loss = 0.0;
        for (better, worse) in ordered_pairs(relevance, 0..scores.len()) {
            let weight = ((gains[better] - gains[worse]) * (discounts[better] - discounts[worse])).abs() / scale;
            let deficit = scores[worse] - scores[better];
            // Each pair counts from both sides.
            loss += 2.0 * weight * f64::from(softplus(deficit));
            lambdas[better] -= weight as f32 * sigmoid(deficit);
            lambdas[worse] += weight as f32 * sigmoid(deficit);
        }
        if self.use_ndcg_as_loss { (ideal - total(&discounts)) / scale } else { loss }
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (scores, relevance, lists) = lists(call, 2)?;
        let lambdas = call.output::<f32>(1, call.shape(0)?)?;
        lambdas.fill(0.0);
        for (loss, list) in call.output::<f32>(0, [lists.len()])?.iter_mut().zip(lists) {
            *loss = self.rank(&scores[list.clone()], &relevance[list.clone()], &mut lambdas[list]) as f32;
        }
        Ok(())
    }
}

fn lambda_rank_backward(call: &Call<'_>) -> Result<()> {
    let lists = spans(call, 2, 1)?;
    expect_count(call, 2, call.shape(2)?[0])?;
    expect_count(call, 3, lists.len())?;
    let lambdas = call.update::<f32>(2, 0)?;
    lists
        .into_iter()
        .zip(call.input::<f32>(3)?.data)
        .for_each(|(list, dy)| lambdas[list].iter_mut().for_each(|lambda| *lambda *= dy));
    Ok(())
}

fn one_per_list(facts: &mut Inference<'_>) -> Result<()> {
    facts.set_like(1, 0)?;
    facts.set(0, DType::F32, [if facts.input_count() > 2 { facts.dims(2)?.volume() } else { Dim::ONE }])
}

pub(super) fn register(ops: &Registry) {
    register_elementwise(ops);

    let lists = |e: demitasse_runtime::Example| e.floats(&[5]).values(&[5], &[2f32, 0.0, 1.0, 0.0, 3.0]);
    ops.declare_as::<()>("PairWiseLoss", "For each list, the mean logistic loss over its pairs with different labels.")
        .inputs("scores, labels, lengths?")
        .run(|(), call| pairwise(call))
        .shape(|(), facts| one_per_list(facts))
        .gradient(|gradient| {
            let inputs = &[In(0), In(1), OutGrad(0), In(2)][..gradient.input_count() + 1];
            gradient.add("PairWiseLossGradient", inputs, &[InGrad(0)]).map(drop)
        })
        .example(lists)
        .example(move |e| lists(e).values(&[2], &[3, 2]));
    ops.declare_as::<()>("PairWiseLossGradient", "The gradient of the scores.")
        .inputs("scores, labels, dY, lengths?")
        .run(|(), call| pairwise_backward(call))
        .shape_like(&[0]);

    ops.declare::<LambdaRankNdcg>(
        "LambdaRank: a loss for each list, and the push on each score that stands for its gradient.",
    )
    .inputs("scores, relevance, lengths")
    .outputs("loss, lambdas")
    .run(LambdaRankNdcg::run)
    .shape(|_, facts| one_per_list(facts))
    .gradient_operator(&[In(0), In(2), Out(1), OutGrad(0)], &[InGrad(0)])
    .example(move |e| lists(e).values(&[2], &[3, 2]).not_differentiable());
    ops.declare_as::<()>("LambdaRankNdcgGradient", "Scales each list's pushes by the gradient of its loss.")
        .inputs("scores, lengths, lambdas, dloss")
        .updates(&[(2, 0)])
        .run(|(), call| lambda_rank_backward(call))
        .shape_like(&[2]);
}
