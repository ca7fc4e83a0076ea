"""Eager tensors and their gradients, held against PyTorch and NumPy."""

import itertools
import operator

import numpy as np
import pytest
import torch
from torch.nn.utils import rnn as torch_rnn

import demitasse as flow
from demitasse.nn.utils import rnn

TYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


def assert_same(ours, theirs):
    assert (str(ours.dtype).split(".")[1], ours.shape) == (str(theirs.dtype).split(".")[1], theirs.shape)
    tolerance = {torch.float64: 1e-11, torch.float32: 1e-4}.get(theirs.dtype, 1e-2 * theirs.is_floating_point())
    np.testing.assert_allclose(ours.double().tolist(), theirs.double().tolist(), tolerance, tolerance)


@pytest.mark.parametrize("operation", ["add", "mul", "truediv", "lt", "eq"])
def test_promotion(operation):
    tensors = [torch.tensor(values).to(getattr(torch, name)) for name in TYPES for values in ([[1], [100]], [3, 2], 2)]
    pairs = [(flow.tensor(tensor), tensor) for tensor in tensors] + [(number, number) for number in (True, 3, 2.5)]
    for (a, torch_a), (b, torch_b) in itertools.product(pairs, repeat=2):
        if flow.is_tensor(a) or flow.is_tensor(b):
            assert_same(getattr(operator, operation)(a, b), getattr(operator, operation)(torch_a, torch_b))


def overwritten(x, y):
    z = x * 1
    z[1] = y[:, 0]
    z[[0, 0], [1, 3]] = y[0, :2]
    z *= x
    z += y[:, 1]
    return z


EXPRESSIONS = [
    lambda x, y: (x + y[:, 0]) * x - 2 / x + abs(-x) ** 1.5 + x**2 + 2 ** x[0],
    lambda x, y: x @ y,
    lambda x, y: x[0] @ y + (x @ y[:, 0]).sum() + x[1] @ x[2],
    lambda x, y: x.view(3, 1, 2, 2) @ y.view(5, 2, 2),
    lambda x, y: x.view(3, 2, 2) @ y[:2],
    lambda x, y: x.T.reshape(2, -1)[:, None, 1::2].expand(2, 4, 3) * y[..., 0].unsqueeze(-1),
    lambda x, y: x.T[1:].view(3, 3, 1).squeeze().flatten().narrow(0, 2, 4) * y.permute(1, 0)[-1],
    lambda x, y: x[[2, 2, 0]][:, [1, 0]].sum() * y[y > 1].mean(),
    lambda x, y: x.sum(0, keepdim=True) * y.mean(-1) + x.max() - y.min(1).values + y.sum((0, 1)),
    lambda x, y: x[:0].sum() + x.clone().transpose(0, 1).contiguous()[1, 2] * y.to(x).double(),
    overwritten,
]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_values_and_gradients(expression, dtype):
    arrays = [np.random.default_rng(0).uniform(0.5, 2, shape).astype(dtype) for shape in [(3, 4), (4, 5)]]
    ours, theirs = ([module.tensor(array, requires_grad=True) for array in arrays] for module in (flow, torch))
    result, wanted = expression(*ours), expression(*theirs)
    assert_same(result, wanted)
    weights = torch.rand_like(wanted)
    result.backward(flow.tensor(weights))
    wanted.backward(weights)
    for leaf, torch_leaf in zip(ours, theirs, strict=True):
        assert_same(leaf.grad, torch_leaf.grad)


def test_integers_and_truth_values():
    theirs = torch.tensor([[200, 3], [0, 90]], dtype=torch.uint8)
    for expression in (
        *(lambda x: x.sum(), lambda x: x**3, lambda x: -x, lambda x: ~x, lambda x: x.long() @ x.long().T),
        *(lambda x: (x > 2) & ~(x > 99), lambda x: x.argmax(), lambda x: x.min(0).indices, lambda x: (x > 0).all(1)),
    ):
        assert_same(expression(flow.tensor(theirs)), expression(theirs))
    assert not (flow.tensor([1], dtype=flow.int32) == 2**32 + 1).any()
    assert flow.ones(2**24 + 3, dtype=flow.uint8).sum().item() == 2**24 + 3


