"""Replays the original Caffe2's outputs and gradients, as tools/record_original.py recorded them."""

import json
from collections import defaultdict
from fnmatch import fnmatchcase

import pytest
from record_original import RECORDING, agree, cases, results

from demitasse import _native

# Why the recording has no result for these operators.
NOT_RECORDED = {
    "The original runs them only on a GPU. Tests hold them against NumPy, PyTorch or their definitions.": """
        AffineNd CopyCPUToGPU CopyGPUToCPU DeformConv FP16MomentumSGDUpdate FP32MomentumSGDUpdate GroupSpatialSoftmax
        MaxPoolWithIndex PSRoIPool PoolPointsInterp RoIPoolF SampleAs SelectSmoothL1Loss SigmoidCrossEntropyLoss
        SigmoidFocalLoss SmoothL1Loss SoftmaxFocalLoss SpatialNarrowAs UpsampleNearest
    """,
    "It came with Detectron, not with the original.": "ZeroEven",
    "The original has them only with cuDNN.": "Recurrent RecurrentParamGet RecurrentParamSet",
    "They differ from the original's, as docs/conformance.md explains.": """
        Accumulate IsNaN PackRecords UnPackRecords PackedInt8BGRANHWCToNCHWCStylizerPreprocess SinusoidPositionEncoding
    """,
    "They draw random numbers.": """
        Float16UniformFill GaussianFill MSRAFill UniformFill UniformIntFill UniqueUniformFill XavierFill
        Sparse*DropoutWithReplacement WeightedMultiSampling WeightedSample
    """,
    "Quantised blobs cannot be fed. test_int8.py and tools/compare_int8.py check them.": "Int8*",
    "The original lacks them. ONNX Runtime and ONNX's own cases check them.": "onnx::*",
    "They compute no tensor.": "Assert CheckDatasetConsistency EnforceFinite Fail Free Print Throw*Exception",
    "They run nets or Python code.": "Do If ONNXWhile Python* RecurrentNetwork* rnn_internal_* While *Scope",
    "They need other processes.": """
        Allgather Allreduce* Barrier Broadcast *CommonWorld FileStoreHandlerCreate NCCL* ReduceScatter Store*
    """,
    "They read or write files.": """
        Checkpoint CreateDB DBExists ImageInput Load Save Snapshot TensorProtosDBInput VideoInput *TextFileReader*
    """,
    "They work on a workspace, or on objects with state, which an example cannot hold.": """
        *Atomic* *Counter* CountDown CountUp RetrieveCount CreateMutex *Queue* *queueBlobs *Put StatRegistry* Timer*
        WallClockTime *IndexCreate IndexFreeze IndexGet IndexLoad IndexSize IndexStore CreateMap KeyValueToMap
        MapToKeyValue *Cursor* ComputeOffset ReadNextBatch ReadRandomBatch SortAndShuffle *TensorVector* CollectTensor
        LastNWindowCollector ReservoirSampling EstimateAllBlobSizes FeedBlob GetAllBlobNames
    """,
}
# Why it has outputs, but no gradient.
NO_RECORDED_GRADIENT = {
    "The original has no gradient for the example, or none on the CPU.": """
        C10LayerNorm_DontUseThisOpYet CopyRowsToTensor FloatToHalf ResizeLike RoIAlignRotated RoIPool SumElementsInt
        SumInt TT VariableLengthSequencePadding
    """,
    "The original's is not the derivative, as docs/conformance.md explains.": "BooleanMask IntegralImage",
}


def read_recording():
    recording = defaultdict(dict)
    for line in RECORDING.read_text().splitlines():
        name, checksum, summaries = json.loads(line)
        recording[name][checksum] = summaries
    return dict(recording)


RECORDED = read_recording()


@pytest.mark.parametrize("name", RECORDED)
def test_results_are_the_original_s(name):
    examples = dict(cases(name))
    assert examples.keys() == RECORDED[name].keys(), "the examples have changed: run tools/record_original.py"
    for checksum, case in examples.items():
        found = results(case)
        shapes = [shape for _, shape, _ in case.inputs]
        for blob, wanted in RECORDED[name][checksum].items():
            assert agree(case, found.get(blob), wanted), f"{blob} is {found.get(blob)}, not {wanted}, for {shapes}"


def recorded_blobs(name):
    return [blob for summaries in RECORDED.get(name, {}).values() for blob in summaries]


def assert_listed(names, reasons):
    patterns = " ".join(reasons.values()).split()
    assert [name for name in names if not any(fnmatchcase(name, pattern) for pattern in patterns)] == []
    assert [pattern for pattern in patterns if not any(fnmatchcase(name, pattern) for name in names)] == []


def is_gradient(name):
    """Whether the operator is reached as the gradient of another's examples."""
    return name.endswith(("Gradient", "Grad")) or name == "GatherPadding"


def test_an_operator_that_is_not_recorded_has_a_reason():
    names = [name for name in _native.operator_names(with_private=True) if not is_gradient(name)]
    assert_listed([name for name in names if not recorded_blobs(name)], NOT_RECORDED)


def test_a_gradient_that_is_not_recorded_has_a_reason():
    names = [name for name in RECORDED if recorded_blobs(name) and _native.operator_traits(name)[1]]
    without = [name for name in names if not any(blob.startswith("d") for blob in recorded_blobs(name))]
    assert_listed(without, NO_RECORDED_GRADIENT)
