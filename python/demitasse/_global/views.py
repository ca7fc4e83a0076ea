"""Which axis of an indexed or reshaped tensor is the axis along which the source is split, if any is."""

import math
from typing import Any

from demitasse._global.layout import Shape


def axis_after_indexing(shape: Shape, key: tuple[Any, ...], axis: int) -> int | None:
    """The axis in `tensor[key]`, if the key takes it whole and has only integers, slices, `None` and `...`."""
    if not all(item is None or item is ... or type(item) in (int, slice) for item in key):
        return None
    items = list(key) if ... in key else [*key, ...]
    unnamed = len(shape) - sum(item is not None and item is not ... for item in items)
    at = items.index(...)
    items[at : at + 1] = [slice(None)] * unnamed
    position = [position for position, item in enumerate(items) if item is not None][axis]
    if items[position] != slice(None):
        return None
    return sum(not isinstance(item, int) for item in items[:position])


def axis_after_reshaping(old: Shape, new: Shape, axis: int) -> int | None:
    """Where the axis is in the new shape, if it is neither divided nor merged with another."""
    for position, size in enumerate(new):
        if size == old[axis] and math.prod(new[:position]) == math.prod(old[:axis]):
            return position
    return None
