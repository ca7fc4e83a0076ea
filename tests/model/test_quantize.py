"""`demitasse.quantize` and `convert --quantize`. ONNX Runtime runs what they write."""

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import load, parse, run, run_in_onnx_runtime
from nets import op, random, write_model
from onnx import numpy_helper
from PIL import Image
from test_command import command

import demitasse

WEIGHTS = {
    "w1": random(32, 3, 3, 3) / 5,
    "w2": random(32, 32, 3, 3) / 17,
    "w3": random(32, 32, 3, 3, seed=1) / 17,
    "fc_w": random(10, 32) / 6,
    "fc_b": random(10) / 9,
    "gain": 1 + random(32) / 4,
    "shift": random(32, seed=1) / 4,
    "variance": 1 + random(32, seed=2) ** 2,
}
IMAGES = [random(1, 3, 12, 12, seed=seed) for seed in range(9)]


def distance(found, wanted):
    return np.linalg.norm(np.asarray(found) - np.asarray(wanted)) / np.linalg.norm(wanted)


def kinds(path):
    return [node.op_type for node in onnx.load(path).graph.node]


@pytest.fixture
def residual(tmp_path):
    operators = [
        op("Conv", ["data", "w1"], "a", kernel=3, pad=1),
        op("SpatialBN", ["a", "gain", "shift", "shift", "variance"], "a_norm", is_test=True),
        op("Relu", "a_norm", "a_norm"),
        op("MaxPool", "a_norm", "b", kernel=2, stride=2),
        op("Conv", ["b", "w2", "shift"], "c", kernel=3, pad=1),
        op("AffineChannel", ["c", "gain", "shift"], "c"),
        op("Relu", "c", "c"),
        op("Conv", ["c", "w3"], "d", kernel=3, pad=1),
        op("Sum", ["d", "b"], "d"),
        op("Relu", "d", "d"),
        op("AveragePool", "d", "mean", global_pooling=True),
        op("FC", ["mean", "fc_w", "fc_b"], "scores"),
    ]
    return write_model(tmp_path / "residual", operators, WEIGHTS)


def test_a_caffe2_model_becomes_standard_qdq(residual, tmp_path):
    model, path = demitasse.load(residual), tmp_path / "int8.onnx"
    report = demitasse.quantize(model, path, IMAGES)
    onnx.checker.check_model(path, full_check=True)
    assert not {"BatchNormalization", "Mul"} & set(kinds(path))
    assert path.stat().st_size < 0.35 * sum(weights.nbytes for weights in WEIGHTS.values())

    narrow = demitasse.load(path)
    found, wanted = (np.stack([np.asarray(each(x)) for x in IMAGES]) for each in (narrow, model))
    assert report.distances == {"scores": pytest.approx(distance(found, wanted), rel=1e-3)}
    assert sorted(layer.name for layer in report.layers) == ["fc_w", "w1", "w2", "w3"]
    costs = [layer.distance for layer in report.layers]
    assert costs == sorted(costs, reverse=True)

    unseen = random(2, 3, 14, 10)
    (theirs,) = run_in_onnx_runtime(path, {"data": unseen})
    assert 0 < distance(theirs, np.asarray(model(unseen))) < 0.03
    assert distance(narrow(unseen), theirs) < 0.01

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(path, options)
    assert kinds(tmp_path / "fused.onnx").count("QLinearConv") == 3


def test_layers_can_stay_in_float(residual, tmp_path):
    model, path = demitasse.load(residual), tmp_path / "int8.onnx"
    whole = demitasse.quantize(model, path, IMAGES)
    partly = demitasse.quantize(model, path, IMAGES, keep_float=whole.layers[0].name, keep_worst=2)
    assert [layer.is_float for layer in partly.layers] == [True, True, True, False]
    assert partly.distances["scores"] < whole.distances["scores"]
    every = demitasse.quantize(model, path, IMAGES, keep_worst=9)
    assert every.distances["scores"] == 0
    assert distance(run_in_onnx_runtime(path, {"data": IMAGES[0]})[0], np.asarray(model(IMAGES[0]))) < 1e-5


