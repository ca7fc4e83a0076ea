//! A NaN reaches each output that depends on it and no other, and an infinity does not turn into a finite limit.

use demitasse_runtime::{Example, Result, ensure};
use demitasse_tensor::DType;

use super::{Exceptions, float_inputs, run, seeded, sweep_except, tensors};

/// Operators that can make a number of a NaN.
const DROP_NAN: &Exceptions = &[
    (
        "They rank or select by a score. A NaN ranks first, or fails a threshold, and the other values move up or \
         down.",
        "APMeter Accuracy BoxWithNMSLimit CTCBeamSearchDecoder CollectAndDistributeFpnRpnProposals
         CollectRpnProposals FlexibleTopK GenerateProposals GenerateProposalsCPP HSoftmaxSearch HeatmapMaxKeypoint
         LambdaRankNdcg LengthsTopK MultiClassAccuracy PairWiseLoss SwapBestPath TopK onnx::TopK",
    ),
    (
        "The result is chosen by a comparison, which a NaN fails.",
        "BatchBucketOneHot BisectPercentile ClipTensorByScaling Percentile ReplaceNaN Sign StumpFunc
         ThresholdedRelu",
    ),
    (
        "A coordinate is limited to the image.",
        "BBoxTransform DeformConv DistributeFpnProposals PSRoIPool PoolPointsInterp RoIAlign RoIAlignRotated
         RoIPool RoIPoolF SelectSmoothL1Loss onnx::RoiAlign",
    ),
    ("A count or a statistic has a lower limit.", "SigmoidFocalLoss SoftmaxFocalLoss YellowFin"),
    ("An integer code cannot hold a NaN.", "FloatToRowwiseQuantized8Bits"),
];

/// Operators that can spread a NaN to an output that does not depend on that element.
const SPREAD_NAN: &Exceptions = &[
    (
        "The element is multiplied by a zero: a mask, a weight decay, a code or an interpolation's weight.",
        "Adagrad Dropout HeatmapMaxKeypoint PoolPointsInterp RoIAlignRotated Rowwise8BitQuantizedToFloat
         SparseAdagrad SparseAdagradFusedWithSparseLengthsMeanGradient
         SparseAdagradFusedWithSparseLengthsMeanGradientApprox SparseAdagradFusedWithSparseLengthsSumGradient
         SparseAdagradFusedWithSparseLengthsSumGradientApprox
         SparseAdagradFusedWithSparseLengthsWeightedSumGradient
         SparseAdagradFusedWithSparseLengthsWeightedSumGradientApprox SparseLengthsMean8BitsRowwise
         SparseLengthsSum8BitsRowwise SparseLengthsWeightedSumFused2BitRowwise SparseMomentumSGDUpdate
         onnx::RoiAlign",
    ),
    ("A query that sees one key gives it the weight 1, unless the score is NaN.", "onnx::Attention"),
];

/// Operators that can give the largest finite number for infinite inputs.
const SATURATE: &Exceptions =
    &[("A bound that is not given is the largest finite number, in Caffe2 and in ONNX.", "Clip EnsureClipped")];

#[test]
fn nan_reaches_every_output_that_depends_on_it() {
    sweep_except(DROP_NAN, |_, example| {
        let is_right = |depends: bool, is_nan| is_nan || !depends;
        float_inputs(example)
            .try_for_each(|position| check_effects(example, position, is_right, "depends on it, but is a number"))
    });
}

#[test]
fn nan_reaches_no_other_output() {
    sweep_except(SPREAD_NAN, |_, example| {
        // Later inputs are often weights, which are multiplied by the zeros of padding.
        let Some(position) = float_inputs(example).next() else { return Ok(()) };
        check_effects(example, position, |depends, is_nan| depends || !is_nan, "does not depend on it, but is NaN")
    });
}

#[test]
fn infinities_stay_infinite() {
    sweep_except(SATURATE, |_, example| {
        let Some(position) = float_inputs(example).next() else { return Ok(()) };
        for infinity in [f32::NEG_INFINITY, f32::INFINITY] {
            let outputs = outputs_with(example, position, |values| values.fill(infinity)).unwrap_or_default();
            ensure!(outputs.iter().all(|value| value.abs() != f32::MAX), "{infinity} gives the largest finite number");
        }
        Ok(())
    });
}

/// Puts a NaN at each element of one input in turn. For each output value, `is_right` is told whether that
/// value depends on the element, and whether it became NaN. An operator may refuse the NaN with an error.
fn check_effects(example: &Example, position: usize, is_right: fn(bool, bool) -> bool, complaint: &str) -> Result<()> {
    let usual = outputs_with(example, position, |_| {})?;
    for index in 0..example.inputs[position].len() {
        let with = |value: f32| {
            let outputs = outputs_with(example, position, |values| values[index] = value);
            outputs.ok().filter(|outputs| outputs.len() == usual.len())
        };
        let Some(spoiled) = with(f32::NAN) else { continue };
        let probes: Vec<_> = [-1e3, -0.37, 0.37, 1e3].into_iter().filter_map(with).collect();
        for output in (0..usual.len()).filter(|&output| !usual[output].is_nan()) {
            let depends = probes.iter().any(|probe| probe[output] != usual[output]);
            let is_nan = spoiled[output].is_nan();
            ensure!(is_right(depends, is_nan), "with NaN at {index} of input {position}, value {output} {complaint}");
        }
    }
    Ok(())
}

/// The values of all float32 outputs, after `change` to one input.
fn outputs_with(example: &Example, position: usize, change: impl Fn(&mut [f32])) -> Result<Vec<f32>> {
    let mut inputs = example.inputs.clone();
    change(inputs[position].as_mut_slice()?);
    let workspace = run(example, &seeded(example), &inputs)?;
    let mut values = Vec::new();
    for output in tensors(&workspace, &example.definition.output).into_iter().flatten() {
        if output.dtype() == DType::F32 {
            values.extend_from_slice(output.as_slice()?);
        }
    }
    Ok(values)
}
