"""Turns nodes into Python statements: names their values, and keeps sizes on the host."""

import keyword
import re
from collections import Counter
from collections.abc import Container, Iterable

import numpy as np

from demitasse._exchange import tensor
from demitasse._native import Tensor

from .call import Call, literal
from .device_rules import DEVICE_RULES
from .graph import Lowered, Node, walk
from .source import HELPERS
from .table import RULES

_RESERVED = {"torch", "nn", "F", "self", "device", "int", "float", "bool", "list", "range", "max", "min", *HELPERS}

# Their results are data, even if their inputs are sizes.
_MAKE_DATA = {"ConstantOfShape", "Expand", "If", "PutRows", "Range", "Rounds", "Tile"}

_LONGEST_LITERAL = 16


class UnwritableError(RuntimeError):
    """Some nodes have no counterpart. `wire` is a result of the first."""

    def __init__(self, message: str, wire: int) -> None:
        super().__init__(message)
        self.wire = wire


def _identifier(text: str, taken: Container[str]) -> str:
    """A free Python name like `text`, which may be anything."""
    stem = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")[:80] or "x"
    stem = name = f"x{stem}" if stem[0].isdigit() else stem
    count = 1
    while name in taken or name in _RESERVED or keyword.iskeyword(name):
        count += 1
        name = f"{stem}_{count}"
    return name


