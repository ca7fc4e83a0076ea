"""Quantised operators against NumPy, in a workspace, in a model and in ONNX."""

import numpy as np
import onnx
import onnxruntime
import pytest
from nets import fill, op, random, write_model
from numpy.lib.stride_tricks import sliding_window_view

import demitasse
from caffe2.python import workspace

INPUT = {"Y_scale": 0.02, "Y_zero_point": 120}
OUTPUT = {"Y_scale": 0.05, "Y_zero_point": 90}
WEIGHTS = {"Y_scale": 0.002, "Y_zero_point": 140}
NHWC = {"order": "NHWC"}
X = random(2, 4, 5, 6)
BIAS = np.arange(-3, 3) * 5000


def rounded(values, Y_scale, Y_zero_point):
    return (np.clip(np.rint(values / Y_scale) + Y_zero_point, 0, 255) - Y_zero_point) * Y_scale


def windows(x):
    return sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))


def softmax(x):
    return np.exp(x) / np.exp(x).sum((1, 2, 3), keepdims=True)


def check(folder, kind, inputs, arguments, wanted, fills=()):
    """Runs the operator between a quantisation and a dequantisation, in all three ways."""
    net = [op("Int8Quantize", "x", "q", **INPUT), op(kind, inputs, "r", **arguments), op("Int8Dequantize", "r", "y")]
    workspace.FeedBlob("x", X)
    workspace.RunOperatorsOnce([*fills, *net])
    found, step = workspace.FetchBlob("y"), arguments["Y_scale"]
    wanted = rounded(wanted, step, arguments["Y_zero_point"])
    np.testing.assert_allclose(found, wanted, atol=1.01 * step)
    assert np.abs(found - wanted).mean() < 0.1 * step

    model = demitasse.load(write_model(folder, net, init=fills))
    np.testing.assert_array_equal(np.asarray(model(X)), found)
    model.to_onnx(folder / "model.onnx", {"x": X})
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    (exported,) = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"x": X})
    np.testing.assert_allclose(exported, found, atol=1.01 * step)


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "rule"),
    [
        ("Add", 2, OUTPUT, lambda x: x + x),
        ("SumRelu", 2, OUTPUT, lambda x: np.maximum(x + x, 0)),
        ("Sum", 3, OUTPUT, lambda x: 3 * x),
        ("Mul", 2, OUTPUT, lambda x: x * x),
        ("Tanh", 1, {"Y_scale": 1 / 127, "Y_zero_point": 128}, np.tanh),
        ("BatchMatMul", 2, {**OUTPUT, "trans_b": 1}, lambda x: x @ x.swapaxes(2, 3)),
        ("Relu", 1, INPUT, lambda x: np.maximum(x, 0)),
        ("LeakyRelu", 1, {**OUTPUT, "alpha": 0.3}, lambda x: np.maximum(x, 0.3 * x)),
        ("Sigmoid", 1, {"Y_scale": 1 / 256, "Y_zero_point": 0}, lambda x: 1 / (1 + np.exp(-x))),
        ("Softmax", 1, {"Y_scale": 1 / 256, "Y_zero_point": 0}, softmax),
        ("MaxPoolRelu", 1, {**INPUT, **NHWC, "kernel": 3, "pad": 1}, lambda x: windows(x).max((4, 5)).clip(0)),
        ("AveragePool", 1, {**OUTPUT, **NHWC, "kernel": 3, "pad": 1}, lambda x: windows(x).mean((4, 5))),
        ("Concat", 2, {**INPUT, **NHWC}, lambda x: np.concatenate([x, x], 3)),
        ("ChannelShuffle", 1, {**INPUT, **NHWC, "group": 2}, lambda x: x[..., [0, 3, 1, 4, 2, 5]]),
        ("Flatten", 1, INPUT, lambda x: x.reshape(2, -1)),
        ("Reshape", 1, {**INPUT, "shape": [-1, 3]}, lambda x: x.reshape(-1, 3)),
        ("Slice", 1, {**INPUT, "starts": [0, 1], "ends": [-1, 3]}, lambda x: x[:, 1:3]),
        ("Transpose", 1, {**INPUT, "axes": [0, 3, 1, 2]}, lambda x: x.transpose(0, 3, 1, 2)),
        ("ResizeNearest", 1, {**INPUT, "height_scale": 2.0}, lambda x: x.repeat(2, 1)),
    ],
)
def test_operators_without_weights(kind, inputs, arguments, rule, tmp_path):
    check(tmp_path, f"Int8{kind}", ["q"] * inputs, arguments, rule(rounded(X, **INPUT)))


