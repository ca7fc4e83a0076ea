"""An argument that is accepted and has no effect gives a warning."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from caffe2.python import brew, gru_cell, model_helper, optimizer, rnn_cell
from caffe2.python.onnx import backend


@pytest.mark.parametrize(
    "cell",
    [gru_cell.GRUCell(2, 3, 0.0, False), rnn_cell.BasicRNNCell(2, 3, 0.0, False, activation="tanh")],
    ids=["GRUCell", "BasicRNNCell"],
)
def test_extra_inputs_of_a_cell_that_reads_none(cell):
    with pytest.warns(UserWarning, match="extra_inputs"):
        cell.apply_override(model_helper.ModelHelper("cell"), "x", None, ["h"], "t", [("context", 4)])


@pytest.mark.parametrize("name", ["adadelta", "adagrad", "storm", "wngrad"])
def test_parameters_of_an_optimizer(name):
    model = model_helper.ModelHelper("linear")
    model.AddGradientOperators([brew.fc(model, "x", "y", 2, 1)])
    with pytest.warns(UserWarning, match=f'build_{name} ignores the argument "parameters"'):
        getattr(optimizer, f"build_{name}")(model, 0.1, parameters=["y_w"])


def test_keywords_of_the_onnx_backend():
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [2]) for name in "xy")
    model = helper.make_model(helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "relu", [x], [y]))
    with pytest.warns(UserWarning) as caught:
        backend.prepare(model, no_check_UNSAFE=True, threads=1).run(np.float32([-1, 1]), output_names=["y"])
    assert [str(warning.message).split('"')[1] for warning in caught] == ["threads", "output_names"]
