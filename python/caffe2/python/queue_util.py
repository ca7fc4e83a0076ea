"""Short ways to use a queue of blobs."""

from collections.abc import Sequence
from typing import Any

from caffe2.python import core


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
