"""Dense operators against NumPy and PyTorch. The sweep checks their shapes, gradients and ONNX forms."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from caffe2.proto import hsm_pb2
from caffe2.python import core, hsm_util, tt_core, workspace


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def run(kind, *inputs, outputs=1, **arguments):
    blobs, results = workspace.C.Workspace(), [f"y{index}" for index in range(outputs)]
    for index, value in enumerate(inputs):
        blobs.create_blob(f"x{index}").feed(np.asarray(value))
    blobs.run(core.CreateOperator(kind, [f"x{index}" for index in range(len(inputs))], results, **arguments))
    return [blobs.fetch_blob(name) for name in results]


X, IMAGES, ROWS = random(4, 6), random(2, 3, 5, 6), random(5, 2)
T, SIGNS, LENGTHS = torch.tensor(X), np.int32([1, -1, -1, 1]), np.int32([2, 0, 3])
PACKED = torch.nn.utils.rnn.pad_sequence(torch.tensor(ROWS).split([2, 0, 3])).numpy()
PLACES = np.int64([[5, 0], [1, 2], [3, 4]])
EDGES = np.float32([-1, 0, 0.5, 2])

CASES = [
    ("TopK", [X], {"k": 2, "axis": 0}, T.topk(2, 0)),
    ("FlexibleTopK", [X[:2], [1, 3]], {}, [np.r_[X[0].max(), T[1].topk(3)[0]], np.r_[X[0].argmax(), T[1].topk(3)[1]]]),
    (
        "Quantile",
        [X, ROWS],
        {"quantile": 0.3},
        [[np.quantile(abs(np.r_[X.flat, ROWS.flat]), 0.3, method="inverted_cdf")]],
    ),
    ("Histogram", [X], {"bin_edges": EDGES}, [np.histogram(X, EDGES)[0]]),
    ("Bucketize", [X], {"boundaries": EDGES}, [np.digitize(X, EDGES, right=True)]),
    ("OneHot", [[2, 0], 3], {}, [np.eye(3)[[2, 0]]]),
    (
        "MaxPoolWithIndex",
        [IMAGES],
        {"kernel": 2, "stride": 2},
        functional.max_pool2d_with_indices(torch.tensor(IMAGES), 2),
    ),
    ("BooleanMaskLengths", [np.int32([3, 1]), SIGNS < 0], {}, [[2, 0]]),
    ("Glu", [X], {"dim": 0}, [functional.glu(T, 0)]),
    ("Mod", [[7, -7, 6]], {"divisor": -3}, [np.fmod([7, -7, 6], -3)]),
    ("Mod", [[7, -7, 6]], {"divisor": -3, "sign_follow_divisor": 1}, [np.mod([7, -7, 6], -3)]),
    ("Moments", [IMAGES], {"axes": [0, 2], "keepdims": 0}, [IMAGES.mean((0, 2)), IMAGES.var((0, 2))]),
    ("BatchMoments", [IMAGES], {}, [IMAGES.mean((0, 2, 3)), (IMAGES**2).mean((0, 2, 3))]),
    ("Normalize", [X], {"axis": 0}, [functional.normalize(T, dim=0)]),
    ("ElementwiseLinear", [X, X[0], X[1]], {}, [X * X[0] + X[1]]),
    ("Scatter", [X, PLACES, ROWS], {}, [T.scatter(1, torch.tensor(PLACES), torch.tensor(ROWS))]),
    ("BooleanMask", [X, SIGNS > 0], {}, [X[SIGNS > 0], [0, 3]]),
    ("SequenceMask", [X], {"mode": "upper", "fill_val": 0.0}, [np.tril(X)]),
    ("PackRNNSequence", [ROWS, LENGTHS], {}, [PACKED]),
    ("PackSegments", [LENGTHS, ROWS], {"max_length": 2}, [PACKED[:2].swapaxes(0, 1)]),
    ("UnpackRNNSequence", [PACKED, LENGTHS], {}, [ROWS]),
    ("AddPadding", [ROWS, LENGTHS], {}, [np.insert(ROWS, [0, 2, 2, 2, 2, 5], 0, axis=0), LENGTHS + 2]),
    ("ReversePackedSegs", [X, np.int32([4, 1, 0, 1, 1, 1])], {}, [np.c_[X[::-1, 0], X[:, 1:]]]),
    ("IsMemberOf", [[4, 7, 9]], {"value": [9, 4]}, [[True, False, True]]),
    ("Find", [[4, 7, 4], [4, 5]], {}, [[2, -1]]),
    ("IntegralImage", [IMAGES], {}, [np.pad(IMAGES, [(0, 0), (0, 0), (1, 0), (1, 0)]).cumsum(2).cumsum(3)]),
    (
        "Im2Col",
        [IMAGES],
        {"kernel": 2, "stride": 2, "pad": 1, "dilation": 2},
        [functional.unfold(torch.tensor(IMAGES), 2, 2, 1, 2).reshape(2, 12, 3, 3)],
    ),
    (
        "RMSNorm",
        [X, X[0], X[1]],
        {"eps": 0.1},
        [functional.rms_norm(T, [6], T[0], 0.1) + T[1], ((X**2).mean(1) + 0.1) ** -0.5],
    ),
    (
        "MarginRankingCriterion",
        [X[:, 0], X[:, 1], SIGNS],
        {"margin": 0.5},
        [functional.margin_ranking_loss(T[:, 0], T[:, 1], torch.tensor(SIGNS), margin=0.5, reduction="none")],
    ),
    (
        "PiecewiseLinearTransform",
        [X[:, :1]],
        {"bounds": [-1.0, 0.0, 1.0], "slopes": [2.0, -1.0], "intercepts": [1.0, 1.0]},
        [np.interp(X[:, :1], [-1, 0, 1], [-1, 1, 0])],
    ),
    (
        "Percentile",
        [X[:, :1], np.float32([[-1, 0.2], [1, 0.6]]), np.int32([2])],
        {},
        [np.interp(X[:, :1], [-1, 1], [0.2, 0.6], left=0, right=1)],
    ),
]


@pytest.mark.parametrize(("kind", "inputs", "arguments", "wanted"), CASES, ids=[case[0] for case in CASES])
def test_values(kind, inputs, arguments, wanted):
    for found, expected in zip(run(kind, *inputs, outputs=len(wanted), **arguments), wanted, strict=True):
        assert found.shape == np.shape(expected)
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "inputs", "message"),
    [
        ("OneHot", [[3], 3], "outside the range 0..3"),
        ("Scatter", [X, PLACES + 1, ROWS], "outside the range 0..6"),
        ("RemoveDataBlocks", [X, [-1]], "outside the range 0..4"),
        ("QuantDecode", [X[0], np.uint8([6])], "outside an axis of size 6"),
        ("PackRNNSequence", [ROWS, LENGTHS + 1], "adds up to 8"),
        ("NanCheck", [np.float32([1, np.inf])], 'element 1 of "x0" is inf'),
    ],
)
def test_bad_input_is_named(kind, inputs, message):
    with pytest.raises(RuntimeError, match=message):
        run(kind, *inputs)


def test_a_locally_connected_layer_with_equal_weights_is_a_convolution():
    weights, bias, options = random(4, 3, 3, 3), random(4), {"stride": 2, "padding": 1}
    wanted = functional.conv2d(*map(torch.tensor, [IMAGES, weights, bias]), **options)
    spread = [np.broadcast_to(each, (3, 3, *each.shape)) for each in (weights, bias)]
    np.testing.assert_allclose(run("LC", IMAGES, *spread, kernel=3, stride=2, pad=1)[0], wanted, atol=1e-5)


def test_a_tensor_train_of_full_rank_is_its_matrix():
    weights, bias, sizes = random(8, 6), random(8), {"inp_sizes": [2, 3], "out_sizes": [4, 2], "tt_ranks": [1, 6, 1]}
    (found,) = run("TT", X, bias, tt_core.matrix_to_tt(weights, **sizes), **sizes)
    np.testing.assert_allclose(found, X @ weights.T + bias, atol=1e-4)


def test_the_classes_of_a_huffman_tree_share_all_probability():
    labels = np.repeat(np.arange(5), [1, 1, 2, 4, 8])
    tree = hsm_pb2.TreeProto.FromString(run("HuffmanTreeHierarchy", labels, num_classes=5)[0][0])
    hierarchy = hsm_util.create_hierarchy(tree)
    assert {path.word_id: len(path.path_nodes) for path in hierarchy.paths} == {0: 4, 1: 4, 2: 3, 3: 2, 4: 1}
    layer = X[[0] * 5], random(hierarchy.size, 6), random(hierarchy.size)
    losses, _ = run("HSoftmax", *layer, np.int32(range(5)), outputs=2, hierarchy=hierarchy.SerializeToString())
    assert np.exp(-losses).sum() == pytest.approx(1)
    names, scores = run("HSoftmaxSearch", *layer, outputs=2, tree=tree.SerializeToString(), beam=99.0, topN=8)
    found = {int(name): score for name, score in zip(names[0], scores[0], strict=True) if name}
    assert found == pytest.approx(dict(enumerate(losses)))


def test_samples_follow_their_weights():
    (picks,) = run("WeightedMultiSampling", np.float32([1, 0, 3]), num_samples=4000, random_seed=1)
    np.testing.assert_allclose(np.bincount(picks) / 4000, [0.25, 0, 0.75], atol=0.03)


@pytest.mark.parametrize(("kind", "dtype"), [("FP32MomentumSGDUpdate", "f4"), ("FP16MomentumSGDUpdate", "f2")])
def test_momentum_with_weight_decay(kind, dtype):
    gradient, moment, weight = (random(6, seed=seed).astype(dtype) for seed in range(3))
    found = run(kind, gradient, moment, np.float32([0.1]), weight, outputs=3, momentum=0.9, weight_decay=0.2)
    step = 0.9 * moment + 0.1 * (gradient + 0.2 * weight)
    np.testing.assert_allclose(found, [step, step, weight - step], atol=10 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("to", "dtype"), [("int32", np.int32), ("int64", np.int64)])
def test_a_float_out_of_range_becomes_the_lowest_integer(to, dtype):
    (found,) = run("Cast", np.float32([np.inf, -np.inf, np.nan, 1e30, -1e30, -2.9, 2e9]), to=to)
    assert found.tolist() == [np.iinfo(dtype).min] * 5 + [-2, 2 * 10**9]


@pytest.mark.parametrize(("kind", "search"), [("ArgMax", np.argmax), ("ArgMin", np.argmin)])
def test_the_position_of_an_extreme_is_that_of_the_first_nan(kind, search):
    values = np.float32([[1, np.nan, 9, np.nan, -9], [1, 2, -9, 9, -np.nan]])
    assert run(kind, values, keepdims=0)[0].tolist() == search(values, -1).tolist()
