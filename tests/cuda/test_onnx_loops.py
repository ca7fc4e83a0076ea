"""An ONNX loop on a GPU, against the same model on the CPU."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import demitasse

MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
g (int64 n, float[2, 3] x) => (float[2, 3] last, float[?, 2, 3] all, float[?, 3] joined) <float limit = {40}> {
    first = SequenceConstruct(x)
    last, list, all = Loop(n, , x, first) <body = body (int64 i, bool go, h, s) => (on, next, longer, seen) {
        step = Cast<to = 1>(i)
        turned = Sin(h)
        next = Add(turned, step)
        longer = SequenceInsert(s, next)
        seen = Mul(next, x)
        total = ReduceSum<keepdims = 0>(next)
        on = Less(total, limit)
    }>
    joined = ConcatFromSequence<axis = 0>(list)
}"""


@pytest.mark.parametrize("passes", [0, 3, 100])
def test_a_loop_with_scans_and_a_sequence(passes, tmp_path):
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "model.onnx")
    inputs = np.array(passes), np.arange(6, dtype="f").reshape(2, 3)
    on_cpu, on_gpu = (demitasse.load(tmp_path / "model.onnx", device=device)(*inputs) for device in ("cpu", "cuda"))
    for wanted, found in zip(on_cpu, on_gpu, strict=True):
        assert str(found.device).startswith("cuda")
        assert_allclose(found.cpu().numpy(), wanted.numpy(), rtol=1e-5, atol=1e-5, strict=True)
