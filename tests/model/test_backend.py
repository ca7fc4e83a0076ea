"""The prepared models of `caffe2.python.onnx`, and Caffe2's operators in PyTorch and in ONNX."""

import io
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import torchvision
from nets import assert_close, op, random
from onnx import helper, numpy_helper

from caffe2.python import core, workspace
from caffe2.python.onnx import backend
from caffe2.python.onnx import helper as caffe2_helper
from caffe2.python.onnx.backend_rep import Caffe2Rep
from caffe2.python.onnx.workspace import Workspace
from caffe2.python.predictor import mobile_exporter

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")

X, W = random(2, 3), random(3, seed=1)


def model_of(nodes):
    ports = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", 3]) for name in "xy"]
    graph = helper.make_graph(nodes, "g", ports[:1], ports[1:], [numpy_helper.from_array(W, "w")])
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid("org.pytorch._caffe2", 1)]
    return helper.make_model(graph, opset_imports=opsets)


SCALED = model_of([helper.make_node("Mul", ["x", "w"], ["h"]), helper.make_node("Relu", ["h"], ["y"])])


def test_a_prepared_model_has_a_workspace_that_it_then_runs_in():
    prepared = backend.prepare(SCALED)
    assert list(prepared.init_net.external_output) == ["w"]
    assert_close(prepared.workspace.FetchBlob("w"), W)
    prepared.workspace.FeedBlob("w", -W)
    assert_close(prepared.run(X).y, np.maximum(X * -W, 0))
    assert_close(prepared.workspace.FetchBlob("h"), X * -W)
    assert not workspace.HasBlob("h")
    pair = mobile_exporter.Export(prepared.workspace, prepared.predict_net, prepared.predict_net.external_input)
    assert_close(workspace.Predictor(*pair).run([X])[0], np.maximum(X * -W, 0))


def test_the_helpers_run_store_and_time_the_nets(tmp_path):
    init, predict = backend.Caffe2Backend.onnx_graph_to_caffe2_net(SCALED)
    caffe2_helper.save_caffe2_net(predict, tmp_path / "net.pb", output_txt=True)
    assert caffe2_helper.load_caffe2_net(tmp_path / "net.pb") == predict
    assert "Relu" in (tmp_path / "net.pbtxt").read_text()
    scratch, outputs = caffe2_helper.c2_native_run_net(init, predict, [X])
    assert_close(outputs["y"], np.maximum(X * W, 0))
    assert_close(scratch.FetchBlob("h"), X * W)
    assert_close(Caffe2Rep(init, predict, Workspace(), ["x"]).run(X).y, outputs.y)
    assert_close(caffe2_helper.c2_native_run_op(op("Sub", ["a", "b"], "c"), [X, W])[1].c, X - W)
    assert caffe2_helper.benchmark_caffe2_model(init, predict, layer_details=False) > 0
    assert caffe2_helper.benchmark_pytorch_model(torch.nn.ReLU(), [torch.ones(2)]) > 0


class Head(torch.nn.Module):
    def forward(self, features, rois):
        features = torch.ops._caffe2.AliasWithName(features, "features")
        doubled = torch.ops._caffe2.ResizeNearest(features, order="NCHW", width_scale=2.0, height_scale=2.0)
        *levels, restore = torch.ops._caffe2.DistributeFpnProposals(rois, 8, 4, 5, 2, False)
        pooled = [torch.ops._caffe2.RoIAlign(doubled, level, "NCHW", 1.0, 3, 2, 2, True) for level in levels]
        return torch.ops._caffe2.BatchPermutation(torch.cat(pooled), restore).relu()


def test_operators_run_in_pytorch_and_survive_its_exporter():
    def wanted(features, rois):
        doubled = torch.nn.functional.interpolate(features, scale_factor=2)
        return torchvision.ops.roi_align(doubled, rois, (3, 2), 1.0, 2, True).relu()

    features = torch.from_numpy(random(1, 2, 10, 10))
    rois = torch.tensor([[0, 1, 1, 19, 19], [0, 2, 3, 4, 5], [0, 0, 0, 9, 9], [0, 5, 5, 10, 10.0]])
    assert_close(Head()(features, rois), wanted(features, rois))
    file = io.BytesIO()
    torch.onnx.export(Head(), (features, rois), file, dynamo=False)
    prepared = backend.prepare(onnx.load_from_string(file.getvalue()))
    assert_close(prepared.run([-features.numpy(), rois.flip(0).numpy()])[0], wanted(-features, rois.flip(0)))
    (alias,) = (operator for operator in prepared.predict_net.op if operator.type == "AliasWithName")
    assert alias.arg[0].s == b"features"


def test_a_list_of_floats_survives_the_exporter():
    class Decode(torch.nn.Module):
        def forward(self, rois, deltas, size):
            return torch.ops._caffe2.BBoxTransform(rois, deltas, size, (10.0, 5, 1, 1), 0, 0, 0, 0, 0, 1, 0)[0]

    inputs = torch.tensor([[0, 10, 10, 20, 30.0]]), torch.tensor([[1, 1, 0, 0.0]]), torch.tensor([[99, 99, 1.0]])
    torch.onnx.export(Decode(), inputs, file := io.BytesIO(), dynamo=False)
    (boxes,) = backend.prepare(onnx.load_from_string(file.getvalue())).run([tensor.numpy() for tensor in inputs])
    assert_close(boxes, np.float32([[11, 14, 21, 34]]))


@pytest.mark.parametrize("kind", ["Save", "Python", "UniformFill", "NoSuchOperator"])
def test_an_operator_with_effects_is_no_node(kind):
    assert core.IsOperator(kind) == (kind != "NoSuchOperator")
    with pytest.raises(RuntimeError, match=f"cannot be imported.*_caffe2.{kind}"):
        backend.prepare(model_of([helper.make_node(kind, ["x"], ["y"], domain="org.pytorch._caffe2")]))


def test_a_node_writes_no_file():
    with pytest.raises(RuntimeError, match=r"would write a file|cannot be imported"):
        backend.prepare(model_of([helper.make_node("Summarize", "x", "y", domain="org.pytorch._caffe2", to_file=1)]))


def test_a_type_that_differs_from_the_inputs_is_not_guessed():
    nodes = [
        helper.make_node("Bucketize", ["x"], ["h"], domain="org.pytorch._caffe2", boundaries=[0.0, 1.0]),
        helper.make_node("Cast", ["h"], ["y"], to=onnx.TensorProto.FLOAT),
    ]
    assert_close(backend.prepare(model_of(nodes)).run(X).y, np.searchsorted([0, 1], X).astype(np.float32))


def test_the_operators_appear_when_torch_is_imported_later():
    program = """
import importlib.util, sys
from caffe2.python import core
assert importlib.util.find_spec("torch") and "torch" not in sys.modules
import torch
print(torch.ops._caffe2.BatchPermutation(torch.tensor([[1.0], [2.0]]), torch.tensor([1, 0]).int()).tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[[2.0], [1.0]]\n"
