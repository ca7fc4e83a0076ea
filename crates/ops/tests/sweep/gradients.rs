//! Gradients agree with finite differences, and none is missing without a reason.

use demitasse_runtime::{Declaration, Example, Grad, Result, Workspace, ensure};
use demitasse_tensor::Tensor;

use super::{
    Exceptions, assert_listed, differentiate, feed_output_gradients, float_inputs, for_each_example, has_float_result,
    run, run_and_check_shapes, seeded, sweep,
};

/// Operators that give no gradient at all, and as `operator:position` the inputs of other operators that get none.
const WITHOUT_GRADIENT: &Exceptions = &[
    (
        "The steps of optimizers, and the statistics of training.",
        "Accumulate Adadelta Adagrad Adam ChannelBackpropStats ChannelStats ClipTensorByScaling DecayAdagrad
         EnsureClipped FP32MomentumSGDUpdate Float16SparseNormalize Ftrl GFtrl Lars LearningRateAdaption
         MomentumSGD MomentumSGDUpdate RmsProp RowWiseSparseAdagrad RowWiseSparseAdam ScaleBlobs ScatterAssign
         ScatterWeightedSum SmartDecaySparseAdam SparseAdadelta SparseAdagrad SparseAdam SparseFtrl
         SparseLpRegularizer SparseMomentumSGDUpdate SparseNormalize SparseStorm SparseWngrad SpatialBN:3
         SpatialBN:4 Storm WeightScale Wngrad YellowFin",
    ),
    (
        "Labels, targets, and the weights and normalisers of losses.",
        "BernoulliJSD:1 CrossEntropy:1 LambdaRankNdcg:1 PairWiseLoss:1 SelectSmoothL1Loss:1 SelectSmoothL1Loss:2
         SelectSmoothL1Loss:3 SigmoidCrossEntropyWithLogits:1 SigmoidFocalLoss:2 SmoothL1Loss:1 SmoothL1Loss:2
         SmoothL1Loss:3 SoftmaxFocalLoss:2 SoftmaxWithLoss:2 SpatialSoftmaxWithLoss:2
         WeightedSigmoidCrossEntropyWithLogits:1 WeightedSigmoidCrossEntropyWithLogits:2",
    ),
    (
        "Boxes, coordinates and scales.",
        "BBoxTransform BoxWithNMSLimit CollectAndDistributeFpnRpnProposals CollectRpnProposals
         DistributeFpnProposals GenerateProposals GenerateProposalsCPP HeatmapMaxKeypoint PoolPointsInterp:1
         ResizeNearest3D:1 ResizeNearest:1 RoIAlign:1 RoIAlignRotated:1 RoIPool:1 RoIPoolF:1",
    ),
    (
        "An argument asks for this gradient or declines it.",
        "AffineChannel:1 AffineChannel:2 Conv2D:0 LengthsWeightedSum:1 ReduceFrontWeightedSum:1
         SortedSegmentWeightedSum:1 SparseLengthsWeightedSum:1 SparseSortedSegmentWeightedSum:1
         SparseUnsortedSegmentWeightedSum:1 UnsortedSegmentWeightedSum:1",
    ),
    (
        "Quantised tables, and fused operators for inference.",
        "ConcatBatchMatMulBatchGatherOp ConvRelu InferenceLSTM NormalizePlanarYUV
         PackedInt8BGRANHWCToNCHWCStylizerPreprocess Rowwise8BitQuantizedToFloat SparseLengthsMean8BitsRowwise
         SparseLengthsSum8BitsRowwise SparseLengthsWeightedMean8BitsRowwise
         SparseLengthsWeightedSum2BitRowwiseSparse SparseLengthsWeightedSum4BitRowwiseSparse
         SparseLengthsWeightedSum8BitRowwiseSparse SparseLengthsWeightedSum8BitsRowwise
         SparseLengthsWeightedSumFused2BitRowwise SparseLengthsWeightedSumFused4BitRowwise
         SparseLengthsWeightedSumFused8BitRowwise SumRelu",
    ),
    (
        "Caffe2 has no such gradient either.",
        "AffineNd:1 AffineNd:2 AliasWithName Append AsyncNetBarrier BatchBoxCox BisectPercentile BooleanUnmask
         Conditional ConstantFill CopyFromCPUInput CopyOnDeviceLike CopyRowsToTensor:2 DataCouple EnsureCPUOutput
         GatherRanges GatherRangesToDense Glu LengthsGather LengthsPad MergeDim NormalizeL1 NumpyTile Percentile
         Perplexity PiecewiseLinearTransform Quantile Range RecurrentParamGet RecurrentParamSet ReduceTailSum
         RemoveDataBlocks ReplaceNaN Scatter SelfBinningHistogram SparseLengthsPositionalWeightedSum
         SparseToDenseMask:2 SumReduceLike SumSqrElements Summarize SwapBestPath TrimDataset UnsafeCoalesce Where
         ZeroEven",
    ),
];

