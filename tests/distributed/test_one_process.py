import subprocess
import sys

import global_checks
import numpy as np
import old_style
import pytest

import demitasse
from caffe2.python import core, data_parallel_model, model_helper, optimizer, workspace
from demitasse import env, sbp


def weights(devices, **options):
    workspace.ResetWorkspace()
    return old_style.train(old_style.build(devices, **options), range(4))


@pytest.mark.parametrize("check", global_checks.ALONE)
def test_global_tensors(check):
    check()


def test_one_process_needs_no_torch():
    program = """
import sys
import demitasse, old_style
x = demitasse.ones(3, 2).to_global(demitasse.env.all_device_placement("cpu"), demitasse.sbp.split(1)).requires_grad_()
(x @ x.T).sum().backward()
assert x.grad.tolist() == [[6, 6]] * 3
old_style.train(old_style.build([0, 1]), range(2))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=old_style.__file__.removesuffix("old_style.py"), check=True)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: demitasse.placement("cpu", [1]), "from 0 to 0"),
        (lambda x: x.to_global(sbp=sbp.split(2)), r"more axes than the shape \[2, 3\]"),
        (lambda x: x + demitasse.ones(3), "meets a Tensor"),
        (lambda x: x + x.T, "do not broadcast"),
        (lambda x: x @ x, "no matrix product"),
        (lambda x: demitasse.ops.Softmax(x), "not elementwise"),
        (lambda x: x.requires_grad_().copy_(x), "no_grad"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        mistake(demitasse.ones(2, 3).to_global(env.all_device_placement("cpu"), sbp.broadcast))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shared_model": True},
        {"optimize_gradient_memory": True},
        {"dynamic_memory_management": True},
        {"norm": True, "combine_spatial_bn": True},
        {"norm": True, "combine_spatial_bn": True, "shared_model": True, "optimize_gradient_memory": True},
    ],
    ids=str,
)
def test_three_devices_end_like_one(options):
    expected = weights([0], norm=options.get("norm", False))
    np.testing.assert_allclose(weights([1, 2, 4], **options), expected, atol=1e-5)


def test_sparse_gradients_reach_every_device():
    def forward(model, loss_scale):
        table = model.param_init_net.ConstantFill([], "table", shape=[4, 2], value=0.0)
        model.AddParameter(table)
        return [model.net.SumElements(model.net.Gather([table, "rows"], "picked"), "loss")]

    workspace.ResetWorkspace()
    model = model_helper.ModelHelper("sparse")
    data_parallel_model.Parallelize_CPU(
        model, id, forward, optimizer_builder_fun=lambda model: optimizer.build_sgd(model, 1.0), devices=[0, 1]
    )
    workspace.FeedBlob("cpu_0/rows", np.array([0, 3], np.int32))
    workspace.FeedBlob("cpu_1/rows", np.array([3], np.int32))
    data_parallel_model.RunInitNet(model)
    data_parallel_model.RunNet(model, 2)
    for device in 0, 1:
        assert workspace.FetchBlob(f"cpu_{device}/table")[:, 0].tolist() == [-2, 0, 0, -4]


def test_the_predictor_net_has_plain_names():
    workspace.ResetWorkspace()
    model = old_style.build([0, 1])
    net, _ = data_parallel_model.ExtractPredictorNet(model, ["data"], ["tanh2"], core.DeviceOption(0))
    workspace.FeedBlob("data", workspace.FetchBlob("cpu_0/data"))
    workspace.RunNetOnce(net)
    data_parallel_model.RunNet(model, 1)
    np.testing.assert_array_equal(workspace.FetchBlob("tanh2"), workspace.FetchBlob("cpu_0/tanh2"))
