import numpy as np
import pytest

from caffe2.python import core, nomnigraph, transformations, workspace
from caffe2.python.nomnigraph_transformations import transpose_network


def result(net):
    workspace.FeedBlob("x", np.random.default_rng(1).normal(size=(2, 3, 6, 6)).astype(np.float32))
    workspace.RunNetOnce(net)
    return workspace.FetchBlob("x")


@pytest.fixture
def net():
    """Two blocks that share their weights, and overwrite their blobs."""
    random = np.random.default_rng(0)
    workspace.FeedBlob("w", random.normal(size=(3, 3, 3, 3)).astype(np.float32))
    for name in "scale", "shift", "mean", "variance":
        workspace.FeedBlob(name, random.uniform(0.5, 1, 3).astype(np.float32))
    net = core.Net("blocks")
    for _ in range(2):
        net.Conv(["x", "w"], "y", kernel=3, pad=1)
        net.SpatialBN(["y", "scale", "shift", "mean", "variance"], "y", is_test=1)
        net.Relu("y", "x")
    net.AddExternalOutput("x")
    return net


def test_fusing_keeps_the_result(net):
    wanted = result(net)
    transformations.fuseConvBN(net)
    transformations.Transformer().AddNNPACK(net)
    transformations.fuseNNPACKConvRelu(net)
    assert [operator.type for operator in net.Proto().op] == ["ConvRelu"] * 2
    np.testing.assert_allclose(result(net), wanted, atol=1e-3)


def test_transposing_keeps_the_result(net):
    module = nomnigraph.NNModule(net)
    transpose_network(module)
    np.testing.assert_allclose(result(module.convertToCaffe2Proto()), result(net), atol=1e-3)


def test_a_tensor_that_an_edit_keeps_alive_is_not_overwritten():
    net = core.Net("residual")
    net.Sqr("x", "x")
    net.AddExternalOutput(net.Add(["x", "other"], "x"))
    module = nomnigraph.NNModule(net)
    square, add = module.controlFlow
    module.replaceAllUsesWith(add.inputs[1], square.inputs[0])
    x = result(core.Net("nothing"))
    np.testing.assert_allclose(result(module.convertToCaffe2Proto()), x * x + x, atol=1e-6)


def test_a_cycle_is_an_error(net):
    module = nomnigraph.NNModule(net)
    module.createEdge(module.controlFlow[2].outputs[0], module.controlFlow[0])
    with pytest.raises(RuntimeError, match="form a cycle"):
        module.convertToCaffe2Proto()
