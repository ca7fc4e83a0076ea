import numpy as np
import pytest

from caffe2.python import brew, control_ops_grad, core, model_helper, workspace
from caffe2.python.net_builder import NetBuilder, ops


def run(net, loss, **values):
    gradients = net.AddGradientOperators([loss])
    for name, value in values.items():
        workspace.FeedBlob(name, np.array(value, np.float32 if isinstance(value, float) else None))
    workspace.RunNetOnce(net)
    slopes = {name: float(workspace.FetchBlob(gradients[name])) for name in values if name in gradients}
    return float(workspace.FetchBlob(loss)), slopes


@pytest.mark.parametrize(("flag", "wanted"), [(True, (32, {"x": 16, "w": 10})), (False, (20, {"x": 20, "w": 0}))])
def test_a_branch_that_is_not_taken_leaves_a_value_and_its_gradient(flag, wanted):
    model, branch = model_helper.ModelHelper(), model_helper.ModelHelper()
    model.net.Mul(["x", "x"], "y")
    branch.net.Mul(["x", "w"], "y")
    brew.cond(model, "flag", ["x", "w", "y"], branch)
    model.net.Scale("y", "z", scale=5.0)
    model.net.Sum(["z", *["x"] * flag], "loss")
    assert run(model.net, "loss", x=2.0, w=3.0, flag=flag) == wanted


@pytest.mark.parametrize("passes", [0, 1, 4])
def test_a_loop_with_branches_sums_the_gradients_of_its_passes(passes):
    with NetBuilder(_use_control_ops=True, initial_scope=["x", "w", "v", "passes"]) as builder:
        count = ops.Const(np.int64(0))
        ops.Copy("x", "y")
        with ops.WhileNet():
            with ops.Condition():
                ops.LT([ops.Add([count, ops.Const(np.int64(1))], count), "passes"])
            old = ops.Copy("y", "old")
            with ops.IfNet(ops.LT([count, ops.Const(np.int64(3))])):
                ops.Mul([old, "w"], "y")
            with ops.Else():
                ops.Add([old, ops.Mul(["v", "v"])], "y")
        ops.Sum(["y", "w"], "loss")
    products, sums = min(passes, 2), max(passes - 2, 0)
    loss, slopes = run(builder.get()[0], "loss", x=2.0, w=3.0, v=5.0, passes=passes + 1)
    assert loss == 2 * 3**products + 25 * sums + 3
    assert slopes == pytest.approx({"x": 3**products, "w": 2 * products * 3 ** (products - 1) + 1, "v": 10 * sums})
    assert not workspace.HasBlob("old")


def test_a_body_sees_only_the_blobs_that_it_is_given():
    model, body = model_helper.ModelHelper(), model_helper.ModelHelper()
    body.net.Add(["x", "hidden"], "x")
    with pytest.raises(AssertionError, match="hidden"):
        brew.loop(model, "flag", ["x"], body)


def test_onnx_while_carries_and_collects():
    body = core.Net("body")
    body.AddExternalInput("pass", "go", "x")
    body.AddExternalOutput(core.BlobReference("go"), body.Mul(["x", "factor"], "next"), core.BlobReference("x"))
    for name, value in {"trips": 3, "go": True, "x": np.float32([1, 2]), "factor": np.float32(2)}.items():
        workspace.FeedBlob(name, np.array(value))
    loop = core.CreateOperator("ONNXWhile", ["trips", "go", "x"], ["last", "all"], body=body.Proto(), has_trip_count=1)
    workspace.RunOperatorOnce(loop)
    assert workspace.FetchBlob("last").tolist() == [8, 16]
    assert workspace.FetchBlob("all").tolist() == [[1, 2], [2, 4], [4, 8]]
    assert workspace.FetchBlob("x").tolist() == [1, 2]


def test_gradients_from_python_serve_inside_a_branch_and_can_wrap_the_built_in_one(monkeypatch):
    def passing_on(op, g_output):
        return [], list(g_output)

    def counted(op, g_output):
        calls.append(op.type)
        return control_ops_grad.gen_if_gradient(op, g_output)

    calls, model, branch = [], model_helper.ModelHelper(), model_helper.ModelHelper()
    monkeypatch.setattr(core.GradientRegistry, "gradient_registry_", {"Floor": passing_on, "If": counted})
    model.net.Scale("x", "y", scale=2.0)
    branch.net.Floor("x", "y")
    brew.cond(model, "flag", ["x", "y"], branch)
    assert run(model.net, "y", x=2.5, flag=True) == (2, {"x": 1})
    assert calls == ["If"]
