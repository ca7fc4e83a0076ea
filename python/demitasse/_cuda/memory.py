"""A GPU's memory, which comes from PyTorch's allocator."""

from collections.abc import Sequence

import torch

from demitasse import _gpus, _native
from demitasse._native import Tensor

from . import pretend

_Block = tuple[torch.Tensor, int, int, int]


def device_of(gpu: int) -> torch.device:
    _gpus.require(gpu)
    return torch.device("cpu") if _gpus.pretended() else torch.device("cuda", gpu)


def gpu_of(tensor: torch.Tensor) -> int | None:
    if _gpus.pretended():
        return getattr(tensor.untyped_storage(), "pretend_gpu", None) if tensor.layout is torch.strided else None
    return tensor.device.index if tensor.is_cuda else None


def exposed(tensor: torch.Tensor, gpu: int) -> torch.Tensor:
    """Prepares a tensor for a user. A pretend GPU's storage is marked, so that it is known when it comes back."""
    if _gpus.pretended():
        tensor.untyped_storage().pretend_gpu = gpu
    return tensor


def allocate(gpu: int, size: int) -> _Block:
    holder = torch.empty(size, dtype=torch.uint8, device=device_of(gpu))
    return holder, gpu, holder.data_ptr(), size


def view(holder: torch.Tensor, dtype: str, layout: tuple[int, Sequence[int], Sequence[int]]) -> torch.Tensor:
    """A tensor on the storage of another, with this offset, shape and strides."""
    offset, shape, strides = layout
    if min(strides, default=0) < 0:
        raise RuntimeError("the view has a negative step, which a tensor on a GPU cannot have")
    if torch.is_inference_mode_enabled():
        # The view may be kept for a call that takes gradients.
        with torch.inference_mode(False):
            return view(holder, dtype, layout)
    result = torch.empty(0, dtype=getattr(torch, dtype), device=holder.device)
    # `set_` would grow a storage that has since been shrunk, and `as_strided` checks it instead.
    return result.set_(holder.untyped_storage(), 0, (0,), (1,)).as_strided(shape, strides, offset)


def share(tensor: torch.Tensor, gpu: int, is_read_only: bool = False) -> Tensor:
    """Holding the storage is enough to make `resize_` safe, since only PyTorch reads it."""
    storage = tensor.untyped_storage()
    block = tensor.detach(), gpu, storage.data_ptr(), storage.nbytes()
    dtype = str(tensor.dtype).removeprefix("torch.")
    return _native.on_gpu_storage(block, dtype, tensor.storage_offset(), tensor.shape, tensor.stride(), is_read_only)


def copy(target: torch.Tensor, source: torch.Tensor, on_gpu: tuple[bool, bool]) -> None:
    is_target_on_gpu, is_source_on_gpu = on_gpu
    if not is_target_on_gpu:
        pretend.note_wait("a download")
    # The driver stages pageable memory before it returns, so an upload need not wait for the stream.
    is_queued = is_target_on_gpu and (is_source_on_gpu or _gpus.pretended() > 0 or not source.is_pinned())
    target.copy_(source, non_blocking=is_queued)
