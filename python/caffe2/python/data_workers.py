"""Feeds a net from Python threads.

coordinator = data_workers.init_data_input_workers(model, ["data", "label"], fetch, batch_size=32)
coordinator.start()
"""

import contextlib
import functools
import queue
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from caffe2.python import core, scope, workspace
from caffe2.python.parallel_workers import GlobalWorkerCoordinator, Metrics, WorkerCoordinator

_Chunk: TypeAlias = Sequence[np.ndarray[Any, Any]]

_POLL_SECONDS = 0.1
_REPORT_SECONDS = 60
_READY_BATCHES = 4


class _Feeder:
    """Cuts the chunks that fetchers give into batches, and puts those in a queue that the net reads."""

    def __init__(
        self,
        names: Sequence[Any],
        source: str,
        chunks: "queue.Queue[_Chunk]",
        axes: Sequence[int] | None,
        timeout: float,
    ) -> None:
        self.names, self.chunks, self.axes, self.timeout = list(names), chunks, axes, timeout
        self.namescope = scope.CurrentNameScope()
        self.batch_size = 0
        self.metrics = Metrics(None)
        self._inputs, self._last_report, self._is_open = 0, time.monotonic(), True
        self._rest: list[_Chunk] = []
        # One queue carries all the blobs of a batch, so they cannot get out of step.
        self._queue = core.ScopedBlobReference(f"{names[0]}_c2queue_{source}")
        self._workspace = workspace.Workspace(workspace.Workspace.current)
        self._scratch = [self._queue + f"_scratch_{position}" for position in range(len(names))]
        workspace.RunOperatorOnce(
            core.CreateOperator("CreateBlobsQueue", [], self._queue, num_blobs=len(names), capacity=_READY_BATCHES)
        )
        self._enqueue = core.CreateOperator(
            "SafeEnqueueBlobs", [self._queue, *self._scratch], [*self._scratch, self._queue + "_status"]
        )

    def attach(self, net: Any, batch_size: int) -> None:
        self.batch_size = batch_size
        net.DequeueBlobs(self._queue, self.names, timeout_secs=float(self.timeout))

    def start(self) -> None:
        self._last_report = time.monotonic()

    def stop(self) -> None:
        self._is_open = False
        self._workspace.run(core.CreateOperator("CloseBlobsQueue", self._queue, []))
        self._report()

    def cleanup(self) -> None:
        self._rest = []

    def _report(self) -> None:
        now = time.monotonic()
        elapsed, self._last_report = max(now - self._last_report, 1e-9), now
        figures = {"inputs_per_sec": self._inputs / elapsed, "queue_size": self.chunks.qsize(), "time_elapsed": elapsed}
        self._inputs = 0
        for key, value in figures.items():
            self.metrics.put_metric(key, value, count=False)
        self.metrics.log_metrics()
        self.metrics.reset_metrics()

    def _size(self, chunk: _Chunk) -> int:
        return int(chunk[0].shape[self.axes[0]]) if self.axes else 1

    def fetch(self, fetch_fun: Callable[[int, int], _Chunk | None], worker_id: int) -> None:
        start = time.monotonic()
        chunk = fetch_fun(worker_id, self.batch_size)
        self.metrics.put_metric("fetcher_time", time.monotonic() - start)
        if chunk is None:
            return
        if len(chunk) != len(self.names) or not all(isinstance(array, np.ndarray) for array in chunk):
            found = [type(array).__name__ for array in chunk]
            raise TypeError(
                f"the fetcher gave {found}, but an array for each of {list(map(str, self.names))} is wanted"
            )
        if self.axes and len({array.shape[axis] for array, axis in zip(chunk, self.axes, strict=True)}) > 1:
            raise ValueError(
                f"the fetcher gave {[array.shape for array in chunk]}, which differ in the axes {self.axes}"
            )
        while self._is_open:
            with contextlib.suppress(queue.Full):
                self.chunks.put(chunk, timeout=_POLL_SECONDS)
                self._inputs += self._size(chunk)
                break
        if time.monotonic() > self._last_report + _REPORT_SECONDS:
            self._report()

    def deliver(self) -> None:
        """Takes one chunk if there is any, and hands on the batches that it completes."""
        try:
            chunk = self.chunks.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            return
        for batch in [chunk] if self.axes is None else self._rebatch(chunk, self.axes):
            for name, array in zip(self._scratch, batch, strict=True):
                self._workspace.feed_blob(name, array)
            self._workspace.run(self._enqueue)

    def _rebatch(self, chunk: _Chunk, axes: Sequence[int]) -> list[_Chunk]:
        self._rest.append(chunk)
        cuts = list(range(self.batch_size, sum(map(self._size, self._rest)) + 1, self.batch_size))
        if not cuts:
            return []
        columns = zip(zip(*self._rest, strict=True), axes, strict=True)
        *batches, rest = zip(
            *(np.split(np.concatenate(parts, axis), cuts, axis) for parts, axis in columns), strict=True
        )
        self._rest = [rest] if self._size(rest) else []
        return list(batches)


