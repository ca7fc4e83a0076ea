"""Helpers for the private nodes that gradients and optimizers lower to."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor


def gradients(y: Tensor, dy: Tensor, *xs: Tensor) -> tuple[Tensor, ...]:
    # A result that nothing was read for, as when there are no boxes to pool, has no history.
    if not y.requires_grad:
        return tuple(map(torch.zeros_like, xs))
    found: tuple[Tensor, ...] = torch.autograd.grad(y, xs, dy.reshape(y.shape), materialize_grads=True)
    return found


def conv_gradients(
    x: Tensor,
    weights: Tensor,
    dy: Tensor,
    stride: list[int],
    pads: list[int],
    dilation: list[int],
    groups: int,
    to_input: bool,
) -> tuple[Tensor, Tensor | None]:
    """Those of the weights and of the input. The pads are those before each axis, and then those after each."""
    rank = len(stride)
    uneven = [pad for axis in reversed(range(rank)) for pad in pads[axis::rank]] if pads[:rank] != pads[rank:] else []
    x, padding = (F.pad(x, uneven), [0] * rank) if uneven else (x, pads[:rank])
    dx, dweights, _ = torch.ops.aten.convolution_backward(
        dy, x, weights, None, stride, padding, dilation, False, [0] * rank, groups, [to_input, True, False]
    )
    return dweights, F.pad(dx, [-pad for pad in uneven]) if uneven and to_input else dx


def batch_norm_training(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    """The result, the new running statistics, and the batch's mean and inverse deviation."""
    mean, variance = mean.clone(), variance.clone()
    y, *saved = torch.native_batch_norm(x, scale, bias, mean.view(-1), variance.view(-1), True, 1 - momentum, eps)
    return y, mean, variance, *saved


def batch_norm_gradients(
    x: Tensor, scale: Tensor, dy: Tensor, mean: Tensor, spread: Tensor, training: bool, eps: float
) -> tuple[Tensor, ...]:
    """`spread` is the inverse deviation in training, and the variance otherwise."""
    statistics = (None, None, mean, spread) if training else (mean, spread, mean, (spread + eps).rsqrt())
    found: tuple[Tensor, ...] = torch.ops.aten.native_batch_norm_backward(
        dy, x, scale, *statistics, training, eps, [True] * 3
    )
    return found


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
