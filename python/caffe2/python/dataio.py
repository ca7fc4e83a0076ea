"""Readers and writers, which add to nets the operators that move batches of records.

A subclass moves a batch as a flat list of columns. It gives `read` or `write` if one net can do that, and otherwise
the `_ex` form, which makes nets of its own. The `_record` forms are derived from those, and speak in schemas.
"""

import time
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NoReturn

import numpy as np

from caffe2.python import core
from caffe2.python.schema import Field, Struct, from_blob_list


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


class Pipe:
    """A channel between tasks, with a writer at one end and a reader at the other.

    With `obj_key`, the pipe is attached under that key to the nets of its ends, so that a task calls its `setup`.
    """

    def __init__(self, schema: Field | None = None, obj_key: str | None = None) -> None:
        self._schema = schema
        self._obj_key = obj_key
        self._num_readers = 0
        self._num_writers = 0

    def schema(self) -> Field | None:
        return self._schema

    def setup(self, global_init_net: core.Net) -> None:
        """Adds what creates the channel."""

    def reader(self) -> Reader:
        raise NotImplementedError(f"{type(self).__name__} has no reader")

    def writer(self) -> Writer:
        raise NotImplementedError(f"{type(self).__name__} has no writer")

    def num_readers(self) -> int:
        return self._num_readers

    def num_writers(self) -> int:
        return self._num_writers

    def _attach(self, net: core.Net) -> None:
        if self._obj_key is not None:
            net.add_attribute(self._obj_key, self)

    def _new_reader(self, reader_init_net: core.Net) -> None:
        self._num_readers += 1
        self._attach(reader_init_net)

    def _new_writer(self, writer_schema: Field | None, writer_init_net: core.Net) -> None:
        if self._schema is None:
            self._schema = writer_schema
        self._num_writers += 1
        self._attach(writer_init_net)


def _as_reader(source: Any) -> Reader:
    """A reader as it is, or the reader of a dataset or a pipe."""
    if isinstance(source, Reader):
        return source
    if not hasattr(source, "reader"):
        raise ValueError(f"wanted a Reader, a Dataset or a Queue to read from, but got {type(source).__name__}")
    reader: Reader = source.reader()
    return reader


def _lower_flag(net: core.Net, flag: Any) -> Any:
    return net.ConstantFill([], flag, shape=[], value=False, dtype=core.DataType.BOOL)


def _read_within(reader: Reader, stop: Any, init_net: core.Net, finish_net: core.Net | None) -> tuple[list[Any], Any]:
    """The steps by which another reader reads a batch and sets `stop` at its end, and the batch's columns."""
    nets, has_ended, columns = reader.read_ex(init_net, finish_net)
    _lower_flag(init_net, has_ended)
    reading = core.execution_step("read", list(nets), should_stop_blob=has_ended, only_once=True)
    report = core.Net("report_end")
    report.Copy(has_ended, stop)
    return [reading, report], columns


class CounterReader(Reader):
    """Gives 0, 1, 2 and so on in the field `iter`, without end."""

    def __init__(self) -> None:
        super().__init__(Struct(("iter", np.int64)))
        self.counter: Any = None

    def setup_ex(self, global_init_net: core.Net, global_finish_net: core.Net | None) -> None:
        self.counter = self.counter or global_init_net.CreateCounter([], init_count=0)

    def read(self, read_net: core.Net) -> tuple[Any, Any]:
        return _lower_flag(read_net, 1), [read_net.CountUp(self.counter)]


class ReaderWithLimitBase(Reader):
    """Reads from another reader until a limit is reached. A subclass gives the two methods of the limiter."""

    def __init__(self, reader: Reader) -> None:
        super().__init__(reader._schema)
        self.reader = reader
        self._data_finished = core.BlobReference(core.Net("reader_with_limit").NextName("data_finished"))

    def setup_limiter(self, global_init_net: core.Net, global_finish_net: core.Net | None) -> None:
        """Adds what the limiter needs before and after all reading."""
        self._refuse("set up its limiter")

    def check_limiter_condition(self, stop_condition_net: core.Net) -> Any:
        """Returns the blob by which the net says that the limit is reached."""
        self._refuse("check its limit")

    def data_finished(self) -> core.BlobReference:
        """The blob that says whether the data ran out before the limit was reached."""
        return self._data_finished

    def setup_ex(self, global_init_net: core.Net, global_finish_net: core.Net | None) -> None:
        _lower_flag(global_init_net, self._data_finished)
        self.reader.setup_ex(global_init_net, global_finish_net)
        self.setup_limiter(global_init_net, global_finish_net)

    def read_ex(self, local_init_net: core.Net, local_finish_net: core.Net | None) -> tuple[list[Any], Any, Any]:
        check = core.Net("check_limit")
        stop = self.check_limiter_condition(check)
        steps, columns = _read_within(self.reader, stop, local_init_net, local_finish_net)
        steps[-1].Or([self._data_finished, stop], self._data_finished)
        self._schema = self.reader._schema
        return [check, *steps], stop, columns


class ReaderWithLimit(ReaderWithLimitBase):
    """Stops after `num_iter` batches in all threads together. `None` is no limit."""

    def __init__(self, reader: Reader, num_iter: int | None = 1) -> None:
        super().__init__(reader)
        self.num_iter = num_iter
        self.counter = self._data_finished + "_countdown"

    def setup_limiter(self, global_init_net: core.Net, global_finish_net: core.Net | None) -> None:
        if self.num_iter is not None:
            global_init_net.CreateCounter([], self.counter, init_count=int(self.num_iter))

    def check_limiter_condition(self, stop_condition_net: core.Net) -> Any:
        if self.num_iter is None:
            return _lower_flag(stop_condition_net, 1)
        return stop_condition_net.CountDown(self.counter)


