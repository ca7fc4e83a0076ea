"""A node, as a rule of the table sees it."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from .graph import Node

if TYPE_CHECKING:
    from .writer import Writer


def literal(value: Any) -> str:
    """Python source for a number, text or a list of them. A float that float32 can hold is written briefly."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return "torch.nan" if math.isnan(value) else "torch.inf" if value > 0 else "-torch.inf"
    if isinstance(value, float) and abs(value) < 3e38 and float(np.float32(value)) == value:
        return repr(float(str(np.float32(value))))
    return repr(value)


def invoke(function: str, *arguments: str, **options: Any) -> str:
    """A call. The arguments are source, and the options are values, left out if they are `None`."""
    named = (f"{name}={literal(value)}" for name, value in options.items() if value is not None)
    return f"{function}({', '.join([*arguments, *named])})"


class Call:
    """Indexing it gives an expression for that input as a tensor, or `None` if it is left out."""

    def __init__(self, writer: "Writer", node: Node, on_host: bool) -> None:
        self._writer, self._node, self._on_host = writer, node, on_host
        self.kind, self.output_count = node.kind, len(node.outputs)
        self.attributes = node.attributes
        self.training: str = writer.training

    def get(self, attribute: str, default: Any = None) -> Any:
        return self._node.attributes.get(attribute, default)

    def _wire(self, position: int) -> int | None:
        return self._node.inputs[position] if position < len(self._node.inputs) else None

    def has(self, position: int) -> bool:
        return self._wire(position) is not None

    def __getitem__(self, position: int) -> str:
        wire = self._wire(position)
        return "None" if wire is None else self._writer.tensor(wire, self._on_host)

    def all(self) -> list[str]:
        return [self[position] for position in range(len(self._node.inputs))]

    def first(self, results: str) -> str:
        """As many of a tuple of results as the node has outputs."""
        return f"{results}[0]" if self.output_count == 1 else f"{results}[:{self.output_count}]"

    def statistic(self, position: int) -> str:
        """An input that is a buffer, and no parameter, if it is a weight."""
        wire = self._wire(position)
        return "None" if wire is None else self._writer.tensor(wire, self._on_host, trains=False)

    def value(self, position: int) -> Any:
        """A constant input as numbers or lists, and otherwise `None`."""
        constants, wire = self._writer.lowered.constants, self._wire(position)
        return constants[wire].tolist() if wire is not None and wire in constants else None

    def plain(self, position: int, default: Any = None) -> str:
        """An expression for an input as Python's numbers or lists."""
        wire = self._wire(position)
        if wire is None or wire in self._writer.lowered.constants:
            return literal(default if wire is None else self.value(position))
        return f"{self._writer.tensor(wire, on_host=True)}.tolist()"

    def number(self, position: int) -> str:
        """The same for an input with one element, of any rank."""
        if (value := self.value(position)) is not None:
            return literal(np.ravel(value)[0].item())
        return self.plain(position).replace(".tolist()", ".item()")

    def operand(self, position: int) -> str:
        """An input as a tensor, or as a number if it is a constant scalar."""
        wire = self._wire(position)
        is_number = wire is not None and self._writer.is_small(wire) and not isinstance(self.value(position), list)
        return self.plain(position) if is_number else self[position]


Rule = Callable[[Call], str]
