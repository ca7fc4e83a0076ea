"""Pipelines: tasks that each read batches, process them and write them on.

with TaskGroup() as group:
    cleaned = pipe(dataset.reader(batch_size=64), processor=clean, num_runtime_threads=4)
    pipe(cleaned, processor=train_net)
LocalSession().run(group)
"""

from collections.abc import Sequence
from typing import Any

from caffe2.python import core, dataio
from caffe2.python.net_builder import NetBuilder, ops
from caffe2.python.queue_util import Queue
from caffe2.python.schema import Field, as_record
from caffe2.python.task import SetupNets, Task, TaskGroup

DEFAULT_QUEUE_CAPACITY = 100


class Output:
    """What a processor gives: nets to run for each batch, the record to pass on, and a blob that ends the stage."""

    def __init__(self, nets: Any = None, record: Any = None, should_stop: Any = None) -> None:
        self.nets = [nets] if isinstance(nets, core.Net) else list(nets or [])
        self.record = None if record is None else as_record(record)
        self.should_stop = should_stop


def normalize_processor_output(output: Any) -> Output:
    """A processor may also return a record, nets, `(record, should_stop)`, or `Output`'s arguments as a tuple."""
    match output:
        case Output():
            return output
        case Field():
            return Output(record=output)
        case tuple([Field() as record, core.BlobReference() as should_stop]):
            return Output(record=record, should_stop=should_stop)
        case tuple():
            return Output(*output)
    return Output(output)


class NetProcessor:
    """A net with an input record, as a processor. Each use is a clone that shares the blobs which the net only reads.

    `stop_signal` is a blob of the net that ends the stage. `thread_init_nets` are cloned along, and run once before.
    """

    def __init__(
        self,
        net: core.Net,
        stop_signal: core.BlobReference | None = None,
        thread_init_nets: Sequence[core.Net] | None = None,
        name: str | None = None,
    ) -> None:
        assert isinstance(net, core.Net), f"wanted a Net, but got {type(net).__name__}"
        self.net = net
        self.name = name or str(net)
        self.thread_init_nets = list(thread_init_nets or [])
        self._stop_signal = stop_signal
        self._renames: list[dict[str, str]] = []
        self._init_clones: list[core.Net] = []

    def schema(self) -> Field | None:
        return self.net.output_record()

    def setup(self, init_net: core.Net) -> list[core.Net]:
        return self._init_clones

    def blob_maps(self) -> list[dict[str, str]]:
        """The names that each clone has for the net's blobs."""
        return self._renames

    def __call__(self, rec: Field) -> Output:
        prefix = f"{core.Net(self.name)}/"
        renames: dict[str, str] = {}
        for init_net in self.thread_init_nets:
            self._init_clones.append(core.clone_and_bind_net(init_net, str(init_net), prefix, renames)[0])
        clone, _ = core.clone_and_bind_net(self.net, self.name, prefix, renames, rec)
        self._renames.append(renames)
        stop = self._stop_signal and core.BlobReference(renames.get(str(self._stop_signal), self._stop_signal))
        return Output(clone, clone.output_record(), stop)


def make_processor(processor: Any, reader: dataio.Reader | None = None) -> Any:
    """A function from a record to an `Output`. A function's `schema_func(reader)` becomes its `schema()`."""
    if processor is None:
        return lambda record: record
    if isinstance(processor, core.Net):
        return NetProcessor(processor)
    if reader is not None and hasattr(processor, "schema_func"):
        processor.schema = lambda: processor.schema_func(reader)
    return processor


def processor_name(processor: Any) -> str:
    return str(getattr(processor, "name", None) or getattr(processor, "__name__", type(processor).__name__))


class ProcessingReader(dataio.Reader):
    """A reader whose batches have been through a processor, in the thread that reads them."""

    def __init__(self, reader: dataio.Reader, processor: Any) -> None:
        super().__init__()
        self.reader = reader
        self.processor = make_processor(processor, reader)

    def schema(self) -> Field:
        declared: Field | None = self.processor.schema() if hasattr(self.processor, "schema") else None
        return super().schema() if declared is None else declared

    def setup_ex(self, init_net: core.Net, finish_net: core.Net | None) -> None:
        self.reader.setup_ex(init_net, finish_net)

    def read_ex(self, init_net: core.Net, exit_net: core.Net | None) -> tuple[list[Any], Any, Any]:
        reading, stop, record = self.reader.read_record_ex(init_net, exit_net)
        with NetBuilder(_stop_blob=stop) as builder:
            output = normalize_processor_output(self.processor(record))
            for net in output.nets:
                builder.add(net)
            if output.should_stop is not None:
                builder.stop_if(output.should_stop)
        if hasattr(self.processor, "setup"):
            init_net.add_attribute(TaskGroup.LOCAL_SETUP, self.processor)
        self._schema = None if output.record is None else output.record.clone_schema()
        columns = None if output.record is None else output.record.field_blobs()
        return [*reading, *builder.get()], stop, columns


