"""Queues of records between tasks, and short ways to use a queue of blobs."""

from collections.abc import Sequence
from typing import Any

from caffe2.python import core, dataio
from caffe2.python.schema import Field
from caffe2.python.task import TaskGroup


def enqueue(net: core.Net, queue: Any, data_blobs: Sequence[Any], status: Any = None) -> Any:
    """Lets a net add a record, and gives the blob that says whether the queue was closed."""
    return net.SafeEnqueueBlobs([queue, *data_blobs], [*data_blobs, status or net.NextName("status")])[-1]


def dequeue(
    net: core.Net,
    queue: Any,
    num_blobs: int,
    status: Any = None,
    field_names: Sequence[str] | None = None,
    num_records: int = 1,
) -> tuple[list[Any], Any]:
    """Lets a net take records, and gives their blobs and the one that says whether the queue had ended."""
    stems = field_names or [f"data_{position}" for position in range(num_blobs)]
    assert len(stems) == num_blobs, f"there are {len(stems)} field_names for {num_blobs} blobs"
    outputs = [*map(net.NextName, stems), status or net.NextName("status")]
    *blobs, has_ended = net.SafeDequeueBlobs(queue, outputs, num_records=num_records)
    return blobs, has_ended


def close_queue(step: core.ExecutionStep, *queues: Any) -> core.ExecutionStep:
    """A step that runs `step` and then closes the queues."""
    net = core.Net("close_queues")
    for queue in queues:
        net.CloseBlobsQueue(queue, [])
    return core.execution_step(f"{net.Name()}_after", [step, core.execution_step(net.Name(), net)])


class _QueueReader(dataio.Reader):
    def __init__(self, queue: "QueueWrapper") -> None:
        assert queue.schema() is not None, "the queue has no schema; give it one, or add its writer first"
        super().__init__(queue.schema())
        self._queue = queue

    def setup_ex(self, init_net: core.Net, finish_net: core.Net | None) -> None:
        if finish_net is not None:
            self._queue._close_after("readers", finish_net)

    def read(self, read_net: core.Net) -> tuple[Any, Any]:
        self._queue._new_reader(read_net)
        names = self.schema().field_names()
        count = self._queue._num_dequeue_records
        columns, has_ended = dequeue(read_net, self._queue.queue(), len(names), field_names=names, num_records=count)
        return has_ended, columns


class _QueueWriter(dataio.Writer):
    def __init__(self, queue: "QueueWrapper") -> None:
        self._queue = queue

    def commit(self, finish_net: core.Net) -> None:
        self._queue._close_after("writers", finish_net)

    def _enqueue(self, net: core.Net, fields: Sequence[Any], status: Any) -> None:
        self._queue._new_writer(self.schema(), net)
        # Other threads may read a column too, such as a constant, and a record may hold one blob twice.
        copies = [net.Copy(field) for field in fields]
        enqueue(net, self._queue.queue(), copies, status)

    def write(self, writer_net: core.Net, fields: Sequence[Any]) -> None:
        self._enqueue(writer_net, fields, None)

    def write_ex(
        self, fields: Sequence[Any], local_init_net: core.Net, local_finish_net: core.Net, stop_blob: Any
    ) -> list[core.Net]:
        net = core.Net("enqueue")
        self._enqueue(net, fields, stop_blob)
        return [net]


class QueueWrapper(dataio.Pipe):
    """A pipe through the queue that the blob `handler` holds. A read joins up to `num_dequeue_records` batches."""

    def __init__(self, handler: Any, schema: Field | None = None, num_dequeue_records: int = 1) -> None:
        super().__init__(schema, TaskGroup.LOCAL_SETUP)
        self._handler = handler
        self._num_dequeue_records = num_dequeue_records

    def queue(self) -> Any:
        return self._handler

    def reader(self) -> dataio.Reader:
        return _QueueReader(self)

    def writer(self) -> dataio.Writer:
        return _QueueWriter(self)

    def _close_after(self, side: str, finish_net: core.Net) -> None:
        finish_net.CloseBlobsQueue(self._handler, [])


class Queue(QueueWrapper):
    """A queue that its task group creates. It closes when all tasks that write to it, or all that read it, are done."""

    def __init__(
        self, capacity: int, schema: Field | None = None, name: str = "queue", num_dequeue_records: int = 1
    ) -> None:
        super().__init__(core.BlobReference(core.Net(name).NextName("handler")), schema, num_dequeue_records)
        self.capacity = capacity
        self._tasks = {"readers": 0, "writers": 0}

    def setup(self, global_init_net: core.Net) -> None:
        assert self._schema is not None, f'the queue "{self._handler}" has no schema, and nothing writes to it'
        width = len(self._schema.field_names())
        global_init_net.CreateBlobsQueue([], self._handler, capacity=self.capacity, num_blobs=width)
        for side, count in self._tasks.items():
            global_init_net.CreateCounter([], self._handler + f"_{side}", init_count=max(count - 1, 0))

    def _close_after(self, side: str, finish_net: core.Net) -> None:
        self._tasks[side] += 1
        closing = core.Net("close_queue")
        super()._close_after(side, closing)
        is_last = finish_net.CountDown(self._handler + f"_{side}")
        finish_net.If([is_last, self._handler], [], then_net=closing.Proto())
