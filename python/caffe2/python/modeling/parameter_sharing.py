"""Lets the layers of one name scope use the parameters of another."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from caffe2.python import scope

_SEPARATOR = scope._NAMESCOPE_SEPARATOR


def _normalize_namescope(namescope: str) -> str:
    return namescope and namescope.removesuffix(_SEPARATOR) + _SEPARATOR


class ParameterSharingContext:
    """The scopes that stand for others, as full paths that end in a slash."""

    def __init__(self) -> None:
        self._layers: list[Mapping[str, str]] = []

    def add_scope_overrides(self, shared_scopes: Mapping[str, str]) -> None:
        self._layers.append(shared_scopes)

    def pop(self) -> None:
        self._layers.pop()

    def get_parameter_name(self, name: str) -> str:
        """The full name of a parameter that is created as `name` in the current scope."""
        remaining = {source: target for layer in self._layers for source, target in layer.items()}
        path = scope.CurrentNameScope()
        # The longest match goes first, and each applies once, so that scopes that name each other do not loop.
        while source := max(filter(path.startswith, remaining), key=len, default=None):
            path = remaining.pop(source) + path.removeprefix(source)
        return path + name


parameter_sharing_context = ParameterSharingContext()


@contextmanager
def ParameterSharing(shared_scopes: Mapping[str, str]) -> Iterator[None]:
    """Within it, `{"b": "a"}` gives the scope `b` the parameters of `a`. Both are relative to the current scope."""
    here = scope.CurrentNameScope()
    parameter_sharing_context.add_scope_overrides(
        {_normalize_namescope(here + old): _normalize_namescope(here + new) for old, new in shared_scopes.items()}
    )
    try:
        yield
    finally:
        parameter_sharing_context.pop()
