"""Readers and writers, which add to nets the operators that move batches of records.

A subclass moves a batch as a flat list of columns. It gives `read` or `write` if one net can do that, and otherwise
the `_ex` form, which makes nets of its own. The `_record` forms are derived from those, and speak in schemas.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NoReturn

from caffe2.python import core
from caffe2.python.schema import Field, from_blob_list


class _Stream:
    """What readers and writers share: the schema that relates a record to its columns, where it is known."""

    _schema: Field | None = None

    def _with_record(self, result: Sequence[Any]) -> tuple[Any, ...]:
        """A result that ends in columns, with their record in the columns' place."""
        *others, columns = result
        if self._schema is None:
            return *others, columns
        return *others, from_blob_list(self._schema, columns)

    def _columns_of(self, batch: Field | Sequence[Any]) -> Sequence[Any]:
        """The columns of a record, which becomes the schema. A list of columns stays as it is."""
        if isinstance(batch, Field):
            self._schema = batch
            return batch.field_blobs()
        return batch

    def _refuse(self, ability: str) -> NoReturn:
        raise NotImplementedError(f"{type(self).__name__} cannot {ability}")


class Reader(_Stream):
    """A source of batches."""

    def __init__(self, schema: Field | None = None) -> None:
        self._schema = schema

    def schema(self) -> Field:
        assert self._schema is not None, "this reader has no schema"
        return self._schema

    # What a subclass gives

    def setup_ex(self, init_net: core.Net, finish_net: core.Net | None) -> None:
        """Adds what must run once before and after all reading."""

    def read(self, read_net: core.Net) -> tuple[Any, Any]:
        """Lets a net read a batch. Returns the blob that says when there are no more, and the columns."""
        self._refuse("read within one net")

    def read_ex(self, local_init_net: core.Net, local_finish_net: core.Net | None) -> tuple[list[core.Net], Any, Any]:
        """Returns the nets that read a batch, and then what `read` returns. The local nets run once for each thread."""
        net = core.Net("reader_body")
        return [net], *self.read(net)

    def reset(self, net: core.Net) -> None:
        """Lets a net move the reader back to the start."""
        self._refuse("start again")

    # What follows from that

    def read_record(self, read_net: core.Net) -> tuple[Any, Any]:
        """`read`, with the columns as a record."""
        return self._with_record(self.read(read_net))

    def read_record_ex(
        self, local_init_net: core.Net, local_finish_net: core.Net | None
    ) -> tuple[list[core.Net], Any, Any]:
        """`read_ex`, with the columns as a record."""
        return self._with_record(self.read_ex(local_init_net, local_finish_net))

    def execution_step(
        self, reader_net_name: str | None = None, external_should_stop: Any = None
    ) -> tuple[core.ExecutionStep, Any]:
        """A step that reads until the end or until `external_should_stop`, and the record that it reads into."""
        net = core.Net(reader_net_name or "reader")
        has_ended, record = self.read_record(net)
        return _repeat_until_any(net, [external_should_stop, has_ended]), record


def _repeat_until_any(net: core.Net, conditions: list[Any]) -> core.ExecutionStep:
    """A step that runs a net until one of these blobs is true. Those that are `None` do not count."""
    given = [blob for blob in conditions if blob is not None]
    stop = reduce(lambda either, other: net.Or([either, other]), given) if given else None
    return core.execution_step(f"{net.Name()}_step", net, should_stop_blob=stop)


class Writer(_Stream):
    """A destination for batches."""

    def schema(self) -> Field | None:
        """The schema of the last record that was written, if any."""
        return self._schema

    # What a subclass gives

    def setup_ex(self, init_net: core.Net, finish_net: core.Net) -> None:
        """Adds what must run once before and after all writing. By default that is `commit` at the end."""
        self.commit(finish_net)

    def write(self, writer_net: core.Net, fields: Sequence[Any]) -> None:
        """Lets a net write a batch of columns."""
        self._refuse("write within one net")

    def write_ex(
        self, fields: Sequence[Any], local_init_net: core.Net, local_finish_net: core.Net, stop_blob: Any
    ) -> list[core.Net]:
        """Returns the nets that write a batch of columns. They may set `stop_blob` to end the writing."""
        net = core.Net("write_net")
        self.write(net, fields)
        return [net]

    def commit(self, finish_net: core.Net) -> None:
        """Adds what makes the batches last."""

    # What follows from that

    def write_record(self, writer_net: core.Net, fields: Field | Sequence[Any]) -> None:
        """`write`, for a record or its columns."""
        self.write(writer_net, self._columns_of(fields))

    def write_record_ex(
        self, fields: Field | Sequence[Any], local_init_net: core.Net, local_finish_net: core.Net, stop_blob: Any = None
    ) -> tuple[list[core.Net], Any]:
        """`write_ex`, for a record or its columns. Returns the nets, and the given stop blob or a new one."""
        if stop_blob is None:
            stop_blob = local_init_net.NextName("dequeue_status")
        nets = self.write_ex(self._columns_of(fields), local_init_net, local_finish_net, stop_blob)
        return nets, stop_blob
