"""Replays a function as a CUDA graph, which costs the host one launch however many kernels it has."""

import threading
import warnings
import weakref
from collections.abc import Callable, Sequence

import torch

from demitasse import _gpus

from . import pretend

Tensors = Sequence[torch.Tensor]
Replay = Callable[[], None]

# cuDNN and cuBLAS choose kernels and allocate in their first calls, which a graph cannot hold.
_PLAIN_RUNS = 2
_TOLERANCE = 1e-3


def _record(work: Callable[[], Tensors], device: torch.device) -> tuple[Tensors, Replay]:
    """Records `work`. Returns its results, and a function that computes them again in the same memory."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream), torch.random.fork_rng([device]):
        work()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        results = work()
    return results, graph.replay


def _record_pretended(work: Callable[[], Tensors], _: torch.device) -> tuple[Tensors, Replay]:
    with pretend.watch() as waits, torch.random.fork_rng([]):
        results = work()
    if waits:
        raise RuntimeError(f"{waits[0]} waits for the GPU")

    def replay() -> None:
        for result, values in zip(results, work(), strict=True):
            result.copy_(values)

    return results, replay


def _agree(found: torch.Tensor, wanted: torch.Tensor) -> bool:
    """Kernels that add with atomics round differently from run to run."""
    if not wanted.is_floating_point() or not wanted.numel():
        return bool(found.equal(wanted))
    scale = wanted.nan_to_num(0, 0, 0).abs().max().item()
    return bool(found.allclose(wanted, rtol=0, atol=_TOLERANCE * scale, equal_nan=True))


def _copy(targets: Tensors, sources: Tensors) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


class Capture:
    """A function for inputs of fixed shapes, which it does not write to.

    A graph reads and writes fixed addresses. An input that is the same tensor in each call, as a weight is, is read
    where it lies. The others are copied in, and the results are copied out, since the caller may keep them.
    """

    def __init__(self, function: Callable[[Tensors], Tensors], device: torch.device) -> None:
        self._function = function
        self._device = device
        self._lock = threading.Lock()
        self._runs = 0
        self._has_failed = False
        self._last_inputs: list[weakref.ref[torch.Tensor]] = []
        self._varying: set[int] = set()
        self._inputs: Tensors = []
        self._results: Tensors = []
        self._replay: Replay | None = None
        self._stream: torch.cuda.Stream | None = None

    def __call__(self, inputs: Tensors) -> Tensors:
        if self._has_failed:
            return self._function(inputs)
        with self._lock:
            self._note_changes(inputs)
            if self._replay:
                return self._run_graph(self._replay, inputs)
            self._runs += 1
            return self._capture(inputs) if self._runs > _PLAIN_RUNS else self._function(inputs)

    def _note_changes(self, inputs: Tensors) -> None:
        """If an input that the graph reads in place is another tensor now, the graph is dropped."""
        changed = {at for at, last in enumerate(self._last_inputs) if last() is not inputs[at]}
        self._last_inputs = list(map(weakref.ref, inputs))
        if not changed <= self._varying:
            self._varying |= changed
            self._forget_graph()

    def _forget_graph(self) -> None:
        self._replay = None
        self._inputs = self._results = []

    def _capture(self, inputs: Tensors) -> Tensors:
        """Records the graph, and holds its first replay against a plain run."""
        with torch.random.fork_rng([] if _gpus.pretended() else [self._device]):
            wanted = self._function(inputs)
        try:
            self._inputs = [each.clone() if at in self._varying else each for at, each in enumerate(inputs)]
            record = _record_pretended if _gpus.pretended() else _record
            self._results, replay = record(lambda: self._function(self._inputs), self._device)
            if not all(map(_agree, self._run_graph(replay, inputs), wanted)):
                raise RuntimeError("its replay gave other results than a plain run")
            self._replay = replay
        except RuntimeError as error:
            self._has_failed = True
            self._forget_graph()
            warnings.warn(f"a region runs without a CUDA graph: {error}", RuntimeWarning, stacklevel=2)
        return wanted

    def _run_graph(self, replay: Replay, inputs: Tensors) -> Tensors:
        if not _gpus.pretended():
            # The last caller's copies may still be queued on another stream.
            stream = torch.cuda.current_stream(self._device)
            if self._stream not in (None, stream):
                stream.wait_stream(self._stream)
            self._stream = stream
        _copy([self._inputs[at] for at in self._varying], [inputs[at] for at in self._varying])
        replay()
        results = [torch.empty_like(each, memory_format=torch.contiguous_format) for each in self._results]
        _copy(results, self._results)
        return results