class GlobalCoordinator(GlobalWorkerCoordinator):
    """Nets whose sources have one name, such as the copies of a model, share the chunks that are fetched."""

    def __init__(self) -> None:
        super().__init__()
        self._queues: dict[str, queue.Queue[_Chunk]] = {}

    def get_queue(self, queue_name: str, max_buffered_batches: int) -> "queue.Queue[_Chunk]":
        # What was fetched for workers that have stopped must not reach new ones.
        if all(group._worker_name != queue_name for group in self._coordinators):
            self._queues[queue_name] = queue.Queue(max_buffered_batches)
        return self._queues[queue_name]

    def reset_data_input(self, namescope: str, name: str, net: Any, batch_size: int) -> None:
        """Lets another net read a source, with another size for the batches that are not cut yet."""
        for group in self._coordinators:
            feeder = group._state
            if isinstance(feeder, _Feeder) and (group._worker_name, feeder.namescope) == (name, namescope):
                feeder.attach(net, batch_size)


global_coordinator = GlobalCoordinator()


def get_worker_ids(num_workers: int) -> list[int]:
    return list(range(num_workers))


def init_data_input_workers(
    net: Any,
    input_blob_names: Sequence[Any],
    fetch_fun: Callable[[int, int], _Chunk | None],
    batch_size: int,
    num_worker_threads: int = 2,
    input_source_name: str = "train",
    max_buffered_batches: int = 800,
    init_fun: Callable[..., object] | None = None,
    external_loggers: Iterable[Any] | None = None,
    dont_rebatch: bool = False,
    batch_columns: Sequence[int] | None = None,
    timeout: float = 600,
) -> GlobalCoordinator:
    """Lets `net` read batches into these blobs, from threads that call `fetch_fun(worker_id, batch_size)`.

    That gives an array for each blob, with any number of examples along the axes `batch_columns` (by default 0).
    With `dont_rebatch`, what it gives is a batch. The net fails if it waits `timeout` seconds, or if a fetcher raises.
    """
    axes = None if dont_rebatch else batch_columns or [0] * len(input_blob_names)
    chunks = global_coordinator.get_queue(input_source_name, max_buffered_batches)
    feeder = _Feeder(input_blob_names, input_source_name, chunks, axes, timeout)
    feeder.metrics = Metrics(external_loggers)
    feeder.attach(net, batch_size)
    ids = [global_coordinator.get_new_worker_id() for _ in range(num_worker_threads)]
    group = WorkerCoordinator(input_source_name, ids, init_fun, feeder)
    for worker_id in ids:
        group._repeat(f"fetcher {worker_id}", functools.partial(feeder.fetch, fetch_fun, worker_id))
    group._repeat(f"the feeder of {input_source_name}", feeder.deliver)
    global_coordinator.add(group)
    return global_coordinator
