"""Consecutive operators on a GPU are one function, and nobody can tell."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sweep import GPU, only_pretended

from caffe2.python import core, workspace
from demitasse._cuda import capture, pretend

CPU = core.DeviceOption(0)
NAMES = list("abcdef")


def net_of(*operators, device=GPU):
    net = core.Net("net")
    net.Proto().op.extend(core.CreateOperator(*operator, device_option=device) for operator in operators)
    return net


def feed(device=GPU, **arrays):
    for name, array in arrays.items():
        workspace.FeedBlob(name, np.asarray(array), device)


def random_operator(rng):
    """One that keeps every blob at six elements, though not in one shape."""
    x, y, z = map(str, rng.choice(NAMES, 3))
    flat = [("FlattenToVec", x, "u"), ("FlattenToVec", y, "v")]
    return [
        [("Tanh", x, y)],
        [("Copy", x, y)],
        [("Alias", x, y)],
        [("Transpose", x, y)],
        [("Shape", x, "sizes"), ("Reshape", [y, "sizes"], [z, "old"])],
        [("Reshape", [x, "matrix"], [y, "old"])],
        [*flat, ("Sub", ["u", "v"], z)],
        [*flat, ("WeightedSum", ["u", "half", "v", "half"], z)],
        [("FlattenToVec", x, x), ("ScatterWeightedSum", [x, "one", "rows", "slices", "half"], x)],
        [("FlattenToVec", x, x), ("Gather", [x, "rows"], "slices")],
    ][rng.integers(10)]


@pytest.mark.parametrize("seed", range(60))
def test_random_nets_leave_every_blob_as_the_cpu_does(seed):
    def history(device):
        rng = np.random.default_rng(seed)
        workspace.ResetWorkspace()
        feed(device, **{name: rng.standard_normal(6).astype("f") for name in NAMES})
        feed(device, one=np.float32([1]), half=np.float32([0.5]), rows=[4, 1, 4], matrix=[2, 3])
        feed(device, slices=np.float32([1, 2, 3]))
        net = net_of(*(operator for _ in range(10) for operator in random_operator(rng)), device=device)
        workspace.CreateNet(net)
        for _ in range(4):
            workspace.RunNet(net)
            yield {name: workspace.FetchBlob(name) for name in workspace.Blobs()}
            feed(device, **{str(rng.choice(NAMES)): rng.standard_normal(6).astype("f")})

    for found, wanted in zip(list(history(GPU)), list(history(CPU)), strict=True):
        for name, values in wanted.items():
            assert_allclose(found[name], values, rtol=1e-4, atol=1e-5, err_msg=name, strict=True)


def test_a_region_follows_new_shapes_and_new_sizes(calls):
    net = net_of(("Relu", "x", "y"), ("Reshape", ["y", "shape"], ["z", "old"]), ("Softmax", "z", "z"))
    feed(x=np.zeros(6, "f"), shape=[2, 3])
    workspace.CreateNet(net)
    for count, shape in [(6, [2, 3]), (6, [3, 2]), (8, [2, 4]), (6, [2, 3])]:
        feed(x=np.zeros(count, "f"), shape=shape)
        workspace.RunNet(net)
        assert_allclose(workspace.FetchBlob("z"), np.full(shape, 1 / shape[1], "f"), strict=True)
    assert len(calls) == 4


def test_an_error_names_its_operator_and_leaves_the_blobs_before_it():
    feed(x=np.ones(3, "f"), wide=np.ones(3, "d"))
    net = net_of(("Negative", "x", "y"), ("DotProduct", ["y", "wide"], "z"), ("Negative", "x", "w"))
    with pytest.raises(RuntimeError, match=r'operator 1 \(DotProduct, writes "z"\)'):
        workspace.RunNetOnce(net)
    assert_array_equal(workspace.FetchBlob("y"), [-1, -1, -1])


def test_an_exception_of_pytorch_s_names_its_operator_and_is_no_fallback(monkeypatch):
    def refuse(x):
        raise NotImplementedError("no kernel")

    monkeypatch.setattr(torch.nn.functional, "silu", refuse)
    feed(x=np.ones(3, "f"))
    with pytest.raises(RuntimeError, match=r'operator 1 \(Swish, writes "z"\): PyTorch says: no kernel'):
        workspace.RunNetOnce(net_of(("Negative", "x", "y"), ("Swish", "y", "z"), ("Tanh", "z", "w")))


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (("Gather", ["table", "ids"], "y"), '"ids" holds the index 99'),
        (("SparseLengthsSum", ["table", "ids", "lengths"], "y"), '"ids" holds the index 99'),
        (("SparseLengthsSum", ["table", "zeros", "wrong"], "y"), '"wrong" adds up to 101, but there are 100 items'),
        (("SparseAdagrad", ["table", "h", "ids", "rows", "lr"], ["table", "h"]), '"ids" holds the index 99'),
        (("SoftmaxWithLoss", ["rows", "ids"], ["p", "loss"]), '"ids" holds the index 99'),
    ],
)
def test_indices_that_were_fed_are_checked_without_waiting(operator, message):
    feed(table=np.ones((5, 2), "f"), h=np.ones((5, 2), "f"), rows=np.ones((100, 2), "f"), lr=np.float32([1]))
    feed(ids=np.arange(100, dtype="i"), zeros=np.zeros(100, "i"), lengths=np.int32([100]), wrong=np.int32([1, 100]))
    with pretend.watch() as waits, pytest.raises(RuntimeError, match=message):
        workspace.RunNetOnce(net_of(operator))
    assert not waits


@pytest.fixture
def recordings(monkeypatch):
    """Turns CUDA graphs on, and gets an entry for each that is recorded."""
    monkeypatch.setenv("DEMITASSE_CUDA_GRAPHS", "1")
    seen, record = [], capture.Capture._capture
    monkeypatch.setattr(capture.Capture, "_capture", lambda self, inputs: seen.append(self) or record(self, inputs))
    return seen


def run_and_check_a_layer(rounds, change_weights_at=None):
    net = net_of(("FC", ["x", "w", "b"], "y"), ("Sigmoid", "y", "z"), ("Add", ["total", "z"], "total"))
    rng, weights, total = np.random.default_rng(0), np.eye(3, dtype="f"), np.zeros((2, 3), "f")
    feed(x=total, w=weights, b=np.zeros(3, "f"), total=total)
    workspace.CreateNet(net)
    kept = []
    for step in range(rounds):
        x = rng.standard_normal((2, 3)).astype("f")
        feed(x=x)
        if step == change_weights_at:
            weights = 2 * weights
            feed(w=weights)
        workspace.RunNet(net)
        workspace.RunOperatorOnce(core.CreateOperator("Copy", "y", f"y{step}", device_option=GPU))
        kept.append(x @ weights)
        total = total + 1 / (1 + np.exp(-kept[-1]))
    assert_allclose(workspace.FetchBlob("total"), total, rtol=1e-5)
    assert_allclose([workspace.FetchBlob(f"y{step}") for step in range(rounds)], kept, rtol=1e-5)


@pytest.mark.filterwarnings("error")
def test_a_captured_region_follows_new_inputs_and_new_weights(recordings):
    run_and_check_a_layer(10, change_weights_at=6)
    assert len(recordings) == 2


def test_a_replay_that_differs_is_given_up(recordings, monkeypatch):
    def record_wrongly(work, _):
        return [each + 1 for each in work()], lambda: None

    monkeypatch.setattr(capture, "_record", record_wrongly)
    monkeypatch.setattr(capture, "_record_pretended", record_wrongly)
    with pytest.warns(RuntimeWarning, match="without a CUDA graph: its replay gave other results"):
        run_and_check_a_layer(8)
    assert len(recordings) == 1


@only_pretended
def test_a_region_that_waits_is_not_captured(recordings):
    feed(x=np.ones((1, 1, 4, 4), "f"), boxes=np.float32([[0, 0, 0, 3, 3]]))
    net = net_of(("RoIAlign", ["x", "boxes"], "y"))
    workspace.CreateNet(net)
    with pytest.warns(RuntimeWarning, match="without a CUDA graph.*waits"):
        workspace.RunNet(net, 6)
    assert_allclose(workspace.FetchBlob("y"), [[[[1]]]], rtol=1e-6)


@only_pretended
def test_the_pretend_gpu_refuses_what_cuda_does():
    numbers, on_host = torch.ones(2, 2, dtype=torch.int64), torch.ones(2, 2)
    pretend.place([numbers])
    pretend.place([on_host], is_on_gpu=False)
    with pretend.Strict(), pretend.watch() as waits:
        with pytest.raises(RuntimeError, match="no kernel of matmul"):
            numbers.matmul(numbers + 1)
        with pytest.raises(RuntimeError, match="both the CPU and a GPU"):
            numbers.float() + on_host
        numbers * on_host.to(numbers.device, non_blocking=True) * torch.tensor(2)
        assert not waits
        numbers[numbers > 0].tolist()
    assert waits == ["__getitem__", "tolist"]
