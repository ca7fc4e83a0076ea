"""The results of a task, which a session fills in when it runs the task."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from caffe2.python import schema

Fetch = Callable[[Any], Any]


def _flatten(blobs: Any) -> tuple[Sequence[Any], Callable[[Sequence[Any]], Any]]:
    """The blobs of a record, a list or a single blob, and the function that gives a list of values the same form."""
    if isinstance(blobs, schema.Field):
        return blobs.field_blobs(), lambda values: schema.from_blob_list(blobs, values)
    if isinstance(blobs, list | tuple):
        return blobs, lambda values: values
    return [blobs], lambda values: values[0]


def _check_count(values: Sequence[Any], blobs: Sequence[Any]) -> None:
    assert len(values) == len(blobs), f"there are {len(blobs)} output blobs, but {len(values)} values"


class _Delivery(NamedTuple):
    """A session's handle to each blob, and its way to turn a handle into an array."""

    handles: Sequence[Any]
    fetch: Fetch | None


class TaskOutput:
    """A blob, a list of blobs or a record, whose values can be fetched once the task has run."""

    def __init__(self, names: Any) -> None:
        self.names, self._unflatten = _flatten(names)
        self._delivery: _Delivery | None = None

    def set(self, values: Sequence[Any], _fetch_func: Fetch | None = None) -> None:
        """A session calls this with its handle to each blob."""
        _check_count(values, self.names)
        self._delivery = _Delivery(values, _fetch_func)

    def get(self) -> Any:
        """The session's handles, in the form in which the blobs were given."""
        return self._unflatten(self._delivered().handles)

    def fetch(self) -> Any:
        """The values, in the form in which the blobs were given."""
        handles, fetch = self._delivered()
        assert fetch is not None, "the session gave no way to fetch this output"
        return self._unflatten([fetch(handle) for handle in handles])

    def _delivered(self) -> _Delivery:
        assert self._delivery is not None, "the task has not run yet"
        return self._delivery

    def __repr__(self) -> str:
        return f"TaskOutput(names={self.names}, values={self._delivery and self._delivery.handles})"


class TaskOutputList:
    """Several outputs, as one flat list of blobs."""

    def __init__(self, outputs: list[TaskOutput] | None = None) -> None:
        self.outputs = outputs or []

    def names(self) -> list[Any]:
        return [name for output in self.outputs for name in output.names]

    def set_values(self, values: Sequence[Any], _fetch_func: Fetch | None = None) -> None:
        """Deals a handle for each of `names()` out to the outputs."""
        _check_count(values, self.names())
        undealt = iter(values)
        for output in self.outputs:
            output.set(list(islice(undealt, len(output.names))), _fetch_func)

    def __repr__(self) -> str:
        return f"TaskOutputList(outputs={self.outputs})"
