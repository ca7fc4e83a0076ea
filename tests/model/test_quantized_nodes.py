"""ONNX's quantised nodes in all their spellings, held against ONNX Runtime, and the steps that they compile to."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from graphs import assert_same, load, one_node, parse, run, run_in_onnx_runtime
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

GENERATOR = np.random.default_rng(0)


def normal(*shape):
    return GENERATOR.standard_normal(shape, np.float32)


def integers(dtype, *shape):
    # ONNX Runtime saturates pairs of products on AVX2 if signed weights have all their eight bits.
    return GENERATOR.integers(*((-64, 64) if dtype == np.int8 else (0, 256)), shape).astype(dtype)


def operand(dtype, *shape, scale=0.02, channels=()):
    zero_point = np.full(channels, 120 if dtype == np.uint8 else 0, dtype)
    return [integers(dtype, *shape), np.float32(scale * GENERATOR.uniform(0.5, 1, channels)), zero_point]


def result(dtype, scale):
    return [np.array(scale, np.float32), np.array(100 if dtype == np.uint8 else -9, dtype)]


def assert_within_a_step(found, wanted):
    (ours,), (theirs,) = found, wanted
    if theirs.dtype.itemsize > 1:
        return assert_same(found, wanted, 1e-4)
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    gaps = np.abs(ours.astype(int) - theirs)
    assert gaps.max() <= 1
    assert gaps.mean() < 0.05
    assert len(np.unique(theirs)) > 3


def plan(folder, feeds):
    np.savez(folder / "inputs.npz", **feeds)
    arguments = ["inspect", folder / "model.onnx", folder / "inputs.npz", "--plan", "--json"]
    report = json.loads(subprocess.check_output([sys.executable, "-m", "demitasse", *arguments]))
    return json.dumps(report["plan"])


def check(folder, kind, inputs, *, fed=(0,), **options):
    """Runs a node with constant weights, with all its inputs fed, and after an export."""
    inputs = [None if each is None else np.asarray(each) for each in inputs]
    for weights in ([], [position for position in range(len(inputs)) if position not in fed]):
        proto, feeds = one_node(kind, inputs, weights=weights, **options)
        wanted = run_in_onnx_runtime(proto, feeds)
        model = load(proto, folder)
        assert_within_a_step(run(model, feeds), wanted)
    model.to_onnx(folder / "standard.onnx", feeds)
    assert_within_a_step(run_in_onnx_runtime(folder / "standard.onnx", feeds), wanted)


@pytest.mark.parametrize(("x", "w"), [(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)])
@pytest.mark.parametrize(
    ("filters", "attributes"),
    [
        ((20, 6, 3, 3), {"pads": [1, 0, 1, 2]}),
        ((4, 3, 2, 3), {"group": 2, "strides": [2, 1], "dilations": [1, 2]}),
        ((6, 1, 3, 3), {"group": 6, "auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ((5, 6, 3), {}),
    ],
)
def test_convolutions(x, w, filters, attributes, tmp_path):
    image = operand(x, *(2, 6, 9, 8)[: len(filters)])
    weights = operand(w, *filters, channels=filters[:1])
    bias = GENERATOR.integers(-999, 999, filters[0], np.int32)
    check(tmp_path, "QLinearConv", [*image, *weights, *result(x, 0.1), bias], domain="", **attributes)
    check(tmp_path, "ConvInteger", [image[0], weights[0], image[2], weights[2][0]], domain="", **attributes)


@pytest.mark.parametrize(("x", "w"), [(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)])
@pytest.mark.parametrize("channels", [(), (19,)])
def test_products(x, w, channels, tmp_path):
    a, b = operand(x, 2, 7, 33), operand(w, 33, 19, channels=channels)
    check(tmp_path, "QLinearMatMul", [*a, *b, *result(x, 0.2)], domain="")
    check(tmp_path, "MatMulInteger", [a[0], b[0], a[2], b[2]], domain="")
    check(tmp_path, "MatMulIntegerToFloat", [a[0], b[0], a[1], b[1], a[2], b[2], normal(19)])
    check(tmp_path, "DynamicQuantizeMatMul", [normal(2, 7, 33), *b, normal(19)])
    bias = GENERATOR.integers(-999, 999, 19, np.int32)
    check(tmp_path, "QGemm", [a[0][0], *a[1:], b[0].T, *b[1:], bias, *result(x, 0.2)], transB=1, alpha=0.5)
    check(tmp_path, "QGemm", [a[0][0].T, *a[1:], *b, bias], transA=1)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_nodes_without_weights(dtype, tmp_path):
    a, b, y = operand(dtype, 2, 5, 6, 7), operand(dtype, 2, 5, 6, 7), result(dtype, 0.03)
    fine = result(dtype, 0.005)
    check(tmp_path, "QLinearAdd", [*a, *b, *y], fed=(0, 3))
    check(tmp_path, "QLinearAdd", [*a, *operand(dtype, 5, 1, 1), *y], fed=(0, 3))
    check(tmp_path, "QLinearMul", [*a, *b, *y], fed=(0, 3))
    check(tmp_path, "QLinearConcat", [*y, *a, *b], fed=(2, 5), axis=1)
    check(tmp_path, "QLinearSigmoid", [*a, *fine])
    check(tmp_path, "QLinearLeakyRelu", [*a, *y], alpha=0.2)
    check(tmp_path, "QLinearAveragePool", [*a, *y], kernel_shape=[3, 2], pads=[1, 1, 0, 0])
    for channels_last in (0, 1):
        check(tmp_path, "QLinearGlobalAveragePool", [*a, *fine], channels_last=channels_last)
    check(tmp_path, "MaxPool", a[:1], domain="", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize(("depth", "block"), [(96, 32), (40, 16), (200, 128)])
def test_weights_in_blocks(bits, has_zero_points, depth, block, tmp_path):
    blocks = -(-depth // block)
    codes, scales = integers(np.uint8, 21, blocks, block * bits // 8), normal(21, blocks) / 2**bits
    zero_points = integers(np.uint8, 21, -(-blocks * bits // 8)) if has_zero_points else None
    inputs = [normal(1, 5, depth), codes, scales, zero_points, None, normal(21)]
    sizes = {"K": depth, "N": 21, "bits": bits, "block_size": block}
    check(tmp_path, "MatMulNBits", inputs, **sizes)

    proto, feeds = one_node("MatMulNBits", inputs, weights=range(1, 6), **sizes)
    (exact,) = run_in_onnx_runtime(proto, feeds)
    proto.graph.node[0].attribute.append(helper.make_attribute("accuracy_level", 4))
    (rounded,) = run(load(proto, tmp_path), feeds)
    assert np.linalg.norm(rounded - exact) < 0.01 * np.linalg.norm(exact)


@pytest.mark.parametrize(
    ("code", "low", "high"), [(TensorProto.INT4, -8, 8), (TensorProto.UINT4, 0, 16), (TensorProto.INT8, -128, 128)]
)
def test_dequantised_blocks_stay_packed(code, low, high, tmp_path):
    proto = parse(
        """g (float[3, 40] x) => (float[3, 18] y) {
            w = DequantizeLinear<axis=0, block_size=16>(q, s, z)
            y = MatMul(x, w)
        }""",
        opset=21,
    )
    for name, shape in (("q", (40, 18)), ("z", (3, 18))):
        proto.graph.initializer.append(helper.make_tensor(name, code, shape, GENERATOR.integers(low, high, shape)))
    proto.graph.initializer.append(numpy_helper.from_array(normal(3, 18) / high, "s"))
    feeds = {"x": normal(3, 40)}
    assert_same(run(load(proto, tmp_path), feeds), run_in_onnx_runtime(proto, feeds), 1e-4)
    assert "BlockProduct" in plan(tmp_path, feeds)


def test_a_packed_weight_can_be_fed_again(tmp_path):
    inputs = [integers(np.uint8, 3, 8), integers(np.int8, 8, 5)]
    model = load(one_node("MatMulInteger", inputs, weights=[1], domain="")[0], tmp_path)
    for weights in (inputs[1], integers(np.int8, 8, 5)):
        assert_same(run(model, {"x0": inputs[0], "x1": weights}), [inputs[0].astype(np.int32) @ weights], 0)


@pytest.mark.parametrize("rows", [(5, 5), (1, 5), (5, 1)])
def test_a_sum_joins_a_dynamic_product_and_still_broadcasts(rows, tmp_path):
    proto = parse("""g (float[M, 8] x, float[N, 20] other) => (float[K, 20] y) {
        bytes, scale, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(bytes, w, zero)
        floats = Cast<to=1>(sums)
        product = Mul(floats, scale)
        y = Add(other, product)
    }""")
    proto.graph.initializer.append(numpy_helper.from_array(integers(np.int8, 8, 20), "w"))
    feeds = {"x": normal(rows[0], 8), "other": normal(rows[1], 20)}
    assert_same(run(load(proto, tmp_path), feeds), run_in_onnx_runtime(proto, feeds), 1e-4)
    assert "Add" not in plan(tmp_path, feeds)


RESIDUAL_NET = """g (float[N, 3, H, W] x) => (float[N, 10] y) {
    a = Conv<pads=[1, 1, 1, 1]>(x, stem, bias)
    b = Relu(a)
    c = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(b)
    d = Conv(c, expand)
    e = Relu(d)
    f = Conv<pads=[1, 1, 1, 1], group=24>(e, depthwise)
    g = Conv(f, project, bias)
    h = Add(g, c)
    i = Sigmoid(h)
    j = Concat<axis=1>(h, i)
    k = GlobalAveragePool(j)
    l = Flatten(k)
    y = Gemm<transB=1>(l, classes)
}"""


@pytest.mark.parametrize(
    ("spelling", "activations"), [("QDQ", "QUInt8"), ("QDQ", "QInt8"), ("QOperator", "QUInt8"), ("dynamic", None)]
)
def test_a_whole_net_runs_on_integer_kernels(spelling, activations, tmp_path):
    proto = parse(RESIDUAL_NET)
    shapes = {
        "stem": (8, 3, 3, 3),
        "bias": (8,),
        "expand": (24, 8, 1, 1),
        "depthwise": (24, 1, 3, 3),
        "project": (8, 24, 1, 1),
        "classes": (10, 16),
    }
    proto.graph.initializer.extend(numpy_helper.from_array(normal(*shape) / 3, name) for name, shape in shapes.items())
    feeds = [{"x": normal(2, 3, 12, 10)}, {"x": normal(1, 3, 17, 22)}]
    path = tmp_path / "narrow.onnx"
    if spelling == "dynamic":
        quantization.quantize_dynamic(proto, path, weight_type=quantization.QuantType.QUInt8)
    else:
        remaining = iter(feeds)
        reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(remaining, None)})
        options = {"quant_format": quantization.QuantFormat[spelling], "per_channel": True, "reduce_range": True}
        quantization.quantize_static(
            proto, path, reader(), activation_type=quantization.QuantType[activations], **options
        )
    model = load(onnx.load(path), tmp_path)
    for each in feeds:
        (found,), (wanted,) = run(model, each), run_in_onnx_runtime(path, each)
        assert np.linalg.norm(found - wanted) < 0.01 * np.linalg.norm(wanted)
    steps = plan(tmp_path, feeds[0])
    assert not any(kind in steps for kind in ('"Conv"', "ConvInteger", "MatMul", '"FC'))
    if spelling != "dynamic":
        assert "QuantizedStrips" in steps
        assert steps.count("DequantizeLinear") == 1
