"""Which layouts an operator can work in, and which of them costs least to reach."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

from demitasse._global.layout import Distribution, Layout, Shape, broadcast, partial_sum, split

Axes: TypeAlias = Sequence[Hashable]


class Signature(NamedTuple):
    """Operands that lie so give, with no communication, a result that lies so."""

    operands: tuple[Layout, ...]
    result: Layout


def elementwise_axes(*shapes: Shape) -> tuple[list[Axes], Axes]:
    """A name for each axis of the operands and of the result, as in `einsum`."""
    return [range(-len(shape), 0) for shape in shapes], range(-max(map(len, shapes)), 0)


def product_axes(left: Shape, right: Shape) -> tuple[list[Axes], Axes]:
    """`elementwise_axes` for a matrix product."""
    if not left or not right or left[-1] != right[-min(len(right), 2)]:
        raise RuntimeError(f"the shapes {list(left)} and {list(right)} have no matrix product")
    (left_batch, right_batch), batch = elementwise_axes(left[:-2], right[:-2])
    rows = ["row"] if len(left) > 1 else []
    columns = ["column"] if len(right) > 1 else []
    return [[*left_batch, *rows, "inner"], [*right_batch, "inner", *columns]], [*batch, *rows, *columns]


def signatures(shapes: Sequence[Shape], axes: Sequence[Axes], result: Axes) -> tuple[Shape, list[Signature]]:
    """The result's shape, and the ways to compute it whole or in slices. An axis that it lacks is summed over."""
    operands = [dict(zip(names, shape, strict=True)) for names, shape in zip(axes, shapes, strict=True)]
    sizes: dict[Hashable, int] = {}
    for name, size in (pair for operand in operands for pair in operand.items()):
        if sizes.get(name, 1) == 1:
            sizes[name] = size
        elif size not in (1, sizes[name]):
            raise RuntimeError(f"the shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
    found = [Signature((broadcast,) * len(shapes), broadcast)]
    for name, size in sizes.items():
        layouts = tuple(split(list(each).index(name)) if each.get(name) == size else broadcast for each in operands)
        found.append(Signature(layouts, split(result.index(name)) if name in result else partial_sum))
    return tuple(sizes[name] for name in result), found


def _traffic(source: Distribution, target: Layout) -> float:
    """About how many elements each rank sends."""
    if source.layout in (target, broadcast) or target == partial_sum:
        return 0
    size = math.prod(source.shape)
    if source.layout == partial_sum:
        return 2 * size if target == broadcast else size
    return size if target == broadcast else size / len(source.placement.ranks)


def cheapest(operands: Sequence[Distribution], candidates: Sequence[Signature]) -> Signature:
    """The signature that needs the least traffic, and then the fewest changes."""

    def cost(signature: Signature) -> tuple[float, int]:
        pairs = list(zip(operands, signature.operands, strict=True))
        return sum(_traffic(*pair) for pair in pairs), sum(source.layout != target for source, target in pairs)

    return min(candidates, key=cost)
