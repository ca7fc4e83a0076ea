"""Writing a model with narrow weights."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from demitasse import _native
from demitasse._model import Model, _named


class Layer(NamedTuple):
    """A layer, by the name of its weights. `distance` is how far the outputs move if it alone is quantised."""

    name: str
    type: str
    distance: float | None
    is_float: bool


@dataclass(frozen=True)
class QuantizationReport:
    """What `quantize` did. A distance is the norm of a difference over the norm of the float result."""

    weight_bytes: tuple[int, int]
    """Before and after."""
    distances: dict[str, float]
    """For each output, on the examples."""
    layers: tuple[Layer, ...]
    """The costliest first."""


def quantize(
    model: Model,
    path: str | os.PathLike[str],
    examples: Iterable[Any] = (),
    *,
    dtype: Literal["int8", "float16"] = "int8",
    keep_float: str | Iterable[str] = (),
    keep_worst: int = 0,
    rank_layers: bool = True,
    opset: int = 17,
) -> QuantizationReport:
    """Writes a model as an ONNX file with weights of int8 or float16, and tells how far that moved its outputs.

    Each example is the input of one run: a dict from names to arrays, or an array if the model has one input.
    int8 calibrates on them, and float16 needs none. `keep_float` names the weights of layers that stay in float32, and
    `keep_worst` leaves that many more, of those that cost most. Ranking the layers loads the model once for each.
    """
    if not isinstance(model, Model):
        raise TypeError(f"the model is a {type(model).__name__}, but one from demitasse.load is wanted")
    if isinstance(examples, Mapping) or hasattr(examples, "shape"):
        raise TypeError(
            f"the examples are a {type(examples).__name__}, but a list with the input of each run is wanted"
        )
    if keep_worst < 0:
        raise ValueError(f"keep_worst is {keep_worst}, but must be at least 0")
    names = [port.name for port in model.inputs]
    feeds = [_named(each if isinstance(each, Mapping) or len(names) != 1 else {names[0]: each}) for each in examples]
    kept = [keep_float] if isinstance(keep_float, str) else list(keep_float)
    settings = (dtype, opset, kept, keep_worst, rank_layers)
    (before, after), distances, layers = _native.quantize(model._compiled, path, feeds, settings)
    return QuantizationReport((before, after), dict(distances), tuple(Layer(*layer) for layer in layers))
