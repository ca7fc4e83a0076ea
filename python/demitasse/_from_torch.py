"""PyTorch modules as models, by way of ONNX."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from demitasse._model import Model, load

if TYPE_CHECKING:
    import torch


def from_torch(module: "torch.nn.Module", example: Any, *, threads: int | None = None) -> Model:
    """Compiles a module as it is in evaluation mode. It needs the `onnx` package.

    `example` is a tensor, a tuple of them, or a dict by the names of `forward`'s parameters. The module is traced on
    it, so Python's branches are fixed as the example takes them. Sizes stay free where the module reads them from its
    inputs. The weights are copied.
    """
    import tempfile

    import torch

    parameters = inspect.signature(module.forward).parameters.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    given = list(
        example.values() if isinstance(example, Mapping) else example if isinstance(example, Sequence) else [example]
    )
    names = (
        list(example)
        if isinstance(example, Mapping)
        else [*names, *(f"input_{n}" for n in range(len(given)))][: len(given)]
    )
    inputs = tuple(
        torch.as_tensor(value)
        if not hasattr(value, "__dlpack__") or isinstance(value, torch.Tensor)
        else torch.from_dlpack(value)
        for value in given
    )

    class Flat(torch.nn.Module):  # type: ignore[misc]
        """Takes and returns plain tuples, which is what the exporter can trace."""

        def __init__(self) -> None:
            super().__init__()
            self.model = module

        def named(self, *values: torch.Tensor) -> dict[str, torch.Tensor]:
            by_name = isinstance(example, Mapping)
            return _flattened(module(**dict(zip(names, values, strict=True))) if by_name else module(*values), "output")

        def forward(self, *values: torch.Tensor) -> tuple[torch.Tensor, ...]:
            return tuple(self.named(*values).values())

    modes, flat = [(each, each.training) for each in module.modules()], Flat()
    try:
        with torch.no_grad(), tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            outputs, path = list(flat.eval().named(*inputs)), Path(folder, "model.onnx")
            _export(flat, dict(zip(names, inputs, strict=True)), outputs, path)
            return load(path, threads=threads)
    finally:
        for each, mode in modes:
            each.training = mode


def _export(module: "torch.nn.Module", inputs: dict[str, Any], outputs: list[str], path: Path) -> None:
    """Frees all sizes if the exporter can, and otherwise the batch's alone, as adaptive pooling needs."""
    import torch

    options: dict[str, Any] = {"input_names": list(inputs), "output_names": outputs, "opset_version": 17}
    if "dynamo" in inspect.signature(torch.onnx.export).parameters:
        options["dynamo"] = False

    def export(most: int | None) -> None:
        free = {name: {axis: f"{name}_{axis}" for axis in range(x.dim())[:most]} for name, x in inputs.items()}
        torch.onnx.export(module, tuple(inputs.values()), str(path), dynamic_axes=free, **options)

    try:
        export(None)
    except torch.onnx.errors.SymbolicValueError:
        export(1)


def _flattened(result: Any, name: str) -> dict[str, Any]:
    """The tensors in a result, by their keys or positions."""
    if isinstance(result, Mapping):
        parts = [_flattened(value, str(key) if name == "output" else f"{name}_{key}") for key, value in result.items()]
    elif isinstance(result, tuple | list):
        parts = [_flattened(value, f"{name}_{position}") for position, value in enumerate(result)]
    else:
        return {} if result is None else {name: result}
    return {key: value for part in parts for key, value in part.items()}
