"""A model keeps its layers' weights only in a packed form, which may be narrower than the file's."""

import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from graphs import assert_same, load, parse, run, run_in_onnx_runtime
from nets import assert_close, op, random, write_model
from onnx import numpy_helper
from test_command import command

import demitasse

LAYERS = [op("FC", ["x", "w", "b"], "hidden"), op("Relu", "hidden", "hidden"), op("FC", ["hidden", "v", "c"], "y")]


def to_bfloat16(array):
    return torch.from_numpy(array).bfloat16().float().numpy()


def make_weights(rounding=np.asarray):
    shapes = {"w": (70, 64), "b": (70,), "v": (9, 70), "c": (9,)}
    return {name: rounding(random(*shape)).astype(np.float32) for name, shape in shapes.items()}


def by_numpy(x, weights):
    return np.maximum(x @ weights["w"].T + weights["b"], 0) @ weights["v"].T + weights["c"]


@pytest.mark.parametrize("rounding", [np.asarray, np.float16, to_bfloat16])
def test_packed_weights_serve_every_batch_and_can_be_exported_and_fed(tmp_path, rounding):
    weights = make_weights(rounding)
    model = demitasse.load(write_model(tmp_path / "model", LAYERS, weights))
    for rows in [1, 2, 3, 7, 16, 100, 0]:
        assert_close(model(random(rows, 64)), by_numpy(random(rows, 64), weights))

    x = random(5, 64)
    model.to_onnx(tmp_path / "out.onnx", {"x": x})
    assert_close(run_in_onnx_runtime(str(tmp_path / "out.onnx"), {"x": x})[0], by_numpy(x, weights))

    for name in ["v", "b"]:
        weights[name] = random(*weights[name].shape, seed=1)
        assert_close(model.run({"x": x, name: weights[name]})["y"], by_numpy(x, weights))


def test_bfloat16_rounds_the_factors_or_warns(tmp_path):
    weights = make_weights()
    folder = write_model(tmp_path / "model", LAYERS[:1], {name: weights[name] for name in "wb"})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = demitasse.load(folder, precision="bfloat16")
    seen = np.asarray if caught else to_bfloat16
    x = random(20, 64)
    assert_close(model(x), seen(x) @ seen(weights["w"]).T + weights["b"])

    # An export has the file's weights, and not the rounded ones.
    model.to_onnx(tmp_path / "out.onnx", {"x": x})
    assert_close(run_in_onnx_runtime(str(tmp_path / "out.onnx"), {"x": x})[0], x @ weights["w"].T + weights["b"])
    with pytest.raises(ValueError, match=r"float8.*float32.*bfloat16"):
        demitasse.load(folder, precision="float8")


def test_a_capped_processor_says_once_that_it_lacks_bfloat16(folder):
    script = f"import demitasse\nfor _ in range(2): demitasse.load({str(folder)!r}, precision='bfloat16')"
    environment = os.environ | {"DEMITASSE_MAX_ISA": "avx2"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert done.stderr.count("Warning") == 1
    assert "bfloat16" in done.stderr


def test_a_spelled_out_transformer_block_runs_at_every_length(tmp_path):
    model = parse("""block (float[batch, tokens, 32] x, float[batch, 1, 1, tokens] mask) => (float[?, ?, ?] y) {
        heads = Constant <value_ints = [0, 0, 4, 8]> ()
        flat = Constant <value_ints = [0, 0, 32]> ()
        root = Constant <value_float = 2.828> ()
        q0 = MatMul(x, wq)  q1 = Add(q0, bias)  q2 = Reshape(q1, heads)  q = Transpose <perm = [0, 2, 1, 3]> (q2)
        k0 = MatMul(x, wk)  k1 = Reshape(k0, heads)  k = Transpose <perm = [0, 2, 3, 1]> (k1)
        v0 = MatMul(x, wv)  v1 = Reshape(v0, heads)  v = Transpose <perm = [0, 2, 1, 3]> (v1)
        s0 = MatMul(q, k)  s1 = Div(s0, root)  s2 = Add(s1, mask)  p = Softmax <axis = -1> (s2)
        a0 = MatMul(p, v)  a1 = Transpose <perm = [0, 2, 1, 3]> (a0)  a = Reshape(a1, flat)
        o0 = MatMul(a, wq)  o = Add(o0, x)
        y = LayerNormalization(o, bias, bias)
    }""")
    weights = {name: random(32, 32, seed=seed) / 4 for seed, name in enumerate(["wq", "wk", "wv"])}
    weights["bias"] = random(32)
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    ours = load(model, tmp_path)
    for batch, tokens in [(1, 1), (2, 3), (3, 17), (1, 130), (2, 3)]:
        mask = np.where(random(batch, 1, 1, tokens) > 1, -1e4, 0).astype(np.float32)
        mask[..., 0] = 0
        feeds = {"x": random(batch, tokens, 32), "mask": mask}
        assert_same(run(ours, feeds), run_in_onnx_runtime(model, feeds), 1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_float16_file_keeps_its_fusions_and_has_no_casts_between_layers(tmp_path):
    torch.manual_seed(0)
    first, second = torch.nn.Linear(8, 24), torch.nn.Linear(12, 4)
    module = torch.nn.Sequential(first, torch.nn.GELU(), torch.nn.Unflatten(2, (2, 12)), second).half()
    x = torch.randn(2, 60, 8).half()
    torch.onnx.export(module, x, tmp_path / "m.onnx", dynamo=False, opset_version=17)
    plan = command("inspect", tmp_path / "m.onnx", "--plan").partition("\nplan\n")[2]
    assert plan.count("Cast") == 2
    assert "+Gelu" in plan
    assert_close(demitasse.load(tmp_path / "m.onnx")(x).float(), module.float()(x.float()).detach(), 1e-3)
