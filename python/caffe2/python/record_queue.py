"""A queue of records that several threads fill, for programs that put their own execution steps together."""

from collections.abc import Callable
from typing import Any

from caffe2.python import core, dataio, workspace
from caffe2.python.queue_util import QueueWrapper
from caffe2.python.schema import Field, from_column_list


class RecordQueue:
    """`fields` is a schema or the names of the columns. The queue is created at once, in the current workspace."""

    def __init__(
        self,
        fields: Field | list[str],
        name: str | None = None,
        capacity: int = 1,
        enforce_unique_name: bool = False,
        num_threads: int = 1,
    ) -> None:
        self.schema = fields if isinstance(fields, Field) else from_column_list(fields)
        self.name = name or "queue"
        self.num_threads = num_threads
        net = core.Net(f"{self.name}/init_net")
        self.blobs_queue = net.CreateBlobsQueue([], capacity=capacity, num_blobs=len(self.schema.field_names()))
        workspace.RunNetOnce(net)
        queue = QueueWrapper(self.blobs_queue, self.schema)
        self.reader = queue.reader()
        self.writer = queue.writer()

        closing = core.Net(f"{self.name}/exit_net")
        self.writer.commit(closing)
        self.exit_step = core.to_execution_step(closing)

    def _producer(self, reader: dataio.Reader, process: Callable[[core.Net, Any], Any] | None) -> core.ExecutionStep:
        reading = core.Net(f"{self.name}/read")
        writing = core.Net(f"{self.name}/write")
        has_ended, record = reader.read_record(reading)
        self.writer.write_record(writing, process(writing, record) if process else record)
        return core.execution_step(f"{self.name}/producer", [reading, writing], should_stop_blob=has_ended)

    def build(
        self, reader: dataio.Reader, process: Callable[[core.Net, Any], Any] | None = None
    ) -> tuple[dataio.Reader, core.ExecutionStep, core.ExecutionStep, Field]:
        """Returns the queue's reader, a step that fills it with `process(net, record)`, one that closes it, and its
        schema."""
        producers = [self._producer(reader, process) for _ in range(self.num_threads)]
        filling = core.execution_step(f"{self.name}/producers", producers, concurrent_substeps=True)
        return self.reader, filling, self.exit_step, self.schema
