"""References to blobs, and the rule by which strings become them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from caffe2.python import scope
from caffe2.python._core.registry import REGISTERED_OPERATORS, require_operator

if TYPE_CHECKING:
    from caffe2.python._core.net import Net


class BlobReference:
    """A blob's full name, which no name scope changes, and the net that made it.

    It compares and hashes as its name. An operator called on it is added to its net, with the blob as the first
    input: `x.Relu([], "y")`.
    """

    def __init__(self, name: "BlobLike", net: "Net | None" = None) -> None:
        self._name = name.decode() if isinstance(name, bytes) else str(name)
        self._from_net = net
        self.meta: dict[str, Any] = {}

    def __hash__(self) -> int:
        return hash(self._name)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, bytes):
            return self._name.encode() == other
        return isinstance(other, str | BlobReference) and self._name == str(other)

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f'BlobReference("{self._name}")'

    def __add__(self, suffix: str) -> "BlobReference":
        return BlobReference(self._name + _affix(suffix), self._from_net)

    def __radd__(self, prefix: str) -> "BlobReference":
        return BlobReference(_affix(prefix) + self._name, self._from_net)

    def Net(self) -> "Net | None":
        return self._from_net

    def GetNameScope(self) -> str:
        return self._name.removesuffix(self.GetUnscopedName())

    def GetUnscopedName(self) -> str:
        return self._name.rpartition(scope._NAMESCOPE_SEPARATOR)[2]

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        net = self._from_net
        if net is None:
            raise AttributeError(f'blob "{self}" belongs to no net, so {op_type} must be called on a net instead')
        require_operator(op_type)

        def add(inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
            others = [inputs] if isinstance(inputs, BlobLike) else inputs or []
            return getattr(net, op_type)([self, *others], *args, **kwargs)

        return add

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *REGISTERED_OPERATORS})


BlobLike: TypeAlias = BlobReference | str | bytes


class GradientSlice(NamedTuple):
    """A sparse gradient: `values` holds the rows whose numbers are in `indices`."""

    indices: Any
    values: Any


def _affix(text: object) -> str:
    if not isinstance(text, str):
        raise RuntimeError(f"only a string can be added to a BlobReference, not {type(text).__name__}")
    return text


def blob_name(blob: BlobLike) -> str:
    """The name as it stands, with no scope put before it."""
    return blob.decode() if isinstance(blob, bytes) else str(blob)


def ScopedName(name: str | bytes) -> str:
    return scope.CurrentNameScope() + blob_name(name)


def ScopedBlobReference(name: str | bytes, *args: Any, **kwargs: Any) -> BlobReference:
    return BlobReference(ScopedName(name), *args, **kwargs)


def references(blobs: Any, net: "Net | None" = None) -> list[BlobReference]:
    """One blob or several as references. Strings take the current name scope, and references stay as they are."""
    listed = blobs if isinstance(blobs, list | tuple) else [blobs]
    for blob in listed:
        if not isinstance(blob, BlobLike):
            raise TypeError(f"a blob is given as a string or a BlobReference, but got {type(blob).__name__} {blob!r}")
    return [blob if isinstance(blob, BlobReference) else ScopedBlobReference(blob, net) for blob in listed]


def output_to_list(op_output: Any) -> list[BlobReference]:
    """What an operator call returned, as a list even if it is one blob."""
    assert isinstance(op_output, BlobReference | list | tuple), f"{op_output!r} is not the result of an operator"
    return [op_output] if isinstance(op_output, BlobReference) else list(op_output)
