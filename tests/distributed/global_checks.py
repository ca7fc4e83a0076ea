"""What every rank checks of global tensors, against NumPy and PyTorch on the whole array."""

import itertools
import operator

import numpy as np
import pytest

import demitasse
from demitasse import env, ops, sbp

LAYOUTS = [sbp.broadcast, sbp.partial_sum, sbp.split(0), sbp.split(1)]


def placements():
    size = env.get_world_size()
    choices = dict.fromkeys([tuple(range(size)), tuple(range(size - 1, 0, -1)) or (0,), (0,)])
    return [demitasse.placement("cpu", ranks) for ranks in choices]


def whole(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.5, 2, shape).astype(np.float32)


def piece_of(array, placement, layout):
    """This rank's part. The terms of a partial sum all differ."""
    count = len(placement.ranks)
    if env.get_rank() not in placement.ranks:
        return np.zeros(0, array.dtype)
    position = placement.ranks.index(env.get_rank())
    if layout == sbp.partial_sum:
        return array * np.float32((position + 1) / sum(range(count + 1)))
    return array if layout == sbp.broadcast else np.array_split(array, count, layout.axis)[position]


def spread(array, layout, placement=None):
    placement = placement or placements()[0]
    return demitasse.tensor(piece_of(array, placement, layout)).to_global(placement, layout)


def same(tensor, expected):
    assert tensor.shape == expected.shape
    np.testing.assert_allclose(tensor.numpy(), expected, rtol=1e-5, atol=1e-5)


def conversions():
    array, weights = whole(5, 2), whole(5, 2, seed=1)
    # The gradient travels each of these ways backwards.
    ways = dict.fromkeys([(placements()[0],) * 2, *itertools.pairwise(placements())])
    for (origin, placement), source, layout in itertools.product(ways, LAYOUTS, LAYOUTS):
        leaf = spread(array, source, origin).requires_grad_()
        moved = leaf.to_global(placement, layout)
        assert (moved.placement, moved.sbp) == (placement, (layout,))
        same(moved, array)
        if layout != sbp.partial_sum:
            local = moved.to_local().detach().numpy()
            np.testing.assert_allclose(local, piece_of(array, placement, layout), rtol=1e-5)
        (moved * spread(weights, sbp.broadcast, placement)).sum().backward()
        same(leaf.grad, weights)


def local_tensors():
    rank, size, everywhere = env.get_rank(), env.get_world_size(), placements()[0]
    same(demitasse.full((2,), rank + 7.0).to_global(everywhere, sbp.broadcast), np.full(2, 7))
    uneven = demitasse.full((2 * rank, 1), rank).to_global(everywhere, sbp.split(0))
    expected = np.repeat(np.arange(size), 2 * np.arange(size))[:, None]
    np.testing.assert_array_equal(uneven.to_local().numpy(), piece_of(expected, everywhere, sbp.split(0)))
    for layout in LAYOUTS[0], LAYOUTS[2]:
        local = demitasse.tensor(piece_of(whole(4, 3), everywhere, layout), requires_grad=True)
        (local.to_global(everywhere, layout) ** 2).to_global(sbp=sbp.broadcast).to_local().sum().backward()
        np.testing.assert_allclose(local.grad.numpy(), 2 * local.detach().numpy(), rtol=1e-5)


def against_torch(function, arrays, layouts, placement=None, reference=None):
    import torch

    ours = [spread(*pair, placement).requires_grad_() for pair in zip(arrays, layouts, strict=True)]
    theirs = [torch.tensor(array, requires_grad=True) for array in arrays]
    result, expected = function(*ours), (reference or function)(*theirs)
    same(result, expected.detach().numpy())
    if expected.requires_grad:
        for value in result, expected:
            (value * value).mean().backward()
        for leaf, twin in zip(ours, theirs, strict=True):
            same(leaf.grad, twin.grad.numpy())