#[test]
fn gradients_agree_with_finite_differences() {
    sweep(|declaration, example| {
        if !declaration.has_gradient() || !example.is_differentiable {
            return Ok(());
        }
        let Some((dy, gradients)) = gradients(declaration, example)? else { return Ok(()) };
        for (position, gradient) in gradients {
            for (index, found) in gradient.into_iter().flatten().enumerate() {
                let wanted = finite_difference(example, &dy, position, index)?;
                let is_close = (found - wanted).abs() <= 3e-3 + 1e-2 * wanted.abs();
                ensure!(is_close, "element {index} of input {position} has the gradient {found}, not {wanted}");
            }
        }
        Ok(())
    });
}

#[test]
fn each_input_that_moves_the_result_has_a_gradient() {
    let mut failures = Vec::new();
    for_each_example(|declaration, index, example| {
        let name = &declaration.name;
        // No gradient is taken of a gradient operator, nor through an imported ONNX model.
        let is_gradient = ["Gradient", "GradientApprox", "_gradient_input"].iter().any(|end| name.ends_with(end));
        if is_gradient || name.starts_with("onnx::") {
            return;
        }
        // Only an example that is not differentiable can fail here, and there the user gets an error too.
        let Ok(Some((dy, gradients))) = gradients(declaration, example) else { return };
        let has_any = gradients.iter().any(|(_, gradient)| gradient.is_some());
        for (position, gradient) in gradients {
            // An input that holds whole numbers or probabilities may refuse the step.
            let moves = |index| finite_difference(example, &dy, position, index).is_ok_and(|slope| slope.abs() > 0.0);
            if gradient.is_none() && (0..example.inputs[position].len()).any(moves) {
                let entry = if has_any { format!("{name}:{position}") } else { name.clone() };
                failures.push((entry, format!("example {index}: input {position} has no gradient")));
            }
        }
    });
    assert_listed(WITHOUT_GRADIENT, &failures);
}

/// The position of each float32 input, with its gradient if it gets one.
type InputGradients = Vec<(usize, Option<Vec<f64>>)>;

/// Runs an example forward and backward. Returns the output's gradient and the inputs', unless the output is no float.
fn gradients(declaration: &Declaration, example: &Example) -> Result<Option<(Vec<f32>, InputGradients)>> {
    let definition = seeded(example);
    let workspace = run(example, &definition, &example.inputs)?;
    if !has_float_result(&workspace, example) {
        return Ok(None);
    }
    let dy = feed_output_gradients(&workspace, example)?;
    let mut grads = vec![Grad::None; example.inputs.len()];
    if declaration.has_gradient() {
        let operators;
        (operators, grads) = differentiate(declaration, &definition, example.gradient_output)?;
        for operator in &operators {
            run_and_check_shapes(&workspace, operator)?;
        }
    }
    let mut found = Vec::new();
    for position in float_inputs(example) {
        found.push((position, dense_gradient(&workspace, &grads[position], &example.inputs[position])?));
    }
    Ok(Some((dy, found)))
}

/// The slope, by one element of an input, of the output's sum weighted by `dy`.
fn finite_difference(example: &Example, dy: &[f32], position: usize, index: usize) -> Result<f64> {
    const STEP: f64 = 2e-3;
    let definition = seeded(example);
    let loss = |step: f64| -> Result<f64> {
        let mut inputs = example.inputs.clone();
        inputs[position].as_mut_slice::<f32>()?[index] += step as f32;
        let result = run(example, &definition, &inputs)?.fetch(&definition.output[example.gradient_output])?;
        Ok(result.to_f64s()?.iter().zip(dy).map(|(value, &weight)| value * f64::from(weight)).sum())
    };
    Ok((loss(STEP)? - loss(-STEP)?) / (2.0 * STEP))
}

fn dense_gradient(workspace: &Workspace, grad: &Grad, input: &Tensor) -> Result<Option<Vec<f64>>> {
    Ok(Some(match grad {
        Grad::None => return Ok(None),
        Grad::Dense(name) => {
            let gradient = workspace.fetch(name)?;
            ensure!(gradient.shape() == input.shape(), "{name} is {gradient}, but its input is {input}");
            gradient.to_f64s()?
        }
        Grad::Sparse { indices, values } => {
            let mut dense = vec![0.0; input.len()];
            let width = input.len() / input.shape()[0];
            for (row, values) in
                workspace.fetch(indices)?.to_f64s()?.iter().zip(workspace.fetch(values)?.to_f64s()?.chunks(width))
            {
                dense[*row as usize * width..].iter_mut().zip(values).for_each(|(total, value)| *total += value);
            }
            dense
        }
    }))
}