@pytest.mark.parametrize(
    ("kind", "shape", "arguments", "rule"),
    [
        ("Conv", (6, 3, 3, 6), {"kernel": 3, "pad": 1}, lambda x, w: np.einsum("nyxcij,oijc->nyxo", windows(x), w)),
        (
            "Conv",
            (6, 3, 3, 1),
            {"kernel": 3, "pad": 1, "stride": 2, "group": 6},
            lambda x, w: np.einsum("nyxcij,cij->nyxc", windows(x)[:, ::2, ::2], w[..., 0]),
        ),
        (
            "ConvTranspose",
            (6, 2, 2, 6),
            {"kernel": 2, "stride": 2},
            lambda x, w: np.einsum("nyxc,cijo->nyixjo", x, w).reshape(2, 8, 10, 6),
        ),
        ("FC", (6, 120), {}, lambda x, w: x.reshape(2, -1) @ w.T),
    ],
)
def test_operators_with_weights(kind, shape, arguments, rule, tmp_path):
    values, unit = np.random.default_rng(0).integers(0, 256, shape, np.uint8), INPUT["Y_scale"] * WEIGHTS["Y_scale"]
    fills = [
        op("Int8GivenTensorFill", [], "w", shape=shape, values=values.tobytes(), **WEIGHTS),
        op("Int8GivenIntTensorFill", [], "b", shape=[6], values=BIAS, Y_scale=unit),
    ]
    weights = (values.astype(float) - WEIGHTS["Y_zero_point"]) * WEIGHTS["Y_scale"]
    wanted = rule(rounded(X, **INPUT), weights) + BIAS * unit
    check(tmp_path, f"Int8{kind}", ["q", "w", "b"], {**arguments, **NHWC, **OUTPUT}, wanted, fills)


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "rule"),
    [
        ("SpatialBNRelu", "vvvv", NHWC, lambda x, v: np.maximum((x - v) / np.sqrt(v + 1e-5) * v + v, 0)),
        ("GroupNorm", "vv", {**NHWC, "group": 6}, lambda x, v: standardized(x, (1, 2)) * v + v),
        ("ElementwiseLinear", "vv", {"axis": 3}, lambda x, v: x * v + v),
        ("FCRelu", "mv", {"axis": 3}, lambda x, v: np.maximum(x * v + v, 0)),
        ("Gather", "i", INPUT, lambda x, _: x[[1, 1, 0]]),
    ],
)
def test_operators_with_plain_operands(kind, inputs, arguments, rule, tmp_path):
    vector = np.linspace(0.5, 2, 6, dtype=np.float32)
    fills = [fill("v", vector), fill("m", np.diag(vector)), fill("i", np.int32([1, 1, 0]))]
    check(tmp_path, f"Int8{kind}", ["q", *inputs], OUTPUT | arguments, rule(rounded(X, **INPUT), vector), fills)


def test_a_server_operator_gives_floats_or_needs_a_scale():
    workspace.FeedBlob("x", X)
    workspace.RunOperatorOnce(op("Int8Quantize", "x", "q", **INPUT))
    workspace.RunOperatorOnce(op("Int8Mul", ["q", "q"], "y", dequantize_output=1))
    np.testing.assert_allclose(workspace.FetchBlob("y"), rounded(X, **INPUT) ** 2, rtol=1e-5)
    with pytest.raises(RuntimeError, match="Y_scale"):
        workspace.RunOperatorOnce(op("Int8Mul", ["q", "q"], "y"))


def test_a_model_returns_the_integers_of_a_quantised_blob(tmp_path):
    net = [op("Int8Quantize", "x", "q", Y_scale=0.5, Y_zero_point=3), op("Int8Relu", "q", "y")]
    model = demitasse.load(write_model(tmp_path, net))
    (port,) = model.outputs
    assert (port.dtype, port.quantization) == ("uint8", (0.5, 3))
    found = np.asarray(model(np.float32([-9, 0.25, 0.75, 200])))
    assert (found.tolist(), found.dtype) == ([3, 3, 5, 255], np.uint8)


def test_roi_align_blends_bytes(tmp_path):
    # Each sample of the first box falls on a pixel, and the second box misses the map.
    boxes = np.float32([[1, 0.5, 0.5, 3.5, 2.5], [0, 20, 20, 30, 30]])
    wanted = np.stack([rounded(X, **INPUT)[1, 1:3, 1:4], np.full((2, 3, 6), -INPUT["Y_zero_point"] * INPUT["Y_scale"])])
    arguments = {**OUTPUT, "pooled_h": 2, "pooled_w": 3, "sampling_ratio": 1}
    check(tmp_path, "Int8RoIAlign", ["q", "boxes"], arguments, wanted, [fill("boxes", boxes)])


def test_a_quantised_blob_is_no_tensor():
    workspace.FeedBlob("x", np.float32([-9, 0.25, 0.75, 200]))
    workspace.RunOperatorOnce(op("Int8Quantize", "x", "x", Y_scale=0.5, Y_zero_point=3))
    data, scale, zero_point = workspace.FetchInt8Blob("x")
    assert (data.tolist(), data.dtype, scale, zero_point) == ([0, 3, 5, 255], np.uint8, 0.5, 3)
    assert workspace.FetchInt8BlobRealVal("x").tolist() == [-1.5, 0, 1, 126]
    with pytest.raises(TypeError, match="FetchInt8Blob"):
        workspace.FetchBlob("x")
    with pytest.raises(RuntimeError, match="quantised uint8"):
        workspace.RunOperatorOnce(op("Cast", "x", "y", to=1))
    with pytest.raises(RuntimeError, match="must be the same"):
        workspace.RunOperatorOnce(op("Int8Relu", "x", "y", Y_scale=0.25))


def test_the_stylizer_operators_undo_each_other():
    image, mean = np.random.default_rng(0).integers(0, 256, (2, 3, 5, 4), np.uint8), np.float32([10, 20.5, 30])
    workspace.FeedBlob("image", image)
    workspace.FeedBlob("mean", mean)
    workspace.RunOperatorOnce(op("PackedInt8BGRANHWCToNCHWCStylizerPreprocess", ["image", "mean"], "planes"))
    workspace.RunOperatorOnce(op("BRGNCHWCToPackedInt8BGRAStylizerDeprocess", ["planes", "mean"], "again"))
    np.testing.assert_array_equal(workspace.FetchBlob("planes"), (image[..., :3] - mean).transpose(0, 3, 1, 2))
    image[..., 3] = 255
    np.testing.assert_array_equal(workspace.FetchBlob("again"), image)
