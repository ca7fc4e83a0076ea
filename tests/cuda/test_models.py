"""Loaded models on a GPU, against the same models on the CPU."""

import json
import subprocess
import sys

import numpy as np
import onnx.parser
import pytest
import torch
import torchvision
from numpy.testing import assert_allclose
from torch.overrides import TorchFunctionMode

import demitasse
from caffe2.proto import caffe2_pb2
from caffe2.python import core, workspace
from demitasse import _native

op = core.CreateOperator
X = np.random.default_rng(0).standard_normal((2, 3, 8, 8)).astype("f")


def on_both(folder, operators, fills=()):
    for name, listed in (("init", fills), ("predict", operators)):
        (folder / f"{name}_net.pb").write_bytes(caffe2_pb2.NetDef(name=name, op=listed).SerializeToString())
    return [demitasse.load(folder, device=device, outputs="y") for device in ("cpu", "cuda")]


def weight(name, *shape):
    return op("GivenTensorFill", [], name, shape=shape, values=np.random.default_rng(shape).random(np.prod(shape)))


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


class Spy(TorchFunctionMode):
    """Notes the name of each of PyTorch's calls, with the type of its first argument."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.add((function.__name__, getattr(args[0], "dtype", None) if args else None))
        return function(*args, **kwargs or {})


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.SiLU())
        self.stem[1].running_var.uniform_(0.5, 2)
        self.block = torch.nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)

    def forward(self, x):
        return self.block(self.stem(x).flatten(2).transpose(1, 2))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 2e-2), (torch.bfloat16, 0.2)])
def test_layers_are_fused_calls_in_the_model_s_own_type(tmp_path, calls, dtype, tolerance):
    pytest.importorskip("onnx")
    module, x = Mixed().eval().to(dtype), torch.tensor(X).to(dtype)
    torch.onnx.export(module, x, tmp_path / "m.onnx", dynamo=False, opset_version=17, do_constant_folding=False)
    model = demitasse.load(tmp_path / "m.onnx", device="cuda")
    model(x)
    with Spy() as spy:
        found = model(x)
    assert_allclose(found.cpu().to(demitasse.float32), module.float()(x.float()).detach(), atol=tolerance)
    fused = {"conv2d", "silu", "linear", "scaled_dot_product_attention", "native_layer_norm", "gelu"}
    assert {(name, dtype) for name in fused} == {call for call in spy.seen if call[0] in fused}
    assert not {name for name, _ in spy.seen} & {"addcmul", "batch_norm", "erf", "softmax"}
    assert len(calls) == 2


def test_a_predictor_takes_a_device(calls):
    init = caffe2_pb2.NetDef(name="init", op=[weight("w", 3, 8, 8)])
    net = caffe2_pb2.NetDef(name="net", op=[op("Mul", ["x", "w"], "y")], external_input="x", external_output="y")
    wanted = workspace.Predictor(init, net).run([X])
    for device in ("cuda", core.DeviceOption(caffe2_pb2.CUDA, 0)):
        assert_allclose(workspace.Predictor(init, net, device=device).run([X]), wanted)
    assert len(calls) == 2


def test_the_command_takes_a_device(tmp_path):
    def command(*arguments):
        line = [sys.executable, "-m", "demitasse", "--json", *arguments, tmp_path / "model", tmp_path / "x.npy"]
        return json.loads(subprocess.run(line, capture_output=True).stdout)

    (tmp_path / "model").mkdir()
    on_both(tmp_path / "model", [op("Relu", "x", "y")])
    np.save(tmp_path / "x.npy", X)
    assert command("run", "--device=cuda") == command("run")
    assert command("bench", "--device=cuda:0", "--seconds=0")["device"] == "cuda:0"
    assert "cuda:99 is asked for" in command("run", "--device=cuda:99")["error"]


def test_onnx_runtime_s_provider_chooses_the_gpu(calls):
    text = '<ir_version: 9, opset_import: ["": 17]> g (float[2] x) => (float[2] y) { y = Relu(x) }'
    providers = [("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"]
    session = demitasse.onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString(), None, providers)
    assert session.run(None, {"x": np.float32([-1, 2])})[0].tolist() == [0, 2]
    assert calls and session.get_providers()[0] == "CUDAExecutionProvider"
