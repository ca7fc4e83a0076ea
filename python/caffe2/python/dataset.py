"""Records that lie in the workspace, with a blob for each column."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from caffe2.python import core, workspace
from caffe2.python.dataio import Reader, Writer
from caffe2.python.schema import Field, InitEmptyRecord, from_blob_list, from_column_list


class _Reader(Reader):
    """Reads the records in their order."""

    def __init__(self, dataset: "Dataset", name: str | None, **batching: Any) -> None:
        super().__init__(dataset.content())
        self.name, self._batching = name or f"{dataset.name}_cursor", batching
        self.cursor: Any = None

    def setup_ex(self, init_net: core.Net, finish_net: core.Net | None) -> None:
        fields = self.schema().field_names()
        self.cursor = self.cursor or init_net.CreateTreeCursor([], init_net.NextScopedBlob(self.name), fields=fields)

    def _inputs(self, *more: Any) -> list[Any]:
        assert self.cursor, "the reader has no cursor; give it an init net, or call setup_ex"
        return [self.cursor, *more, *self.schema().field_blobs()]

    def _read(self, net: core.Net, kind: str, *more: Any) -> tuple[Any, Any]:
        # The net's name keeps apart the batches of readers that run side by side.
        columns = [net.NextScopedBlob(f"{net}/{self.name}/{field}") for field in self.schema().field_names()]
        columns = core.output_to_list(getattr(net, kind)(self._inputs(*more), columns, **self._batching))
        return net.IsEmpty(columns[0]), columns

    def read(self, read_net: core.Net) -> tuple[Any, Any]:
        return self._read(read_net, "ReadNextBatch")

    def reset(self, net: core.Net) -> None:
        net.ResetCursor(self.cursor, [])


class _RandomReader(_Reader):
    """Reads the records in the order `indices`."""

    indices: Any = None
    offsets: Any = None

    def computeoffset(self, net: core.Net) -> None:
        """Lets a net find where each record starts, which must run before any reading."""
        self.offsets = net.ComputeOffset(self._inputs(), self.cursor + "_offsets")

    def sort_and_shuffle(
        self, net: core.Net, sort_by_field: str | None = None, shuffle_size: int = 1, batch_size: int = 1
    ) -> None:
        """Lets a net choose a new order and start again. Records stay within `shuffle_size` batches of their like."""
        column = self.schema().field_names().index(sort_by_field) if sort_by_field else -1
        self.reset(net)
        sizes = {"shuffle_size": shuffle_size, "batch_size": batch_size}
        self.indices = net.SortAndShuffle(self._inputs(), self.cursor + "_order", sort_by_field_idx=column, **sizes)

    def read(self, read_net: core.Net) -> tuple[Any, Any]:
        assert self.indices and self.offsets, "call sort_and_shuffle and computeoffset before reading"
        return self._read(read_net, "ReadRandomBatch", self.indices, self.offsets)


class _Writer(Writer):
    """Appends batches, each in one step."""

    def __init__(self, content: Field) -> None:
        self._content = content
        self.mutex: Any = None

    def setup_ex(self, init_net: core.Net, finish_net: core.Net | None) -> None:
        self.mutex = self.mutex or init_net.CreateMutex([])

    def write(self, writer_net: core.Net, fields: Sequence[Any]) -> None:
        assert self.mutex, "the writer has no mutex; give it an init net, or call setup_ex"
        columns = self._content.field_blobs()
        writer_net.CheckDatasetConsistency(fields, [], fields=self._content.field_names())
        writer_net.AtomicAppend([self.mutex, *columns, *fields], columns)


def Const(net: core.Net, value: Any, dtype: Any = None, name: str | None = None) -> core.BlobReference:
    """Feeds a value to the workspace now, as a new input of `net`."""
    name = net.NextName(name)
    workspace.FeedBlob(name, np.array(value, dtype))
    return core.BlobReference(str(net.AddExternalInput(name)), net)


def execution_step_with_progress(name: str, init_net: core.Net, substeps: Any, rows_read: Any) -> core.ExecutionStep:
    """Runs steps side by side, and prints the blob `rows_read` every five seconds."""
    report = core.Net("report_net")
    report.Print(rows_read, [])
    return core.execution_step(name, substeps, report_net=report, report_interval=5, concurrent_substeps=True)


class Dataset:
    """`fields` is a schema, which may have its blobs already, or the names of the columns."""

    def __init__(self, fields: Field | Sequence[str], name: str | None = None) -> None:
        self.schema = fields if isinstance(fields, Field) else from_column_list(fields)
        self.name = name or "dataset"
        self.fields, self.field_types = self.schema.field_names(), self.schema.field_types()
        self.field_blobs = self.schema.field_blobs() if self.schema.has_blobs() else None

    def init_empty(self, init_net: core.Net) -> None:
        self.field_blobs = InitEmptyRecord(init_net, self.schema.clone_schema()).field_blobs()

    def init_from_dataframe(self, net: core.Net, dataframe: Any) -> None:
        """Takes the columns of a pandas frame, in their order."""
        columns = zip(self.fields, dataframe.columns, strict=True)
        self.field_blobs = [Const(net, dataframe[column], name=field) for field, column in columns]

    def get_blobs(self) -> list[Any]:
        assert self.field_blobs, "the dataset has no blobs; call init_empty first"
        return self.field_blobs

    def content(self) -> Any:
        """The whole dataset, as a record of blobs."""
        return from_blob_list(self.schema, self.get_blobs())

    def field_names(self) -> list[str]:
        return self.fields

    def trim(self, net: core.Net, multiple_of: int) -> None:
        net.TrimDataset(self.get_blobs(), self.get_blobs(), fields=self.fields, multiple_of=multiple_of)

    def reader(
        self,
        init_net: core.Net | None = None,
        cursor_name: str | None = None,
        batch_size: int = 1,
        enforce_batch_size: bool = False,
    ) -> _Reader:
        return _set_up(
            _Reader(self, cursor_name, batch_size=batch_size, enforce_batch_size=enforce_batch_size), init_net
        )

    def random_reader(
        self,
        init_net: core.Net | None = None,
        indices: Any = None,
        cursor_name: str | None = None,
        batch_size: int = 1,
        loop_over: bool = False,
        enforce_batch_size: bool = False,
    ) -> _RandomReader:
        batching = {"batch_size": batch_size, "loop_over": loop_over, "enforce_batch_size": enforce_batch_size}
        reader = _RandomReader(self, cursor_name, **batching)
        reader.indices = indices
        return _set_up(reader, init_net)

    def writer(self, init_net: core.Net | None = None) -> _Writer:
        return _set_up(_Writer(self.content()), init_net)


_End = TypeVar("_End", bound=_Reader | _Writer)


def _set_up(end: _End, init_net: core.Net | None) -> _End:
    if init_net is not None:
        end.setup_ex(init_net, None)
    return end
