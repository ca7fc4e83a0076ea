"""The parts of `Tensor` that NumPy does: printing, and the rules of indexing with lists, arrays and masks."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from demitasse import _native
from demitasse._native import Tensor


class Extremes(NamedTuple):
    """What `max` and `min` give along a dimension."""

    values: Tensor
    indices: Tensor


def describe(tensor: Tensor) -> str:
    prefix = "Parameter(" if isinstance(tensor, _native.Parameter) else "tensor("
    parts = [np.array2string(_native.peek(tensor), precision=4, separator=", ", prefix=prefix)]
    if tensor.numel() > np.get_printoptions()["threshold"] or (tensor.numel() == 0 and tensor.ndim > 1):
        parts.append(f"size={tensor.shape}")
    parts.append(f"dtype={tensor.dtype}")
    if tensor.is_cuda:
        parts.append(f"device='{tensor.device}'")
    if tensor.requires_grad:
        parts.append("requires_grad=True")
    return f"{prefix}{', '.join(parts)})"


def positions(shape: Sequence[int], key: tuple[Any, ...]) -> NDArray[np.int64]:
    """The row-major positions that `key` selects, found without an array of the whole shape."""
    key = tuple(_native.peek(item) if isinstance(item, Tensor) else item for item in key)
    total = np.array(np.broadcast_to(np.int64(0), shape)[key])
    for axis, size in enumerate(shape):
        inner = shape[axis + 1 :]
        starts = np.arange(size, dtype=np.int64).reshape(size, *[1] * len(inner)) * math.prod(inner)
        total += np.broadcast_to(starts, shape)[key]
    return total
