"""Adagrad's schedules, BMUF, a CRF over several sequences, and gradients that Caffe2 lacked."""

import numpy as np
import pytest
import torch

from caffe2.python import core, crf, data_parallel_model, model_helper, optimizer, workspace

START = np.float32([[4, -1], [3, 0.5], [-2, 6]])


def adagrad_steps(count, *also, sparse=False, **options):
    """The parameter and the blobs `also`, after each step on a gradient of ones."""
    init_net, net = core.Net("init"), core.Net("step")
    gradient = net.Const(np.ones_like(START))
    if sparse:
        gradient = core.GradientSlice(net.Const([0, 1, 2], dtype=np.int64), gradient)
    optimizer.AdagradOptimizer(0.1, **options)(net, init_net, init_net.Const(START, "w"), gradient)
    workspace.RunNetOnce(init_net)
    workspace.CreateNet(net)
    return np.stack([workspace.RunNet(net) and workspace.FetchBlobs(["w", *also]) for _ in range(count)], 1)


def test_an_exponential_average():
    w, average = adagrad_steps(6, "w_ema", ema_options={"ema_alpha": 0.75, "ema_start": 3, "ema_end": 6, "ema_step": 2})
    np.testing.assert_allclose(average[-1], 0.75 * (0.75 * w[1] + 0.25 * w[2]) + 0.25 * w[4], rtol=1e-5)


def test_an_even_average_is_fed_back():
    (plain,) = adagrad_steps(4)
    options = {"swa_avg_start_it": 2, "swa_avg_end_it": 5, "swa_feedback_start_it": 5, "swa_feedback_end_it": 6}
    (w,) = adagrad_steps(5, swa_options=options)
    np.testing.assert_allclose(w[-1], plain[1:].mean(0), rtol=1e-5)


@pytest.mark.parametrize("sparse", [False, True])
def test_pruned_weights_stay_zero(sparse):
    options = {"mask_tensor": np.float32([[0, 1], [1, 1], [1, 1]]), "prune_delays": [2], "prune_ratios": [0.5]}
    (w,) = adagrad_steps(4, sparse=sparse, pruning_options=options)
    assert [np.flatnonzero(step == 0).tolist() for step in w] == [[0], *[[0, 1, 3]] * 3]


@pytest.mark.parametrize("nesterov", [False, True])
def test_bmuf_filters_the_mean_of_the_copies(nesterov):
    targets = np.float32([[1, 2], [5, -4]])

    def forward(model, scale):
        w = model.param_init_net.ConstantFill([], "w", shape=[2])
        model.AddParameter(w)
        return [model.net.SquaredL2Distance([w, "target"]).Scale(scale=scale)]

    def update(model):
        (w,) = model.GetParams()
        model.net.Sub([w, model.net.Scale(model.param_to_grad[w], scale=0.2)], w)

    model = model_helper.ModelHelper("bmuf")
    data_parallel_model.Parallelize_CPU_BMUF(
        model, lambda model: None, forward, update, 0.9, devices=[0, 1], nesterov=nesterov, warmup_iterations=1
    )
    for device, target in enumerate(targets):
        workspace.FeedBlob(f"cpu_{device}/target", target)
    data_parallel_model.RunInitNet(model)
    data_parallel_model.RunWarmup(model)
    merged, velocity = 0.1 * targets[0], 0
    for _ in range(3):
        data_parallel_model.RunNet(model, 2)
        copies = targets + (merged - targets) * 0.9**2
        earlier, velocity = velocity, 0.5 * velocity + 0.9 * (copies.mean(0) - merged)
        merged = merged + velocity - (0.5 * (velocity - earlier) if nesterov else 0)
    np.testing.assert_allclose(workspace.FetchBlobs(["cpu_0/w", "cpu_1/w"]), [merged] * 2, rtol=1e-5)


def test_a_crf_over_several_sequences_is_the_sum_of_each():
    random = np.random.default_rng(0)
    scores, labels = random.normal(size=(7, 3)).astype(np.float32), random.integers(3, size=7)
    workspace.FeedBlob("transitions", random.normal(size=(5, 5)).astype(np.float32))

    def loss(rows, lengths=None):
        model = model_helper.ModelHelper("crf")
        workspace.FeedBlob("scores", scores[rows])
        workspace.FeedBlob("labels", labels[rows])
        given = lengths and model.net.Const(lengths, dtype=np.int32)
        total = crf.CRFWithLoss(model, 3, core.BlobReference("transitions")).crf_loss("scores", "labels", given)
        gradients = model.AddGradientOperators([total])
        workspace.RunNetOnce(model.param_init_net)
        workspace.RunNetOnce(model.net)
        return workspace.FetchBlobs([total, gradients["transitions"], gradients["scores"]])

    first, second, both = loss(slice(0, 2)), loss(slice(2, 6)), loss(slice(7), [2, 4])
    np.testing.assert_allclose(both[0], first[0] + second[0], atol=1e-4)
    np.testing.assert_allclose(both[1], first[1] + second[1], atol=1e-4)
    np.testing.assert_allclose(both[2], [*first[2], *second[2], [0, 0, 0]], atol=1e-4)


@pytest.mark.parametrize("transposed", [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize(
    "shapes", [([2, 1, 4, 3], [5, 3, 2]), ([2, 4, 3], [3, 5]), ([3], [2, 3, 4]), ([2, 4, 3], [3]), ([3], [3])]
)
def test_the_gradient_of_a_product_that_broadcasts(shapes, transposed):
    torch.manual_seed(0)
    factors = [torch.randn(shape, requires_grad=True) for shape in shapes]
    (factors[0] @ factors[1]).square().sum().backward()

    def as_given(values, flag):
        return (values.mT if flag and values.ndim > 1 else values).detach().numpy()

    for name, factor, flag in zip("ab", factors, transposed, strict=True):
        workspace.FeedBlob(name, as_given(factor, flag))
    net = core.Net("product")
    product = net.BatchMatMul(["a", "b"], broadcast=1, trans_a=transposed[0], trans_b=transposed[1])
    gradients = net.AddGradientOperators([product.Sqr().SumElements()])
    workspace.RunNetOnce(net)
    for name, factor, flag in zip("ab", factors, transposed, strict=True):
        np.testing.assert_allclose(workspace.FetchBlob(gradients[name]), as_given(factor.grad, flag), atol=1e-3)


def test_the_operators_of_a_saved_step_net():
    for name, values in {"t": np.int32([1]), "state": np.zeros((4, 2), np.float32), "dy": START}.items():
        workspace.FeedBlob(name, values)
    net = core.Net("step")
    net.rnn_internal_accumulate_gradient_input(["t", "dy", "state"], "state", offset=1)
    net.rnn_internal_apply_link(["t", "state"], ["window", "state"], offset=1, window=1)
    net.Negative("window", "window")
    workspace.RunNetOnce(net)
    assert workspace.FetchBlob("state").tolist() == [[0, 0], [0, 0], [-3, -0.5], [0, 0]]
