"""Threads that call a function over and over.

coordinator = parallel_workers.init_workers(lambda worker_id: ...)
coordinator.start()
...
coordinator.stop()
"""

import atexit
import collections
import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

_log = logging.getLogger(__name__)
_SECONDS_TO_FINISH = 5


class Metrics:
    """Totals by name, which go to the `log` method of each external logger."""

    def __init__(self, external_loggers: Iterable[Any] | None) -> None:
        self._loggers = list(external_loggers or [])
        self.reset_metrics()

    def reset_metrics(self) -> None:
        self._totals: dict[str, float] = collections.defaultdict(int)

    def put_metric(self, key: str, value: float, count: bool = True) -> None:
        self._totals[key] += value
        if count:
            self._totals[f"{key}_count"] += 1

    def log_metrics(self) -> None:
        for logger in self._loggers:
            try:
                logger.log(self._totals)
            except Exception:
                _log.exception("an external logger failed")


class State(Protocol):
    """What a group of workers shares."""

    def start(self) -> None: ...

    def stop(self) -> None: ...

    def cleanup(self) -> None: ...


class WorkerCoordinator:
    """One group of threads. An exception in any of them is logged, and stops them all."""

    def __init__(
        self,
        worker_name: str,
        worker_ids: Sequence[int],
        init_fun: Callable[..., object] | None,
        state: State | None = None,
        shutdown_fun: Callable[[], object] | None = None,
    ) -> None:
        self._worker_name, self._worker_ids, self._state = worker_name, list(worker_ids), state
        self._init_fun, self._shutdown_fun = init_fun, shutdown_fun
        self._threads: list[threading.Thread] = []
        self._has_started = False
        # It is taken by whoever stops the group first, and never released.
        self._stopped = threading.Lock()

    def is_active(self) -> bool:
        return not self._stopped.locked()

    def get_worker_ids(self) -> list[int]:
        return self._worker_ids

    def init(self, global_coordinator: "GlobalWorkerCoordinator") -> None:
        if self._init_fun is not None and not self._has_started:
            self._init_fun(self, global_coordinator)

    def _repeat(self, name: str, step: Callable[[], object]) -> None:
        """Adds a thread that takes `step` for as long as the group is active."""

        def loop() -> None:
            try:
                while self.is_active():
                    step()
            except Exception:
                _log.exception('%s failed, so the workers "%s" stop', name, self._worker_name)
                self._stop()

        self._threads.append(threading.Thread(target=loop, name=name, daemon=True))

    def _start(self) -> None:
        if not self._has_started:
            self._has_started = True
            if self._state is not None:
                self._state.start()
            for thread in self._threads:
                thread.start()

    def _stop(self) -> None:
        if self._stopped.acquire(blocking=False):
            if self._state is not None:
                self._state.stop()
            if self._shutdown_fun is not None and self._has_started:
                self._shutdown_fun()

    def _wait_finish(self) -> bool:
        deadline = time.monotonic() + _SECONDS_TO_FINISH
        others = [thread for thread in self._threads if thread.is_alive() and thread is not threading.current_thread()]
        for thread in others:
            thread.join(max(0, deadline - time.monotonic()))
        if stuck := [thread.name for thread in others if thread.is_alive()]:
            _log.warning("%s did not end within %d seconds", stuck, _SECONDS_TO_FINISH)
        elif self._state is not None:
            self._state.cleanup()
        return not stuck


class GlobalWorkerCoordinator:
    """Starts and stops all groups of workers together. They are stopped at exit at the latest."""

    def __init__(self) -> None:
        self._coordinators: list[WorkerCoordinator] = []
        self._fetcher_id_seq = 0
        atexit.register(self.stop)

    def add(self, coordinator: WorkerCoordinator) -> None:
        self._coordinators.append(coordinator)

    def get_new_worker_id(self) -> int:
        self._fetcher_id_seq += 1
        return self._fetcher_id_seq - 1

    def get_worker_ids(self) -> list[int]:
        return list(range(self._fetcher_id_seq))

    def start(self) -> None:
        """Calls every `init_fun` before any thread starts."""
        for group in self._coordinators:
            group.init(self)
        for group in self._coordinators:
            group._start()

    def stop(self) -> bool:
        """Whether all threads ended in time."""
        return self._end(self._coordinators)

    def stop_coordinator(self, worker_name: str) -> None:
        self._end([group for group in self._coordinators if group._worker_name == worker_name])

    def _end(self, groups: list[WorkerCoordinator]) -> bool:
        self._coordinators = [group for group in self._coordinators if group not in groups]
        for group in groups:
            group._stop()
        return False not in [group._wait_finish() for group in groups]


global_coordinator = GlobalWorkerCoordinator()


def init_workers(
    worker_fun: Callable[[int], object],
    num_worker_threads: int = 2,
    worker_name: str = "train",
    init_fun: Callable[..., object] | None = None,
    external_loggers: Iterable[Any] | None = None,
    shutdown_fun: Callable[[], object] | None = None,
) -> GlobalWorkerCoordinator:
    """Prepares threads that each call `worker_fun(worker_id)` in a loop.

    `init_fun(group, global_coordinator)` is called before they start, and `shutdown_fun()` when they stop.
    """
    metrics = Metrics(external_loggers)

    def step_of(worker_id: int) -> Callable[[], None]:
        def step() -> None:
            start = time.monotonic()
            worker_fun(worker_id)
            metrics.put_metric("worker_time", time.monotonic() - start)
            metrics.log_metrics()

        return step

    ids = [global_coordinator.get_new_worker_id() for _ in range(num_worker_threads)]
    group = WorkerCoordinator(worker_name, ids, init_fun, shutdown_fun=shutdown_fun)
    for worker_id in ids:
        group._repeat(f"worker {worker_id}", step_of(worker_id))
    global_coordinator.add(group)
    return global_coordinator
