"""Which blob a positional input goes to, when the init net fills the data's blob too."""

import numpy as np
import pytest
from nets import assert_close, op, random, write_model

import demitasse
from caffe2.python import workspace

X, W, TABLE, IDS = random(2, 3), random(2, 3, seed=1), random(5, 2), np.int32([4, 1])
ONE_ZERO = {name: op("ConstantFill", [], name, shape=[1]) for name in "xb"}

LOOKUP = [op("Gather", ["w", "x"], "y")]
WEIGHT_FIRST = [op("Abs", "w", "a"), op("Mul", ["a", "x"], "y")]
BIASED = [op("Add", ["x", "b"], "h"), op("Mul", ["h", "w"], "y")]
SCALED_LAYER = [op("Scale", "w", "v", scale=2.0), op("FC", ["x", "v", "b"], "y")]


@pytest.mark.parametrize(
    ("operators", "filled", "init", "declared", "x", "wanted"),
    [
        (LOOKUP, {"w": TABLE, "x": IDS * 0}, [], "xw", IDS, TABLE[IDS]),
        (LOOKUP, {"w": TABLE, "x": IDS * 0}, [], "", IDS, TABLE[IDS]),
        (LOOKUP, {"w": TABLE}, [ONE_ZERO["x"]], "wx", IDS, TABLE[IDS]),
        (WEIGHT_FIRST, {"w": W, "x": X * 0}, [], "xw", X, abs(W) * X),
        (BIASED, {"w": W, "x": X * 0}, [ONE_ZERO["b"]], "xbw", X, X * W),
        (BIASED, {"w": W, "x": -X, "b": W}, [], "xbw", X, (X + W) * W),
        (SCALED_LAYER, {"w": W, "b": random(2), "x": -X}, [], "wbx", X, 2 * X @ W.T + random(2)),
    ],
)
def test_the_data_goes_to_its_own_blob(tmp_path, operators, filled, init, declared, x, wanted):
    folder = write_model(tmp_path, operators, filled, init, external_input=declared, external_output="y")
    model = demitasse.load(folder)
    assert [port.name for port in model.inputs] == ["x"]
    assert_close(model(x), wanted)
    predictor = workspace.Predictor(*((folder / f"{net}_net.pb").read_bytes() for net in ("init", "predict")))
    assert_close(predictor.run([x])[0], wanted)


@pytest.mark.parametrize(
    ("operators", "declared"),
    [([op("Mul", ["x", "w"], "y")], "wx"), ([op("Abs", "w", "a"), op("Mul", ["x", "a"], "y")], "")],
)
def test_an_open_case_asks_for_names(tmp_path, operators, declared):
    model = demitasse.load(write_model(tmp_path, operators, {"w": abs(W), "x": -X}, external_input=declared))
    with pytest.raises(TypeError, match=r"\['w', 'x'\].*by name"):
        model(X)
    assert_close(model.run({"x": X})["y"], X * abs(W))
