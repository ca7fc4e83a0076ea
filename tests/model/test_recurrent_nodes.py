"""ONNX's LSTM, GRU and RNN, against ONNX Runtime."""

import numpy as np
import pytest
from graphs import assert_same, load, one_node, run, run_in_onnx_runtime

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
WEIGHTS = (1, 2, 3, 7)


def inputs_of(kind, direction="forward", steps=5, batch=4, depth=7, size=19):
    """All the inputs that this kind of layer has."""
    generator = np.random.default_rng(steps)
    directions, width = 1 + (direction == "bidirectional"), GATES[kind] * size
    shapes = [(steps, batch, depth), (directions, width, depth), (directions, width, size), (directions, 2 * width)]
    shapes += [(directions, batch, size)] * 2 + [(directions, 3 * size)]
    arrays = [generator.uniform(-0.5, 0.5, shape).astype("f") for shape in shapes]
    arrays.insert(4, np.resize(np.array([steps, 1, 0, steps - 1], "i"), batch))
    return arrays if kind == "LSTM" else arrays[:6]


def layer(kind, inputs, **attributes):
    weights = [position for position in WEIGHTS if position < len(inputs)]
    outputs = 3 if kind == "LSTM" else 2
    return one_node(kind, inputs, outputs, weights=weights, domain="", hidden_size=inputs[2].shape[2], **attributes)


def check(kind, inputs, folder, **attributes):
    source, feeds = layer(kind, inputs, **attributes)
    wanted = run_in_onnx_runtime(source, feeds)
    model = load(source, folder)
    assert_same(run(model, feeds), wanted)
    model.to_onnx(folder / "again.onnx", feeds)
    assert_same(run_in_onnx_runtime(folder / "again.onnx", feeds), wanted)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("kind", GATES)
def test_each_input_may_be_left_out(kind, direction, tmp_path):
    inputs = inputs_of(kind, direction)
    for missing in [(), range(3, 8), *([position] for position in range(3, len(inputs)))]:
        given = [None if position in missing else array for position, array in enumerate(inputs)]
        check(kind, given, tmp_path, direction=direction)


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("LSTM", {"clip": 0.3}),
        ("LSTM", {"input_forget": 1}),
        ("LSTM", {"activations": ["Sigmoid", "Relu", "Softsign", "Tanh", "Softplus", "Sigmoid"]}),
        ("GRU", {"clip": 0.3}),
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.3}),
        (
            "GRU",
            {
                "activations": ["HardSigmoid", "Elu", "Sigmoid", "ScaledTanh"],
                "activation_alpha": [0.3, 0.7, 1.5],
                "activation_beta": [0.4, 0.8],
            },
        ),
        ("RNN", {"clip": 0.3}),
        ("RNN", {"activations": ["LeakyRelu", "Affine"], "activation_alpha": [0.1, 0.5], "activation_beta": [0.2]}),
    ],
)
def test_attributes(kind, attributes, tmp_path):
    check(kind, inputs_of(kind, "bidirectional"), tmp_path, direction="bidirectional", **attributes)


@pytest.mark.parametrize("batch", [1, 37])
@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_real_sizes(kind, batch, tmp_path):
    inputs = inputs_of(kind, "bidirectional", steps=9, batch=batch, depth=80, size=130)
    inputs[2] /= 8
    check(kind, inputs, tmp_path, direction="bidirectional")


@pytest.mark.parametrize("kind", GATES)
def test_the_batch_may_come_first(kind, tmp_path):
    # ONNX Runtime lacks this layout, so it gets the other.
    inputs = inputs_of(kind, "bidirectional")
    y, *states = run_in_onnx_runtime(*layer(kind, inputs, direction="bidirectional"))
    swapped = [array.swapaxes(0, 1) if position in (0, 5, 6) else array for position, array in enumerate(inputs)]
    source, feeds = layer(kind, swapped, direction="bidirectional", layout=1)
    wanted = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    assert_same(run(load(source, tmp_path), feeds), wanted)


@pytest.mark.parametrize("kind", GATES)
def test_float64(kind, tmp_path):
    inputs = inputs_of(kind, "bidirectional")
    wide = [array.astype("d") if array.dtype == "f" else array for array in inputs]
    source, feeds = layer(kind, wide, direction="bidirectional")
    model = load(source, tmp_path)
    found = run(model, feeds)
    assert_same(found, [y.astype("d") for y in run_in_onnx_runtime(*layer(kind, inputs, direction="bidirectional"))])
    # A change that float32 would round away shows in the result.
    assert 0 < np.abs(run(model, feeds | {"x0": wide[0] + 1e-11})[0] - found[0]).max() < 1e-9


def test_what_does_not_fit_is_named(tmp_path):
    inputs = inputs_of("GRU")
    with pytest.raises(RuntimeError, match=r"W has the shape \[1, 57, 7\], but \[2, 57, 7\] is wanted"):
        load(layer("GRU", inputs, direction="bidirectional")[0], tmp_path)
    with pytest.raises(RuntimeError, match='no activation "Gelu"'):
        load(layer("GRU", inputs, activations=["Sigmoid", "Gelu"])[0], tmp_path)
    source, feeds = layer("GRU", inputs)
    with pytest.raises(RuntimeError, match=r'"x4" holds 6, which is outside the range 0\.\.6'):
        run(load(source, tmp_path), feeds | {"x4": np.full(4, 6, "i")})
