"""Helpers for the private nodes that optimizers lower to. A dense step takes lists, and writes to no input."""

from collections.abc import Iterator

import torch
from torch import Tensor


def weighted_pairs(xs: list[Tensor], ys: list[Tensor], x_weight: Tensor, y_weight: Tensor) -> list[Tensor]:
    totals = torch._foreach_mul(xs, x_weight.reshape([]))
    torch._foreach_add_(totals, torch._foreach_mul(ys, y_weight.reshape([])))
    return list(totals)


def momentum_steps(
    gradients: list[Tensor],
    moments: list[Tensor],
    weights: list[Tensor],
    rate: Tensor,
    momentum: float,
    nesterov: bool,
    weight_decay: float,
) -> list[Tensor]:
    """The steps, the new moments and the new weights."""
    if weight_decay:
        gradients = torch._foreach_add(gradients, weights, alpha=weight_decay)
    steps = torch._foreach_mul(gradients, rate.reshape([]))
    moments = torch._foreach_add(steps, moments, alpha=momentum)
    if nesterov:
        torch._foreach_add_(steps, moments, alpha=momentum)
    else:
        steps = moments
    return [*steps, *moments, *torch._foreach_sub(weights, steps)]


def adagrad_steps(
    weights: list[Tensor],
    squares: list[Tensor],
    gradients: list[Tensor],
    rate: Tensor,
    epsilon: float,
    decay: float,
    weight_decay: float,
) -> list[Tensor]:
    """The new weights and sums of squares."""
    if weight_decay:
        gradients = torch._foreach_add(gradients, weights, alpha=weight_decay)
    if decay != 1:
        squares = torch._foreach_mul(squares, decay)
    squares = torch._foreach_addcmul(squares, gradients, gradients)
    return [*scaled_steps(weights, gradients, squares, rate.reshape([]), epsilon), *squares]


def adam_steps(
    weights: list[Tensor],
    moments: list[Tensor],
    squares: list[Tensor],
    gradients: list[Tensor],
    rate: Tensor,
    iteration: Tensor,
    beta1: float,
    beta2: float,
    epsilon: float,
) -> list[Tensor]:
    """The new weights, moments and average squares. PyTorch's own Adam adds epsilon after the bias correction."""
    moments = torch._foreach_lerp(moments, gradients, 1 - beta1)
    squares = torch._foreach_lerp(squares, torch._foreach_mul(gradients, gradients), 1 - beta2)
    rate = rate.reshape([]) * bias_correction(iteration, beta1, beta2)
    return [*scaled_steps(weights, moments, squares, rate, epsilon), *moments, *squares]


def bias_correction(iteration: Tensor, beta1: float, beta2: float) -> Tensor:
    steps = iteration.reshape([]).double() + 1
    first, second = (torch.tensor(beta, dtype=torch.float32).item() for beta in (beta1, beta2))
    return ((1 - second**steps).sqrt() / (1 - first**steps)).float()


def scaled_steps(
    weights: list[Tensor], directions: list[Tensor], squares: list[Tensor], rate: Tensor, epsilon: float
) -> list[Tensor]:
    """`weight + rate * direction / (sqrt(squares) + epsilon)`"""
    roots = torch._foreach_sqrt(squares)
    torch._foreach_add_(roots, epsilon)
    return list(torch._foreach_addcdiv(weights, torch._foreach_mul(directions, rate), roots))


def rms_prop_steps(
    gradients: list[Tensor],
    squares: list[Tensor],
    moments: list[Tensor],
    rate: Tensor,
    decay: float,
    momentum: float,
    epsilon: float,
) -> list[Tensor]:
    """The new average squares, and the new moments, which are the steps."""
    squares = torch._foreach_lerp(squares, torch._foreach_mul(gradients, gradients), 1 - decay)
    roots = torch._foreach_sqrt(torch._foreach_add(squares, epsilon))
    steps = torch._foreach_mul(gradients, rate.reshape([]))
    return [*squares, *torch._foreach_addcdiv(torch._foreach_mul(moments, momentum), steps, roots)]


def running_rows(table: Tensor, indices: Tensor, terms: Tensor, decay: float) -> tuple[Tensor, Tensor]:
    """Takes `row = decay * row + term` for each index in turn, without waiting to learn how often rows repeat.

    Returns, for each index, its row after its own turn and after all turns. The table is left as it is.
    """
    rows, order = indices.sort(stable=True)
    turns = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
    turns = turns.reshape([-1] + [1] * (terms.dim() - 1))
    states = terms[order]
    states = torch.where(turns == 0, states.add(table[rows], alpha=decay), states)
    # Each pass doubles the number of earlier turns that a state has taken in.
    reach = 1
    while reach < len(rows):
        later = states[reach:]
        later.copy_(torch.where(turns[reach:] >= reach, later.add(states[:-reach], alpha=decay**reach), later))
        reach *= 2
    own = torch.empty_like(states).index_copy_(0, order, states)
    return own, states[torch.searchsorted(rows, indices, right=True) - 1]


def last_occurrences(indices: Tensor) -> Tensor:
    """For each index, the last position that has its value."""
    rows, order = indices.sort(stable=True)
    return order[torch.searchsorted(rows, indices, right=True) - 1]


def occurrences(indices: Tensor) -> Tensor:
    """For each index, how many have its value."""
    rows = indices.sort().values
    return torch.searchsorted(rows, indices, right=True) - torch.searchsorted(rows, indices)


def rounds(indices: Tensor) -> Iterator[Tensor]:
    """Positions among the indices, such that no round names a row twice and a row's turns keep their order.

    It waits for the device once, to learn how many rounds there are.
    """
    rows, order = indices.sort(stable=True)
    turns = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
    counts = torch.zeros_like(turns).scatter_add_(0, turns, torch.ones_like(turns)).cpu()
    yield from order[turns.argsort()].split(counts[counts > 0].tolist() or [0])