class _Stage:
    """The nets of one task of a pipeline. Its writer is known only once a thread has shown that there is a record."""

    def __init__(self, reader: dataio.Reader, output: Any, capacity: int | None) -> None:
        assert output is None or capacity is None, "capacity is that of a new queue, so it cannot go with an output"
        self.reader = reader
        self.output = output
        self.capacity = DEFAULT_QUEUE_CAPACITY if capacity is None else capacity
        self.writer: dataio.Writer | None = None
        self.init_net = core.Net("init")
        self.exit_net = core.Net("exit")
        ops.net().add_attribute(Task.TASK_SETUP, SetupNets(self.init_net, self.exit_net))
        reader.setup_ex(self.init_net, self.exit_net)

    def _open_writer(self) -> dataio.Writer:
        if self.output is None:
            self.output = Queue(self.capacity)
        if not isinstance(self.output, dataio.Writer) and not hasattr(self.output, "writer"):
            raise ValueError(f"wanted a Writer, a Dataset or a Queue to write to, but got {type(self.output).__name__}")
        writer: dataio.Writer = self.output if isinstance(self.output, dataio.Writer) else self.output.writer()
        writer.setup_ex(self.init_net, self.exit_net)
        return writer

    def thread(self, is_isolated: bool) -> core.ExecutionStep:
        """A step that moves batches until the reader or the writer has ended."""
        init_net = core.Net("thread_init")
        exit_net = core.Net("thread_exit")
        nets, stop, record = self.reader.read_record_ex(init_net, exit_net)
        dataio._lower_flag(init_net, stop)
        if record is not None:
            self.writer = self.writer or self._open_writer()
            nets = [*nets, *self.writer.write_record_ex(record, init_net, exit_net, stop)[0]]
        loop = core.execution_step("batches", list(nets), should_stop_blob=stop)
        return core.execution_step("thread", [init_net, loop, exit_net], create_workspace=is_isolated)


def pipe_and_output(
    input: Any,
    output: Any = None,
    num_threads: int = 1,
    processor: Any = None,
    name: str | None = None,
    capacity: int | None = None,
    group: TaskGroup | None = None,
    num_runtime_threads: int = 1,
    final_outputs: Any = None,
) -> tuple[Any, Any]:
    """`pipe`, which also returns the task's outputs for `final_outputs`, a blob or a list of them."""
    assert min(num_threads, num_runtime_threads) <= 1, "give num_threads or num_runtime_threads, not both"
    reader = dataio._as_reader(input)
    if processor is not None:
        reader = ProcessingReader(reader, processor)
    if 0 in (num_threads, num_runtime_threads):
        assert output is None and final_outputs is None, "a stage without threads has no task, and so no outputs"
        return reader, None

    name = name or processor_name(reader if processor is None else processor)
    with Task(name=f"pipe/{name}", group=group, num_instances=num_runtime_threads) as task:
        stage = _Stage(reader, output, capacity)
        threads = [stage.thread(is_isolated=num_threads > 1) for _ in range(num_threads)]
        NetBuilder.current().add(core.execution_step("threads", threads, concurrent_substeps=num_threads > 1))
        results = None if final_outputs is None else task.add_outputs(final_outputs)
    is_readable = stage.writer is not None and not isinstance(stage.output, dataio.Writer)
    return (stage.output if is_readable else None), results


def pipe(
    input: Any,
    output: Any = None,
    num_threads: int = 1,
    processor: Any = None,
    name: str | None = None,
    capacity: int | None = None,
    group: TaskGroup | None = None,
    num_runtime_threads: int = 1,
) -> Any:
    """Adds a task that moves batches from `input` through `processor` to `output`, until either end closes.

    Without an output it makes a queue of `capacity` batches, if the processor gives a record. It returns that queue,
    for the next stage. The processor is called once for each of `num_threads`, or once for all `num_runtime_threads`.
    With no threads there is no task, and the result is a reader that processes in its caller's thread.
    """
    return pipe_and_output(input, output, num_threads, processor, name, capacity, group, num_runtime_threads)[0]
