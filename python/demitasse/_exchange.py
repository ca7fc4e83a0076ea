"""Tensors from other frameworks' data, and the way back. A framework is imported only once its data is seen."""

import importlib
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, TypeGuard

from demitasse import _native
from demitasse._native import Tensor

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Their arrays never change, but their capsules do not say so.
_IMMUTABLE_PRODUCERS = ("jax", "jaxlib", "pyarrow")
# DLPack's numbers for CUDA's memory and its managed memory.
_ON_CUDA = (2, 13)
# Those that `asarray` has met. Looking one up is much quicker than asking whether a value is a torch tensor.
_torch_classes: set[type] = set()


def _is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_torch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_numpy(value: object) -> "TypeGuard[NDArray[Any]]":
    return _is_instance(value, "numpy", "ndarray")


@cache
def _torch() -> Any:
    return importlib.import_module("demitasse._torch")


def is_tensor(obj: object) -> TypeGuard[Tensor]:
    """Whether it is a `demitasse.Tensor`."""
    return isinstance(obj, Tensor)


def from_dlpack(source: Any) -> Tensor:
    """A tensor on the memory of an object that has `__dlpack__`, or of a DLPack capsule. It never copies.

    A torch tensor cannot be grown by `resize_` afterwards, since that would free the memory.
    """
    if _is_numpy(source):
        return _native.from_numpy(source, copy=False)
    if _is_torch(source):
        shared: Tensor = _torch().share(source)
        return shared
    if isinstance(source, Tensor):
        return source.detach()
    if not hasattr(source, "__dlpack__"):
        return _native.from_capsule(source)
    is_read_only = type(source).__module__.partition(".")[0] in _IMMUTABLE_PRODUCERS
    if hasattr(source, "__dlpack_device__") and source.__dlpack_device__()[0] in _ON_CUDA:
        on_gpu: Tensor = _torch().from_gpu(source, is_read_only)
        return on_gpu
    try:
        capsule = source.__dlpack__(max_version=(1, 0))
    except TypeError:
        capsule = source.__dlpack__()
    return _native.from_capsule(capsule, is_read_only)


def _from_data(data: Any, dtype: _native.dtype | None) -> Tensor:
    """A tensor on the memory of `data` where it has any to share. Python's numbers are read in `dtype`."""
    import numpy as np

    if isinstance(data, Tensor):
        return data
    if not _is_numpy(data):
        if hasattr(data, "__dlpack__"):
            return from_dlpack(data)
        if hasattr(data, "__cuda_array_interface__"):
            return from_dlpack(importlib.import_module("demitasse._cuda").from_interface(data))
        first = data
        while isinstance(first, list | tuple) and first:
            first = first[0]
        if dtype is not None and dtype not in (_native.bfloat16, _native.string) and isinstance(first, int | float):
            data = np.array(data, str(dtype).removeprefix("demitasse."))
        else:
            data = np.asarray(data)
            if data.dtype == np.float64 and type(first) in (bool, int, float, list, tuple):
                data = data.astype(np.float32)
    try:
        return _native.from_numpy(data, copy=False)
    except ValueError:
        return _native.from_numpy(data, copy=True)


def as_tensor(data: Any, dtype: _native.dtype | None = None, device: _native.device | str | None = None) -> Tensor:
    """`data` as a tensor, on the same memory unless its type must change. A tensor that fits is returned as it is."""
    return _from_data(data, dtype).to(dtype=dtype, device=device)


def tensor(
    data: Any,
    dtype: _native.dtype | None = None,
    device: _native.device | str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A copy of `data`, with no history. Python's floats give float32, and its integers int64."""
    source = _torch().copy(data) if _is_torch(data) else _from_data(data, dtype)
    return source.detach().to(dtype=dtype, device=device, copy=True).requires_grad_(requires_grad)


def asarray(tensor: Any) -> Any:
    """An array on the memory of a PyTorch or Demitasse tensor: NumPy's for the CPU, and CuPy's for a GPU.

    The tensor may require grad. A torch tensor on the CPU cannot be grown by `resize_` afterwards.
    """
    if type(tensor) in _torch_classes:
        try:
            return _native.array_on_torch(tensor)
        except TypeError:
            # Asking for the device first would cost every call on the CPU a tenth of its time.
            if tensor.is_cpu:
                raise
            return _torch().to_cupy(tensor)
    if _is_torch(tensor):
        # The import fails, with the reason, if this PyTorch cannot make arrays.
        _torch()
        _torch_classes.add(type(tensor))
        return asarray(tensor)
    if isinstance(tensor, Tensor):
        if tensor.dtype in (_native.bfloat16, _native.string):
            raise TypeError(f"NumPy cannot share {tensor.dtype}; numpy() gives a copy")
        return asarray(_torch().view_of(tensor)) if tensor.is_cuda else tensor.numpy()
    if _is_numpy(tensor) or _is_instance(tensor, "cupy", "ndarray"):
        return tensor
    raise TypeError(f"got a {type(tensor).__name__}, but a tensor of PyTorch or Demitasse is wanted")


def astensor(array: Any) -> Any:
    """A `torch.Tensor` on the memory of a NumPy or CuPy array, or of a Demitasse tensor: the reverse of `asarray`.

    Read-only memory and negative strides, which PyTorch does not have, are refused.
    """
    if _is_torch(array):
        return array
    if _is_numpy(array) or isinstance(array, Tensor):
        return _torch().view_of(from_dlpack(array))
    if _is_instance(array, "cupy", "ndarray"):
        return _torch().from_cupy(array)
    raise TypeError(f"got a {type(array).__name__}, but an array of NumPy or CuPy is wanted")


def collate_to_array(batch: Sequence[Any]) -> Any:
    """Stacks samples into arrays, keeping the tuples, lists and dicts around them: a `collate_fn` for `DataLoader`."""
    import numpy as np

    if len(batch) == 0:
        raise ValueError("the batch has no samples")
    first = batch[0]
    if isinstance(first, str | bytes):
        return list(batch)
    if isinstance(first, Mapping):
        if any(sample.keys() != first.keys() for sample in batch):
            raise ValueError(f"the first sample has the keys {list(first)}, but another has other ones")
        return {key: collate_to_array([sample[key] for sample in batch]) for key in first}
    if isinstance(first, tuple | list):
        if any(len(sample) != len(first) for sample in batch):
            raise ValueError(f"the first sample has {len(first)} fields, but another has not")
        fields = [collate_to_array(field) for field in zip(*batch, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else type(first)(fields)
    if _is_torch(first):
        return asarray(_torch().stack(batch))
    if any(map(np.ma.is_masked, batch)):
        raise ValueError("a sample has masked values; choose them with .filled(value) first")
    return np.stack([sample if _is_instance(sample, "cupy", "ndarray") else np.asarray(sample) for sample in batch])
