"""The parameters of a model, by role, with their gradients."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from caffe2.python import core, scope
from caffe2.python.modeling.parameter_info import ParameterInfo, ParameterTags
from caffe2.python.modeling.parameter_sharing import _normalize_namescope


def in_scope(blobs: Iterable[Any], namescope: str | None = None) -> list[Any]:
    """The blobs whose names lie within a name scope, by default the current one."""
    prefix = scope.CurrentNameScope() if namescope is None else _normalize_namescope(namescope)
    return [blob for blob in blobs if str(blob).startswith(prefix)]


def tag_list(tags: str | Iterable[str] | None) -> list[str]:
    return [tags] if isinstance(tags, str) else list(tags or [])


@dataclass
class ParameterTable:
    """Programs edit these collections through the model, so none of them is derived from another."""

    # Each parameter is in one of these two. Operators update the computed ones themselves, such as running means.
    trained: list[Any] = field(default_factory=list)
    computed: list[Any] = field(default_factory=list)
    # Those that were tagged so.
    weights: list[Any] = field(default_factory=list)
    biases: list[Any] = field(default_factory=list)
    infos: dict[Any, ParameterInfo] = field(default_factory=dict)
    gradients: dict[Any, Any] = field(default_factory=dict)

    def shared(self) -> Self:
        """A table on the same parameters, for another model. Each model lists its own weights and biases."""
        return replace(self, weights=[], biases=[])

    def add(self, blob: core.BlobReference, tags: list[str]) -> None:
        assert isinstance(blob, core.BlobReference), f"a parameter is a BlobReference, not {type(blob).__name__}"
        belongs = [
            (self.trained, ParameterTags.COMPUTED_PARAM not in tags),
            (self.computed, ParameterTags.COMPUTED_PARAM in tags),
            (self.weights, ParameterTags.WEIGHT in tags),
            (self.biases, ParameterTags.BIAS in tags),
        ]
        for role, is_member in belongs:
            if is_member:
                role.append(blob)

    def reuse(self, name: str, shape: Iterable[int]) -> ParameterInfo | None:
        """The parameter of that name, if there is one. It must have that shape."""
        info = self.infos.get(name)
        if info is not None and info.shape is not None:
            fits = list(info.shape) == list(shape)
            assert fits, f'the parameter "{name}" has the shape {info.shape}, but is wanted with {shape}'
        return info

    def repeated(self) -> list[str]:
        """The trained parameters that are listed more than once, and so would be updated more than once."""
        return sorted(name for name, count in Counter(map(str, self.trained)).items() if count > 1)

    def copy_gradients_to_infos(self) -> None:
        for blob, gradient in self.gradients.items():
            # A parameter that was added as a plain blob has no info yet.
            if blob not in self.infos:
                self.infos[blob] = ParameterInfo(None, core.BlobReference(blob))
            self.infos[blob].grad = gradient


class TableField:
    """An attribute of a model that stands for a field of its `ParameterTable`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        return self if model is None else getattr(model._table, self._name)

    def __set__(self, model: Any, value: Any) -> None:
        # A new table, so that a shallow copy of the model keeps the old value, as with a plain attribute.
        model._table = replace(getattr(model, "_table", ParameterTable()), **{self._name: value})
