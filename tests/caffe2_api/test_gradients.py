import random

import numpy as np
import pytest

from caffe2.python import core, workspace
from caffe2.python.gradient_checker import GradientChecker, NetGradientChecker

# For each operator: its number of inputs, and its value and slopes in plain Python.
RULES = {
    "Negative": (1, lambda x: (-x, [-1])),
    "Alias": (1, lambda x: (x, [1])),
    "Tanh": (1, lambda x: (np.tanh(x), [1 - np.tanh(x) ** 2])),
    "Sub": (2, lambda x, y: (x - y, [1, -1])),
    "Mul": (2, lambda x, y: (x * y, [y, x])),
    "Sum": (3, lambda x, y, z: (x + y + z, [1, 1, 1])),
}


@pytest.mark.parametrize("seed", range(60))
def test_random_nets_with_fan_out_and_updates_agree_with_forward_mode(seed):
    choose, net = random.Random(seed), core.Net("random")
    duals = {name: (choose.uniform(-1, 1), slopes) for name, slopes in zip("ab", np.eye(2), strict=True)}
    for name, (value, _) in duals.items():
        workspace.FeedBlob(name, np.float32([value]))
    kept = {"a", "b"}  # what a gradient will read, and so must not be overwritten
    for step in range(10):
        kind = choose.choice(list(RULES))
        inputs = choose.choices(list(duals), k=RULES[kind][0])
        kept |= set(inputs) if kind in ("Mul", "Sub", "Alias") else set()
        output = inputs[0] if inputs[0] not in kept and choose.random() < 0.7 else f"v{step}"
        kept |= {output} if kind in ("Tanh", "Alias") else set()
        value, slopes = RULES[kind][1](*(duals[name][0] for name in inputs))
        duals[output] = value, sum(slope * duals[name][1] for slope, name in zip(slopes, inputs, strict=True))
        getattr(net, kind)(inputs, output)
    gradients = net.AddGradientOperators(list(duals))
    workspace.RunNetOnce(net)
    found = [workspace.FetchBlob(gradients[name]).item() for name in "ab"]
    np.testing.assert_allclose(found, sum(slopes for _, slopes in duals.values()), rtol=1e-4, atol=1e-4)


def test_a_given_gradient_is_added_to_and_never_written():
    net = core.Net("seeded")
    net.Scale("x", "y", scale=2.0).Scale([], "z", scale=3.0)
    gradients = net.AddGradientOperators({"y": "y_grad", "z": "z_grad"})
    for name, value in {"x": 1, "y_grad": 10, "z_grad": 100}.items():
        workspace.FeedBlob(name, np.float32([value]))
    workspace.CreateNet(net)
    workspace.RunNet(net, 2)
    assert workspace.FetchBlob(gradients["x"]) == 2 * (10 + 3 * 100)


@pytest.mark.parametrize("also_dense", [False, True])
def test_sparse_gradients_add_up(also_dense):
    net = core.Net("sparse")
    losses = [net.Gather(["table", net.Const(rows)]).Sqr() for rows in ([0, 2, 2], [2])]
    losses += [net.Negative("table")] * also_dense
    assert isinstance(net.Clone("probe").AddGradientOperators(losses)["table"], core.GradientSlice) != also_dense
    NetGradientChecker.Check(net, losses, {"table": np.float32([[1, 2], [3, 4], [5, 6]])}, "table", 0.01, 0.01)


def test_the_check_of_a_net_returns_its_mean_and_largest_error():
    net = core.Net("sine")
    x = np.float32([1, 2, 3])
    errors = abs(np.cos(x) - (np.sin(x + 0.2) - np.sin(x - 0.2)) / 0.4)
    found = NetGradientChecker.Check(net, [net.Sin("x")], {"x": x}, "x", step_size=0.2)
    assert found == pytest.approx((errors.mean(), errors.max()), rel=1e-3)


def test_an_overwritten_blob_names_both_operators():
    net = core.Net("overwriting")
    net.Tanh("x", "y").Negative([], "y")
    with pytest.raises(RuntimeError, match=r'operator 0 \(Tanh.*"y", which operator 1 \(Negative\) overwrites'):
        net.AddGradientOperators(["y"])


@pytest.mark.parametrize(("kind", "inputs"), [("Sin", ["x"]), ("FC", ["x", "w", "b"])])
def test_an_operator_cannot_overwrite_the_input_that_its_gradient_needs(kind, inputs):
    with pytest.raises(RuntimeError, match='needs the input "x", which it overwrites'):
        core.GradientRegistry.GetBackwardPass([core.CreateOperator(kind, inputs, "x")], ["x"])


def test_stop_gradient_cuts_a_branch_and_must_be_used():
    net = core.Net("stopped")
    net.Mul([net.StopGradient("x", "frozen"), "w"], "y")
    assert {"w", "x"} & set(net.AddGradientOperators(["y"])) == {"w"}
    net.StopGradient("x", "unused")
    with pytest.raises(ValueError, match="nothing reads its output"):
        net.AddGradientOperators(["y"])


def test_gradients_can_be_registered_from_python(monkeypatch):
    monkeypatch.setattr(core.GradientRegistry, "gradient_registry_", {})

    @core.GradientRegistry.RegisterGradient("Triple")
    def gradient(operator, output_gradients):
        name = operator.input[0] + "_grad"
        return core.CreateOperator("Scale", output_gradients, name, scale=3.0), [name]

    forward = [core.CreateOperator("Triple", "x", output) for output in "yz"]
    backward, gradients = core.GradientRegistry.GetBackwardPass(forward, {"y": "one", "z": "one"})
    workspace.FeedBlob("one", np.float32([1]))
    workspace.RunOperatorsOnce(backward)
    assert workspace.FetchBlob(gradients["x"]) == 6


@pytest.mark.parametrize(("slope", "is_right"), [(2, True), (3, False)])
def test_the_checker_tells_a_python_operators_right_gradient_from_a_wrong_one(slope, is_right):
    def square(inputs, outputs):
        outputs[0].reshape(inputs[0].shape)
        outputs[0].data[...] = inputs[0].data ** 2

    def square_gradient(inputs, outputs):
        x, _, y_gradient = inputs
        outputs[0].feed(slope * x.data * y_gradient.data)

    operator = core.CreatePythonOperator(square, ["x"], ["y"], square_gradient)
    assert GradientChecker(0.01, 0.01).CheckSimple(operator, [np.float32([1, -2])], 0, [0])[0] == is_right


def test_a_python_operators_exception_comes_through_as_it_is():
    with pytest.raises(ZeroDivisionError):
        workspace.RunOperatorOnce(core.CreatePythonOperator(lambda inputs, outputs: 1 / 0, [], []))
