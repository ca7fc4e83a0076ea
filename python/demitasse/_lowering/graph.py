"""A lowered net, as the extension module hands it over."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from demitasse._native import Tensor


@dataclass
class Node:
    """An ONNX node. Its values are numbered, and an input that is left out is `None`."""

    kind: str
    inputs: list[int | None]
    outputs: list[int]
    attributes: dict[str, Any]

    @property
    def branches(self) -> list[tuple[list["Node"], list[int]]]:
        """The nodes and the results of each side of an `If`."""
        return [self.attributes[side] for side in ("then_branch", "else_branch") if self.kind == "If"]


@dataclass
class Lowered:
    nodes: list[Node]
    constants: dict[int, Tensor]
    blobs: list[str | None]
    inputs: list[tuple[str, int]]
    outputs: list[tuple[str, int]]

    @classmethod
    def of(cls, fields: Sequence[Any]) -> "Lowered":
        nodes, constants, blobs, inputs, outputs = fields
        return cls(_nodes(nodes), dict(constants), blobs, inputs, outputs)


def _nodes(listed: Sequence[Any]) -> list[Node]:
    nodes = [Node(*fields) for fields in listed]
    for node in nodes:
        if node.kind == "If":
            node.attributes = {side: (_nodes(inner), results) for side, (inner, results) in node.attributes.items()}
    return nodes


def walk(nodes: list[Node]) -> Iterator[Node]:
    """All nodes in the order that they are written, an `If` after its branches."""
    for node in nodes:
        for inner, _ in node.branches:
            yield from walk(inner)
        yield node
