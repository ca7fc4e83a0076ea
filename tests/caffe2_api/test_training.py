import numpy as np
import pytest

from caffe2.python import brew, core, memonger, optimizer, workspace
from caffe2.python.model_helper import ModelHelper
from caffe2.python.modeling.gradient_clipping import GradientClipping
from caffe2.python.modeling.initializers import PseudoFP16Initializer
from caffe2.python.models import resnet
from caffe2.python.optimizer_context import UseOptimizer

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def run(kind, inputs, outputs=("y",), **arguments):
    for name, value in inputs.items():
        workspace.FeedBlob(name, value)
    workspace.RunOperatorOnce(core.CreateOperator(kind, list(inputs), list(outputs), **arguments))
    return [workspace.FetchBlob(name) for name in outputs]


def descend(build, start, gradients, indices=None):
    """The parameter after one step for each gradient."""
    model = ModelHelper("descend")
    weights = model.param_init_net.GivenTensorFill([], "w", shape=start.shape, values=start.ravel())
    model.AddParameter(weights)
    read = weights if indices is None else model.net.Gather([weights, "indices"], "rows")
    model.AddGradientOperators([model.net.Mul([read, "slope"], "loss")])
    build(model)
    workspace.RunNetOnce(model.param_init_net)
    for gradient in gradients:
        workspace.FeedBlob("slope", gradient)
        workspace.FeedBlob("indices", np.int32([]) if indices is None else indices)
        workspace.RunNetOnce(model.net)
    return workspace.FetchBlob(weights)


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize(
    ("ours", "theirs", "settings"),
    [
        (lambda model: optimizer.build_sgd(model, 0.1), "SGD", {}),
        (lambda model: optimizer.build_sgd(model, 0.1, momentum=0.9), "SGD", {"momentum": 0.9, "nesterov": True}),
        (lambda model: optimizer.build_sgd(model, 0.1, momentum=0.9, nesterov=False), "SGD", {"momentum": 0.9}),
        (
            lambda model: optimizer.build_adagrad(model, 0.1, weight_decay=0.2),
            "Adagrad",
            {"eps": 1e-4, "weight_decay": 0.2},
        ),
        (lambda model: optimizer.build_adadelta(model, 0.1), "Adadelta", {"rho": 0.95, "eps": 1e-4}),
    ],
)
def test_optimizers_agree_with_pytorch(ours, theirs, settings, is_sparse):
    torch = pytest.importorskip("torch")
    start, gradients = floats(300, 70), floats(4, 300, 70)
    wanted = torch.tensor(start)
    steps = getattr(torch.optim, theirs)([wanted], lr=0.1, **settings)
    for gradient in gradients:
        wanted.grad = torch.tensor(gradient)
        steps.step()
    order = RANDOM.permutation(300)
    found = descend(ours, start, gradients[:, order], order) if is_sparse else descend(ours, start, gradients)
    np.testing.assert_allclose(found, wanted, atol=1e-4)


@pytest.mark.parametrize("indices", [None, np.arange(30)])
def test_adam_agrees_with_its_formula(indices):
    start, gradients = floats(30, 7), floats(4, 30, 7)
    wanted, moment, squares = start.astype(float), 0, 0
    # The counter has advanced before the first update reads it, so the bias correction starts at 2.
    for step, gradient in enumerate(gradients, 2):
        moment, squares = 0.9 * moment + 0.1 * gradient, 0.999 * squares + 0.001 * gradient**2
        wanted -= 0.1 * np.sqrt(1 - 0.999**step) / (1 - 0.9**step) * moment / (np.sqrt(squares) + 1e-8)
    found = descend(lambda model: optimizer.build_adam(model, 0.1), start, gradients, indices)
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_repeated_rows_are_updated_in_order():
    table, indices, gradient = floats(50, 33), RANDOM.integers(50, size=3000), floats(3000, 33)
    wanted, squares = table.copy(), np.zeros_like(table)
    for row, values in zip(indices, gradient, strict=True):
        squares[row] += values**2
        wanted[row] -= 0.1 * values / (np.sqrt(squares[row]) + 1e-4)
    found = descend(lambda model: optimizer.build_adagrad(model, 0.1), table, [gradient], indices)
    np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize("index", [-1, 4])
