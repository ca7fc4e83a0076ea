"""Compiles lowered operators into a Python function of PyTorch's calls."""

import contextlib
import os
import traceback
import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import torch

from demitasse import _gpus
from demitasse._lowering.batching import batch_updates
from demitasse._lowering.graph import Lowered, walk
from demitasse._lowering.source import executed, with_helpers
from demitasse._lowering.writer import UnwritableError, Writer

from . import pretend
from .capture import Capture, Tensors
from .memory import device_of
from .precision import full_precision

_USE_CUDNN = {"Conv", "ConvGradient", "ConvTranspose", "GRU", "LSTM", "LstmStack", "RNN"}
# These write to their inputs, or have sizes that depend on the data.
_NOT_CAPTURED = {"AddRows", "Compress", "If", "NonMaxSuppression", "NonZero", "PutRows", "Rounds", "Unique"}

_DTYPE_NAMES = {
    value: str(value).removeprefix("torch.") for value in vars(torch).values() if type(value) is torch.dtype
}


def warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


@lru_cache(maxsize=4096)
def _define(source: str) -> Callable[..., Tensors]:
    function: Callable[..., Tensors] = executed(with_helpers(source))["run"]
    return function


class Code:
    """A function, with its constants on the host. It serves inputs of any shape that lower to the same nodes."""

    def __init__(self, gpu: int, lowered: Lowered, on_host: list[bool]) -> None:
        self.device = device_of(gpu)
        self.on_host = on_host
        kinds = {node.kind for node in walk(lowered.nodes)}
        self.uses_cudnn = not kinds.isdisjoint(_USE_CUDNN)
        self.can_be_captured = kinds.isdisjoint(_NOT_CAPTURED) and not any(on_host)
        self.differentiates = "Track" in kinds

        lowered.nodes = batch_updates(lowered.nodes)
        host_wires = [wire for (_, wire), is_there in zip(lowered.inputs, on_host, strict=True) if is_there]
        writer = Writer(lowered, on_host=host_wires, is_for_device=True)
        opening = f"def run({', '.join(['self', 'device', *writer.parameters])}):"
        self.function = _define("\n    ".join([opening, *writer.body(), f"return {', '.join(writer.results())},"]))
        with torch.inference_mode(False):
            self.constants = {name: torch.from_dlpack(values.clone()) for name, values in writer.stored.items()}

    def instance(self) -> "Function":
        return Function(self)


def compiled(gpu: int, fields: Sequence[Any], on_host: list[bool]) -> Code | int:
    """The code for a lowered graph, or else the first result of a node that PyTorch has no counterpart of."""
    try:
        return Code(gpu, Lowered.of(fields), on_host)
    except UnwritableError as error:
        return error.wire


class Function:
    """Some code, for inputs of one shape."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self._needs_check = _gpus.pretended() > 0
        self._is_exact = code.uses_cudnn and os.environ.get("DEMITASSE_TF32") != "1"
        is_captured = code.can_be_captured and os.environ.get("DEMITASSE_CUDA_GRAPHS") == "1"
        with torch.inference_mode(False):
            constants = {
                name: each.to(code.device, copy=True, non_blocking=True) for name, each in code.constants.items()
            }
        self._constant_addresses = {each.data_ptr() for each in constants.values()}
        # The capture must not refer to this object, or the GPU's memory would wait for the garbage collector.
        self._run = partial(_run, code, SimpleNamespace(**constants))
        self._capture = Capture(self._run, code.device) if is_captured else None

    def __call__(self, inputs: Tensors) -> list[Any]:
        """For each result: the position of the input that it is, or a tensor of its own with its address and layout."""
        code = self._code
        with contextlib.ExitStack() as modes:
            # The caller's modes are meant for its own tensors.
            if torch.is_inference_mode_enabled() or (code.differentiates and not torch.is_grad_enabled()):
                modes.enter_context(torch.inference_mode(False))
            if torch._C._is_any_autocast_enabled():
                modes.enter_context(torch.autocast(code.device.type, enabled=False))
            if self._is_exact:
                modes.enter_context(full_precision())
            if self._capture and not self._needs_check:
                results = self._capture(inputs)
            else:
                results = self._run(inputs, self._needs_check)
                self._needs_check = False
            return _outcomes(results, inputs, self._constant_addresses)

    def failed_wire(self, error: BaseException) -> int | None:
        """The first result of the node that raised an error. The writer ends each statement with that."""
        own = self._code.function.__code__.co_filename
        lines = [frame.line or "" for frame in traceback.extract_tb(error.__traceback__) if frame.filename == own]
        mark = lines[0].rpartition("  # ")[2] if lines else ""
        return int(mark) if mark.isdecimal() else None


def _run(code: Code, constants: SimpleNamespace, inputs: Tensors, needs_check: bool = False) -> Tensors:
    if not needs_check and not pretend.is_watched():
        return code.function(constants, code.device, *inputs)
    for given, is_on_host in zip(inputs, code.on_host, strict=True):
        pretend.place([given], not is_on_host)
    pretend.place(vars(constants).values())
    with pretend.Strict():
        return code.function(constants, pretend.DEVICE, *inputs)


def _outcomes(results: Tensors, inputs: Tensors, constant_addresses: set[int]) -> list[Any]:
    """A result that is a view, of an input or of another result, is copied, so that each has a storage to itself."""
    positions = {id(given): position for position, given in enumerate(inputs)}
    taken = {*constant_addresses, *map(torch.Tensor.data_ptr, inputs)}
    outcomes: list[Any] = []
    for result in results:
        if id(result) in positions:
            outcomes.append(positions[id(result)])
            continue
        if result.requires_grad:
            result = result.detach()
        address = result.data_ptr()
        if address in taken or result.storage_offset() or not result.is_contiguous():
            result = result.clone(memory_format=torch.contiguous_format)
            address = result.data_ptr()
        taken.add(address)
        outcomes.append((result, address, _DTYPE_NAMES[result.dtype], result.shape))
    return outcomes
