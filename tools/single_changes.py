"""Every way of changing one thing about an operator's example: a type, rank, size, argument or number of blobs."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from caffe2.python import utils, workspace

DTYPES = ["float16", "float32", "float64", "bool", "int8", "uint8", "int16", "uint16", "int32", "int64"]
RESHAPES = {
    "leading": lambda shape: (1, *shape),
    "trailing": lambda shape: (*shape, 1),
    "flat": lambda shape: (int(np.prod(shape)),),
    "squeezed": lambda shape: tuple(size for size in shape if size != 1),
    "merged": lambda shape: (*shape[:-2], shape[-2] * shape[-1]) if len(shape) > 2 else shape,
}

# What was changed, such as `type:1:int32`, then the operator and its inputs.
Change = tuple[str, Any, list[Any]]


def groups(keys: list[Any]) -> Iterator[tuple[str, list[int]]]:
    """Each input alone, and then the inputs that share a key, which often have to stay alike."""
    for position in range(len(keys)):
        yield str(position), [position]
    for key in dict.fromkeys(keys):
        if keys.count(key) > 1:
            yield "all", [position for position, own in enumerate(keys) if own == key]


def replaced(arrays: list[Any], positions: list[int], change: Any, how: Any) -> list[Any]:
    return [change(array, how) if position in positions else array for position, array in enumerate(arrays)]


def cast(array: Any, dtype: str) -> Any:
    with np.errstate(all="ignore"):
        return array.astype(dtype)


def without(array: Any, axes: list[int]) -> Any:
    """The array with nothing along these axes."""
    return array[(*(slice(0 if axis in axes else None) for axis in range(array.ndim)), ...)]


def other_types(operator: Any, arrays: list[Any]) -> Iterator[Change]:
    for label, positions in groups([array.dtype for array in arrays]):
        old = arrays[positions[0]].dtype
        for new in DTYPES:
            if new != old and not old.hasobject:
                yield f"type:{label}:{new}", operator, replaced(arrays, positions, cast, new)


def other_ranks(operator: Any, arrays: list[Any]) -> Iterator[Change]:
    for label, positions in groups([array.shape for array in arrays]):
        old = arrays[positions[0]].shape
        for name, reshape in RESHAPES.items():
            if (new := reshape(old)) != old:
                yield f"rank:{label}:{name}", operator, replaced(arrays, positions, np.reshape, new)


def emptied(operator: Any, arrays: list[Any]) -> Iterator[Change]:
    for label, positions in groups([array.shape[:1] for array in arrays]):
        yield f"empty:{label}:rows", operator, replaced(arrays, positions, without, [0])
        yield f"empty:{label}:flat", operator, replaced(arrays, positions, np.resize, 0)
    for size in sorted({size for array in arrays for size in array.shape[1:]}):
        axes = [[axis for axis, own in enumerate(array.shape) if own == size] for array in arrays]
        yield "empty:all:inner", operator, list(map(without, arrays, axes))
    yield "empty:all:batch", operator, [without(array, [0]) if array.size > 1 else array for array in arrays]


def other_counts(operator: Any, arrays: list[Any]) -> Iterator[Change]:
    for count in range(len(arrays)):
        changed = copy.deepcopy(operator)
        del changed.input[count:]
        yield f"inputs:{count}", changed, arrays[:count]
    for count in range(len(operator.output) + 3):
        changed = copy.deepcopy(operator)
        changed.output[:] = [f"y{position}" for position in range(count)]
        yield f"outputs:{count}", changed, arrays


def other_arguments(operator: Any, arrays: list[Any]) -> Iterator[Change]:
    given = utils.ArgsToDict(operator.arg)
    for declared in workspace.C.OpSchema.get(operator.type).args:
        name, kind = declared.name, declared.description
        if name == "to_file":
            continue
        if kind.startswith("0 or 1"):
            values = [0, 1]
        elif kind.startswith("a number"):
            values = [-1.0, 0.0, 0.5, 1.0, 2.0]
        elif "NHWC" in kind:
            values = ["NCHW", "NHWC", "nchw"]
        elif "list" in kind:
            values = [[]]
        elif "integer" in kind:
            values = [-2, -1, 0, 1, 2, 3]
        else:
            values = []
        for value in [None] * (name in given) + values:
            changed = copy.deepcopy(operator)
            del changed.arg[:]
            changed.arg.extend(argument for argument in operator.arg if argument.name != name)
            if value is not None:
                changed.arg.append(utils.MakeArgument(name, value))
            yield f"argument:{name}:{'absent' if value is None else value}", changed, arrays


def single_changes(operator: Any, arrays: list[Any]) -> Iterator[Change]:
    for changes in (other_types, other_ranks, emptied, other_counts, other_arguments):
        yield from changes(operator, arrays)
