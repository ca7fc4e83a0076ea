"""Layers and regularizers, against their formulas in NumPy and PyTorch."""

import numpy as np
import pytest
import torch
from caffe2.python.layers.fc import FC
from torch.nn import functional as F

from caffe2.python import core, optimizer, regularizer, schema, workspace
from caffe2.python import layer_model_instantiator as instantiator
from caffe2.python.layer_model_helper import LayerModelHelper
from caffe2.python.normalizer import LayerNormalizer

random = np.random.default_rng(0)
X = random.normal(size=(6, 4)).astype(np.float32)
x = torch.tensor(X)
BITS = np.float32([0, 1, 1, 0, 1, 0])
bits = torch.tensor(BITS)
WEIGHT = np.float32([1, 2, 3, 1, 2, 3])
weight = torch.tensor(WEIGHT)
CLASSES = np.int32([0, 3, 1, 2, 2, 0])
LENGTHS, IDS, SCORES = np.int32([2, 1, 3]), np.int64([4, 0, 2, 2, 5, 1]), np.float32([1, 2, 3, 4, 5, 6])
ID = schema.Scalar(np.int64, IDS, schema.Metadata(categorical_limit=6))
TABLE = ("GivenTensorFill", {"values": X})


def record(**arrays):
    fields = {name: column(a) if isinstance(a, np.ndarray) else a for name, a in arrays.items()}
    return schema.Struct(*fields.items())


def run(layer, values, *args, **kwargs):
    """The columns that a layer gives in a step of training."""
    model = LayerModelHelper("model", schema.Struct(("input", values)), schema.Struct())
    model.default_optimizer = optimizer.SgdOptimizer(0.1)
    schema.FeedRecord(model.input_feature_schema, values.field_blobs())
    add = getattr(model, layer) if isinstance(layer, str) else lambda column: layer(model, column)
    output = add(model.input_feature_schema.input, *args, **kwargs)
    if isinstance(output, schema.Scalar):
        model.loss = model.SumElements(output, 1)
    for net in instantiator.generate_training_nets(model):
        workspace.RunNetOnce(net)
    return workspace.FetchBlobs(output.field_blobs())


def entropies(labels=bits):
    return F.binary_cross_entropy_with_logits(x[:, 0], labels, reduction="none")


def lists(reduce):
    return np.stack([reduce(rows) for rows in np.split(X[IDS], [2, 3])])


def column(values):
    return schema.Scalar((values.dtype, values.shape[1:]), values)


LOGITS = {"label": BITS, "logit": X[:, :1]}
PAIRS = record(pos_prediction=X[:3, 0], neg_prediction=schema.List(column(X[:, 1]), LENGTHS))
GAPS = x[:, 1] - x[[0, 0, 1, 2, 2, 2], 0]
ID_LIST = schema.List(ID, LENGTHS)
SCORED = schema.Map(ID, column(SCORES), lengths_blob=LENGTHS)
LOSSES = schema.Tuple(column(np.float32([2])), column(np.float32([6])))
CASES = [
    ("BatchLRLoss", record(**LOGITS, weight=WEIGHT), {}, (entropies() * weight).mean()),
    ("BatchLRLoss", record(**LOGITS), {"pos_label_target": 0.9, "average_loss": False}, entropies(0.9 * bits).sum()),
    ("BatchLRLoss", record(**LOGITS), {"focal_gamma": 2}, (entropies() * (bits - x[:, 0].sigmoid()) ** 2).mean()),
    ("BatchLRLoss", record(**LOGITS), {"task_gamma": 0.5, "homotopy_weighting": True}, entropies().mean() / 2),
    ("BatchLRLoss", record(**LOGITS, log_variance=WEIGHT), {}, (entropies() / weight.exp() + weight).mean() / 2),
    ("BatchMSELoss", record(label=BITS, prediction=X[:, :1]), {}, F.mse_loss(x[:, 0], bits) / 2),
    ("BatchHuberLoss", record(label=BITS, prediction=X[:, :1]), {"delta": 0.7}, F.huber_loss(x[:, 0], bits, delta=0.7)),
    ("BPRLoss", PAIRS, {}, F.softplus(GAPS).sum()),
    ("MarginRankLoss", PAIRS, {"margin": 0.5, "average_loss": True}, (GAPS + 0.5).relu().mean()),
    (
        "BatchSoftmaxLoss",
        record(label=CLASSES, prediction=X),
        {"label_smoothing_matrix": 0.8 * np.eye(4) + 0.05},
        F.cross_entropy(x, torch.tensor(CLASSES).long(), label_smoothing=0.2),
    ),
    ("FC", column(X), {"output_dims": 6, "weight_init": TABLE, "bias_init": ("ConstantFill", {})}, X @ X.T),
    ("BatchNormalization", column(X), {}, F.batch_norm(x, None, None, training=True)),
    (LayerNormalizer(0.01, scale_init_value=2), column(X), {}, 2 * F.layer_norm(x, [4], eps=0.01)),
    (
        "PairwiseSimilarity",
        record(all_embeddings=X.reshape(2, 3, 4)),
        {"output_dim": 9, "pairwise_similarity_func": "cosine_similarity"},
        F.cosine_similarity(x.view(2, 3, 1, 4), x.view(2, 1, 3, 4), -1).flatten(1),
    ),
    *(
        ("SparseLookup", ids, {"inner_shape": 4, "reducer": reducer, "weight_init": TABLE}, wanted)
        for ids, reducer, wanted in [
            (ID_LIST, "Mean", lists(lambda rows: rows.mean(0))),
            (ID_LIST, "Max", lists(lambda rows: rows.max(0))),
            (ID_LIST, "Sqrt", lists(lambda rows: rows.sum(0) / len(rows) ** 0.5)),
            (ID_LIST, "LogSumExp", lists(lambda rows: np.log(np.exp(rows).sum(0)))),
            (SCORED, "None", X[IDS]),
            (SCORED, "WeightedMean", np.add.reduceat(X[IDS] * SCORES[:, None], [0, 2, 3]) / LENGTHS[:, None]),
        ]
    ),
    (
        "SparseFeatureHash",
        ID_LIST,
        {"use_hashing": False, "use_divide_mod": True, "divisor": 2, "modulo": 2},
        IDS // 2 % 2,
    ),
    ("BucketWeighted", SCORED, {"bucket_boundaries": [2.5]}, np.ones(6)),
    ("Split", column(X), {"split": [1, 3]}, X[:, 1:]),
    ("ConstantWeight", LOSSES, {"weights": [3, 0.5]}, 9),
    ("HomotopyWeight", LOSSES, {"half_life": 1, "quad_life": 4}, 4),
    ("AdaptiveWeight", LOSSES, {"weights": [1, 2], "estimation_method": "inv_var"}, 14 - np.log(8) / 2),
    ("LabelSmooth", column(BITS), {"smooth_matrix": [0.1, 0.8]}, 0.1 + 0.7 * BITS),
    (
        "ArcCosineFeatureMap",
        column(X),
        {"output_dims": 6, "s": 3, "weight_init": TABLE, "bias_init": ("ConstantFill", {})},
        (X @ X.T).clip(0) ** 3,
    ),
    (
        "RandomFourierFeatures",
        column(X),
        {"output_dims": 6, "sigma": 1, "w_init": TABLE, "b_init": ("ConstantFill", {})},
        np.cos(X @ X.T) / 3**0.5,
    ),
]


