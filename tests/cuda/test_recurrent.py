"""Recurrent layers on a GPU, against the CPU and against PyTorch."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sweep import GPU

from caffe2.python import core, gru_cell, model_helper, rnn_cell, workspace
from demitasse import _native
from demitasse._cuda import pretend

RNG = np.random.default_rng(0)
X, STATES = RNG.standard_normal((5, 3, 2)).astype("f"), RNG.standard_normal((2, 2, 3, 4)).astype("f")
LAYERS = {
    "lstm": lambda model: rnn_cell.LSTM(model, "x", "n", ("h", "c"), 2, 4, "rnn", forget_bias=1.0),
    "stacked": lambda model: rnn_cell.LSTM(model, "x", "n", None, 2, [4, 3], "rnn", memory_optimization=True),
    "unrolled": lambda model: rnn_cell.LSTM(model, "x", "n", ("h", "c"), 2, 4, "rnn", static_rnn_unroll_size=5),
    "normalised": lambda model: rnn_cell.LayerNormLSTM(model, "x", "n", ("h", "c"), 2, 4, "rnn", drop_states=True),
    "gru": lambda model: gru_cell.GRU(model, "x", "n", ("h",), 2, 4, "rnn"),
}


def differentiated(build, device):
    workspace.ResetWorkspace()
    with core.DeviceScope(device):
        for name, values in {"x": X, "n": np.int32([5, 2, 0]), "h": STATES[0, :1], "c": STATES[1, :1]}.items():
            workspace.FeedBlob(name, values)
        model = model_helper.ModelHelper("net")
        results = build(model)[0]
        gradients = model.AddGradientOperators([model.net.Sqr(results, "loss")])
    model.param_init_net.Proto().device_option.random_seed = 1
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    workspace.RunNet(model.net)
    with pretend.watch() as waits:
        workspace.RunNet(model.net)
    assert not waits
    return [workspace.FetchBlob(blob) for blob in (results, gradients["x"], *map(gradients.get, model.params))]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_recurrent_net_and_its_gradient_give_what_the_cpu_does(layer):
    before = _native.fallback_count()
    pairs = zip(differentiated(LAYERS[layer], GPU), differentiated(LAYERS[layer], core.DeviceOption(0)), strict=True)
    for found, wanted in pairs:
        assert_allclose(found, wanted, rtol=1e-3, atol=1e-4)
    assert _native.fallback_count() == before


def test_cudnn_lstm_is_pytorch_s_lstm():
    with core.DeviceScope(GPU):
        for name, values in {"x": X, "h": STATES[0], "c": STATES[1]}.items():
            workspace.FeedBlob(name, values)
        model, inputs = model_helper.ModelHelper("net"), [core.BlobReference(name) for name in "xhc"]
        layer = rnn_cell.cudnn_LSTM(model, inputs[0], inputs[1:], 2, 4, "rnn", num_layers=2, return_params=True)
        *results, (extract, parts) = layer
        gradients = model.AddGradientOperators([model.net.Sqr(results[0], "loss")])
    for net in (model.param_init_net, extract, model.net):
        workspace.RunNetOnce(net)

    theirs = torch.nn.LSTM(2, 4, num_layers=2)
    for name, parameter in theirs.named_parameters():
        kind, side, layer = name[0], "input" if "_ih_" in name else "recurrent", int(name[-1])
        gates = [parts[side][f"{gate}_{kind}"][layer] for gate in ("input_gate", "forget_gate", "cell", "output_gate")]
        parameter.data = torch.tensor(np.concatenate(workspace.FetchBlobs(gates))).reshape(parameter.shape)
    x = torch.tensor(X, requires_grad=True)
    wanted, states = theirs(x, tuple(torch.tensor(STATES)))
    wanted.square().sum().backward()
    for blob, values in zip([*results, gradients["x"]], [wanted, *states, x.grad], strict=True):
        assert_allclose(workspace.FetchBlob(blob), values.detach(), atol=1e-5)
    first = theirs.weight_ih_l0.grad.flatten()
    assert_allclose(workspace.FetchBlob(gradients[model.params[0]])[: len(first)], first, atol=1e-5)


def test_cudnn_lstm_on_the_cpu_says_what_to_use():
    for name, values in {"x": X, "h": STATES[0, :1], "c": STATES[1, :1]}.items():
        workspace.FeedBlob(name, values)
    model, inputs = model_helper.ModelHelper("net"), [core.BlobReference(name) for name in "xhc"]
    rnn_cell.cudnn_LSTM(model, inputs[0], inputs[1:], 2, 4, "rnn")
    workspace.RunNetOnce(model.param_init_net)
    with pytest.raises(RuntimeError, match=r"(?s)only on a GPU.*rnn_cell\.LSTM"):
        workspace.RunNetOnce(model.net)


@pytest.mark.filterwarnings("ignore:RecurrentNetwork has no lowering")
@pytest.mark.parametrize(("layer", "is_fused"), [("lstm", True), ("gru", True), ("normalised", False)])
def test_a_model_s_plain_layer_is_part_of_its_one_call(layer, is_fused, calls):
    model = model_helper.ModelHelper("net")
    model.net.AddExternalInputs("x", "n", "h", "c")
    results = LAYERS[layer](model)
    model.net.AddExternalOutputs(results[0], results[1], results[-1])
    feeds = {"x": X, "n": np.int32([5, 2, 0]), "h": STATES[0, :1], "c": STATES[1, :1]}
    workspace.RunNetOnce(model.param_init_net)
    on_cpu, on_gpu = (workspace.Predictor(core.Net("init"), model.net, device) for device in ("cpu", "cuda"))
    before = _native.fallback_count()
    for found, wanted in zip(on_gpu.run(feeds), on_cpu.run(feeds), strict=True):
        assert_allclose(found, wanted, atol=1e-5)
    assert (len(calls) == 1 and _native.fallback_count() == before) == is_fused