def test_a_row_outside_the_table_is_an_error_and_nothing_is_written(index):
    table = floats(4, 2)
    inputs = {"w": table, "h": table**2, "i": np.int64([0, index]), "g": floats(2, 2), "lr": np.float32([1])}
    with pytest.raises(RuntimeError, match=f'"i" holds {index}, which is outside the range 0..4'):
        run("SparseAdagrad", inputs, ["w", "h"])
    np.testing.assert_array_equal(workspace.FetchBlob("w"), table)
    with pytest.raises(RuntimeError, match="outside the range"):
        run("SparseLengthsSum", {"w": table, "i": inputs["i"], "lengths": np.int32([2])})


@pytest.mark.parametrize("mode", ["Sum", "Mean"])
def test_embedding_bags_agree_with_pytorch(mode):
    torch = pytest.importorskip("torch")
    lengths = RANDOM.integers(12, size=400, dtype=np.int32)
    table, indices, dy = floats(100, 37), RANDOM.integers(100, size=lengths.sum()), floats(400, 37)
    weights = torch.tensor(table, requires_grad=True)
    offsets = torch.tensor(np.cumsum(lengths) - lengths)
    wanted = torch.nn.functional.embedding_bag(torch.tensor(indices), weights, offsets, mode=mode.lower())
    wanted.backward(torch.tensor(dy))

    net = core.Net("bags")
    bags = getattr(net, f"SparseLengths{mode}")(["table", "indices", "lengths"], "bags")
    gradient = net.AddGradientOperators({bags: core.BlobReference("dy")})["table"]
    net.SparseToDense([gradient.indices, gradient.values, "table"], "dense")
    for name, value in {"table": table, "indices": indices, "lengths": lengths, "dy": dy}.items():
        workspace.FeedBlob(name, value)
    workspace.RunNetOnce(net)
    np.testing.assert_allclose(workspace.FetchBlob(bags), wanted.detach(), atol=1e-5)
    np.testing.assert_allclose(workspace.FetchBlob("dense"), weights.grad, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({"policy": "step", "stepsize": 2, "gamma": 0.5}, [1, 1, 0.5, 0.5, 0.25]),
        ({"policy": "poly", "max_iter": 4, "power": 2.0}, [1, 9 / 16, 1 / 4, 1 / 16, 0]),
        ({"policy": "linearWarmup", "num_iter": 2, "start_multiplier": 0.5}, [0.5, 0.75, 1, 1]),
        ({"policy": "cyclical", "max_lr": 6.0, "stepsize": 2, "decay": 0.5}, [1, 2, 3, 2, 1, 1.5, 2]),
        ({"policy": "cosine", "min_lr": 0.0, "max_lr": 1.0, "period": 2, "lr_shrink": 0.5}, [1, 0.5, 0.5, 0.25]),
    ],
)
def test_learning_rate_policies(settings, factors):
    rates = [run("LearningRate", {"i": np.int64([i])}, base_lr=-2.0, **settings)[0] for i in range(len(factors))]
    np.testing.assert_allclose(rates, -2 * np.array(factors), atol=1e-6)


def small_resnet():
    model = ModelHelper("small")
    probabilities = resnet.create_resnet_32x32(model, "data", 3, 1, 4)
    loss = model.AveragedLoss(model.LabelCrossEntropy([probabilities, "label"], "losses"), "loss")
    model.AddGradientOperators([loss])
    optimizer.build_sgd(model, 0.002, momentum=0.5)
    model.param_init_net.set_rand_seed(3)
    return model


def train(model, net):
    workspace.ResetWorkspace()
    workspace.FeedBlob("data", np.random.default_rng(1).random((4, 3, 32, 32), np.float32))
    workspace.FeedBlob("label", np.arange(4, dtype=np.int32))
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(net)
    return [workspace.RunNet(model.net) and float(workspace.FetchBlob("loss")) for _ in range(4)]


