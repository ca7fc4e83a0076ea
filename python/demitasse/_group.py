"""Collectives on our tensors, where they lie, through `torch.distributed`."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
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
from demitasse._native import Tensor
from demitasse._torch import view_of

__all__ = ["Group", "distributed", "world"]


@contextmanager
def _explained(work: str, seconds: float) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(
            f"{work} failed: another rank has died, or has not come within {seconds:g} seconds\n"
            f"cause: {str(error).partition(chr(10))[0]}\n"
            "help: start all ranks again from the last checkpoint; DEMITASSE_TIMEOUT sets the seconds to wait"
        ) from error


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


class Group:
    """Connected ranks. All call the same methods in the same order, on contiguous tensors.

    Gloo aborts the process when buffers differ in size, so each collective begins by comparing a description of itself.
    """

    def __init__(self, connect: Callable[[bool], Any], rank: int, size: int, seconds: float) -> None:
        """`connect` makes a new backend: for GPUs if it is given true, and otherwise for the host."""
        self.rank, self.size, self.seconds = rank, size, seconds
        self._connect, self._backend = connect, cache(connect)
        self._starter = ThreadPoolExecutor(1, "demitasse-collectives")
        self._started: list[Future[Any]] = []
        with _explained(f"connecting rank {rank} of {size}", seconds), _starting_patient_threads():
            self._backend(False)

    @classmethod
    def on_store(cls, store: Any, rank: int, size: int, seconds: float, interface: str | None = None) -> "Group":
        """The ranks that meet in a store."""

        def connect(on_gpus: bool) -> Any:
            # A store outlives a job, so each connection keeps its addresses apart from those of earlier ones.
            keys = distributed.PrefixStore(f"attempt {store.add(f'attempts of {rank}', 1)}", store)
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
        limit = timedelta(seconds=seconds)
        if not _ranks.started():
            if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
                raise RuntimeError(
                    f"there are {size} ranks, but {missing[0]} does not say where they meet\n"
                    "help: start them with torchrun, or call torch.distributed.init_process_group first"
                )
            with _explained(f"connecting rank {rank} of {size}", seconds), _on_interface(interface):
                distributed.init_process_group("gloo", rank=rank, world_size=size, timeout=limit)
        if (rank, size) != (found := (distributed.get_rank(), distributed.get_world_size())):
            raise RuntimeError(f"rank {rank} of {size} is asked for, but this process is rank {found[0]} of {found[1]}")

        def connect(on_gpus: bool) -> Any:
            # In a group of their own, our collectives cannot be confused with the program's.
            with _on_interface(interface):
                return distributed.new_group(backend="nccl" if on_gpus else "gloo", timeout=limit)

        return cls(connect, rank, size, seconds)

    def clone(self) -> "Group":
        return Group(self._connect, self.rank, self.size, self.seconds)

    def _run(self, work: str, method: str, *arguments: Any, on_gpus: bool = False) -> None:
        with _explained(f"{work} on rank {self.rank}", self.seconds):
            getattr(self._backend(on_gpus), method)(*arguments).wait()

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
        wait(self._started)
        self._started.clear()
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

        def start() -> Any:
            self._compare(work)
            with _explained(work, self.seconds), torch.cuda.stream(stream) if stream else nullcontext():
                return self._backend(flat.is_cuda).allreduce([flat])

        def finish() -> None:
            pending = started.result()
            with _explained(f"{work} on rank {self.rank}", self.seconds):
                pending.wait()

        started = self._starter.submit(start)
        self._started = [started]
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
