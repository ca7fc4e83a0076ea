import gc
import os
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.utils._python_dispatch import TorchDispatchMode

import demitasse
from caffe2.python import brew, core, model_helper, optimizer, utils, workspace
from caffe2.python.modeling.initializers import PseudoFP16Initializer
from demitasse import _native
from demitasse._cuda import function, pretend

CPU = core.DeviceOption(0)
GPUS = [core.DeviceOption(workspace.GpuDeviceType, index) for index in range(workspace.NumCudaDevices())]
needs_two = pytest.mark.skipif(len(GPUS) < 2, reason="needs two GPUs")
X = np.random.default_rng(0).standard_normal((8, 3, 8, 8)).astype("f")
LABELS = np.arange(8, dtype="i") % 4
IDS = np.random.default_rng(0).integers(0, 50, 40)
OPTIMIZERS = {
    "sgd": lambda model: optimizer.build_sgd(model, 0.05),
    "nesterov": lambda model: optimizer.build_sgd(model, 0.05, momentum=0.9, nesterov=1),
    "adagrad": lambda model: optimizer.build_adagrad(model, 0.05),
    "adam": lambda model: optimizer.build_adam(model, 0.01, epsilon=1e-4),
}


def run(kind, inputs, outputs, device=GPUS[0], **arguments):
    workspace.RunOperatorOnce(core.CreateOperator(kind, inputs, outputs, device_option=device, **arguments))


def residual_net(model):
    x = brew.conv(model, "x", "stem", 3, 4, 3, pad=1, no_bias=True)
    x = brew.relu(model, brew.spatial_bn(model, x, "norm", 4, is_test=False), "norm")
    x = brew.sum(model, [brew.conv(model, x, "branch", 4, 4, 3, pad=1), x], "sum")
    x = brew.average_pool(model, brew.max_pool(model, x, "small", kernel=2, stride=2), "pool", global_pooling=True)
    return brew.fc(model, x, "logits", 4, 4), {"x": X}


def recommender(model):
    table = model.param_init_net.UniformFill([], "table", shape=[5000, 6])
    model.AddParameter(table)
    bags = model.net.SparseLengthsSum([table, "ids", "lengths"], "bags")
    x, _ = model.net.Concat([bags, "dense"], ["features", "widths"], axis=1)
    return brew.fc(model, x, "logits", 14, 4), {"ids": IDS, "lengths": np.full(8, 5, "i"), "dense": X[:, 0, 0]}


def trainer(build, optimize, device):
    workspace.ResetWorkspace()
    with core.DeviceScope(device):
        model = model_helper.ModelHelper("net")
        logits, feeds = build(model)
        model.AddGradientOperators([model.SoftmaxWithLoss([logits, "label"], ["prob", "loss"])[1]])
        optimize(model)
        for name, value in (feeds | {"label": LABELS}).items():
            workspace.FeedBlob(name, value)
    model.param_init_net.Proto().device_option.random_seed = 1
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    return model


def trained(model):
    workspace.RunNet(model.net, 5)
    return {name: workspace.FetchBlob(name) for name in map(str, model.params)}


