"""The nodes of the domain `com.microsoft`, and their export as standard ONNX, held against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from graphs import assert_same, load, one_node, run, run_in_onnx_runtime

GENERATOR = np.random.default_rng(0)


def normal(*shape):
    return GENERATOR.standard_normal(shape, np.float32)


def int32(values):
    return np.array(values, np.int32)


def check(folder, *node, tolerance=2e-5, keep=lambda results: results, **options):
    """`keep` picks the part of the results that ONNX Runtime defines."""
    proto, feeds = one_node(*node, **options)
    wanted = keep(run_in_onnx_runtime(proto, feeds))
    model = load(proto, folder)
    assert_same(keep(run(model, feeds)), wanted, tolerance)

    model.to_onnx(folder / "standard.onnx", feeds)
    exported = onnx.load(folder / "standard.onnx")
    onnx.checker.check_model(exported, full_check=True)
    assert [each.domain for each in exported.opset_import] == [""]
    assert_same(keep(run_in_onnx_runtime(exported, feeds)), wanted, tolerance)


@pytest.mark.parametrize(
    ("kind", "has_bias", "attributes"),
    [
        ("Gelu", False, {}),
        ("BiasGelu", True, {}),
        ("FastGelu", False, {}),
        ("FastGelu", True, {}),
        ("QuickGelu", False, {}),
        ("QuickGelu", False, {"alpha": 1.0}),
    ],
)
def test_the_gelus(kind, has_bias, attributes, tmp_path):
    check(tmp_path, kind, [normal(2, 3, 8), normal(8)][: 1 + has_bias], **attributes)


def test_the_gelus_that_only_gpus_have(tmp_path):
    def plain(kind, x):
        return run_in_onnx_runtime(*one_node(kind, [x]))[0]

    x, weights, bias = normal(2, 3, 8), normal(8, 8), normal(8)
    proto, feeds = one_node("GemmFastGelu", [x, weights, bias])
    assert_same(run(load(proto, tmp_path), feeds), [plain("FastGelu", x @ weights + bias)])
    proto, feeds = one_node("BiasSplitGelu", [x, bias])
    assert_same(run(load(proto, tmp_path), feeds), [(x + bias)[..., :4] * plain("Gelu", (x + bias)[..., 4:])])


@pytest.mark.parametrize("weights", [(), (1,)])
@pytest.mark.parametrize(
    ("a", "b", "attributes"),
    [
        ((2, 3, 4), (4, 5), {"alpha": 0.5}),
        ((2, 4, 3), (5, 4), {"transA": 1, "transB": 1}),
        ((4,), (2, 5, 4), {"transA": 1, "transB": 1}),
        ((3, 2, 6, 4), (5, 2, 6, 4), {"transBatchA": 1, "transBatchB": 1, "transB": 1}),
        ((4, 2, 3), (2, 4, 5), {"transBatchA": 1, "transA": 1}),
    ],
)
def test_a_fused_product(a, b, attributes, weights, tmp_path):
    check(tmp_path, "FusedMatMul", [normal(*a), normal(*b)], weights=weights, **attributes)


def test_a_fused_layer(tmp_path):
    inputs = [normal(3, 4), normal(5, 4), normal(5)]
    check(tmp_path, "FusedGemm", inputs, weights=(1, 2), transB=1, activation="LeakyRelu", activation_alpha=0.3)


@pytest.mark.parametrize("has_sum", [False, True])
@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Relu", None),
        ("Tanh", None),
        ("Sigmoid", None),
        ("LeakyRelu", [0.2]),
        ("Clip", [-1.0, 2.0]),
        ("HardSigmoid", [0.3, 0.4]),
    ],
)
def test_a_fused_convolution(activation, parameters, has_sum, tmp_path):
    inputs = [normal(2, 4, 6, 5), normal(6, 2, 3, 3), normal(6), normal(2, 6, 6, 5)][: 3 + has_sum]
    options = {"activation": activation, "activation_params": parameters, "group": 2, "pads": [1] * 4}
    check(tmp_path, "FusedConv", inputs, weights=(1, 2), **options)


@pytest.mark.parametrize("skip", [(2, 3, 8), (1, 3, 8), (3, 8)])
@pytest.mark.parametrize("given", [3, 4, 5])
def test_a_norm_after_a_skip(skip, given, tmp_path):
    inputs = [normal(2, 3, 8), normal(*skip), normal(8), normal(8), normal(8)]
    check(tmp_path, "SkipLayerNormalization", inputs[:given], ["y", "", "", "sum"], weights=range(2, given))
    check(tmp_path, "SkipSimplifiedLayerNormalization", inputs[: min(given, 4)], ["y", "", "", "sum"], epsilon=0.1)


@pytest.mark.parametrize("kind", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_the_statistics_of_a_norm_after_a_skip(kind, tmp_path):
    check(tmp_path, kind, [normal(2, 3, 8), normal(2, 3, 8), normal(8)], 4)


def test_a_norm_in_float16(tmp_path):
    inputs = [array.astype(np.float16) for array in (normal(2, 3, 8), normal(2, 3, 8), normal(8), normal(8))]
    check(tmp_path, "SkipLayerNormalization", inputs, tolerance=5e-3)


@pytest.mark.parametrize(("axis", "scale"), [(-1, (8,)), (1, (3, 8))])
def test_a_simplified_norm(axis, scale, tmp_path):
    check(tmp_path, "SimplifiedLayerNormalization", [normal(2, 3, 8), normal(*scale)], 2, domain="", axis=axis)


@pytest.mark.parametrize("has_segments", [False, True])
@pytest.mark.parametrize("mask", [None, [[1, 1, 1], [1, 0, 0]]])
@pytest.mark.parametrize("positions", [None, [[2, 0, 1]], [[2, 0, 1], [4, 4, 3]]])
def test_embeddings(has_segments, mask, positions, tmp_path):
    segments, table = (int32([[0, 1, 1], [1, 0, 0]]), normal(2, 8)) if has_segments else (None, None)
    inputs = [int32([[3, 1, 6], [0, 2, 2]]), segments, normal(7, 8), normal(5, 8), table, normal(8), normal(8)]
    inputs += [mask and int32(mask), positions and int32(positions)]
    check(tmp_path, "EmbedLayerNormalization", inputs, 3, weights=range(2, 7))


def masks(keys):
    """Each form of a padding mask, for two sequences of three queries."""
    flags = np.ones((2, 3, keys), np.int32)
    flags[0, :, -1] = flags[1, 1:, 0] = 0
    return {"none": None, "ends": int32([keys, 2]), "keys": flags[:, 0], "pairs": flags}


@pytest.mark.parametrize("mask", ["none", "ends", "ends and starts", "keys", "pairs"])
@pytest.mark.parametrize("past", [0, 2])
@pytest.mark.parametrize("is_causal", [0, 1])
def test_attention_with_its_projections(mask, past, is_causal, tmp_path):
    padding = (masks(3 + past) | {"ends and starts": int32([3 + past, 3, 0, past // 2])})[mask]
    inputs = [normal(2, 3, 6), normal(6, 24), normal(24), padding, normal(2, 2, 2, past, 4) if past else None]
    check(tmp_path, "Attention", inputs, 2, weights=(1, 2), num_heads=2, unidirectional=is_causal)


@pytest.mark.parametrize("weights", [(), (1, 2)])
def test_attention_with_wider_values_and_a_bias(weights, tmp_path):
    inputs = [normal(2, 3, 6), normal(6, 20), normal(20), masks(3)["keys"], None, normal(1, 2, 3, 3)]
    options = {"qkv_hidden_sizes": [4, 4, 12], "scale": 0.3, "mask_filter_value": -2.0}
    check(tmp_path, "Attention", inputs, weights=weights, num_heads=2, **options)


@pytest.mark.parametrize("mask", ["none", "ends", "keys", "pairs"])
@pytest.mark.parametrize("past", [0, 2])
@pytest.mark.parametrize("is_causal", [0, 1])
def test_multi_head_attention(mask, past, is_causal, tmp_path):
    inputs = [normal(2, 3, 8), normal(2, 3, 8), normal(2, 3, 8), normal(24), masks(3 + past)[mask]]
    inputs += [normal(2, 1, 3, 3 + past), *([normal(2, 2, past, 4), normal(2, 2, past, 4)] if past else [])]
    check(tmp_path, "MultiHeadAttention", inputs, 3, num_heads=2, unidirectional=is_causal)


@pytest.mark.parametrize("is_causal", [0, 1])
@pytest.mark.parametrize(("keys", "values"), [((2, 5, 8), (2, 5, 12)), ((2, 2, 5, 4), (2, 2, 5, 4))])
def test_cross_attention(keys, values, is_causal, tmp_path):
    inputs = [normal(2, 3, 8), normal(*keys), normal(*values), normal(28 if len(keys) == 3 else 24)]
    check(tmp_path, "MultiHeadAttention", inputs, num_heads=2, scale=0.7, unidirectional=is_causal)


def test_packed_inputs_are_the_separate_ones(tmp_path):
    packed = normal(2, 3, 2, 3, 4)
    separate = [packed[:, :, :, part].reshape(2, 3, 8) for part in range(3)]
    wanted = run_in_onnx_runtime(*one_node("MultiHeadAttention", separate, num_heads=2))
    for inputs in ([packed], [separate[0], packed[:, :, :, 1:]]):
        proto, feeds = one_node("MultiHeadAttention", inputs, num_heads=2)
        assert_same(run(load(proto, tmp_path), feeds), wanted)


# The new tokens, the room in the cache that comes in, and each sequence's length afterwards.
STEPS = {
    "prompt": (3, None, [3, 3]),
    "prompt and an empty cache": (3, 0, [3, 3]),
    "padded prompt": (4, 6, [4, 2]),
    "one token": (1, 4, [5, 5]),
    "one token of uneven sequences": (1, 4, [5, 3]),
    "one token in a fixed cache": (1, 8, [3, 6]),
    "a later chunk": (3, 2, [5]),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "variant",
    [
        "plain",
        "packed",
        "rotary",
        "partly rotary",
        "positions",
        "window",
        "softcap",
        "bias",
        "sinks",
        "smooth",
        "both ways",
    ],
)
def test_grouped_attention(step, variant, tmp_path):
    tokens, room, lengths = STEPS[step]
    batch = len(lengths)
    inputs = [normal(batch, tokens, heads * 32) for heads in (4, 2, 2)]
    inputs += [None if room is None else normal(batch, 2, room, 32) for _ in range(2)]
    inputs += [int32(lengths) - 1, int32(max(lengths)), None, None, None, None, None]
    options = {
        "partly rotary": {"rotary_interleaved": 1},
        "window": {"local_window_size": 2},
        "softcap": {"softcap": 1.5, "scale": 0.4},
        "sinks": {"local_window_size": 3},
        "smooth": {"smooth_softmax": 1},
        "both ways": {"causal": 0},
    }.get(variant, {})
    if variant == "packed":
        inputs[:3] = np.concatenate(inputs[:3], 2), None, None
    if variant in ("rotary", "partly rotary", "positions"):
        angles = normal(12, 8 if variant == "partly rotary" else 16)
        inputs[7:9], options["do_rotary"] = (np.cos(angles), np.sin(angles)), 1
    if variant == "positions":
        inputs[9] = GENERATOR.integers(0, 8, (batch, tokens))
    if variant == "bias":
        inputs[10] = normal(batch, 1, tokens, max(lengths))
    if variant == "sinks":
        inputs[11] = normal(4)

    def without_padding(results):
        y, *caches = results
        rows = [y[sequence, :length] for sequence, length in enumerate(lengths)]
        rows += [cache[sequence, :, :length] for cache in caches for sequence, length in enumerate(lengths)]
        return [*rows, *(np.array(result.shape) for result in results)]

    check(tmp_path, "GroupQueryAttention", inputs, 3, keep=without_padding, num_heads=4, kv_num_heads=2, **options)


@pytest.mark.parametrize("positions", [[2], [[0, 1, 2], [5, 3, 3]]])
@pytest.mark.parametrize(
    ("shape", "pairs", "attributes"),
    [
        ((2, 3, 16), 4, {}),
        ((2, 3, 16), 2, {"num_heads": 2, "rotary_embedding_dim": 4, "interleaved": 1}),
        ((2, 2, 3, 8), 4, {"interleaved": 1}),
    ],
)
def test_rotary_embedding(positions, shape, pairs, attributes, tmp_path):
    inputs = [normal(*shape), np.array(positions), normal(6, pairs), normal(6, pairs)]
    check(tmp_path, "RotaryEmbedding", inputs, weights=(2, 3), **attributes)


@pytest.mark.parametrize(
    ("kind", "extra", "attributes", "named"),
    [
        ("Attention", [], {"do_rotary": 1}, "do_rotary"),
        ("MultiHeadAttention", [None] * 5 + [int32([1])], {}, "past_sequence_length"),
        ("GroupQueryAttention", [], {"k_quant_type": "PER_TENSOR"}, "quantised cache"),
        ("GroupQueryAttention", [None] * 11 + [normal(4)], {}, "q_norm_weight"),
        ("MatMulBnb4", [], {}, "com.microsoft.MatMulBnb4"),
    ],
)
def test_what_cannot_be_imported_is_named(kind, extra, attributes, named, tmp_path):
    proto, _ = one_node(kind, [normal(1, 2, 8)] * 3 + extra, num_heads=2, **attributes)
    with pytest.raises(RuntimeError, match=named):
        load(proto, tmp_path)
