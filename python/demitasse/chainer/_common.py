"""What the two bridges share."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from demitasse import asarray


def free_name(owner: object, name: str) -> str:
    """`name`, with `wrapped_` before it if the owner has a use of its own for it."""
    return f"wrapped_{name}" if hasattr(owner, name) else name


def shares(array: Any, tensor: torch.Tensor) -> bool:
    """Whether the array is still a view of the whole tensor."""
    current = asarray(tensor)
    return bool(array.__array_interface__ == current.__array_interface__)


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