class Watch(TorchDispatchMode):
    """Notes each of PyTorch's calls, with the size of what it newly makes."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        is_new = isinstance(result, torch.Tensor) and not (function.is_view or function._schema.is_mutable)
        self.calls.append((function.__name__, result.numel() if is_new or "copy_." in function.__name__[:6] else 0))
        return result


@pytest.mark.parametrize("optimize", OPTIMIZERS)
@pytest.mark.parametrize("build", [residual_net, recommender])
def test_training_ends_as_on_the_cpu_with_no_fallback(build, optimize):
    wanted, before = trained(trainer(build, OPTIMIZERS[optimize], CPU)), _native.fallback_count()
    for name, found in trained(trainer(build, OPTIMIZERS[optimize], GPUS[-1])).items():
        assert_allclose(found, wanted[name], rtol=1e-3, atol=1e-4, err_msg=name)
    assert _native.fallback_count() == before


@pytest.mark.parametrize("optimize", OPTIMIZERS)
def test_a_step_copies_no_table(optimize):
    model = trainer(recommender, OPTIMIZERS[optimize], GPUS[0])
    table = workspace.FetchTorch("table")
    address, old = table.data_ptr(), table.clone()
    workspace.RunNet(model.net)
    with Watch() as watch:
        workspace.RunNet(model.net)
    assert 0 < max(size for _, size in watch.calls) < 5000
    assert table.data_ptr() == address and not table.equal(old)


@pytest.mark.parametrize("optimize", OPTIMIZERS)
@pytest.mark.parametrize("build", [residual_net, recommender])
def test_a_steady_step_is_one_call_that_never_waits(build, optimize, calls):
    model = trainer(build, OPTIMIZERS[optimize], GPUS[0])
    workspace.RunNet(model.net)
    first = calls[-1]
    calls.clear()
    with pretend.watch() as waits:
        workspace.RunNet(model.net)
    assert (calls, waits) == ([first], [])


@pytest.mark.parametrize("optimize", OPTIMIZERS)
def test_all_parameters_are_updated_by_the_same_calls(optimize):
    def count_calls(depth):
        def layers(model):
            x = "x"
            for index in range(depth):
                x = brew.fc(model, x, f"fc{index}", 8, 8)
            return x, {"x": X[:, 0, 0]}

        model = trainer(
            layers, lambda model: (optimizer.add_weight_decay(model, 0.1), OPTIMIZERS[optimize](model)), GPUS[0]
        )
        with Watch() as watch:
            workspace.RunNet(model.net)
        return sum(name.startswith("_foreach") for name, _ in watch.calls)

    assert count_calls(2) == count_calls(5) > 0


def test_mixed_precision_training_stays_close_to_float32():
    def narrow_net(model):
        initializers = {"WeightInitializer": PseudoFP16Initializer, "BiasInitializer": PseudoFP16Initializer}
        with brew.arg_scope([brew.conv, brew.fc], **initializers):
            model.net.FloatToHalf("wide", "x")
            logits, _ = residual_net(model)
        return model.net.HalfToFloat(logits, "wide_logits"), {"wide": X}

    def optimize(model):
        optimizer.build_multi_precision_sgd(model, 0.05, momentum=0.9)

    wanted, before = trained(trainer(residual_net, optimize, CPU)), _native.fallback_count()
    found = trained(trainer(narrow_net, optimize, GPUS[0]))
    for name, values in wanted.items():
        assert_allclose(found[name], values, atol=0.02, err_msg=name)
    assert workspace.FetchBlob("sum_grad").dtype == found["stem_w"].dtype == np.float16
    assert _native.fallback_count() == before


@needs_two
def test_a_net_over_three_devices_trains_as_on_one():
    def train(devices):
        workspace.ResetWorkspace()
        model, x = model_helper.ModelHelper("net"), "x"
        for index, (device, inputs) in enumerate(zip(devices, [X[0].size, 4, 4], strict=True)):
            with core.DeviceScope(device):
                x = brew.tanh(model, brew.fc(model, x, f"fc{index}", inputs, 4), f"y{index}")
        model.AddGradientOperators([model.SoftmaxWithLoss([x, "label"], ["prob", "loss"])[1]])
        optimizer.build_adagrad(model, 0.05)
        model.param_init_net.Proto().device_option.random_seed = 1
        init, net = core.InjectDeviceCopiesAmongNetsWithoutB2D([model.param_init_net, model.net])
        workspace.FeedBlob("x", X), workspace.FeedBlob("label", LABELS)
        workspace.RunNetOnce(init)
        workspace.CreateNet(net)
        workspace.RunNet(net, 5)
        return [workspace.FetchBlob(name) for name in model.params]

    for found, wanted in zip(train([GPUS[0], GPUS[1], CPU]), train([CPU] * 3), strict=True):
        assert_allclose(found, wanted, rtol=1e-3, atol=1e-4)


def test_a_blob_and_its_torch_tensor_are_one_object():
    run("ConstantFill", [], "a", shape=[3], value=2.0)
    tensor = workspace.FetchTorch("a")
    tensor.resize_(4)[3] = 7
    assert_array_equal(workspace.FetchBlob("a"), [2, 2, 2, 7])
    address = tensor.data_ptr()
    run("Scale", "a", "a", scale=2.0)
    run("Reshape", "a", ["a", "old"], shape=[2, 2])
    assert (tensor.tolist(), tensor.data_ptr()) == ([[4, 4], [4, 14]], address)
    run("Concat", ["a", "a"], ["a", "sizes"], axis=0)
    workspace.FeedBlob("b", tensor)
    run("Negative", "b", "b")
    assert workspace.FetchTorch("b") is workspace.FetchTorch("a") is tensor
    assert tensor.tolist() == [[-4, -4], [-4, -14]] * 2


def test_coalesced_blobs_stay_aliases():
    workspace.FeedBlob("a", np.ones(2, "f"), GPUS[0]), workspace.FeedBlob("b", np.ones(3, "f"), GPUS[0])
    run("UnsafeCoalesce", ["a", "b"], ["a", "b", "all"])
    run("Scale", "b", "b", scale=3.0)
    workspace.FeedBlob("a", np.array([5, 6], "f"), GPUS[0])
    run("Negative", "all", "all")
    assert_array_equal(workspace.FetchBlob("all"), [-5, -6, -3, -3, -3])
    assert_array_equal(workspace.FetchBlob("b"), [-3, -3, -3])


def test_resetting_frees_all_memory(monkeypatch):
    gc.collect()
    storages, outcomes = [], function._outcomes

    def noting(results, *rest):
        storages.extend(weakref.ref(result.untyped_storage()) for result in results)
        return outcomes(results, *rest)

    monkeypatch.setattr(function, "_outcomes", noting)
    before = torch.cuda.memory_allocated()
    trained(trainer(recommender, OPTIMIZERS["adam"], GPUS[0]))
    workspace.FetchTorch("table")
    assert any(storage() is not None for storage in storages)
    gc.disable()
    workspace.ResetWorkspace()
    gc.enable()
    assert all(storage() is None for storage in storages)
    # cuBLAS keeps a workspace from PyTorch's allocator once it has run.
    if torch.cuda.is_available():
        torch._C._cuda_clearCublasWorkspaces()
    assert torch.cuda.memory_allocated() <= before


def test_a_blob_on_the_wrong_device_is_named():
    workspace.FeedBlob("host", X), workspace.FeedBlob("device", X, GPUS[0])
    for name, device, found in [
        ("host", GPUS[0], "cpu"),
        ("device", CPU, "cuda:0"),
        *[("device", d, "cuda:0") for d in GPUS[1:]],
    ]:
        with pytest.raises(RuntimeError, match=rf'(?s)"{name}" lies on {found}.*InjectCrossDeviceCopies'):
            run("Relu", name, "y", device)


def test_a_missing_gpu_points_to_the_cpu():
    with pytest.raises(RuntimeError, match='device="cpu"'):
        run("ConstantFill", [], "y", core.DeviceOption(workspace.GpuDeviceType, len(GPUS)))


def test_an_operator_without_a_lowering_says_so_once():
    code = """
