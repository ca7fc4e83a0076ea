"""The CUDA device: memory from PyTorch's allocator, and operators as its calls, queued on its current stream.

A pretend GPU is the same code on PyTorch's CPU. Its storages carry its index, and are as opaque to Rust as a GPU's.
"""

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from demitasse import _gpus, _native
from demitasse._lowering.graph import Lowered, walk
from demitasse._lowering.source import executed, with_helpers
from demitasse._lowering.writer import UnwritableError, Writer
from demitasse._native import Tensor

_Block = tuple[torch.UntypedStorage, int, int, int]


def _device(gpu: int) -> torch.device:
    _gpus.require(gpu)
    return torch.device("cpu") if _gpus.pretended() else torch.device("cuda", gpu)


def gpu_of(tensor: torch.Tensor) -> int | None:
    if _gpus.pretended():
        return getattr(tensor.untyped_storage(), "pretend_gpu", None) if tensor.layout is torch.strided else None
    return tensor.device.index if tensor.is_cuda else None


def _block(storage: torch.UntypedStorage, gpu: int) -> _Block:
    if _gpus.pretended():
        storage.pretend_gpu = gpu
    return storage, gpu, storage.data_ptr(), storage.nbytes()


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def allocate(gpu: int, size: int) -> _Block:
    return _block(torch.empty(size, dtype=torch.uint8, device=_device(gpu)).untyped_storage(), gpu)


def memory_usage(gpu: int) -> tuple[int, int]:
    """The bytes in use, and their peak. The allocator does not count a pretend GPU's."""
    if _gpus.pretended():
        return 0, 0
    return torch.cuda.memory_allocated(gpu), torch.cuda.max_memory_allocated(gpu)


def view(description: Any) -> torch.Tensor:
    """A torch tensor on a GPU's memory, or on the host's in a DLPack capsule."""
    if not isinstance(description, tuple):
        return from_dlpack(description)
    storage, dtype, offset, shape, strides = description
    if min(strides, default=0) < 0:
        raise RuntimeError("the view has a negative step, which a tensor on a GPU cannot have")
    result = torch.empty(0, dtype=getattr(torch, dtype), device=storage.device)
    # `set_` would grow a storage that has since been shrunk, and `as_strided` checks it instead.
    return result.set_(storage, 0, (0,), (1,)).as_strided(shape, strides, offset)


def share(tensor: torch.Tensor, gpu: int) -> Tensor:
    """Holding the storage is enough to make `resize_` safe, since only PyTorch reads it."""
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return _native.on_gpu_storage(_block(tensor.untyped_storage(), gpu), _dtype_name(tensor), *layout)


def copy(target: Any, source: Any) -> None:
    # The driver stages pageable memory before it returns, so an upload need not wait for the stream.
    values = view(source)
    is_queued = isinstance(target, tuple) and (values.is_cuda or _gpus.pretended() > 0 or not values.is_pinned())
    view(target).copy_(values, non_blocking=is_queued)


def export(tensor: torch.Tensor, options: Sequence[Any]) -> Any:
    """A DLPack capsule. PyTorch makes the consumer's stream wait for the current one."""
    names = ("stream", "max_version", "dl_device", "copy")
    with torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext():
        return tensor.__dlpack__(
            **{name: value for name, value in zip(names, options, strict=True) if value is not None}
        )


def array_interface(tensor: torch.Tensor) -> dict[str, Any]:
    """Version 3, which names the stream to wait for. There 1 is the default stream, which PyTorch calls 0."""
    fields = tensor.__cuda_array_interface__
    return {**fields, "version": 3, "stream": torch.cuda.current_stream(tensor.device).cuda_stream or 1}


def from_interface(source: Any) -> torch.Tensor:
    """PyTorch ignores the stream that the interface names, so its own is made to wait for that here."""
    if source.__cuda_array_interface__["data"][1]:
        raise BufferError("the array is read-only, which PyTorch would ignore; copy it first")
    stream, tensor = source.__cuda_array_interface__.get("stream"), torch.as_tensor(source)
    if stream is not None:
        theirs = (
            torch.cuda.default_stream(tensor.device)
            if stream == 1
            else torch.cuda.ExternalStream(stream, tensor.device)
        )
        torch.cuda.current_stream(tensor.device).wait_stream(theirs)
    return tensor


def warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


_precision = threading.RLock()


@contextlib.contextmanager
def _full_precision() -> Iterator[None]:
    """Unlike PyTorch's matrix products, its convolutions round float32 to TF32 by default."""
    cudnn = torch.backends.cudnn
    owner, name, exact = (
        (cudnn.conv, "fp32_precision", "ieee") if hasattr(cudnn, "conv") else (cudnn, "allow_tf32", False)
    )
    with _precision:
        before = getattr(owner, name)
        setattr(owner, name, exact)
        try:
            yield
        finally:
            setattr(owner, name, before)


@lru_cache(maxsize=4096)
def _function(source: str) -> Callable[..., tuple[torch.Tensor, ...]]:
    function: Callable[..., tuple[torch.Tensor, ...]] = executed(with_helpers(source))["run"]
    return function


def compiled(gpu: int, fields: Sequence[Any], on_host: list[bool]) -> Callable[[list[Any]], list[Any]] | None:
    """A function from described tensors to new blocks, or to the position of an input that a result is."""
    lowered, device = Lowered.of(fields), _device(gpu)
    writer = Writer(
        lowered, on_host=[wire for (_, wire), is_there in zip(lowered.inputs, on_host, strict=True) if is_there]
    )
    try:
        lines = [*writer.body(), f"return {', '.join(writer.results())},"]
    except UnwritableError:
        return None
    function = _function("\n    ".join([f"def run({', '.join(['self', 'device', *writer.parameters])}):", *lines]))
    stored = {name: torch.from_dlpack(values.clone()).to(device) for name, values in writer.stored.items()}
    constants, constant_addresses = (
        SimpleNamespace(**stored),
        {each.untyped_storage().data_ptr() for each in stored.values()},
    )
    kinds = {node.kind for node in walk(lowered.nodes)}
    convolves = any(kind.startswith("Conv") for kind in kinds) and os.environ.get("DEMITASSE_TF32") != "1"

    def run(descriptions: list[Any]) -> list[Any]:
        inputs = [view(description) for description in descriptions]
        taken = constant_addresses | {each.untyped_storage().data_ptr() for each in inputs}
        return [_outcome(result, inputs, taken, gpu) for result in function(constants, device, *inputs)]

    wrapped = _full_precision()(run) if convolves else run
    # The caller's modes are meant for its own tensors.
    wrapped = (
        torch.autocast(device.type, enabled=False)(wrapped) if convolves or kinds & {"Gemm", "MatMul"} else wrapped
    )
    return torch.inference_mode(False)(torch.enable_grad()(wrapped)) if "Track" in kinds else wrapped


def _outcome(result: torch.Tensor, inputs: list[torch.Tensor], taken: set[int], gpu: int) -> Any:
    for position, given in enumerate(inputs):
        if result is given:
            return position
    storage = result.untyped_storage()
    if storage.data_ptr() in taken or not result.is_contiguous() or storage.nbytes() != result.nbytes:
        storage = result.detach().clone(memory_format=torch.contiguous_format).untyped_storage()
    taken.add(storage.data_ptr())
    return _block(storage, gpu), _dtype_name(result), result.shape
