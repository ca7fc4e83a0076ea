import runpy
from pathlib import Path

import numpy as np
import pytest

import demitasse
from caffe2.python import brew, core, data_parallel_model, model_helper, muji, workspace

pytestmark = pytest.mark.skipif(workspace.NumGpuDevices() < 2, reason="needs two GPUs")
VALUES = np.random.default_rng(0).normal(size=(2, 2, 3)).astype(np.float32)


def feed():
    for gpu, array in enumerate(VALUES):
        workspace.FeedBlob(f"x{gpu}", array, muji.OnGPU(gpu))
    return ["x0", "x1"]


def check(blobs, expected, gpus=(0, 1)):
    for gpu, blob, array in zip(gpus, blobs, expected, strict=True):
        # An operator refuses an input that lies on another device.
        workspace.RunOperatorOnce(core.CreateOperator("Negative", blob, f"y{gpu}", device_option=muji.OnGPU(gpu)))
        np.testing.assert_allclose(-workspace.FetchBlob(f"y{gpu}"), array, atol=1e-6)


def test_muji():
    net = core.Net("sum")
    sums = muji.Allreduce(net, feed())
    workspace.RunNetOnce(net)
    check(sums, [VALUES.sum(0)] * 2)


@pytest.mark.parametrize(
    ("kind", "arguments", "expected", "gpus"),
    [
        ("NCCLAllreduce", {}, [VALUES.sum(0)] * 2, (0, 1)),
        ("NCCLBroadcast", {"root": 1}, [VALUES[1]] * 2, (0, 1)),
        ("NCCLReduce", {"root": 1}, [VALUES.sum(0)], (1,)),
        ("NCCLAllGather", {}, [VALUES] * 2, (0, 1)),
        ("NCCLReduceScatter", {}, VALUES.sum(0), (0, 1)),
    ],
)
def test_nccl_forms(kind, arguments, expected, gpus):
    outputs = [f"x{gpu}" for gpu in gpus]
    workspace.RunOperatorOnce(core.CreateOperator(kind, feed(), outputs, device_option=muji.OnGPU(0), **arguments))
    check(outputs, expected, gpus)


def test_two_gpus_end_like_one_cpu():
    program = runpy.run_path(str(Path(__file__).parents[1] / "distributed" / "old_style.py"))
    expected = program["train"](program["build"]([0]), range(4))
    workspace.ResetWorkspace()
    found = program["train"](program["build"]([0, 1], cpu_device=False, use_nccl=True), range(4))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_each_gpu_counts_iterations_on_the_host():
    def forward(model, loss_scale):
        data = model.net.ConstantFill([], "data", shape=[1, 2], value=1.0)
        return [model.net.SumElements(brew.fc(model, data, "fc", 2, 2), "loss")]

    def update(model):
        model.net.LearningRate(brew.iter(model, "iteration"), "rate", base_lr=1.0, policy="exp", gamma=0.5)

    model = model_helper.ModelHelper("counting")
    data_parallel_model.Parallelize_GPU(model, id, forward, update, devices=[0, 1])
    data_parallel_model.RunInitNet(model)
    data_parallel_model.RunNet(model, 2)
    check(["gpu_0/rate", "gpu_1/rate"], [0.25] * 2)


def test_a_global_tensor_on_a_gpu():
    local = demitasse.tensor(VALUES[0], requires_grad=True)
    x = local.to_global(demitasse.env.all_device_placement("cuda"), demitasse.sbp.split(0))
    assert x.to_local().is_cuda
    (x * x).sum().backward()
    np.testing.assert_allclose(local.grad.numpy(), 2 * VALUES[0], atol=1e-6)