import numpy as np
from caffe2.python import core, workspace
with core.DeviceScope(core.DeviceOption(workspace.GpuDeviceType)):
    workspace.FeedBlob("x", np.arange(3, dtype="f"))
    for _ in range(2):
        workspace.RunOperatorOnce(core.CreateOperator("Summarize", "x", "y"))
        workspace.RunOperatorOnce(core.CreateOperator("Relu", "y", "y"))
assert workspace.FetchBlob("y").tolist() == [0, 2, 1, 1]
"""
    done = subprocess.run([sys.executable, "-W", "always", "-c", code], capture_output=True, text=True, env=os.environ)
    assert done.returncode == 0 and done.stderr.count("Summarize has no lowering") == 1, done.stderr


def test_a_checkpoint_goes_back_to_its_device(tmp_path):
    workspace.FeedBlob("x", X, GPUS[0])
    file = {"db": str(tmp_path / "db"), "db_type": "minidb", "absolute_path": 1}
    run("Save", "x", [], **file)
    workspace.ResetWorkspace()
    run("Load", [], "x", **file)
    run("Relu", "x", "y")
    assert_array_equal(workspace.FetchBlob("y"), X.clip(0))


def test_convolutions_are_not_rounded_to_tf32():
    class Precision(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            cudnn = torch.backends.cudnn
            if "conv" in function.__name__:
                seen.append(cudnn.conv.fp32_precision == "tf32" if hasattr(cudnn, "conv") else cudnn.allow_tf32)
            return function(*args, **kwargs or {})

    seen = []
    workspace.FeedBlob("x", X, GPUS[0])
    with Precision():
        run("Conv", ["x", "x"], "y", kernel=8)
        torch.conv1d(torch.ones(1, 1, 1), torch.ones(1, 1, 1))
    assert seen == [False, True]


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="this PyTorch has one switch")
def test_pytorch_s_precision_settings_still_follow_each_other():
    code = """
