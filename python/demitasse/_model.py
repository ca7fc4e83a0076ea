"""Loading and running models."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from demitasse import _native
from demitasse._native import Tensor

if TYPE_CHECKING:
    import torch

_Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Port:
    """An input or an output of a model. What the net does not tell, and a size that is free, is `None`.

    For an ONNX sequence, the type and the shape are those of each of its tensors.
    An output that is a quantised blob gives its integers, and `quantization` is their scale and zero point.
    """

    name: str
    dtype: str | None
    shape: tuple[int | None, ...] | None
    is_sequence: bool = field(default=False, repr=False)
    is_optional: bool = field(default=False, repr=False)
    quantization: tuple[float, int] | None = field(default=None, repr=False)


def _ports(
    fields: Iterable[tuple[str, str | None, Sequence[int | None] | None]], containers: Mapping[str, tuple[bool, bool]]
) -> tuple[Port, ...]:
    return tuple(
        Port(name, dtype, None if shape is None else tuple(shape), *containers[name]) for name, dtype, shape in fields
    )


class Model:
    """A compiled net with its weights, as `load` returns it. Any number of threads may run it at once."""

    def __init__(self, compiled: _native.Model) -> None:
        self._compiled = compiled
        containers = dict(compiled.containers())
        self._inputs = _ports(compiled.inputs(), containers)
        quantizations = dict(compiled.quantizations())
        outputs = _ports(compiled.outputs(), containers)
        self._outputs = tuple(replace(port, quantization=quantizations.get(port.name)) for port in outputs)

    @property
    def inputs(self) -> tuple[Port, ...]:
        """The blobs that are meant to be fed."""
        return self._inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        """The blobs that a run returns."""
        return self._outputs

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Tensor | Any]:
        """Runs the net on arrays or tensors, given by name.

        A weight may be fed too, and keeps that value. A blob that the net reads and then overwrites is state that
        lasts to the next run. An ONNX sequence is a list of tensors, and an optional that holds nothing is `None`.
        """
        results = self._compiled.run(_named(inputs))
        return {port.name: result for port, result in zip(self._outputs, results, strict=True)}

    def __call__(self, *inputs: Any) -> Tensor | tuple[Tensor, ...]:
        """Runs the net on its inputs in order, and returns its output, or a tuple if it has several."""
        names = [port.name for port in self._inputs]
        if len(inputs) != len(names):
            advice = "; `run` takes them by name, and leaves the others as the init net filled them"
            raise TypeError(f"the model takes the inputs {names}, but {len(inputs)} were given{advice}")
        results = self._compiled.run(list(zip(names, inputs, strict=True)))
        return results[0] if len(results) == 1 else tuple(results)

    def to_onnx(self, path: _Path, inputs: Mapping[str, Any], *, opset: int = 17) -> None:
        """Writes an ONNX file that takes inputs like these. Each size that the model leaves free stays free.

        `opset` is from 13 to 29. From 23 on, attention and every norm stay single nodes.
        Weights of more than 2 GB go to a second file, with `.data` after its name.
        """
        self._compiled.to_onnx(path, _named(inputs), opset)

    def to_torch(self, inputs: Mapping[str, Any]) -> "torch.nn.Module":
        """A module in evaluation mode, with a copy of the weights, whose `forward` takes inputs like these in order."""
        from demitasse._lowering.graph import Lowered
        from demitasse._lowering.module import module

        return module(Lowered.of(self._compiled.lower(_named(inputs))))

    def __repr__(self) -> str:
        inputs, outputs = ([port.name for port in ports] for ports in (self._inputs, self._outputs))
        return f"<demitasse.Model from {inputs} to {outputs}>"


def _named(inputs: Mapping[str, Any]) -> list[tuple[str, Any]]:
    if not isinstance(inputs, Mapping):
        raise TypeError(f"the inputs are a {type(inputs).__name__}, but a dict from names to arrays is wanted")
    return [(str(name), value) for name, value in inputs.items()]


def load(
    *paths: _Path | Iterable[_Path],
    outputs: str | Iterable[str] | None = None,
    threads: int | None = None,
    device: str = "cpu",
    trusted: bool = False,
    precision: str = "float32",
) -> Model:
    """Opens a model: a folder, an archive, an ONNX file, or an init net and a predict net in any order, binary or text.

    A Detectron pickle, an `.npz` or a safetensors file can stand in for the init net. A pickle never runs code.
    `outputs` names the blobs to return; the default is those that the net declares, or else leaves unread.
    `threads` limits one run; the default is `DEMITASSE_NUM_THREADS`, then `OMP_NUM_THREADS`, then the CPU affinity.
    `device`, which is "cpu" or such as "cuda:1", overrides whichever device the nets name.
    `trusted` allows operators that run code, such as `Python`; by default a model that has one is refused.
    `precision="bfloat16"` rounds the factors of products on a CPU that then multiplies faster, and warns on any other.
    """
    if threads is not None and threads < 1:
        raise ValueError(f"threads is {threads}, but must be at least 1")
    files = [file for path in paths for file in ([path] if isinstance(path, str | os.PathLike) else path)]
    names = [outputs] if isinstance(outputs, str) else None if outputs is None else [str(name) for name in outputs]
    return Model(_native.Model.load(files, names, threads or 0, trusted, device, precision))
