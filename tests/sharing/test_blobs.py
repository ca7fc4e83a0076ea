"""Blobs that are one object with a torch tensor."""

import threading
import weakref

import numpy as np
import pytest
import torch

from caffe2.python import core, workspace


def run(kind, inputs, outputs, **arguments):
    workspace.RunOperatorOnce(core.CreateOperator(kind, inputs, outputs, **arguments))


def test_net_sees_each_resize():
    workspace.FeedBlob("x", np.ones(2, np.float32))
    net = core.Net("total")
    net.SumElements("x", "total")
    workspace.CreateNet(net)
    tensor = workspace.FetchTorch("x")
    for size in 1000, 3, 100_000:
        tensor.resize_(size).fill_(2)
        workspace.RunNet(net)
        assert workspace.FetchBlob("total") == 2 * size
    assert workspace.C.Workspace.current.blobs["x"].to_torch() is tensor


def test_tensor_follows_shape_size_and_type():
    tensor = torch.arange(6.0)
    earlier = tensor[:2]
    workspace.FeedBlob("x", tensor)
    run("Reshape", "x", ["x", "old"], shape=[3, 2])
    assert tensor.shape == (3, 2) and tensor.data_ptr() == earlier.data_ptr()
    run("ConstantFill", [], "x", shape=[5], value=7, dtype=core.DataType.INT64)
    assert (tensor.dtype, tensor.tolist(), earlier.tolist()) == (torch.int64, [7] * 5, [0, 1])
    workspace.FeedBlob("x", np.float32([1, 2]))
    assert tensor.tolist() == [1, 2] and tensor.resize_(1000).shape == (1000,)
    workspace.FeedBlob("x", b"text")
    assert workspace.FetchBlob("x") == b"text" and tensor.shape == (1000,)


def test_strided_tensor_is_written_where_it_lies():
    whole = torch.ones(2, 3)
    workspace.FeedBlob("column", whole[:, 1])
    run("Scale", "column", "column", scale=3.0)
    assert whole.tolist() == [[1, 3, 1]] * 2


def test_one_tensor_in_two_blobs():
    tensor = torch.ones(2)
    workspace.FeedBlob("a", tensor)
    workspace.FeedBlob("b", tensor)
    run("Add", ["a", "b"], "a")
    assert workspace.FetchBlob("b").tolist() == [2, 2] and tensor.resize_(1000).shape == (1000,)


def test_inference_tensor_is_written_and_resized():
    with torch.inference_mode():
        tensor = torch.ones(2)
    workspace.FeedBlob("x", tensor)
    run("Concat", ["x", "x"], ["x", "sizes"], axis=0)
    run("Negative", "x", "x")
    assert tensor.tolist() == [-1] * 4 and tensor.is_inference()


def test_write_invalidates_torchs_gradients_and_a_read_does_not():
    weight = torch.nn.Parameter(torch.ones(2))
    workspace.FeedBlob("w", weight)
    loss = (weight * weight).sum()
    run("Negative", "w", "other")
    loss.backward(retain_graph=True)
    run("Negative", "w", "w")
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_coalesced_blobs_stay_aliases():
    for name in "ab":
        workspace.FeedBlob(name, np.zeros(2, np.float32))
    run("UnsafeCoalesce", ["a", "b"], ["a", "b", "both"])
    workspace.FetchTorch("b")[0] = 5
    run("Negative", "b", "b")
    assert workspace.FetchBlob("both").tolist() == [0, 0, -5, 0]


def test_alias_pins_the_memory():
    tensor = torch.ones(2)
    workspace.FeedBlob("x", tensor)
    run("Alias", "x", "y")
    tensor[0] = 4
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(1 << 20)
    assert workspace.FetchBlob("y").tolist() == [4, 1]


def test_resize_from_another_thread_during_a_run():
    tensor, refusals = torch.ones(1000), []

    def resize():
        with pytest.raises(RuntimeError, match="not resizable") as refusal:
            tensor.resize_(1 << 22)
        refusals.append(refusal.value.args)

    def meanwhile(inputs, outputs):
        thread = threading.Thread(target=resize)
        thread.start()
        thread.join()

    workspace.FeedBlob("x", tensor)
    net = core.Net("interrupted")
    net.Negative("x", "x")
    net.Python(meanwhile)([], ["nothing"])
    net.SumElements("x", "total")
    workspace.RunNetOnce(net)
    assert len(refusals) == 1 and workspace.FetchBlob("total") == -1000
    assert tensor.shape == (1000,) and tensor.resize_(1 << 22)[0] == -1


def test_feeding_while_another_thread_runs():
    workspace.FeedBlob("x", np.ones(8, np.float32))
    net = core.Net("reader")
    net.SumElements("x", "total")
    workspace.CreateNet(net)
    outcomes = []
    reader = threading.Thread(target=lambda: outcomes.extend(workspace.RunNet(net, 20) for _ in range(100)))
    reader.start()
    while reader.is_alive():
        workspace.FeedBlob("x", torch.ones(8))
    assert outcomes == [True] * 100 and workspace.FetchBlob("total") == 8


def test_reset_lets_go():
    workspace.FeedBlob("x", torch.ones(2))
    run("Negative", "x", "y")
    alive = [weakref.ref(workspace.FetchTorch(name)) for name in "xy"]
    assert all(reference() is not None for reference in alive)
    workspace.ResetWorkspace()
    assert all(reference() is None for reference in alive)
