"""Helpers for the private nodes that layers and their gradients lower to."""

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
    wanted: list[int],
) -> tuple[Tensor | None, Tensor, Tensor | None]:
    """Those of the input, the weights and the bias. The pads are those before each axis, and then those after each."""
    rank = len(stride)
    uneven = [pad for axis in reversed(range(rank)) for pad in pads[axis::rank]] if pads[:rank] != pads[rank:] else []
    x, padding = (F.pad(x, uneven), [0] * rank) if uneven else (x, pads[:rank])
    dx, dweights, dbias = torch.ops.aten.convolution_backward.default(
        dy, x, weights, [len(weights)], stride, padding, dilation, False, [0] * rank, groups, list(map(bool, wanted))
    )
    return F.pad(dx, [-pad for pad in uneven]) if uneven and wanted[0] else dx, dweights, dbias


def max_pool_gradient(x: Tensor, dy: Tensor, kernel: list[int], stride: list[int], padding: list[int]) -> Tensor:
    """Caffe2's pooling keeps no positions, so they are found again."""
    _, positions = F.max_pool2d(x, kernel, stride, padding, return_indices=True)
    return torch.ops.aten.max_pool2d_with_indices_backward(dy, x, kernel, stride, padding, [1, 1], False, positions)


def average_pool_gradient(
    x: Tensor, dy: Tensor, kernel: list[int], stride: list[int], padding: list[int], count_padding: int
) -> Tensor:
    return torch.ops.aten.avg_pool2d_backward(dy, x, kernel, stride, padding, False, bool(count_padding), None)


def batch_norm_training(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    """The result, the new running statistics, and the batch's mean and inverse deviation."""
    mean, variance = mean.clone(), variance.clone()
    if not x.numel():
        return x, mean, variance, torch.zeros_like(scale), torch.zeros_like(scale)
    y, *saved = torch.native_batch_norm(x, scale, bias, mean.view(-1), variance.view(-1), True, 1 - momentum, eps)
    return y, mean, variance, *(each.type_as(scale) for each in saved)


def batch_norm_gradients(
    x: Tensor, scale: Tensor, dy: Tensor, mean: Tensor, spread: Tensor, training: bool, eps: float
) -> tuple[Tensor, ...]:
    """`spread` is the inverse deviation in training, and the variance otherwise."""
    if not x.numel():
        return dy, torch.zeros_like(scale), torch.zeros_like(scale)
    factors, mean, spread = (wide(each) for each in (scale, mean, spread))
    statistics = (None, None, mean, spread) if training else (mean, spread, mean, (spread + eps).rsqrt())
    dx, dscale, dbias = torch.ops.aten.native_batch_norm_backward.default(
        dy, x, factors, *statistics, training, eps, [True] * 3
    )
    return dx, dscale.type_as(scale), dbias.type_as(scale)


def wide(x: Tensor) -> Tensor:
    """CUDA keeps the statistics of 16-bit floats in float32."""
    return x if x.dtype == torch.float64 else x.float()


def layer_norm_with_statistics(
    x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None, *, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalises along the last axis. Also gives the means, and one over the deviations."""
    results: tuple[Tensor, Tensor, Tensor] = torch.native_layer_norm(x, x.shape[-1:], scale, bias, eps)
    return results


def layer_norm_gradients(
    dy: Tensor, x: Tensor, mean: Tensor, deviation: Tensor, scale: Tensor | None = None
) -> tuple[Tensor, ...]:
    # The bias is asked for only for its type and shape.
    has_scale = scale is not None
    factors = None if scale is None else wide(scale)
    found: tuple[Tensor, ...] = torch.ops.aten.native_layer_norm_backward.default(
        wide(dy),
        wide(x),
        x.shape[-1:],
        wide(mean),
        wide(deviation).reciprocal(),
        factors,
        factors,
        [True, has_scale, has_scale],
    )
    return found


def group_norm(x: Tensor, scale: Tensor, bias: Tensor, groups: int, eps: float) -> tuple[Tensor, ...]:
    """The result, and each group's mean and inverse deviation."""
    sizes = len(x), x.shape[1], x.shape[2:].numel()
    results: tuple[Tensor, ...] = torch.native_group_norm(x.contiguous(), scale, bias, *sizes, groups, eps)
    return results


def group_norm_gradients(
    dy: Tensor, x: Tensor, scale: Tensor, mean: Tensor, inverse: Tensor, groups: int
) -> tuple[Tensor, ...]:
    if not x.numel():
        return dy, torch.zeros_like(scale), torch.zeros_like(scale)
    sizes = len(x), x.shape[1], x.shape[2:].numel()
    found: tuple[Tensor, ...] = torch.ops.aten.native_group_norm_backward.default(
        dy.contiguous(), x.contiguous(), mean, inverse, scale, *sizes, groups, [True] * 3
    )
    return found


def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    *,
    is_causal: int,
    scale: float | None = None,
) -> Tensor:
    """Several heads of queries may share one of keys. A query that may see no key gives zeros."""
    if len(keys) != len(queries):
        keys, values = (each.expand(len(queries), -1, -1, -1) for each in (keys, values))
    if mask is not None:
        mask = mask.expand(*queries.shape[:3], keys.shape[2])
    is_grouped = queries.shape[1] != keys.shape[1]
    return F.scaled_dot_product_attention(
        queries, keys, values, mask, is_causal=bool(is_causal), scale=scale, enable_gqa=is_grouped
    )
