"""Operators that need a workspace, in a model: they give what a workspace gives, and leave the rest compiled."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from nets import WEIGHTS, assert_close, classifier, classify_in_torch, op, random, write_model
from test_command import command

import demitasse
from caffe2.proto import caffe2_pb2
from caffe2.python import core, workspace

DATA = random(2, 3, 13, 11)


def net(*operators):
    return caffe2_pb2.NetDef(op=operators)


def loop(times, *body):
    """Runs the body some times. As in hand-written nets, the While lists none of the blobs that the body uses."""
    one = op("ConstantFill", [], "one", shape=[1], value=1.0)
    check = net(op("Sub", ["left", "one"], "left"), op("GE", ["left", "one"], "goes_on"))
    start = [op("ConstantFill", [], "left", shape=[1], value=times + 1.0), op("GE", ["left", "one"], "goes_on")]
    return [one, *start, op("While", "goes_on", [], loop_net=net(*body), cond_net=check)]


def assert_like_workspace(folder, operators, weights, outputs, inputs):
    model = demitasse.load(write_model(folder, operators, weights), outputs=outputs, trusted=True)
    blobs = workspace.C.Workspace()
    for name, value in weights.items():
        blobs.create_blob(name).feed(value)
    for x in inputs:
        blobs.create_blob("x").feed(x)
        blobs.run(net(*operators))
        found = model.run({"x": x})
        for name in outputs:
            np.testing.assert_allclose(found[name], blobs.fetch_blob(name), rtol=1e-5, err_msg=f"{name} of {operators}")


def test_random_nets_with_aliases_branches_and_loops_agree_with_a_workspace(tmp_path):
    for seed in range(300):
        rng = np.random.default_rng(seed)
        names = ["x", "w"]

        def step(depth, rng=rng, names=names):
            a, b = rng.choice(names, 2).tolist()
            is_new = depth == 0 and rng.random() < 0.6
            y = f"v{len(names)}" if is_new else str(rng.choice(names))
            kind = rng.choice(["Add", "Scale", "Tanh", "Copy", "Alias", "If", "While"][: 7 if depth == 0 else 5])
            if kind == "While":
                return loop(int(rng.integers(3)), *step(1), *step(1))
            if kind == "If":
                total = [op("SumElements", a, "total"), op("ConstantFill", [], "zero", shape=[])]
                sides = {"then_net": net(*step(1), *step(1)), "else_net": net(*step(1))}
                return [*total, op("GT", ["total", "zero"], "holds"), op("If", "holds", [], **sides)]
            names.extend([y] if is_new else [])
            return [op(str(kind), [a, b] if kind == "Add" else a, y, **({"scale": -0.5} if kind == "Scale" else {}))]

        operators = [op("Add", ["x", "w"], "v")]
        names.append("v")
        operators += [operator for _ in range(6) for operator in step(0)]
        outputs = sorted({"v", *rng.choice(names, 2).tolist()})
        inputs = [random(3, seed=3 * seed + run) for run in range(3)]
        assert_like_workspace(tmp_path, operators, {"w": random(3)}, outputs, inputs)


def test_coalesced_weights_are_updated_through_their_buffer(tmp_path):
    operators = [
        op("UnsafeCoalesce", ["a", "b"], ["a", "b", "both"]),
        op("Scale", "both", "both", scale=2.0),
        op("Sum", ["x", "a", "b"], "y"),
    ]
    assert_like_workspace(tmp_path, operators, {"a": random(3), "b": random(3, seed=1)}, ["y"], [random(3)] * 3)


def test_a_function_that_gets_the_workspace_sees_every_blob(tmp_path):
    def add_unlisted(inputs, outputs, blobs):
        outputs[0].feed(inputs[0].data + blobs.blobs["hidden"].fetch() + blobs.blobs["unread"].fetch())

    call = core.CreatePythonOperator(add_unlisted, "x", "y", pass_workspace=True)
    assert_like_workspace(tmp_path, [op("Relu", "x", "hidden"), call], {"unread": random(3)}, ["y"], [random(3)])


def test_a_function_may_write_to_its_input(tmp_path):
    def double_in_place(inputs, _):
        inputs[0].data[...] *= 2

    operators = [op("Relu", "x", "h"), core.CreatePythonOperator(double_in_place, "h", []), op("Tanh", "h", "y")]
    assert_like_workspace(tmp_path, operators, {}, ["y"], [random(3), random(3, seed=1)])


def test_threads_run_a_model_with_an_alias_and_a_function_side_by_side(tmp_path):
    both_inside = threading.Barrier(2)

    def meet(inputs, outputs):
        both_inside.wait(timeout=60)
        outputs[0].feed(inputs[0].data)

    operators = [*classifier(), core.CreatePythonOperator(meet, "scores", "met"), op("Alias", "met", "y")]
    model = demitasse.load(write_model(tmp_path, operators, WEIGHTS), trusted=True)
    with ThreadPoolExecutor(2) as pool:
        for data, scores in zip([DATA, -DATA], pool.map(model, [DATA, -DATA]), strict=True):
            assert_close(scores, classify_in_torch(data))


def plan(folder, *flags):
    regions = command("inspect", folder, "--plan", "--shape", "2x3x13x11", "--json", *flags)["plan"]
    return [(region["backend"], [step["operators"] for step in region["steps"]]) for region in regions]


def test_an_alias_and_a_loop_leave_the_rest_of_the_plan_as_it_is(folder, tmp_path):
    compiled = ("cpu", ["Conv+Relu", "MaxPool", "AveragePool", "FC"])
    assert plan(folder) == [compiled]
    assert plan(write_model(tmp_path / "alias", [*classifier(), op("Alias", "scores", "y")], WEIGHTS)) == [compiled]
    looping = write_model(tmp_path / "loop", [*classifier(), *loop(2, op("Tanh", "scores", "scores"))], WEIGHTS)
    assert plan(looping, "--blob", "scores") == [compiled, ("workspace", ["While"])]
    assert "region 2: workspace" in command("inspect", looping, "--plan", "--blob", "scores")


def test_conv_relu_is_one_fast_step_and_converts(tmp_path):
    operators = [op("ConvRelu", ["data", "conv_w", "conv_b"], "conv", kernel=3, stride=2), *classifier()[2:]]
    folder = write_model(tmp_path / "model", operators, WEIGHTS)
    assert plan(folder)[0][1][0] == "Conv+Relu"
    model = demitasse.load(folder)
    assert_close(model(DATA), classify_in_torch(DATA))
    model.to_onnx(tmp_path / "model.onnx", {"data": DATA})
    assert_close(demitasse.load(tmp_path / "model.onnx")(DATA), classify_in_torch(DATA))


def test_a_write_that_shows_through_an_alias_is_not_converted(tmp_path):
    operators = [op("Tanh", "x", "a"), op("Alias", "a", "b"), op("Relu", "b", "b"), op("Add", ["a", "b"], "y")]
    model, x = demitasse.load(write_model(tmp_path, operators)), random(5)
    assert_close(model(x), 2 * np.tanh(x).clip(0))
    with pytest.raises(RuntimeError, match="shares its memory"):
        model.to_onnx(tmp_path / "model.onnx", {"x": x})
