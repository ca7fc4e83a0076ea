"""What the two bridges share."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from demitasse import asarray, astensor


def free_name(owner: object, name: str) -> str:
    """`name`, with `wrapped_` before it if the owner has a use of its own for it."""
    return f"wrapped_{name}" if hasattr(owner, name) else name


def shares(array: Any, tensor: torch.Tensor) -> bool:
    """Whether the array is still a view of the whole tensor."""
    current = asarray(tensor)
    if isinstance(array, np.ndarray) and isinstance(current, np.ndarray):
        return bool(array.__array_interface__ == current.__array_interface__)
    layouts = [(each.data.ptr, each.dtype, each.shape, each.strides) for each in (array, current) if is_on_gpu(each)]
    return len(layouts) == 2 and layouts[0] == layouts[1]


def is_on_gpu(array: Any) -> bool:
    return hasattr(array, "__cuda_array_interface__")


def copied(array: Any) -> torch.Tensor:
    """A tensor with the values of an array of NumPy or CuPy, on its device."""
    return astensor(array.copy() if is_on_gpu(array) else np.array(array, order="C"))


def shared(value: Any) -> torch.Tensor:
    """A tensor on the memory of an array, or on a copy of a number."""
    return astensor(value if is_on_gpu(value) else np.asarray(value))


def flatten(value: Any, kinds: type | tuple[type, ...]) -> tuple[list[Any], Callable[[Iterable[Any]], Any]]:
    """The leaves of these kinds within tuples, lists and dicts, and a function that puts others in their places."""

    def rebuild(part: Any, swap: Callable[[Any], Any]) -> Any:
        if isinstance(part, kinds):
            return swap(part)
        if isinstance(part, dict):
            return {key: rebuild(item, swap) for key, item in part.items()}
        if isinstance(part, tuple | list):
            items = [rebuild(item, swap) for item in part]
            return getattr(part, "_make", type(part))(items)
        return part

    leaves: list[Any] = []
    rebuild(value, leaves.append)

    def restore(others: Iterable[Any]) -> Any:
        remaining = iter(others)
        return rebuild(value, lambda _: next(remaining))

    return leaves, restore
