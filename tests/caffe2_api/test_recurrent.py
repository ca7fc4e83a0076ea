import itertools

import numpy as np
import pytest
import torch

from caffe2.python import core, crf, gru_cell, memonger, model_helper, recurrent, rnn_cell, workspace

STEPS, BATCH, SIZE = 4, 3, 5
LENGTHS = np.int32([4, 2, 0])


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def feed(**arrays):
    for name, array in arrays.items():
        workspace.FeedBlob(name, array)


def weighted_loss(model, *outputs):
    """A loss in which each element has a weight of its own."""
    terms = [model.net.SumElements(model.net.Sin(model.net.Scale(blob, scale=1.3))) for blob in outputs]
    return model.net.Sum(terms, "loss")


def initialize(model):
    model.param_init_net.set_rand_seed(1)
    workspace.RunNetOnce(model.param_init_net)
    for number, parameter in enumerate(model.params):
        shape = workspace.FetchBlob(parameter).shape
        workspace.FeedBlob(parameter, np.random.default_rng(number).uniform(-0.6, 0.6, shape).astype(np.float32))


def check_slopes(model, names):
    """Holds each gradient against finite differences along a random direction."""
    gradients = model.AddGradientOperators(["loss"])
    initialize(model)
    workspace.CreateNet(model.net)

    def loss_at(name, value):
        workspace.FeedBlob(name, value)
        workspace.RunNet(model.net)
        return float(workspace.FetchBlob("loss"))

    for name in [*names, *model.params]:
        value = workspace.FetchBlob(name)
        step = 2e-3 * random(*value.shape)
        wanted = (loss_at(name, value + step) - loss_at(name, value - step)) / 2
        loss_at(name, value)
        assert (workspace.FetchBlob(gradients[name]) * step).sum() == pytest.approx(wanted, rel=2e-2, abs=3e-5), name


@pytest.mark.parametrize("options", [{}, {"memory_optimization": True}, {"static_rnn_unroll_size": STEPS}])
def test_a_stacked_lstm_trains_as_pytorchs(options):
    model, firsts = model_helper.ModelHelper(), {f"first{i}": random(i + 1, BATCH, SIZE)[-1:] for i in range(4)}
    outputs = rnn_cell.LSTM(model, "x", None, list(firsts), 2, [SIZE, SIZE], "s", (0, 3), **options)
    gradients = model.AddGradientOperators([weighted_loss(model, outputs[0], outputs[3])])
    feed(x=random(STEPS, BATCH, 2), **firsts)
    initialize(model)
    workspace.CreateNet(model.net)
    workspace.RunNet(model.net, 2)

    def reordered(name):
        return torch.tensor(workspace.FetchBlob(name)).unflatten(0, (4, SIZE))[[0, 1, 3, 2]].flatten(0, 1)

    layers, theirs = torch.nn.LSTM(2, SIZE, 2), {}
    for layer, prefix in enumerate(["s/i2h", "s/layer_1/i2h"]):
        for side, stem in ("ih", prefix), ("hh", f"s/layer_{layer}/gates_t"):
            for kind in "weight", "bias":
                theirs[f"{stem}_{kind[0]}"] = parameter = getattr(layers, f"{kind}_{side}_l{layer}")
                parameter.data = reordered(f"{stem}_{kind[0]}")
    x, *states = (torch.tensor(workspace.FetchBlob(name), requires_grad=True) for name in ["x", *firsts])
    y, (_, cell) = layers(x, (torch.cat(states[::2]), torch.cat(states[1::2])))
    ((1.3 * y).sin().sum() + (1.3 * cell[-1]).sin().sum()).backward()

    np.testing.assert_allclose(workspace.FetchBlob(outputs[0]), y.detach(), atol=1e-5)
    for name, tensor in zip(["x", *firsts], [x, *states], strict=True):
        np.testing.assert_allclose(workspace.FetchBlob(gradients[name]), tensor.grad, atol=1e-5)
    for name, parameter in theirs.items():
        np.testing.assert_allclose(reordered(gradients[name]), parameter.grad, atol=1e-4)


@pytest.mark.parametrize(
    ("layer", "states", "options"),
    [
        (rnn_cell.LSTM, None, {"drop_states": True, "forget_bias": 1.0}),
        (rnn_cell.LayerNormMILSTM, None, {}),
        (rnn_cell.BasicRNN, ["first"], {"activation": "tanh"}),
        (gru_cell.GRU, ["first"], {}),
        (gru_cell.GRU, ["first"], {"linear_before_reset": True}),
    ],
)
def test_gradients_with_lengths(layer, states, options):
    model = model_helper.ModelHelper()
    weighted_loss(model, *layer(model, "x", "lengths", states, 2, SIZE, "s", (0, 1), **options)[:2])
    feed(x=random(STEPS, BATCH, 2), lengths=LENGTHS, first=random(BATCH, SIZE))
    check_slopes(model, ["x", *(states or [])])


@pytest.mark.parametrize("kind", list(rnn_cell.AttentionType))
def test_attention_gradients(kind):
    model, firsts = model_helper.ModelHelper(), ["hidden", "cell", "context"]
    encoder = 3, "encoded", "encoded_lengths"
    outputs = rnn_cell.LSTMWithAttention(
        model, "x", "lengths", *firsts, *encoder, 2, SIZE, "s", kind, attention_memory_optimization=True
    )
    weighted_loss(model, outputs[0], outputs[4])
    feed(x=random(STEPS, BATCH, 2), lengths=LENGTHS, encoded=random(6, BATCH, 3), encoded_lengths=np.int32([6, 1, 3]))
    feed(hidden=random(SIZE), cell=random(BATCH, SIZE), context=random(1, BATCH, 3))
    check_slopes(model, ["x", "encoded", *firsts])


