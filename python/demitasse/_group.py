"""Collectives on our tensors, where they lie, through `torch.distributed`."""

import ctypes
import hashlib
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import cache
from typing import Any

try:
    import torch
    import torch.distributed as distributed
except ImportError as error:
    raise ImportError("work between processes needs PyTorch, which is not installed") from error

from demitasse import _ranks
from demitasse._native import Tensor, check_interrupt
from demitasse._torch import view_of
from demitasse._waiting import TURN_SECONDS, call_on_thread, explained, meet, wait_for

__all__ = ["Group", "distributed", "world"]

_TURN = timedelta(seconds=TURN_SECONDS)


@contextmanager
def _on_interface(name: str | None) -> Iterator[None]:
    """Gloo takes its network interface from the environment alone."""
    variable = "GLOO_SOCKET_IFNAME"
    before = os.environ.get(variable)
    if name:
        os.environ[variable] = name
    try:
        yield
    finally:
        os.environ.pop(variable, None)
        if before is not None:
            os.environ[variable] = before


@contextmanager
def _starting_patient_threads() -> Iterator[None]:
    """Threads that are started within do not interrupt a running one when they wake.

    Gloo's socket thread spins on a lock. Where every core is busy, it would interrupt the lock's holder, and then spin
    for a whole time slice: milliseconds for each collective. Threads inherit Linux's batch policy, which prevents that.
    """
    changed = False
    # Other systems lack these calls, and a sandbox may refuse them. Only speed depends on it.
    with suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _flat(tensor: Tensor) -> torch.Tensor:
    return view_of(tensor.detach()).view(-1)


def _bytes(tensor: Tensor) -> torch.Tensor:
    """Gloo moves bytes of any type, but takes few types by name."""
    flat = _flat(tensor)
    return flat.view(torch.uint8) if flat.numel() else flat.new_empty(0, dtype=torch.uint8)


def _has_ended_within_a_turn(pending: Any) -> bool:
    """Whether a collective of Gloo's has succeeded or failed. Running out of time here does not disturb it."""
    with suppress(RuntimeError):
        pending.wait(_TURN)
    return bool(pending.is_completed())


class _Helper(threading.Thread):
    """A thread that does a collective for another one.

    It is no daemon, since one of those would abort the process if it came back from PyTorch while Python shuts down.
    """

    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(target=work, name="demitasse-collective", daemon=False)
        self.serves_main_thread = threading.current_thread() is threading.main_thread()


def _check_starter_is_running() -> None:
    """Ends a helper's wait when the program has ended, as after Ctrl-C. Python's exit would wait for the helper."""
    thread = threading.current_thread()
    if isinstance(thread, _Helper) and thread.serves_main_thread and not threading.main_thread().is_alive():
        raise RuntimeError("the program has ended")


def _start_default_group(rank: int, size: int, seconds: float, interface: str | None) -> None:
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise RuntimeError(
            f"there are {size} ranks, but {missing[0]} does not say where they meet\n"
            "help: start them with torchrun, or call torch.distributed.init_process_group first"
        )
    limit = timedelta(seconds=seconds)
    with explained(f"connecting rank {rank} of {size}", seconds), _on_interface(interface):
        store, _, _ = call_on_thread(lambda: next(distributed.rendezvous("env://", rank, size, timeout=limit)), seconds)
        # torchrun keeps its store when it restarts the ranks.
        meeting = meet(distributed.PrefixStore("demitasse", store), rank, size, seconds)
        keys = distributed.PrefixStore(meeting, store)
        call_on_thread(
            lambda: distributed.init_process_group("gloo", store=keys, rank=rank, world_size=size, timeout=limit),
            seconds,
        )


