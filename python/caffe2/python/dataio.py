"""Readers and writers, which add to nets the operators that move batches of records."""

from collections.abc import Sequence
from typing import Any

from caffe2.python import core
from caffe2.python.schema import Field, from_blob_list


class Reader:
    """A source of batches. A subclass gives `read`, or `read_ex` if it needs nets of its own."""

    def __init__(self, schema: Field | None = None) -> None:
        self._schema = schema

    def schema(self) -> Field:
        assert self._schema is not None, "this reader has no schema"
        return self._schema

    def setup_ex(self, init_net: core.Net, finish_net: core.Net | None) -> None:
        """Adds what must run once before and after all reading."""

    def read(self, read_net: core.Net) -> tuple[Any, Any]:
        """Lets a net read a batch. Gives the blob that says when there are no more, and those of the columns."""
        raise NotImplementedError(f"{type(self).__name__} cannot read within one net")

    def reset(self, net: core.Net) -> None:
        """Lets a net move the reader back to the start."""
        raise NotImplementedError(f"{type(self).__name__} cannot start again")

    def read_ex(self, local_init_net: core.Net, local_finish_net: core.Net | None) -> tuple[list[core.Net], Any, Any]:
        """`read`, after the nets that do it."""
        net = core.Net("reader_body")
        return [net], *self.read(net)

    def _record(self, columns: Any) -> Any:
        return columns if self._schema is None else from_blob_list(self._schema, columns)

    def read_record(self, read_net: core.Net) -> tuple[Any, Any]:
        has_ended, columns = self.read(read_net)
        return has_ended, self._record(columns)

    def read_record_ex(
        self, local_init_net: core.Net, local_finish_net: core.Net | None
    ) -> tuple[list[core.Net], Any, Any]:
        nets, has_ended, columns = self.read_ex(local_init_net, local_finish_net)
        return nets, has_ended, self._record(columns)

    def execution_step(
        self, reader_net_name: str | None = None, external_should_stop: Any = None
    ) -> tuple[core.ExecutionStep, Any]:
        """A step that reads until the end, and the record that it reads into."""
        net = core.Net(reader_net_name or "reader")
        has_ended, record = self.read_record(net)
        stop = has_ended if external_should_stop is None else net.Or([external_should_stop, has_ended])
        return core.execution_step(f"{net.Name()}_step", net, should_stop_blob=stop), record


class Writer:
    """A destination for batches. A subclass gives `write`, or `write_ex` if it needs nets of its own."""

    _schema: Field | None = None

    def schema(self) -> Field | None:
        return self._schema

    def setup_ex(self, init_net: core.Net, finish_net: core.Net) -> None:
        """Adds what must run once before and after all writing."""
        self.commit(finish_net)

    def commit(self, finish_net: core.Net) -> None:
        """Adds what makes the batches last."""

    def write(self, writer_net: core.Net, fields: Sequence[Any]) -> None:
        """Lets a net write a batch, given as the blobs of its columns."""
        raise NotImplementedError(f"{type(self).__name__} cannot write within one net")

    def write_ex(
        self, fields: Sequence[Any], local_init_net: core.Net, local_finish_net: core.Net, stop_blob: Any
    ) -> list[core.Net]:
        """The nets that write a batch. They may set `stop_blob` to end the writing."""
        net = core.Net("write_net")
        self.write(net, fields)
        return [net]

    def _columns(self, fields: Field | Sequence[Any]) -> Sequence[Any]:
        if not isinstance(fields, Field):
            return fields
        self._schema = fields
        return fields.field_blobs()

    def write_record(self, writer_net: core.Net, fields: Field | Sequence[Any]) -> None:
        self.write(writer_net, self._columns(fields))

    def write_record_ex(
        self, fields: Field | Sequence[Any], local_init_net: core.Net, local_finish_net: core.Net, stop_blob: Any = None
    ) -> tuple[list[core.Net], Any]:
        stop = local_init_net.NextName("dequeue_status") if stop_blob is None else stop_blob
        return self.write_ex(self._columns(fields), local_init_net, local_finish_net, stop), stop