def test_nan_and_no_elements():
    theirs = torch.tensor([[1, np.nan, 5], [2, 4, 3]])
    for expression in lambda x: x.max(1).values, lambda x: x.argmin(1), lambda x: x[:0].mean(), lambda x: x[:0].sum(0):
        assert_same(expression(flow.tensor(theirs)), expression(theirs))


@pytest.mark.parametrize("key", [1, (..., -1), (None, slice(None, None, -2)), (slice(5, 9),), (0, 1, 2), (..., [2, 0])])
def test_indexing_reads_and_writes_as_numpy(key):
    array = np.arange(24).reshape(4, 3, 2).T
    tensor = flow.from_numpy(array.copy("F"), copy=False)
    assert tensor[key].tolist() == array[key].tolist()
    tensor[key] = array[key] = -1
    assert tensor.tolist() == array.tolist()


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda x: x[2], IndexError, "outside"),
        (lambda x: x[0, 0, 0], IndexError, "too many"),
        (lambda x: x.T.view(6), RuntimeError, "reshape"),
        (lambda x: x.reshape(4, -1), RuntimeError, "6 elements"),
        (lambda x: x @ x, RuntimeError, "no matrix product"),
        (lambda x: x + x.T, RuntimeError, "broadcast"),
        (lambda x: x.long().add_(0.5), RuntimeError, "cannot be written"),
        (lambda x: x.to(flow.uint8).fill_(300), RuntimeError, "outside the range"),
        (lambda x: x[:0].max(), RuntimeError, "at least one"),
        (lambda x: x.to("cuda:99"), RuntimeError, "cuda:99 is asked for"),
        (lambda x: bool(x), RuntimeError, "one element"),
        (lambda x: x.sum().backward(), RuntimeError, "requires grad"),
        (lambda x: x.long().requires_grad_(), RuntimeError, "floating-point"),
        (lambda x: x.requires_grad_().add_(1), RuntimeError, "leaf"),
        (lambda x: (x.requires_grad_() * 2)[0].add_(1), RuntimeError, "a view"),
        (lambda x: flow.zeros(2**62), RuntimeError, "no memory"),
        (lambda x: flow.ops.Cnov, AttributeError, "no operator"),
    ],
)
def test_mistakes(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake(flow.ones(2, 3))


def test_repr():
    assert repr(flow.arange(4).view(2, 2)) == "tensor([[0, 1],\n        [2, 3]], dtype=demitasse.int64)"
    assert repr(flow.nn.Parameter(flow.tensor(0.5))) == "Parameter(0.5, dtype=demitasse.float32, requires_grad=True)"


def test_operators_use_the_gradients_of_nets():
    torch.manual_seed(0)
    theirs = [torch.randn(shape, requires_grad=True) for shape in [(2, 3, 5, 5), (4, 3, 3, 3), (4,)]]
    ours = [flow.tensor(tensor, requires_grad=True) for tensor in theirs]
    flow.ops.Reshape(flow.ops.Tanh(flow.ops.Conv(*ours, kernel=3)), shape=[2, -1])[1].sum().backward()
    torch.conv2d(*theirs).tanh()[1].sum().backward()
    for leaf, torch_leaf in zip(ours, theirs, strict=True):
        assert_same(leaf.grad, torch_leaf.grad)


def test_operators_with_several_outputs_or_objects():
    x = flow.ones(4, requires_grad=True)
    flow.ops.Split(x, axis=0, num_outputs=2)[1].sum().backward()
    assert x.grad.tolist() == [0, 0, 1, 1]
    assert flow.ops.RetrieveCount(flow.ops.CreateCounter(init_count=3)).item() == 3


def test_saved_input_that_was_changed_is_an_error():
    weight, data = flow.ones(2, requires_grad=True), flow.ones(2)
    loss = (weight * data).sum()
    data[1:].add_(1)
    with pytest.raises(RuntimeError, match="changed in place"):
        loss.backward()


def test_saved_input_that_numpy_changed_keeps_its_values():
    weight, array = flow.ones(2, requires_grad=True), np.float32([2, 3])
    loss = (weight * flow.from_numpy(array)).sum()
    array[:] = 0
    loss.backward()
    assert weight.grad.tolist() == [2, 3]


def test_view_does_not_miss_the_new_history_of_its_base():
    base = flow.zeros(2)
    view = base[:1]
    base += flow.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="take the view again"):
        view * 2