def test_shared_blobs_leave_the_gradients_as_they_were():
    model = model_helper.ModelHelper()
    below = rnn_cell.LSTM(model, "x", "lengths", None, 2, SIZE, "below")[0]
    model.AddGradientOperators([weighted_loss(model, rnn_cell.LSTM(model, below, None, None, SIZE, SIZE, "top")[0])])
    gradients = set(model.param_to_grad.values())
    shared = memonger.share_grad_blobs(model.net, ["loss"], gradients, "", share_activations=True)
    assert any(name.endswith("_shared") for op in shared.op if op.type.startswith("Recurrent") for name in op.output)
    results = []
    for net in model.net, shared:
        workspace.ResetWorkspace()
        feed(x=random(STEPS, BATCH, 2), lengths=LENGTHS)
        initialize(model)
        workspace.RunNetOnce(net)
        results.append([workspace.FetchBlob(name).tolist() for name in gradients])
    assert results[0] == results[1]


def running_sum(model, **options):
    step = core.Net("step")
    links = {"old": step.Sum(["old", "x_t", "bias"], "new")}
    return recurrent.recurrent_net(model.net, step, [("x_t", "x")], [("old", "first")], links, **options)


def test_a_step_that_only_hands_its_gradient_on():
    model = model_helper.ModelHelper()
    weighted_loss(model, running_sum(model)[0])
    feed(x=random(STEPS, BATCH, SIZE), first=random(BATCH, SIZE), bias=random(1, BATCH, SIZE))
    check_slopes(model, ["x", "first", "bias"])


def test_the_number_of_steps_may_change_between_runs():
    model = model_helper.ModelHelper()
    every, last = running_sum(model)
    feed(x=random(1, BATCH, SIZE), first=random(SIZE), bias=np.zeros((1, BATCH, SIZE), np.float32))
    workspace.CreateNet(model.net)
    for steps in 2, 0, 5:
        feed(x=random(steps, BATCH, SIZE))
        workspace.RunNet(model.net)
        sums = random(SIZE) + random(steps, BATCH, SIZE).cumsum(0)
        np.testing.assert_allclose(workspace.FetchBlob(every), sums, atol=1e-5)
        np.testing.assert_allclose(workspace.FetchBlob(last)[0, 0], sums[-1, 0] if steps else random(SIZE), atol=1e-5)


def test_mistakes_are_named():
    model = model_helper.ModelHelper()
    every, _ = running_sum(model, forward_only=True)
    with pytest.raises(RuntimeError, match="forward_only"):
        model.net.AddGradientOperators([every])
    feed(x=random(STEPS, BATCH, SIZE), first=random(BATCH + 1, SIZE), bias=random(1, BATCH, SIZE))
    with pytest.raises(RuntimeError, match=r"initial state has the shape \[4, 5\]"):
        workspace.RunNetOnce(model.net)


@pytest.mark.parametrize("batch_first", [False, True])
def test_inference_lstm_is_pytorchs(batch_first):
    torch.manual_seed(0)
    options = {"num_layers": 2, "bidirectional": True, "batch_first": batch_first}
    layers, x = torch.nn.LSTM(2, SIZE, **options).requires_grad_(False), torch.randn(STEPS, BATCH, 2)
    states = torch.randn(2, 4, STEPS if batch_first else BATCH, SIZE)
    inputs = {f"input{i}": tensor.numpy() for i, tensor in enumerate([x, *states, *layers.parameters()])}
    feed(**inputs)
    workspace.RunOperatorOnce(core.CreateOperator("InferenceLSTM", list(inputs), ["y", "h", "c"], **options))
    y, lasts = layers(x, tuple(states))
    for name, wanted in zip("yhc", [y, *lasts], strict=True):
        np.testing.assert_allclose(workspace.FetchBlob(name), wanted, atol=1e-5)


def test_beam_search_without_pruning_is_exact():
    probabilities = torch.tensor(random(4, 1, 3)).softmax(2).numpy()
    totals = {}
    for path in itertools.product(range(3), repeat=4):
        labels = tuple(label for label, _ in itertools.groupby(path) if label)
        totals[labels] = totals.get(labels, 0) + probabilities[range(4), 0, path].prod()
    best = sorted(totals, key=totals.get, reverse=True)[:3]
    feed(p=probabilities)
    options = {"beam_width": 100, "num_candidates": 3, "prune_threshold": 0.0}
    workspace.RunOperatorOnce(core.CreateOperator("CTCBeamSearchDecoder", "p", ["sizes", "labels", "mass"], **options))
    assert workspace.FetchBlob("sizes").tolist() == [len(labels) for labels in best]
    assert workspace.FetchBlob("labels").tolist() == [label for labels in best for label in labels]
    np.testing.assert_allclose(workspace.FetchBlob("mass"), [totals[labels] for labels in best], rtol=1e-5)


def test_a_crf_agrees_with_a_sum_over_all_paths():
    model, scores, labels = model_helper.ModelHelper(), random(4, 3), (2, 0, 0, 1)
    layer = crf.CRFWithLoss(model, 3)
    model.net.Copy(layer.crf_loss("scores", "labels"), "loss")
    predictions = layer.update_predictions("scores")
    feed(scores=scores, labels=np.int32(labels))
    check_slopes(model, ["scores"])
    transitions = workspace.FetchBlob(layer.transitions)
    paths = itertools.product(range(3), repeat=4)
    totals = {path: scores[range(4), path].sum() + transitions[(3, *path), (*path, 4)].sum() for path in paths}
    assert workspace.FetchBlob("loss") == pytest.approx(np.logaddexp.reduce([*totals.values()]) - totals[labels], 1e-4)
    assert tuple(workspace.FetchBlob(predictions).argmax(1)) == max(totals, key=totals.get)
