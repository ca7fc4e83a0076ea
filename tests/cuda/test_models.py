"""Loaded models on a GPU, against the same models on the CPU."""

import numpy as np
import pytest
import torch
import torchvision
from numpy.testing import assert_allclose

import demitasse
from caffe2.proto import caffe2_pb2
from caffe2.python import core
from demitasse import _cuda, _native

op = core.CreateOperator
X = np.random.default_rng(0).standard_normal((2, 3, 8, 8)).astype("f")


def on_both(folder, operators, fills=()):
    for name, listed in (("init", fills), ("predict", operators)):
        (folder / f"{name}_net.pb").write_bytes(caffe2_pb2.NetDef(name=name, op=listed).SerializeToString())
    return [demitasse.load(folder, device=device, outputs="y") for device in ("cpu", "cuda")]


def weight(name, *shape):
    return op("GivenTensorFill", [], name, shape=shape, values=np.random.default_rng(shape).random(np.prod(shape)))


@pytest.fixture
def calls(monkeypatch):
    """Gets an entry each time that Rust calls a compiled function."""
    seen, compile_function = [], _cuda.compiled

    def counting(*arguments):
        function = compile_function(*arguments)
        return function and (lambda inputs: seen.append(len(inputs)) or function(inputs))

    monkeypatch.setattr(_cuda, "compiled", counting)
    return seen


def test_a_region_is_one_call_and_takes_new_weights(tmp_path, calls):
    operators = [
        op("ConvRelu", ["x", "w"], "a", kernel=3),
        op("SpatialBN", ["a", "v", "v", "v", "v"], "a", is_test=True),
        op("Alias", "a", "b"),
        op("Shape", "b", "shape"),
        op("Sigmoid", "b", "gate"),
        op("Mul", ["b", "gate"], "c"),
        op("Reshape", ["c", "shape"], ["y", "old"]),
    ]
    on_cpu, on_gpu = on_both(tmp_path, operators, [weight("w", 20, 3, 3, 3), weight("v", 20)])
    for feeds in ({"x": X}, {"x": X[:1], "w": np.full((20, 3, 3, 3), 0.1, "f")}):
        assert_allclose(on_gpu.run(feeds)["y"].cpu(), on_cpu.run(feeds)["y"], rtol=1e-4, atol=1e-4)
    assert len(calls) == 2


def test_branches_loops_and_sizes_from_the_data_run_between_functions(tmp_path):
    def net(*operators):
        return caffe2_pb2.NetDef(op=operators)

    check = net(op("SumElements", "kept", "total"), op("LT", ["total", "limit"], "is_small"))
    operators = [
        op("FlattenToVec", "x", "flat"),
        op("GT", ["flat", "limit"], "is_large", broadcast=1),
        op("BooleanMask", ["flat", "is_large"], "kept"),
        op("IsEmpty", "kept", "none"),
        op(
            "If",
            "none",
            [],
            then_net=net(op("Abs", "flat", "kept")),
            else_net=net(op("Scale", "kept", "kept", scale=0.01)),
        ),
        *check.op,
        op("While", "is_small", [], cond_net=check, loop_net=net(op("Scale", "kept", "kept", scale=2.0))),
        op("Tanh", "kept", "y"),
    ]
    on_cpu, on_gpu = on_both(tmp_path, operators, [op("ConstantFill", [], "limit", shape=[], value=1.5)])
    with pytest.warns(RuntimeWarning, match="While.*runs on the CPU"):
        for x in (X, X / 100, -X):
            assert on_gpu(x).device == demitasse.device("cuda:0")
            assert_allclose(on_gpu(x).cpu(), on_cpu(x), rtol=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", ["shufflenet_v2_x0_5", "mobilenet_v3_small"])
def test_an_image_model_is_one_call(tmp_path, calls, name):
    pytest.importorskip("onnx")
    module, x = torchvision.models.get_model(name, num_classes=30).eval(), torch.randn(2, 3, 64, 64)
    torch.onnx.export(module, x, tmp_path / "m.onnx", dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "n"}})
    model, before = demitasse.load(tmp_path / "m.onnx", device="cuda"), _native.fallback_count()
    assert_allclose(model(x).cpu(), module(x).detach(), atol=1e-5)
    assert (len(calls), _native.fallback_count()) == (1, before)