def CountUntil(num_iter: int) -> ReaderWithLimit:
    return ReaderWithLimit(CounterReader(), num_iter)


class ReaderWithTimeLimit(ReaderWithLimitBase):
    """Starts no batch after `duration` seconds. 0 is no limit."""

    def __init__(self, reader: Reader, duration: float | None = 0) -> None:
        super().__init__(reader)
        self.duration = duration
        self.timer: Any = None

    def setup_limiter(self, global_init_net: core.Net, global_finish_net: core.Net | None) -> None:
        if self.duration is not None and self.duration > 0:
            self.timer = global_init_net.TimerBegin([], counter_name="epoch_timer")
            if global_finish_net is not None:
                global_finish_net.TimerEnd(self.timer, [])

    def check_limiter_condition(self, stop_condition_net: core.Net) -> Any:
        net = stop_condition_net
        if self.timer is None or self.duration is None:
            return _lower_flag(net, 1)
        return net.GE([net.TimerGet(self.timer), net.Const(round(self.duration * 1e9), dtype=np.int64)])


class ReaderWithDelay(Reader):
    """Sleeps for `delay` seconds before each batch, to stand for a slow source."""

    def __init__(self, reader: Reader, delay: float) -> None:
        super().__init__(reader._schema)
        self.reader = reader
        self.delay = delay

    def setup_ex(self, global_init_net: core.Net, global_finish_net: core.Net | None) -> None:
        self.reader.setup_ex(global_init_net, global_finish_net)

    def read_ex(self, local_init_net: core.Net, local_finish_net: core.Net | None) -> tuple[list[Any], Any, Any]:
        pause = core.Net("delay")
        pause.Python(lambda inputs, outputs: time.sleep(self.delay))([], [])
        nets, has_ended, columns = self.reader.read_ex(local_init_net, local_finish_net)
        return [pause, *nets], has_ended, columns


def _joined_schema(names: Sequence[str], sources: Sequence[Any]) -> Struct:
    assert len(names) == len(sources), f"there are {len(names)} names for {len(sources)} readers"
    return Struct(*((name, source.schema()) for name, source in zip(names, sources, strict=True)))


class CompositeReader(Reader):
    """Reads a batch from each reader, as the fields `names` of one record, until one of them ends.

    Threads that share it can take their turns at the readers in different orders. Use one thread if rows must match.
    """

    def __init__(self, names: Sequence[str], readers: Sequence[Reader]) -> None:
        super().__init__(_joined_schema(names, readers))
        self._readers = readers

    def setup_ex(self, init_net: core.Net, finish_net: core.Net | None) -> None:
        for reader in self._readers:
            reader.setup_ex(init_net, finish_net)

    def read_ex(self, local_init_net: core.Net, local_finish_net: core.Net | None) -> tuple[list[Any], Any, Any]:
        stop = _lower_flag(local_init_net, 1)
        parts = [_read_within(reader, stop, local_init_net, local_finish_net) for reader in self._readers]
        all_steps = [step for steps, _ in parts for step in steps]
        return all_steps, stop, [column for _, columns in parts for column in columns]

    def reset(self, net: core.Net) -> None:
        for reader in self._readers:
            reader.reset(net)


class ReaderBuilder:
    """Makes readers of one source, for instance one on each node."""

    def schema(self) -> Field:
        raise NotImplementedError(f"{type(self).__name__} does not define schema")

    def setup(self, **kwargs: Any) -> Any:
        """Prepares the source once, before any reader is made."""
        raise NotImplementedError(f"{type(self).__name__} does not define setup")

    def new_reader(self, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define new_reader")


class PipedReaderBuilder(ReaderBuilder):
    """Passes each reader of `builder` through `piper(reader=..., **kwargs)`, which returns a reader or a queue."""

    def __init__(self, builder: ReaderBuilder, piper: Callable[..., Any]) -> None:
        self._builder = builder
        self._piper = piper

    def schema(self) -> Field:
        return self._builder.schema()

    def setup(self, **kwargs: Any) -> Any:
        return self._builder.setup(**kwargs)

    def new_reader(self, **kwargs: Any) -> Reader:
        return _as_reader(self._piper(reader=self._builder.new_reader(**kwargs), **kwargs))


class CompositeReaderBuilder(ReaderBuilder):
    """Makes `CompositeReader`s of the readers of several builders."""

    def __init__(self, names: Sequence[str], reader_builders: Sequence[ReaderBuilder]) -> None:
        self._schema = _joined_schema(names, reader_builders)
        self._names = names
        self._builders = reader_builders

    def schema(self) -> Field:
        return self._schema

    def setup(self, **kwargs: Any) -> dict[Any, Any]:
        """Merges the builders' dictionaries. Only the last gets a `limiter`, so that it counts a batch once."""
        unlimited = {name: value for name, value in kwargs.items() if name != "limiter"}
        merged: dict[Any, Any] = {}
        for builder in self._builders:
            entries = builder.setup(**(kwargs if builder is self._builders[-1] else unlimited)) or {}
            repeated = merged.keys() & entries.keys()
            assert not repeated, f"several builders return the keys {sorted(repeated)}"
            merged |= entries
        return merged

    def new_reader(self, **kwargs: Any) -> CompositeReader:
        return CompositeReader(self._names, [_as_reader(builder.new_reader(**kwargs)) for builder in self._builders])