def test_a_seeded_run_learns_and_repeats_exactly():
    model = small_resnet()
    losses = train(model, model.net)
    assert losses[-1] < losses[0]
    assert train(model, model.net) == losses


@pytest.mark.parametrize(
    "share",
    [
        lambda model: memonger.share_grad_blobs(model.net, ["loss"], model.param_to_grad.values(), "", None, True),
        lambda model: memonger.optimize_inference_fast(model.Proto(), ["loss"]),
        lambda model: (
            memonger.optimize_interference(
                model.Proto(), ["loss"], algo=memonger.AssignmentAlgorithm.DYNAMIC_PROGRAMMING
            ).net
        ),
    ],
)
def test_sharing_blobs_changes_no_result(share):
    model = small_resnet()
    wanted, blobs = train(model, model.net), len(workspace.Blobs())
    shared = share(model)
    assert train(model, shared) == wanted
    assert len(workspace.Blobs()) < blobs - 20
    assert memonger.verify_graph_equality(model.Proto(), shared)


def test_releasing_blobs_changes_no_result():
    model = small_resnet()
    released = memonger.release_blobs_when_used(model.Proto(), ["loss"])
    assert any(operator.type == "Free" for operator in released.op)
    assert train(model, released) == train(model, model.net)


def test_a_block_chooses_the_optimizer_of_its_parameters():
    model = ModelHelper("mixed")
    with UseOptimizer({"BIAS": optimizer.AdagradOptimizer()}):
        hidden = brew.fc(model, "data", "a", 2, 2)
    model.AddGradientOperators([brew.fc(model, hidden, "b", 2, 2)])
    optimizer.build_adam(model, 0.1)
    updates = {operator.output[0]: operator.type for operator in model.Proto().op if operator.type.startswith("Ada")}
    assert updates == {"a_w": "Adam", "a_b": "Adagrad", "b_w": "Adam", "b_b": "Adam"}


@pytest.mark.parametrize("by_rate", [False, True])
def test_clipping_limits_the_step(by_rate):
    def build(model):
        if not by_rate:
            GradientClipping("by_norm", clip_threshold=1.0)(model.net, grad_map=model.param_to_grad)
        optimizer.build_sgd(model, 1.0, max_gradient_norm=1.0 if by_rate else None)

    np.testing.assert_allclose(descend(build, np.zeros(2, np.float32), [np.float32([3, 4])]), [-0.6, -0.8], atol=1e-6)


def test_a_float16_parameter_keeps_steps_that_its_precision_would_lose():
    model = ModelHelper("half")
    weights = model.create_param("w", [2], PseudoFP16Initializer("ConstantFill", value=1.0))
    model.AddGradientOperators([model.net.HalfToFloat(weights, "loss")])
    optimizer.build_multi_precision_sgd(model, 1e-4)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    workspace.RunNet(model.net, 100)
    np.testing.assert_allclose(workspace.FetchBlob(weights), [0.99, 0.99], atol=1e-3)


def test_assignments_can_be_computed_and_applied_by_hand():
    net = core.Net("chain")
    net.Exp("x", "a").Negative([], "b").Abs([], "c").Log([], "y")
    ranges = memonger.compute_ranges(net.Proto().op)
    groups = memonger.compute_assignments(ranges, ["x", "y"], memonger.AssignmentAlgorithm.GREEDY)
    memonger.verify_assignments(groups)
    memonger.apply_assignments(net.Proto(), memonger.compute_blob_assignments(groups))
    assert [operator.output[0] for operator in net.Proto().op] == ["c", "b", "c", "y"]


def test_the_longest_chain_runs_first_and_overwrites_wait_for_readers():
    pytest.importorskip("networkx")
    net = core.Net("order")
    net.Copy("x", "short")
    net.Sum([net.Copy("w", "a").Copy([], "long"), "short"], "x")
    graph = memonger.compute_interference_graph(net.Proto().op)
    assert memonger.topological_sort_traversal_longest_path(graph) == [1, 2, 0, 3]
