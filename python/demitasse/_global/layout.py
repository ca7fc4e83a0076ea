"""Where the parts of a global tensor lie."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeAlias

from demitasse import _gpus, _ranks

Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, init=False)
class placement:
    """The ranks that hold a global tensor, each on its device of the type "cpu" or "cuda"."""

    type: str
    ranks: tuple[int, ...]

    def __init__(self, type: str, ranks: Iterable[int]) -> None:
        if type not in ("cpu", "cuda"):
            raise ValueError(f'the type of device is {type!r}, but "cpu" or "cuda" is wanted')
        try:
            numbers, size = tuple(map(operator.index, ranks)), _ranks.get_world_size()
        except TypeError:
            raise TypeError(f"the ranks are {ranks!r}, but a flat list of integers is wanted") from None
        if not numbers or len(set(numbers)) < len(numbers) or not all(0 <= rank < size for rank in numbers):
            raise ValueError(f"the ranks are {list(numbers)}, but different ones from 0 to {size - 1} are wanted")
        object.__setattr__(self, "type", type)
        object.__setattr__(self, "ranks", numbers)

    def _device(self) -> str:
        return "cpu" if self.type == "cpu" else f"cuda:{_ranks.get_local_rank() % max(_gpus.count(), 1)}"


def all_device_placement(type: str) -> placement:
    """Every rank, on its device of this type."""
    return placement(type, range(_ranks.get_world_size()))


@dataclass(frozen=True)
class Layout:
    """One of `sbp`'s three. Only a split has an axis."""

    kind: str
    axis: int | None = None

    def __repr__(self) -> str:
        return f"sbp.{self.kind}" if self.axis is None else f"sbp.split({self.axis})"

    def __call__(self) -> "Layout":
        """Programs for OneFlow write `sbp.broadcast` with or without parentheses."""
        return self


broadcast, partial_sum = Layout("broadcast"), Layout("partial_sum")


def split(axis: int) -> Layout:
    """Each rank holds a slice along this axis. The first ranks get one more where it does not divide evenly."""
    if operator.index(axis) < 0:
        raise ValueError(f"the axis of a split is {axis}, but must not be negative")
    return Layout("split", operator.index(axis))


@dataclass(frozen=True)
class Distribution:
    """All that the ranks know in common about where a tensor's elements lie."""

    shape: Shape
    placement: placement
    layout: Layout
    cuts: tuple[int, ...] | None = None
    """Where each rank's slice begins, and the last ends, if a split is not balanced."""

    def __post_init__(self) -> None:
        if self.layout.axis is not None and self.layout.axis >= len(self.shape):
            raise ValueError(f"{self.layout} needs more axes than the shape {list(self.shape)} has")

    def __str__(self) -> str:
        return f"{list(self.shape)} as {self.layout} on {self.placement.type} {list(self.placement.ranks)}"

    @property
    def is_here(self) -> bool:
        return _ranks.get_rank() in self.placement.ranks

    def box(self, rank: int) -> tuple[range, ...]:
        """The indices that one of its ranks holds, along each axis."""
        box, axis = [range(size) for size in self.shape], self.layout.axis
        if axis is not None:
            position = self.placement.ranks.index(rank)
            each, extra = divmod(self.shape[axis], len(self.placement.ranks))
            ends = (self.cuts[at] if self.cuts else at * each + min(at, extra) for at in (position, position + 1))
            box[axis] = range(*ends)
        return tuple(box)

    def local_shape(self) -> Shape:
        """Outside the placement one element stands in, so that every rank records the same tape."""
        return tuple(map(len, self.box(_ranks.get_rank()))) if self.is_here else (1,) * len(self.shape)

    def with_layout(self, layout: Layout) -> "Distribution":
        return replace(self, layout=layout)

    def of_gradient(self) -> "Distribution":
        """Each copy of a value gets one term of its gradient, and each term of a sum gets the whole gradient.

        With gradients laid out so, those of the local operators are right as they are.
        """
        return self.with_layout({broadcast: partial_sum, partial_sum: broadcast}.get(self.layout, self.layout))