def binary_operators():
    pairs = list(itertools.product(LAYOUTS, LAYOUTS))
    for function, left, right, chosen in [
        (operator.sub, (5, 2), (5, 2), pairs),
        (operator.matmul, (5, 2), (2, 4), pairs),
        (operator.mul, (5, 1), (1, 2), pairs[1::3]),
        (operator.truediv, (5, 2), (5, 2), pairs[1::3]),
        (operator.gt, (5, 2), (1, 2), pairs[::5]),
        (operator.matmul, (2, 1, 4), (4, 3), pairs[2::3]),
    ]:
        for layouts in chosen:
            against_torch(function, [whole(*left), whole(*right, seed=1)], layouts)
    for function, layout in itertools.product([operator.matmul, operator.add], LAYOUTS[1:3]):
        against_torch(function, [whole(5, 2), whole(2, seed=1)], [layout, sbp.split(0)], placements()[-1])


def unary_operators():
    functions = [
        lambda x: 3 - x / 2,
        lambda x: abs(-x) ** 2,
        lambda x: x.T.sum(1),
        lambda x: x.mean(1, keepdim=True),
        lambda x: x.max(),
        lambda x: x.min(0).values,
        lambda x: x.argmax(1),
        lambda x: (x > 1).any(0),
    ]
    for layout, placement in zip(LAYOUTS, itertools.cycle(placements()[1::-1]), strict=False):
        for function in functions:
            against_torch(function, [whole(5, 2)], [layout], placement)
        against_torch(ops.Tanh, [whole(5, 2)], [layout], placement, lambda x: x.tanh())


def indexing_and_reshaping():
    functions = [
        lambda x: x[1:4, None],
        lambda x: x[..., -1],
        lambda x: x[[3, 0, 3]],
        lambda x: x.reshape(5, 2, 2).flatten(1),
        lambda x: x.reshape(-1).unsqueeze(0).squeeze(),
        lambda x: x.relu().exp() % 2,
    ]
    for layout, placement in zip(LAYOUTS, itertools.cycle(placements()[1::-1]), strict=False):
        for function in functions:
            against_torch(function, [whole(5, 4)], [layout], placement)
    rows = spread(whole(5, 4), sbp.split(0))
    assert [each.sbp[0] for each in (rows[:, 1], rows[None], rows.reshape(1, 5, 2, 2), rows[1])] == [
        sbp.split(0), sbp.split(1), sbp.split(1), sbp.broadcast
    ]  # fmt: skip


def layouts_that_need_no_traffic():
    rows, columns = spread(whole(6, 6), sbp.split(0)), spread(whole(6, 6), sbp.split(1))
    copies, terms = spread(whole(6, 6), sbp.broadcast), spread(whole(6, 6), sbp.partial_sum)
    # The other ranks are elsewhere by now, so any collective here would be an error.
    if env.get_rank() == 0:
        results = [rows @ copies, copies @ columns, columns @ rows, terms * copies, terms + rows, rows.sum(0), rows + 1]
        expected = [sbp.split(0), sbp.split(1), *[sbp.partial_sum] * 4, sbp.split(0)]
        assert [result.sbp[0] for result in results] == expected
    same(rows, whole(6, 6))


def descent():
    x, y, w = whole(7, 3), whole(7, 1, seed=1), np.zeros((3, 1), np.float32)
    rows, targets, weight = spread(x, sbp.split(0)), spread(y, sbp.split(0)), spread(w, sbp.broadcast).requires_grad_()
    for _ in range(3):
        ((rows @ weight - targets) ** 2).mean().backward()
        with demitasse.no_grad():
            weight -= 0.1 * weight.grad
        weight.grad = None
        w = w - 0.1 * 2 * x.T @ (x @ w - y) / 7
    same(weight, w)


def disagreement():
    with pytest.raises(RuntimeError, match=r"rank 0 gives float32 \[2, 3\], but rank 1 gives float32 \[2, 4\]"):
        demitasse.zeros(2, 3 + env.get_rank()).to_global(placements()[0], sbp.split(0))
    with pytest.raises(RuntimeError, match=r"the ranks disagree: rank 0 is at moving .* but rank 1 at moving"):
        spread(whole(4, 4), sbp.split(0)).to_global(sbp=sbp.split(1) if env.get_rank() else sbp.broadcast)


ALONE = [
    conversions,
    local_tensors,
    binary_operators,
    unary_operators,
    indexing_and_reshaping,
    layouts_that_need_no_traffic,
    descent,
]
CHECKS = [*ALONE, disagreement]
