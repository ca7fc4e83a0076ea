"""Methods that PyTorch has only as methods."""

import builtins
from collections.abc import Callable, Sequence
from typing import Any

from demitasse import _creation, _native
from demitasse._exchange import tensor
from demitasse._functions import elementwise, selection
from demitasse._functions.operators import Operand, records
from demitasse._native import Tensor

__all__ = [
    "__array_function__", "__floordiv__", "__ifloordiv__", "__imod__", "__mod__", "__pos__", "__rfloordiv__",
    "__rmod__", "bfloat16", "bool", "byte", "element_size", "expand_as", "half", "int", "is_floating_point", "mT",
    "new_full", "new_ones", "new_tensor", "new_zeros", "repeat", "reshape_as", "type_as", "view_as", "where",
]  # fmt: skip


def in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The method that writes the function's result into its first argument."""

    def method(self: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        # The tape must not save the very memory that is about to be written.
        result = function(self.clone() if records(self) else self, *arguments, **keywords)
        if result.shape != self.shape or (result.dtype.is_floating_point and not self.dtype.is_floating_point):
            found = f"{result.dtype} {list(result.shape)}"
            raise RuntimeError(f"the result is {found}, which does not fit in {self.dtype} {list(self.shape)}")
        return self.copy_(result)

    method.__doc__ = f"`{function.__name__}`, in place."
    return method


def _as_arrays(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.numpy()
    return type(value)(map(_as_arrays, value)) if type(value) in (list, tuple) else value


def __array_function__(self: Tensor, function: Any, types: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """NumPy's functions get arrays on the tensors' memory, and so return arrays."""
    # The function itself would come back here for tensors in any other kind of container.
    undispatched = getattr(function, "_implementation", function)
    return undispatched(*_as_arrays(arguments), **{key: _as_arrays(value) for key, value in keywords.items()})


def __pos__(self: Tensor) -> Tensor:
    return self


def __rfloordiv__(self: Tensor, other: Operand) -> Tensor:
    return elementwise.floor_divide(other, self)


def __rmod__(self: Tensor, other: Operand) -> Tensor:
    return elementwise.remainder(other, self)


__floordiv__ = elementwise.floor_divide
__mod__ = elementwise.remainder
__ifloordiv__ = in_place(elementwise.floor_divide)
__imod__ = in_place(elementwise.remainder)


def where(self: Tensor, condition: Tensor, other: Operand) -> Tensor:
    """This tensor where the condition holds, and `other` elsewhere."""
    return elementwise.where(condition, self, other)


def repeat(self: Tensor, *sizes: Any) -> Tensor:
    """`tile`, with a count for every dimension."""
    if len(counts := _creation.sizes_of(sizes)) < self.ndim:
        raise RuntimeError(f"the counts are {counts}, but the tensor has {self.ndim} dimensions")
    return selection.tile(self, counts)


def expand_as(self: Tensor, other: Tensor) -> Tensor:
    """`expand(other.shape)`."""
    return self.expand(other.shape)


def view_as(self: Tensor, other: Tensor) -> Tensor:
    """`view(other.shape)`."""
    return self.view(other.shape)


def reshape_as(self: Tensor, other: Tensor) -> Tensor:
    """`reshape(other.shape)`."""
    return self.reshape(other.shape)


def type_as(self: Tensor, other: Tensor) -> Tensor:
    """`to(other)`."""
    return self.to(other)


def _like(self: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    return options | {"dtype": options.get("dtype") or self.dtype, "device": options.get("device") or self.device}


def new_zeros(self: Tensor, *size: Any, **options: Any) -> Tensor:
    """`zeros`, by default in this tensor's type and on its device."""
    return _creation.zeros(*size, **_like(self, options))


def new_ones(self: Tensor, *size: Any, **options: Any) -> Tensor:
    """`ones`, by default in this tensor's type and on its device."""
    return _creation.ones(*size, **_like(self, options))


def new_full(self: Tensor, size: Sequence[Any], fill_value: float, **options: Any) -> Tensor:
    """`full`, by default in this tensor's type and on its device."""
    return _creation.full(size, fill_value, **_like(self, options))


def new_tensor(self: Tensor, data: Any, **options: Any) -> Tensor:
    """`tensor`, by default in this tensor's type and on its device."""
    return tensor(data, **_like(self, options))


def is_floating_point(self: Tensor) -> builtins.bool:
    """Whether the elements are floating-point numbers."""
    return self.dtype.is_floating_point


def element_size(self: Tensor) -> builtins.int:
    """The bytes of one element."""
    return self.dtype.itemsize


def _cast(dtype: _native.dtype) -> Callable[[Tensor], Tensor]:
    def method(self: Tensor) -> Tensor:
        return self.to(dtype)

    method.__doc__ = f"`to({dtype})`."
    return method


half = _cast(_native.float16)
bfloat16 = _cast(_native.bfloat16)
byte = _cast(_native.uint8)
int = _cast(_native.int32)
bool = _cast(_native.bool_)
mT = property(lambda self: self.transpose(-2, -1), doc="A view with the last two dimensions swapped.")