class Writer:
    """The body of one function. Constants are attributes of `self`, whose other attributes are `occupied`.

    A function for a device may have private nodes, and each statement ends with a comment that numbers its result.
    """

    def __init__(
        self,
        lowered: Lowered,
        occupied: Container[str] = (),
        training: str = "False",
        on_host: Iterable[int] = (),
        is_for_device: bool = False,
    ) -> None:
        self.lowered, self._occupied = lowered, occupied
        self.training: str = training
        self._is_for_device = is_for_device
        self._rules = RULES | DEVICE_RULES if is_for_device else RULES
        self.stored: dict[str, Tensor] = {}
        self.trained: set[str] = set()
        self._attributes: dict[int, str] = {}
        self._names: dict[int, str] = {}
        self._live: set[str] = set()
        self._on_host = set(on_host)
        self._spare_names: list[str] = []
        self._failures: dict[str, int] = {}
        self._reads = Counter(wire for node in walk(lowered.nodes) for wire in node.inputs)
        self._reads.update(wire for node in walk(lowered.nodes) for _, results in node.branches for wire in results)
        self._reads.update(wire for _, wire in lowered.outputs)
        self.parameters = [self._define(wire, name) for name, wire in lowered.inputs]

    def body(self) -> list[str]:
        """The statements, up to but without the `return`."""
        lines = self._statements(self.lowered.nodes)
        if self._failures:
            message = "these cannot be written in PyTorch:\n" + "\n".join(self._failures)
            raise UnwritableError(message, min(self._failures.values()))
        return lines

    def results(self) -> list[str]:
        return [
            f"{self.tensor(wire)}.clone()" if wire in self.lowered.constants else self.tensor(wire)
            for _, wire in self.lowered.outputs
        ]

    def is_weight(self, wire: int) -> bool:
        constant = self.lowered.constants.get(wire)
        is_float = constant is not None and "float" in str(constant.dtype)
        return is_float and self.lowered.blobs[wire] is not None

    def is_small(self, wire: int) -> bool:
        constant = self.lowered.constants.get(wire)
        return constant is not None and constant.numel() <= _LONGEST_LITERAL and not self.is_weight(wire)

    def tensor(self, wire: int, on_host: bool = False, trains: bool = True) -> str:
        """An expression for the value as a tensor."""
        constant = self.lowered.constants.get(wire)
        if constant is None:
            return self._names[wire] + (
                ".to(device, non_blocking=True)" if wire in self._on_host and not on_host else ""
            )
        if on_host and self.is_small(wire):
            return f"torch.tensor({literal(constant.tolist())}, dtype=torch.{dtype_name(constant)})"
        if wire not in self._attributes:
            wanted = f"constant{wire}" if self._is_for_device else self.lowered.blobs[wire] or "constant"
            name = _identifier(wanted, _Either(self.stored, self._occupied))
            self._attributes[wire], self.stored[name] = name, constant
            if trains and self.is_weight(wire):
                self.trained.add(name)
        return f"self.{self._attributes[wire]}"

    def _define(self, wire: int, wanted: str | None) -> str:
        if self._is_for_device:
            name = self._spare_names.pop() if self._spare_names else f"t{wire}"
        else:
            name = _identifier(wanted or "t", self._live)
        self._names[wire] = name
        self._live.add(name)
        return name

    def _release(self, wires: list[int | None]) -> None:
        """Frees the names of values that nothing reads later, so that writing them again frees their memory."""
        for wire in wires:
            self._reads[wire] -= 1
            if self._reads[wire] == 0 and wire in self._names:
                self._live.discard(self._names[wire])
                self._spare_names.append(self._names[wire])

    def _statements(self, nodes: list[Node]) -> list[str]:
        lines: list[str] = []
        for position, node in enumerate(nodes):
            if node.kind == "Rounds":
                # All that follows is the body of a loop, which reads its inputs again.
                self._reads.update(self._names.keys())
                opening = f"for {self._targets(node)} in rounds({Call(self, node, on_host=False)[0]}):"
                return [*lines, opening, *(f"    {line}" for line in self._statements(nodes[position + 1 :]))]
            if node.kind == "If":
                lines += self._branches(node)
            elif not self._dequantizes_weight(node):
                lines.append(self._statement(node))
        return lines

    def _statement(self, node: Node) -> str:
        given = [wire for wire in node.inputs if wire is not None]
        from_sizes = all(wire in self._on_host or self.is_small(wire) for wire in given)
        on_host = node.kind in ("Shape", "Size") or (
            from_sizes and node.kind not in _MAKE_DATA and not self._on_host.isdisjoint(given)
        )
        expression = "None"
        try:
            if node.kind not in self._rules:
                raise NotImplementedError("it has no counterpart")
            expression = self._rules[node.kind](Call(self, node, on_host))
        except NotImplementedError as error:
            self._failures.setdefault(f"ONNX's {node.kind}: {error}", node.outputs[0])
        self._release(node.inputs)
        self._on_host.update(node.outputs if on_host else ())
        mark = f"  # {node.outputs[0]}" if self._is_for_device else ""
        return f"{self._targets(node)} = {expression}{mark}"

    def _targets(self, node: Node) -> str:
        return ", ".join(self._define(wire, self.lowered.blobs[wire]) for wire in node.outputs)

    def _branches(self, node: Node) -> list[str]:
        condition, targets = Call(self, node, on_host=True)[0], self._targets(node)
        lines = []
        for opening, (inner, results) in zip((f"if {condition}:", "else:"), node.branches, strict=True):
            block = [*self._statements(inner), f"{targets} = {', '.join(self.tensor(wire) for wire in results)}"]
            lines += [opening, *(f"    {line}" for line in block)]
        return lines

    def _dequantizes_weight(self, node: Node) -> bool:
        """Makes floats of quantised weights once, so that they can be trained."""
        parts = [self.lowered.constants.get(wire) for wire in node.inputs if wire is not None]
        arrays = [np.asarray(part) for part in parts if part is not None] if node.kind == "DequantizeLinear" else []
        if not arrays or len(arrays) < len(parts) or node.inputs[0] is None:
            return False
        later_axes = arrays[0].ndim - 1 - node.attributes.get("axis", 0)
        arrays[1:] = [array.reshape(-1, *[1] * later_axes) if array.ndim else array for array in arrays[1:]]
        values = (arrays[0].astype(np.int64) - sum(arrays[2:])).astype(np.float32) * arrays[1]
        self.lowered.constants[node.outputs[0]] = tensor(np.asarray(values))
        self.lowered.blobs[node.outputs[0]] = self.lowered.blobs[node.inputs[0]]
        return True


class _Either:
    def __init__(self, *containers: Container[str]) -> None:
        self._containers = containers

    def __contains__(self, name: object) -> bool:
        return any(name in container for container in self._containers)


def dtype_name(values: Tensor) -> str:
    return str(values.dtype).rpartition(".")[2]
