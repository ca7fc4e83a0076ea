"""`DequantizePacked`, against ONNX's reference."""

import numpy as np
import pytest
from graphs import assert_same, load, one_node, run
from onnx.reference import ReferenceEvaluator

BLOCK_BYTES = {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "iq4_nl": 18, "mxfp4": 17, "q2_k": 84}


def node(name, data, shape):
    return one_node("DequantizePacked", [data], opset=29, domain="", format=f"gguf:{name}", shape=shape)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", BLOCK_BYTES)
def test_random_blocks_are_decoded(name, tmp_path):
    elements = 256 if name == "q2_k" else 32
    data = np.random.default_rng(0).integers(0, 256, 40 * BLOCK_BYTES[name], np.uint8)
    model, feeds = node(name, data, [20, 2 * elements])
    assert_same(run(load(model, tmp_path), feeds), ReferenceEvaluator(model).run(None, feeds), 1e-6)


@pytest.mark.parametrize(
    ("name", "length", "shape", "message"),
    [("q6_k", 210, [256], "q6_k.*q4_0"), ("q4_0", 17, [32], "18 values"), ("q4_0", 18, [31], "multiple of 32")],
)
def test_what_does_not_fit_is_refused(name, length, shape, message, tmp_path):
    with pytest.raises(RuntimeError, match=message):
        load(node(name, np.zeros(length, np.uint8), shape)[0], tmp_path)