import torch, demitasse
def reach(owner):
    owner.fp32_precision = "ieee"
    found = torch.backends.cudnn.conv.fp32_precision
    owner.fp32_precision = "none"
    return found, torch.backends.cudnn.conv.fp32_precision
before = reach(torch.backends), reach(torch.backends.cudnn)
x = demitasse.ones(1, 1, 1, 1).cuda()
demitasse.ops.Conv(x, x, kernel=1)
assert (reach(torch.backends), reach(torch.backends.cudnn)) == before
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_loaded_model_runs_on_the_gpu(tmp_path):
    pytest.importorskip("onnx")

    class Net(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x).reshape(x.shape[0], -1, 6)[:, 1:].softmax(2)

    module = Net(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.GELU()).eval()
    demitasse.from_torch(module, torch.tensor(X)).to_onnx(tmp_path / "m.onnx", {"x": X})
    model, before = demitasse.load(tmp_path / "m.onnx", device="cuda"), _native.fallback_count()
    for batch in (
        X,
        demitasse.tensor(X[:3], device="cuda"),
        demitasse.astensor(demitasse.tensor(X[:2], device="cuda")),
    ):
        assert model(batch).device == demitasse.device("cuda:0")
        assert_allclose(model(batch).cpu(), module(torch.tensor(X[: len(batch)])).detach(), atol=1e-5)
    assert _native.fallback_count() == before
    with pytest.raises(RuntimeError, match="the model runs on the CPU"):
        demitasse.load(tmp_path / "m.onnx")(demitasse.tensor(X, device="cuda"))


def test_memory_usage_has_a_figure_for_each_gpu():
    workspace.FeedBlob("x", X, GPUS[0])
    usage = utils.GetGPUMemoryUsageStats()
    assert usage["total_by_gpu"].shape == usage["max_by_gpu"].shape == (len(GPUS),)
    assert usage["total"] == usage["total_by_gpu"].sum() <= usage["max_total"]
    free, total = workspace.GetGPUMemoryInfo(0)
    assert free <= total == workspace.GetDeviceProperties(0)["totalGlobalMem"]
    assert usage["total"] >= X.nbytes or "DEMITASSE_PRETEND_GPUS" in os.environ