@pytest.mark.parametrize(("layer", "values", "arguments", "wanted"), CASES, ids=[str(case[0])[:30] for case in CASES])
def test_a_layer_follows_its_formula(layer, values, arguments, wanted):
    np.testing.assert_allclose(run(layer, values, **arguments)[-1], wanted, rtol=1e-4, atol=1e-5)


def test_features_get_fixed_positions():
    keys, counts = schema.Scalar(np.int32, [7, 3, 5]), np.int32([2, 1])
    values = record(
        floats=schema.Map(keys, column(SCORES[:3]), lengths_blob=counts),
        lists=schema.Map(keys, SCORED, lengths_blob=counts),
    )
    kinds = {"floats": "FLOAT", "lists": "ID_SCORE_LIST"}
    specs = [(field, schema.FeatureSpec(kind, ["a", "b"], [3, 5])) for field, kind in kinds.items()]
    floats, ranges, ids, scores = run("FeatureSparseToDense", values, specs, default_dense_value=np.nan)
    np.testing.assert_equal(floats, [[2, np.nan], [np.nan, 3]])
    assert ranges.tolist() == [[[2, 1], [0, 0]], [[0, 0], [3, 3]]]
    np.testing.assert_equal([ids, scores], [IDS, SCORES])


def test_a_window_that_one_batch_overfills_holds_its_end_in_order():
    np.testing.assert_equal(run("LastNWindowCollector", column(X), 4)[0], X[2:])


@pytest.mark.parametrize(
    ("layer", "values", "arguments", "message"),
    [
        ("FC", ID_LIST, [3], r"FC \"fc\": it got the columns \['lengths', 'values'\], but wants one"),
        ("BatchLRLoss", record(label=BITS), [], r"has the columns \['label'\], but needs the fields"),
        ("SparseLookup", schema.List(IDS, LENGTHS), [4, "Sum"], "need Metadata with a categorical_limit"),
        ("Concat", record(a=X, b=X.reshape(6, 2, 2)), [], "cannot join on axis 1"),
    ],
)
def test_bad_input_names_the_layer(layer, values, arguments, message):
    with pytest.raises(AssertionError, match=message):
        run(layer, values, *arguments)


def test_a_layer_can_be_imported_from_its_former_module():
    assert FC.__name__ == "FC"


@pytest.mark.parametrize(
    ("penalty", "formula"),
    [
        (regularizer.ElasticNet(0.1, 0.2), lambda w: 0.1 * w.abs().sum() + 0.2 * w.square().sum()),
        (regularizer.LpNorm(2, 0.5), lambda w: 2 * w.norm(dim=0).norm(0.5)),
        (regularizer.L0ApproxNorm(2, 2.0, 1), lambda w: 2 * (w.norm(dim=0).clamp(max=2).sum() / 2 - 1)),
        (regularizer.L1NormTrimmed(2, 1), lambda w: 2 * w.abs().sort().values[:, :-1].sum()),
        (regularizer.GroupL1Norm(2, [1, 3]), lambda w: 2 * (w[:, :1].norm() + 3**0.5 * w[:, 1:].norm())),
    ],
)
def test_a_penalty_and_its_gradient(penalty, formula):
    net = core.Net("penalty")
    workspace.FeedBlob("w", X)
    loss = penalty(net, core.Net("init"), core.BlobReference("w"), by="on_loss")
    gradient = net.AddGradientOperators([loss])["w"]
    workspace.RunNetOnce(net)
    w = x.clone().requires_grad_()
    wanted = formula(w)
    wanted.backward()
    np.testing.assert_allclose(workspace.FetchBlob(loss), wanted.item(), rtol=1e-5)
    np.testing.assert_allclose(workspace.FetchBlob(gradient), w.grad, atol=1e-4)
