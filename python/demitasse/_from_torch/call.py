"""A module with its example, as a function from tensors to tensors."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

Tensors = dict[str, torch.Tensor]


class Call:
    """Calls a module with its inputs by position or by name, as the example has them."""

    def __init__(self, module: torch.nn.Module, example: Any) -> None:
        self.model = module
        self.is_by_name = isinstance(example, Mapping)
        self.input_names = list(example) if self.is_by_name else _parameter_names(module, len(_values(example)))

    def inputs(self, example: Any) -> Tensors:
        return dict(zip(self.input_names, map(_as_torch, _values(example)), strict=True))

    def named_results(self, *values: torch.Tensor) -> Tensors:
        if self.is_by_name:
            return _flattened(self.model(**dict(zip(self.input_names, values, strict=True))), "output")
        return _flattened(self.model(*values), "output")

    def results_for(self, inputs: Tensors) -> Tensors:
        """The results for copies of the inputs, since a module may write to them."""
        return self.named_results(*(values.clone() for values in inputs.values()))


def _values(example: Any) -> list[Any]:
    if isinstance(example, Mapping):
        return list(example.values())
    return list(example) if isinstance(example, Sequence) else [example]


def _parameter_names(module: torch.nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"input_{number}" for number in range(count))][:count]


def _as_torch(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach()
    return torch.from_dlpack(value) if hasattr(value, "__dlpack__") else torch.as_tensor(value)


def _flattened(result: Any, name: str) -> Tensors:
    """The tensors in a result, by their keys or positions."""
    if isinstance(result, Mapping):
        parts = [_flattened(value, str(key) if name == "output" else f"{name}_{key}") for key, value in result.items()]
    elif isinstance(result, tuple | list):
        parts = [_flattened(value, f"{name}_{position}") for position, value in enumerate(result)]
    else:
        return {} if result is None else {name: result}
    return {key: value for part in parts for key, value in part.items()}