def test_one_huge_channel_between_convolutions(tmp_path):
    proto = parse("""g (float[N, 3, H, W] x) => (float[N, 32, P, Q] y) {
        a = Conv(x, w1, b1)
        b = Relu(a)
        c = Conv<pads=[1, 1, 1, 1]>(b, w2)
        d = Add(c, b)
        y = Conv(d, w3)
    }""")
    gain = np.float32([300] + [1] * 31)[:, None, None]
    weights = {"w1": WEIGHTS["w1"] * gain[:, None], "b1": WEIGHTS["shift"] * gain.ravel()}
    weights |= {"w2": WEIGHTS["w2"] * gain[:, None] / gain, "w3": WEIGHTS["w3"] / gain}
    proto.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    feeds, path = {"x": random(2, 3, 9, 9)}, tmp_path / "int8.onnx"
    (wanted,) = run_in_onnx_runtime(proto, feeds)
    for keep_worst, tolerance in ((0, 0.04), (3, 1e-5)):
        demitasse.quantize(load(proto, tmp_path), path, IMAGES, keep_worst=keep_worst)
        assert distance(run_in_onnx_runtime(path, feeds)[0], wanted) < tolerance


@pytest.mark.parametrize(("dtype", "share", "tolerance"), [("int8", 0.3, 0.03), ("float16", 0.51, 1e-3)])
def test_a_table_and_a_product_with_one_huge_channel(dtype, share, tolerance, tmp_path):
    proto = parse("""g (int64[N, L] ids) => (float[N, L, 48] y) {
        rows = Gather(table, ids)
        x = Mul(rows, gain)
        y = MatMul(x, w)
    }""")
    gain = np.float32([300] + [1] * 63)
    weights = {"table": random(400, 64), "gain": gain, "w": random(64, 48) / gain[:, None]}
    proto.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    model, path = load(proto, tmp_path), tmp_path / "narrow.onnx"
    examples = [np.arange(start, start + 100)[None] for start in (0, 100, 200)] if dtype == "int8" else []
    report = demitasse.quantize(model, path, examples, dtype=dtype)
    onnx.checker.check_model(path, full_check=True)
    assert report.weight_bytes[1] < share * report.weight_bytes[0]
    feeds = {"ids": np.arange(300, 400).reshape(4, 25)}
    (wanted,) = run(model, feeds)
    for (found,) in (run_in_onnx_runtime(path, feeds), run(demitasse.load(path), feeds)):
        assert 0 < distance(found, wanted) < tolerance


@pytest.mark.parametrize(
    ("examples", "options", "error", "named"),
    [
        ([], {}, RuntimeError, "needs examples"),
        (IMAGES[0], {}, TypeError, "a list"),
        (IMAGES, {"dtype": "int4"}, ValueError, "int4"),
        (IMAGES, {"keep_float": "w4"}, RuntimeError, "w4"),
        ([IMAGES[0], np.full_like(IMAGES[0], np.inf)], {}, RuntimeError, "example 2 of 2"),
    ],
)
def test_what_cannot_be_quantised_is_named(examples, options, error, named, residual, tmp_path):
    with pytest.raises(error, match=named):
        demitasse.quantize(demitasse.load(residual), tmp_path / "int8.onnx", examples, **options)
    assert not (tmp_path / "int8.onnx").exists()


def test_the_command(residual, tmp_path):
    photos = [tmp_path / f"{number}.png" for number in range(3)]
    for number, photo in enumerate(photos):
        Image.fromarray(np.random.default_rng(number).integers(0, 256, (20, 30, 3), np.uint8)).save(photo)
    path = tmp_path / "narrow.onnx"
    arguments = ["convert", residual, *photos, "--crop", 12, "--scale", "1/255", "-o", path, "--quantize", "int8"]
    report = command(*arguments, "--keep-float", "w1", "--json")
    assert [layer["name"] for layer in report["layers"] if layer["is_float"]] == ["w1"]
    assert 0 < report["distances"]["scores"] < 0.03
    assert "4 of 4 layers are quantised" in command(*arguments)

    assert "needs examples" in command("convert", residual, "-o", path, "--quantize", "int8", code=1)
    assert "only an ONNX file" in command("convert", residual, "-o", tmp_path / "a.py", "--quantize", "int8", code=1)
    command("convert", residual, "-o", path, "--quantize", "float16")
    (found,) = run_in_onnx_runtime(path, {"data": IMAGES[0]})
    assert 0 < distance(found, np.asarray(demitasse.load(residual)(IMAGES[0]))) < 2e-3