class Group:
    """Connected ranks. All call the same methods in the same order, on contiguous tensors.

    Gloo aborts the process when buffers differ in size, so each collective begins by comparing a description of itself.
    """

    def __init__(self, connect: Callable[[bool], Any], rank: int, size: int, seconds: float) -> None:
        """`connect` makes a new backend: for GPUs if it is given true, and otherwise for the host."""
        self.rank = rank
        self.size = size
        self.seconds = seconds
        self._connect = connect
        self._backend = cache(connect)
        # The last `start_allreduce`. Collectives must be issued in order, so the next one waits until it has been.
        self._last_start: Future[Any] | None = None
        self._is_abandoned = False
        with explained(f"connecting rank {rank} of {size}", seconds), _starting_patient_threads():
            call_on_thread(lambda: self._backend(False), seconds)

    @classmethod
    def on_store(cls, store: Any, rank: int, size: int, seconds: float, interface: str | None = None) -> "Group":
        """The ranks that meet in a store."""
        with explained(f"connecting rank {rank} of {size}", seconds):
            meeting = meet(store, rank, size, seconds)
        connections = itertools.count()

        def connect(on_gpus: bool) -> Any:
            keys = distributed.PrefixStore(f"{meeting}/connection {next(connections)}", store)
            if on_gpus:
                options = distributed.ProcessGroupNCCL.Options()
                options._timeout = timedelta(seconds=seconds)
                return distributed.ProcessGroupNCCL(keys, rank, size, options)
            with _on_interface(interface):
                return distributed.ProcessGroupGloo(keys, rank, size, timedelta(seconds=seconds))

        return cls(connect, rank, size, seconds)

    @classmethod
    def launched(cls, rank: int, size: int, seconds: float, interface: str | None = None) -> "Group":
        """The ranks of the default process group, which is started from `torchrun`'s environment if there is none."""
        if not _ranks.started():
            _start_default_group(rank, size, seconds, interface)
        if (rank, size) != (found := (distributed.get_rank(), distributed.get_world_size())):
            raise RuntimeError(f"rank {rank} of {size} is asked for, but this process is rank {found[0]} of {found[1]}")

        def connect(on_gpus: bool) -> Any:
            # In a group of their own, our collectives cannot be confused with the program's.
            with _on_interface(interface):
                return distributed.new_group(backend="nccl" if on_gpus else "gloo", timeout=timedelta(seconds=seconds))

        return cls(connect, rank, size, seconds)

    def clone(self) -> "Group":
        return Group(self._connect, self.rank, self.size, self.seconds)

    def _run(self, work: str, method: str, *arguments: Any, on_gpus: bool = False) -> None:
        self._wait(work, self._issue(work, method, *arguments, on_gpus=on_gpus), on_gpus)

    def _issue(self, work: str, method: str, *arguments: Any, on_gpus: bool) -> Any:
        self._check_not_abandoned()
        with explained(f"{work} on rank {self.rank}", self.seconds):
            return getattr(self._backend(on_gpus), method)(*arguments)

    def _wait(self, work: str, pending: Any, on_gpus: bool) -> None:
        # For NCCL, `wait` only orders the streams, and a time limit would end the communicator.
        if not on_gpus:
            with self._abandoned_if_interrupted():
                while not _has_ended_within_a_turn(pending):
                    check_interrupt()
                    self._check_not_abandoned()
                    _check_starter_is_running()
        with explained(f"{work} on rank {self.rank}", self.seconds):
            pending.wait()

    def _wait_until_issued(self, start: "Future[Any] | None") -> None:
        if start is not None:
            with self._abandoned_if_interrupted():
                wait_for(start)

    @contextmanager
    def _abandoned_if_interrupted(self) -> Iterator[None]:
        """Gloo cannot withdraw a collective, so after an interrupted one the ranks are out of step for good."""
        try:
            yield
        except BaseException:
            self._is_abandoned = True
            # The backend's destructor would wait for the collective, and so would the process at its exit.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._backend(False)))
            raise

    def _check_not_abandoned(self) -> None:
        if self._is_abandoned:
            raise RuntimeError(
                "an earlier collective was interrupted, so the ranks are out of step\n"
                "help: make a new common world, or start all ranks again"
            )

    def _gather_texts(self, work: str, text: str) -> list[str]:
        encoded = list(text.encode())
        longest = torch.tensor([len(encoded)])
        self._run(work, "allreduce", [longest], self._maximum())
        mine = torch.tensor(encoded + [0] * (int(longest) - len(encoded)), dtype=torch.uint8)
        rows = [torch.empty_like(mine) for _ in range(self.size)]
        self._run(work, "allgather", [rows], [mine])
        return [bytes(row.tolist()).rstrip(b"\0").decode() for row in rows]

    @staticmethod
    def _maximum() -> Any:
        options = distributed.AllreduceOptions()
        options.reduceOp = distributed.ReduceOp.MAX
        return options

    def _compare(self, work: str) -> None:
        digest = int.from_bytes(hashlib.blake2b(work.encode(), digest_size=7).digest())
        bounds = torch.tensor([digest, -digest])
        self._run(work, "allreduce", [bounds], self._maximum())
        if bounds.tolist() != [digest, -digest]:
            texts = self._gather_texts(work, work)
            other = next(rank for rank, text in enumerate(texts) if text != texts[0])
            raise RuntimeError(f"the ranks disagree: rank 0 is at {texts[0]}, but rank {other} at {texts[other]}")

    def agree(self, work: str) -> None:
        """Waits for all ranks, and fails on all unless they give the same description."""
        self._wait_until_issued(self._last_start)
        self._last_start = None
        self._compare(work)

    def gather_texts(self, work: str, text: str) -> list[str]:
        self.agree(work)
        return self._gather_texts(work, text)

    def allreduce(self, work: str, tensor: Tensor) -> None:
        """Replaces the tensor by its sum over the ranks."""
        flat = _flat(tensor)
        self.agree(work)
        self._run(work, "allreduce", [flat], on_gpus=flat.is_cuda)

    def start_allreduce(self, work: str, tensor: Tensor) -> Callable[[], None]:
        """Starts `allreduce` without waiting for any other rank, and returns the function that waits for its end."""
        flat = _flat(tensor)
        stream = torch.cuda.current_stream(flat.device) if flat.is_cuda else None

        previous = self._last_start
        issued: Future[Any] = Future()

        def start() -> None:
            try:
                self._wait_until_issued(previous)
                self._compare(work)
                with torch.cuda.stream(stream) if stream else nullcontext():
                    issued.set_result(self._issue(work, "allreduce", [flat], on_gpus=flat.is_cuda))
            except Exception as error:
                issued.set_exception(error)
                return
            # `finish` reports any error. This wait only abandons the group if the program ends before that.
            if not flat.is_cuda:
                with suppress(RuntimeError):
                    self._wait(work, issued.result(), on_gpus=False)

        def finish() -> None:
            self._wait_until_issued(issued)
            self._wait(work, issued.result(), flat.is_cuda)

        self._last_start = issued
        _Helper(start).start()
        return finish

    def broadcast(self, work: str, tensor: Tensor, root: int) -> None:
        options, data = distributed.BroadcastOptions(), _bytes(tensor)
        options.rootRank = root
        self.agree(work)
        self._run(work, "broadcast", [data], options, on_gpus=data.is_cuda)

    def allgather(self, work: str, gathered: Tensor, tensor: Tensor) -> None:
        """Fills `gathered` with each rank's tensor in turn."""
        data = _bytes(tensor)
        rows = list(_bytes(gathered).view(self.size, data.numel()))
        self.agree(work)
        self._run(work, "allgather", [rows], [data], on_gpus=data.is_cuda)

    def exchange(self, work: str, incoming: Tensor, outgoing: Tensor, *counts: Sequence[int]) -> None:
        """Receives a run of elements from each rank, and sends one to each. `counts` are their lengths, in and out."""
        sizes = [[count * outgoing.dtype.itemsize for count in side] for side in counts]
        buffers = _bytes(incoming), _bytes(outgoing)
        self.agree(work)
        self._run(work, "alltoall_base", *buffers, *sizes, distributed.AllToAllOptions(), on_gpus=buffers[0].is_cuda)


_worlds: dict[Any, Group] = {}


def world() -> Group:
    """All ranks of the default process group."""
    if distributed.group.WORLD not in _worlds:
        _worlds.clear()
        group = Group.launched(_ranks.get_rank(), _ranks.get_world_size(), _ranks.timeout())
        _worlds[distributed.group.WORLD] = group
    return _worlds[distributed.group.WORLD]
