"""What PyTorch has no single call for. Generated code holds a copy of each function that it uses."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """Reads a file of weights."""
    types = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "BOOL": "bool"}
    data = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    content, tensors = torch.frombuffer(data, dtype=torch.uint8)[start:], {}
    for name, entry in json.loads(data[8:start]).items():
        if name != "__metadata__":
            letters = entry["dtype"].rstrip("0123456789")
            dtype = getattr(torch, entry["dtype"].replace(letters, types[letters]))
            tensors[name] = content[slice(*entry["data_offsets"])].clone().view(dtype).reshape(entry["shape"])
    return tensors


def divide(a: Tensor, b: Tensor) -> Tensor:
    """Integers round toward zero."""
    return a / b if a.is_floating_point() else a.div(b, rounding_mode="trunc")


def quantize(x: Tensor, scale: float, zero: Tensor | None) -> Tensor:
    dtype = torch.uint8 if zero is None else zero.dtype
    steps = (x / scale).round() + (0 if zero is None else zero)
    return steps.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


def dequantize(x: Tensor, scale: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    shape = [-1 if each == axis % max(x.dim(), 1) else 1 for each in range(x.dim())]
    return (x.float() - (0 if zero is None else zero.reshape(shape))) * scale.reshape(shape)


def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.min().clamp(max=0), x.max().clamp(min=0)
    scale = torch.where(low == high, 1, (high - low) / 255)
    zero = (-low / scale).round()
    return ((x / scale).round() + zero).clamp(0, 255).to(torch.uint8), scale, zero.to(torch.uint8)


def centered(x: Tensor, zero: Tensor, later_axes: int) -> Tensor:
    """Integers less their zero point, as floats whose sums are exact. A vector of those precedes `later_axes`."""
    return x.double() - (zero.reshape(-1, *[1] * min(later_axes, x.dim() - 1)) if zero.dim() == 1 else zero)


def count_up(start: float, end: float, step: float, device: torch.device | None) -> Tensor:
    """A step that leads away from the end gives nothing."""
    return torch.arange(start, end if (end - start) * step > 0 else start, step, device=device)


def product(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    for axis in sorted((axis % x.dim() for axis in axes), reverse=True):
        x = x.prod(axis, keepdim, dtype=x.dtype)
    return x


def running_sum(x: Tensor, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    x = (x.flip(axis) if reverse else x).movedim(axis, -1)
    totals = (F.pad(x, [1, 0])[..., :-1] if exclusive else x).cumsum(-1, dtype=x.dtype).movedim(-1, axis)
    return totals.flip(axis) if reverse else totals


def top(x: Tensor, count: int, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    """Of equal values, the earlier comes first, which `topk` does not promise."""
    values, indices = x.sort(dim=axis, descending=largest, stable=True)
    return values.narrow(axis, 0, count), indices.narrow(axis, 0, count)


def unique(x: Tensor, in_order: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The distinct values, where each first stands, which of them each element is, and their counts."""
    values, inverse, counts = x.flatten().unique(return_inverse=True, return_counts=True)
    places = torch.arange(x.numel(), device=x.device)
    first = torch.zeros_like(counts).scatter_reduce(0, inverse, places, "amin", include_self=False)
    order = places[: len(values)] if in_order else first.argsort()
    return values[order], first[order], order.argsort()[inverse], counts[order]


def reshaped(x: Tensor, shape: list[int]) -> Tensor:
    """A size of 0 keeps the old one."""
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)])


def unsqueezed(x: Tensor, axes: list[int]) -> Tensor:
    for axis in sorted(axis % (x.dim() + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def sliced(x: Tensor, starts: list[int], ends: list[int], axes: list[int] | None, steps: list[int] | None) -> Tensor:
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        places = range(x.shape[axis])[start:end:step]
        first = places[0 if step > 0 else -1] if places else 0
        x = x.movedim(axis, 0)[first :: abs(step)][: len(places)].movedim(0, axis)
        x = x if step > 0 else x.flip(axis)
    return x


def padded(x: Tensor, pads: list[int], value: float, mode: str = "constant") -> Tensor:
    """The pads are those before each axis, and then those after each."""
    if mode == "constant":
        return F.pad(x, [pad for axis in reversed(range(x.dim())) for pad in pads[axis :: x.dim()]], value=value)
    for axis, size in enumerate(x.shape):
        before, after = pads[axis :: x.dim()]
        if before or after:
            places, period = torch.arange(-before, size + after, device=x.device), max(2 * size - 2, 1)
            mirrored = torch.minimum(places % period, -places % period)
            x = x.index_select(axis, mirrored if mode == "reflect" else places.clamp(0, size - 1))
    return x


def gather_elements(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return x.gather(axis, torch.where(indices < 0, indices + x.shape[axis], indices).long())


def gather_rows(x: Tensor, indices: Tensor, batch_dims: int) -> Tensor:
    """Picks by the coordinates on the last axis of `indices`, whose first axes may be those of `x`."""
    ones = [1] * (indices.dim() - 2)
    batch = [torch.arange(x.shape[axis], device=x.device).reshape([-1, *ones[axis:]]) for axis in range(batch_dims)]
    return x[(*batch, *indices.unbind(-1))]


def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str) -> Tensor:
    indices = torch.where(indices < 0, indices + x.shape[axis], indices).long()
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, {"add": "sum", "mul": "prod"}[reduction])


def scatter_rows(x: Tensor, indices: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """Writes to the coordinates on the last axis of `indices`."""
    if reduction != "mul":
        return x.index_put(indices.unbind(-1), updates, accumulate=reduction == "add")
    places = torch.arange(x.numel(), device=x.device).reshape(x.shape)[indices.unbind(-1)]
    return x.flatten().scatter_reduce(0, places.flatten(), updates.flatten(), "prod").reshape(x.shape)


def layer_norm(x: Tensor, scale: Tensor, bias: Tensor | None, axis: int, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the means, and one over the deviations."""
    variance, mean = torch.var_mean(x, list(range(x.dim()))[axis:], correction=0, keepdim=True)
    inverse = (variance + eps).rsqrt()
    return (x - mean) * inverse * scale + (0 if bias is None else bias), mean, inverse
