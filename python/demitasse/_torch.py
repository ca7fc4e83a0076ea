"""All that needs PyTorch's own API. It is imported when the first torch tensor is seen or asked for.

`resize_` frees a tensor's memory no matter who else uses it. Two things stop that. A pin is for good: it is what
`numpy()` does. A loan is for a while: the tensor is put on a twin storage that cannot grow, and later put back.
"""

import importlib
import os
import sys
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import increment_version
from torch.utils.dlpack import from_dlpack, to_dlpack

from demitasse import _gpus, _native
from demitasse._native import Tensor


def _require_numpy_support() -> None:
    """PyTorch before 2.3 was built for NumPy 1, and beside NumPy 2 it can neither make nor pin an array."""
    try:
        torch.empty(0, device="cpu").numpy()
    except RuntimeError as error:
        if "numpy" not in str(error).lower():
            return
        numpy = importlib.import_module("numpy")
        raise ImportError(
            f"PyTorch {torch.__version__} cannot use NumPy {numpy.__version__}, and Demitasse needs it to\n"
            "help: install PyTorch 2.3 or later, or `numpy<2`"
        ) from error


_require_numpy_support()

_NAMES = {
    value: str(value).removeprefix("demitasse.") for value in vars(_native).values() if type(value) is _native.dtype
}
# The types that both sides have, which depends on the version of PyTorch.
_TORCH_TYPES = {ours: getattr(torch, name) for ours, name in _NAMES.items() if hasattr(torch, name)}


def gpu_of(tensor: torch.Tensor) -> int | None:
    return _cuda().gpu_of(tensor) if _gpus.pretended() or tensor.is_cuda else None


def _cuda() -> Any:
    return importlib.import_module("demitasse._cuda")


def _fits(tensor: torch.Tensor) -> bool:
    """Whether the tensor lies inside its storage, which it does not after a failed `resize_`."""
    count = tensor.numel()
    if count and not tensor.is_contiguous():
        count = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return not count or (tensor.storage_offset() + count) * tensor.element_size() <= tensor.untyped_storage().nbytes()


def check_memory(tensor: torch.Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError("the torch tensor is sparse or nested, but a dense one is wanted")
    if not _fits(tensor):
        raise RuntimeError(
            f"the torch tensor has the shape {list(tensor.shape)}, but its storage has only "
            f"{tensor.untyped_storage().nbytes()} bytes\n"
            "help: a failed resize_ leaves it so, and so does one that another thread is in the middle of"
        )
    if tensor.is_neg() or tensor.is_conj():
        raise RuntimeError(
            "the torch tensor is a negated or conjugated view, so its memory does not hold its values\n"
            "help: use resolve_neg() or resolve_conj()"
        )


def check(tensor: torch.Tensor) -> None:
    """Fails unless a Demitasse tensor can view this one."""
    if not (tensor.is_cpu or tensor.is_cuda):
        raise RuntimeError(f"the torch tensor lies on {tensor.device}, but the CPU or CUDA is wanted")
    if tensor.dtype not in _TORCH_TYPES.values():
        raise TypeError(f"the torch tensor holds {tensor.dtype}, which no Demitasse tensor can")
    check_memory(tensor)


def _pin(tensor: torch.Tensor) -> None:
    torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage()).numpy()


def _note_write(tensor: torch.Tensor) -> None:
    """Makes torch's tape refuse the gradients that were to be computed from the old values."""
    if not tensor.is_inference():
        increment_version(tensor)


def _import(tensor: torch.Tensor) -> Tensor:
    gpu = gpu_of(tensor)
    imported: Tensor = _native.from_capsule(to_dlpack(tensor)) if gpu is None else _cuda().share(tensor, gpu)
    return imported


def share(tensor: torch.Tensor) -> Tensor:
    """A view that may live for any time."""
    if tensor.requires_grad:
        raise RuntimeError("the torch tensor requires grad, which sharing would lose\nhelp: use detach()")
    check(tensor)
    if gpu_of(tensor) is not None:
        return _import(tensor)
    _pin(tensor)
    detached = tensor.detach()
    return _native.from_capsule(to_dlpack(detached), False, partial(_note_write, detached))


def copy(tensor: torch.Tensor) -> Tensor:
    """The values of a tensor, for copying. One on the CPU is not pinned."""
    if tensor.layout is torch.strided and not _fits(tensor):
        check_memory(tensor)
    plain = tensor.detach().resolve_neg()
    return share(plain.to("cpu", copy=True) if gpu_of(plain) is None else plain)


def view_of(tensor: Tensor) -> torch.Tensor:
    """A torch tensor on the same memory."""
    if tensor.dtype not in _TORCH_TYPES:
        raise TypeError(f"this version of PyTorch has no type for {tensor.dtype}")
    if tensor.is_cuda:
        return _native.torch_view(tensor)
    if any(stride < 0 for stride in tensor.stride()):
        raise BufferError("the array has a negative stride, but PyTorch has none; copy it first")
    return from_dlpack(tensor.__dlpack__(copy=False))


