import re

import pytest
from sweep import GPU, NAMES, assert_same, cases, only_pretended, run

from demitasse import _native

# The examples, by number, in which an operator that has a lowering runs on the CPU all the same. docs/operators.md
# lists the operators that have no lowering, and another test keeps that page current.
FALLBACKS = {
    # Types that CUDA has no kernel for.
    "BatchMatMul": {(1, "BatchMatMul")},
    "onnx::ShiftLeft": {(0, "onnx::ShiftLeft")},
    "onnx::ShiftRight": {(0, "onnx::ShiftRight")},
    # Soft suppression of a batch, and rotated boxes.
    "BoxWithNMSLimit": {(2, "BoxWithNMSLimit")},
    "GenerateProposals": {(1, "GenerateProposals")},
    "GenerateProposalsCPP": {(1, "GenerateProposalsCPP")},
    # A length for each result.
    **{
        name: {(1, name), (1, f"{name}Gradient")}
        for name in NAMES
        if re.fullmatch("Reduce(Front|Back)(Max|Mean|Sum)", name)
    },
    # Positions that only a gradient reads, a count that is an input, and more values than the axis has.
    "RoIPool": {(0, "RoIPool")},
    "RoIPoolF": {(0, "RoIPoolF")},
    "TopK": {(0, "TopK"), (1, "TopKGradient"), (2, "TopK"), (2, "TopKGradient")},
    # Peepholes, boxes given by their centres, pooling by the maximum, and slices along an axis.
    **{f"onnx::{kind}": {(1, f"onnx::{kind}")} for kind in ("LSTM", "NonMaxSuppression", "RoiAlign", "Unique")},
    # PyTorch code is not written for these nodes.
    "onnx::DFT": {(number, "onnx::DFT") for number in range(3)},
    "onnx::Multinomial": {(0, "onnx::Multinomial")},
}

# The operators that make the host wait in some example, each with its gradient.
WAITING = [
    # Downloads.
    "CopyGPUToCPU|EnsureCPUOutput",
    # Boxes are selected, or their sizes decide how they are sampled.
    "BoxWithNMSLimit|.*FpnRpnProposals|DistributeFpnProposals|GenerateProposals(CPP)?|onnx::NonMaxSuppression",
    "RoIAlign|onnx::RoiAlign|RoIPoolF?|SampleAs",
    # The data decides a size.
    "BooleanMask|(onnx::)?Unique|onnx::NonZero|SparseToDense|.*[Ss]ortedSegment.*|SegmentIdsTo.*",
    "Lengths(Tile|ToSegmentIds|ToWeights)|(Sparse)?Lengths(IndicesInGradient)?(Sum|Mean)Gradient",
    # An input gives sizes, an axis or a number.
    "ConstantFill|(onnx::)?Expand|NumpyTile|ResizeNearest(3D)?|Slice|(onnx::)?Range|onnx::(CumSum|Pad|ReduceSum|Resize|Slice|TopK)",
    # A row that is named twice takes turns.
    "SparseAdadelta",
]


@pytest.mark.parametrize("name", NAMES)
def test_the_gpu_gives_what_the_cpu_does(name):
    fallbacks = set()
    for number, operator, arrays, wanted in cases(name):
        found, is_lowered, _ = run(operator, arrays, GPU)
        if _native.has_lowering(operator.type) and not is_lowered:
            fallbacks.add((number, operator.type))
        assert_same(operator, found, wanted)
    assert fallbacks == FALLBACKS.get(name, set())


@only_pretended
def test_only_the_listed_operators_wait():
    waiting = set()
    for name in NAMES:
        for _, operator, arrays, _ in cases(name):
            _, is_lowered, waits = run(operator, arrays, GPU)
            if is_lowered and waits:
                waiting.add(operator.type)
    assert {kind for kind in waiting if not re.fullmatch(f"({'|'.join(WAITING)})(Gradient)?", kind)} == set()