def test_gradients_accumulate_and_the_tape_is_freed():
    weight = flow.nn.Parameter(flow.tensor([3.0], dtype=flow.bfloat16))
    loss = weight * weight
    loss.backward(retain_graph=True)
    loss.backward()
    with pytest.raises(RuntimeError, match="retain_graph"):
        loss.backward()
    with flow.no_grad():
        weight -= weight.grad / 4
    assert weight.item() == 0 and weight.requires_grad and weight.is_leaf


def test_long_tape_is_dropped_without_recursion():
    total = flow.ones(1, requires_grad=True)
    for _ in range(30_000):
        total = -total
    assert total.item() == 1


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("lengths", [[4, 2, 2], [1, 4, 3]])
def test_packing(batch_first, lengths):
    array, results = np.random.default_rng(0).normal(size=(3, 5, 2) if batch_first else (5, 3, 2)), []
    for module, helpers in (flow, rnn), (torch, torch_rnn):
        x = module.tensor(array, requires_grad=True)
        packed = helpers.pack_padded_sequence(x, lengths, batch_first, enforce_sorted=lengths[0] == 4)
        padded, sizes = helpers.pad_packed_sequence(packed, batch_first, -1.0, total_length=6)
        sequences = [x.reshape(-1, 2)[length : 2 * length] for length in lengths]
        repacked, stacked = helpers.pack_sequence(sequences, False), helpers.pad_sequence(sequences, batch_first, 2.0)
        ((padded**2).sum() + (repacked.data**3).sum() + stacked.sum()).backward()
        results.append([*(part for part in packed if part is not None), padded, sizes, repacked.data, stacked, x.grad])
    for ours, theirs in zip(*results, strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize("lengths", [[1, 2], [2, 0], [3, 1], [2], [2.0, 1.0]])
def test_bad_lengths(lengths):
    with pytest.raises(ValueError, match="lengths"):
        rnn.pack_padded_sequence(flow.ones(2, 2), lengths)


@pytest.mark.parametrize(
    ("name", "arguments", "advice"),
    [
        ("LeakyRelu", {"alhpa": 0.5}, 'did you mean "alpha"'),
        ("MaxPool", {"kernel": 2, "padding": 1}, 'did you mean "pad"'),
        ("Softmax", {"dim": 0}, "its arguments are axis"),
        ("Relu", {"inplace": True}, "it takes no arguments"),
    ],
)
def test_an_unknown_argument_is_reported_at_the_caller(name, arguments, advice):
    with pytest.warns(UserWarning, match=f'{name} has no argument "{list(arguments)[-1]}".*\n.*{advice}') as caught:
        getattr(flow.ops, name)(flow.ones(1, 1, 4, 4), **arguments)
    assert [warning.filename for warning in caught] == [__file__]


def test_the_arguments_of_a_learning_rate_depend_on_its_policy():
    with pytest.warns(UserWarning) as caught:
        flow.ops.LearningRate(flow.tensor([3]), base_lr=1.0, policy="exp", gamma=0.5, stepsize=2)
    assert ['"stepsize"' in str(warning.message) for warning in caught] == [True]
