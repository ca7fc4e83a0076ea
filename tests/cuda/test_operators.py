import re

import numpy as np
import pytest
from sweep import cases, run

from caffe2.python import core, workspace
from demitasse import _native

# Quantised blobs cannot be fed, and stay on the CPU.
NAMES = [name for name in _native.operator_names(with_private=True) if _native.operator_examples(name)[1]]
NAMES = [name for name in NAMES if "Int8" not in name]
GPU = core.DeviceOption(workspace.GpuDeviceType, workspace.NumCudaDevices() - 1)

# The examples, by number, in which an operator that has a lowering runs on the CPU all the same. docs/operators.md
# lists the operators that have no lowering, and another test keeps that page current.
FALLBACKS = {
    # The gradient operator is not given every input of the forward one, so PyTorch cannot differentiate that.
    "AffineChannel": {(0, "AffineChannelGradient")},
    "C10LayerNorm_DontUseThisOpYet": {(1, "LayerNormGradient")},
    "LayerNorm": {(1, "LayerNormGradient")},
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


@pytest.mark.parametrize("name", NAMES)
def test_the_gpu_gives_what_the_cpu_does(name):
    fallbacks = set()
    for number, operator, arrays, wanted in cases(name):
        found, is_lowered = run(operator, arrays, GPU)
        if _native.has_lowering(operator.type) and not is_lowered:
            fallbacks.add((number, operator.type))
        for blob, values in wanted.items():
            if re.fullmatch("Dropout|onnx::(Random.*|Multinomial)", operator.type) or not isinstance(
                values, np.ndarray
            ):
                continue
            assert (found[blob].dtype, found[blob].shape) == (values.dtype, values.shape), operator
            if values.dtype.kind == "f":
                tolerance = 2e-3 if values.dtype == np.float16 else 1e-4
                np.testing.assert_allclose(found[blob], values, rtol=tolerance, atol=tolerance, err_msg=str(operator))
            else:
                np.testing.assert_array_equal(found[blob], values, err_msg=str(operator))
    assert fallbacks == FALLBACKS.get(name, set())
