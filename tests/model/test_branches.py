"""Branches and sizes that depend on the data, in a workspace, in a model and in ONNX."""

import numpy as np
import onnxruntime
import pytest
from nets import assert_close, op, random, write_model

import demitasse
from caffe2.proto import caffe2_pb2
from caffe2.python import workspace


def branch(condition, then, otherwise=None):
    nets = {"then_net": then} | ({} if otherwise is None else {"else_net": otherwise})
    return op("If", condition, [], **{name: caffe2_pb2.NetDef(op=operators) for name, operators in nets.items()})


def by_every_route(folder, operators, weights, example):
    model = demitasse.load(write_model(folder, operators, weights))
    model.to_onnx(folder / "model.onnx", example)
    session, (output,) = onnxruntime.InferenceSession(folder / "model.onnx"), model.outputs

    def in_workspace(inputs):
        blobs = workspace.C.Workspace()
        for name, value in (weights | inputs).items():
            blobs.create_blob(name).feed(value)
        blobs.run(caffe2_pb2.NetDef(op=operators))
        return blobs.fetch_blob(output.name)

    return in_workspace, lambda inputs: model.run(inputs)[output.name], lambda inputs: session.run(None, inputs)[0]


def test_nested_branches_merge_what_they_write(tmp_path):
    inner = branch("b", [op("Scale", "y", "y", scale=3.0)])
    then = [op("Add", ["y", "w"], "step"), op("Negative", "step", "y"), inner]
    operators = [op("Relu", "x", "y"), branch("a", then, [op("Sqr", "x", "y")]), op("Add", ["y", "x"], "z")]
    x, w = random(2, 3), random(3)
    inputs = [{"x": x, "a": np.array(a), "b": np.array([b])} for a in (True, False) for b in (True, False)]
    for run in by_every_route(tmp_path, operators, {"w": w}, inputs[0]):
        for given in inputs:
            y = -(x.clip(0) + w) * (3 if given["b"] else 1) if given["a"] else x * x
            assert_close(run(given), y + x)


def test_a_head_runs_on_any_number_of_boxes_or_none(tmp_path):
    head = [op("RoIAlign", ["map", "kept"], "pooled"), op("Conv", ["pooled", "w"], "result", kernel=1)]
    operators = [
        op("BoxWithNMSLimit", ["scores", "boxes"], ["best", "kept", "classes"], cls_agnostic_bbox_reg=True),
        op("ConstantFill", [], "result", shape=[1], value=-1.0),
        op("IsEmpty", "kept", "none"),
        branch("none", [], head),
        op("SumElements", "result", "total"),
        op("SumElements", "best", "a"),
        op("SumElements", "classes", "b"),
        op("Sum", ["total", "a", "b"], "all"),
    ]
    boxes, weights = np.float32([[0, 0, 2, 2], [4, 4, 6, 6], [0, 4, 2, 6]]), {"w": random(4, 2, 1, 1)}
    inputs = {"map": np.ones((1, 2, 8, 8), "f"), "boxes": boxes, "scores": np.zeros((3, 2), "f")}
    for run in by_every_route(tmp_path, operators, weights, inputs):
        for count in (2, 0, 3, 2):
            inputs["scores"][:, 1] = 0.5 * (np.arange(3) < count)
            assert np.asarray(run(inputs)) == pytest.approx(count * (weights["w"].sum() + 1.5) if count else -1)


def test_a_condition_must_be_one_bool(tmp_path):
    model = demitasse.load(write_model(tmp_path, [branch("c", [op("Relu", "x", "y")], [op("Abs", "x", "y")])]))
    with pytest.raises(RuntimeError, match=r"float32 \[2\], but one bool is wanted"):
        model.run({"c": random(2), "x": random(2)})