def to_cupy(tensor: torch.Tensor) -> Any:
    if not tensor.is_cuda:
        raise RuntimeError(f"the torch tensor lies on {tensor.device}, but the CPU or CUDA is wanted")
    check_memory(tensor)
    cupy = importlib.import_module("cupy")
    # Both sides take the current device's stream, and DLPack makes CuPy's wait for the work queued on torch's.
    with torch.cuda.device(tensor.device), cupy.cuda.Device(tensor.device.index):
        if tensor.numel() == 0:
            return cupy.empty(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
        return cupy.from_dlpack(tensor.detach())


def from_cupy(array: Any) -> torch.Tensor:
    if any(stride < 0 for stride in array.strides):
        raise BufferError("the array has a negative stride, but PyTorch has none; copy it first")
    with torch.cuda.device(array.device.id), array.device:
        if array.size == 0:
            return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device=f"cuda:{array.device.id}")
        return from_dlpack(array)


def from_gpu(source: Any, is_read_only: bool) -> Tensor:
    """PyTorch gives the producer its current stream to order the work with."""
    tensor = from_cupy(source) if type(source).__module__.partition(".")[0] == "cupy" else from_dlpack(source)
    check(tensor)
    shared: Tensor = _cuda().share(tensor, gpu_of(tensor), is_read_only)
    return shared


def stack(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.stack([tensor.detach() for tensor in tensors])


# Tensors that are one object with a blob


def adopt(values: Tensor, stays_shared: bool) -> torch.Tensor:
    """A torch tensor with these values: in torch's own storage, which can grow, unless other blobs alias them."""
    with torch.inference_mode(False):
        return view_of(values) if stays_shared or values.is_cuda else view_of(values).clone()


def _set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    # An inference tensor takes only the data of another.
    if tensor.is_inference() != data.is_inference():
        with torch.inference_mode(tensor.is_inference()):
            twin = torch.empty(0, dtype=data.dtype, device=data.device)
            data = twin.set_(data.untyped_storage(), data.storage_offset(), data.shape, data.stride())
    tensor.data = data


def reshape(tensor: torch.Tensor, shape: Sequence[int]) -> bool:
    """Follows an operator that changed only the shape."""
    _set_data(tensor, tensor.data.view(shape))
    return True


def replace(tensor: torch.Tensor, values: Tensor, stays_shared: bool) -> bool:
    """Follows an operator that put its result in other memory. Returns whether the tensor can hold that."""
    try:
        result = view_of(values)
    except TypeError:
        return False
    if gpu_of(result) != gpu_of(tensor) or (tensor.requires_grad and not result.is_floating_point()):
        return False
    fits = (result.shape, result.dtype) == (tensor.shape, tensor.dtype) and 0 not in tensor.stride()
    if fits and not stays_shared:
        _import(tensor.data).copy_(values)
    else:
        _set_data(tensor, adopt(values, stays_shared))
    _note_write(tensor)
    return True


class Loan:
    """Keeps a tensor's memory where it is. All who borrow one tensor at a time share one loan."""

    def __init__(self, tensor: torch.Tensor) -> None:
        check(tensor)
        self.borrowers = 0
        self._tensor, self._own = tensor, tensor.data
        self.memory = _import(self._own)
        # Only PyTorch reads a GPU's memory, and it finds that again after a `resize_`.
        if not self.memory.is_cuda:
            _set_data(tensor, from_dlpack(self.memory.__dlpack__()))
        self._address = tensor.untyped_storage().data_ptr()

    def end(self) -> None:
        with _lock:
            self.borrowers -= 1
            if self.borrowers == 0:
                del _loans[id(self._tensor)]
                self._give_back()

    def _give_back(self) -> None:
        tensor, own = self._tensor, self._own
        if not self.memory.is_cuda and tensor.untyped_storage().data_ptr() == self._address:
            if tensor.shape != own.shape and _fits(tensor):
                own = own.as_strided(tensor.shape, tensor.stride(), own.storage_offset() + tensor.storage_offset())
            _set_data(tensor, own)
        others, writes = _native.inspect_memory(self.memory)
        if writes:
            _note_write(tensor)
        if others and own.numel() and not self.memory.is_cuda:
            _pin(own)


_loans: dict[int, Loan] = {}
_lock = threading.RLock()
if sys.platform != "win32":
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
# A running net may need that lock to reach a point where it can pause, so runs must be paused before it is taken.
_native.pause_runs_at_fork()


def lend(tensor: torch.Tensor) -> Loan:
    with _lock:
        loan = _loans[id(tensor)] = _loans.get(id(tensor)) or Loan(tensor)
        loan.borrowers += 1
        return loan