def test_a_pyramid_level_without_boxes_has_a_gradient_of_zeros():
    workspace.FeedBlob("features", np.ones((1, 2, 4, 4), "f"), GPUS[0])
    workspace.FeedBlob("boxes", np.zeros((0, 5), "f"), GPUS[0])
    workspace.FeedBlob("dy", np.zeros((0, 2, 2, 2), "f"), GPUS[0])
    run("RoIAlignGradient", ["features", "boxes", "dy"], "dx", pooled_h=2, pooled_w=2, sampling_ratio=2)
    assert_array_equal(workspace.FetchBlob("dx"), np.zeros((1, 2, 4, 4), "f"), strict=True)


@pytest.mark.parametrize(
    ("kind", "other", "message"),
    [
        ("BatchPermutation", np.arange(5, dtype="i"), "5 indices for 2 rows"),
        ("SpatialNarrowAs", np.ones((2, 4, 2, 2), "f"), "only their heights and widths"),
    ],
)
def test_detectron_s_operators_refuse_shapes_that_do_not_fit(kind, other, message):
    workspace.FeedBlob("x", np.ones((2, 3, 4, 4), "f"), GPUS[0])
    workspace.FeedBlob("other", other, GPUS[0])
    with pytest.raises(RuntimeError, match=message):
        run(kind, ["x", "other"], "y")


def test_a_shape_is_read_from_any_device():
    for source, target in [(GPUS[0], CPU), (CPU, GPUS[0]), (GPUS[0], GPUS[-1])]:
        workspace.FeedBlob("x", X, source)
        workspace.FeedBlob("flat", X.ravel(), target)
        with pretend.watch() as waits:
            run("Shape", "x", "shape", target)
            run("Size", "x", "size", target)
            run("HasElements", "x", "any", target)
            run("ResizeLike", ["flat", "x"], "y", target)
        assert not waits
        assert [each.tolist() for each in workspace.FetchBlobs(["shape", "size", "any"])] == [[*X.shape], X.size, True]
        assert_array_equal(workspace.FetchBlob("y"), X)


def test_a_torch_tensor_goes_where_it_is_fed():
    workspace.FeedBlob("x", torch.tensor(X), GPUS[-1])
    run("Negative", "x", "y", GPUS[-1])
    workspace.FeedBlob("z", workspace.FetchTorch("y"), CPU)
    run("Negative", "z", "z", CPU)
    assert_array_equal(workspace.FetchBlob("z"), X)
    assert_array_equal(workspace.FetchBlob("y"), -X)


def test_records_of_a_queue_are_joined_on_a_gpu():
    workspace.FeedBlob("x", X, GPUS[0])
    run("CreateBlobsQueue", [], "queue", num_blobs=1, capacity=2)
    for _ in range(2):
        run("EnqueueBlobs", ["queue", "x"], "x")
    run("SafeDequeueBlobs", "queue", ["y", "has_ended"], num_records=2)
    run("Negative", "y", "y")
    assert_array_equal(workspace.FetchBlob("y"), -np.concatenate([X, X]))


def test_a_python_operator_gets_capsules_on_the_gpu():
    def double(inputs, outputs):
        outputs[0].feed((2 * torch.from_dlpack(inputs[0].data)).__dlpack__())

    net = core.Net("net")
    with core.DeviceScope(GPUS[0]):
        workspace.FeedBlob("x", X)
        net.Negative(net.Python(double)("x", "y"), "z")
    net.Proto().op[0].type = "PythonDLPack"
    workspace.RunNetOnce(net)
    assert_array_equal(workspace.FetchBlob("z"), -2 * X)


def test_a_fill_takes_its_shape_from_any_device():
    cpu = core.DeviceOption(0)
    for source, target in [(GPUS[0], cpu), (cpu, GPUS[0])]:
        workspace.FeedBlob("x", X, source)
        run("ConstantFill", "x", "x", target, value=2.0)
        run("Relu", "x", "y", target)
        assert_array_equal(workspace.FetchBlob("y"), np.full_like(X, 2))
