"""New tensors."""

import operator
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, SupportsIndex, TypedDict, Unpack

from demitasse import _native
from demitasse._exchange import tensor
from demitasse._native import Tensor

if TYPE_CHECKING:
    import numpy as np

_Size = SupportsIndex | Sequence[SupportsIndex]


class _Options(TypedDict, total=False):
    dtype: _native.dtype | None
    device: _native.device | str | None
    requires_grad: bool


def sizes_of(sizes: Sequence[Any]) -> list[int]:
    """Sizes that are given one by one, or as one sequence."""
    shape = [
        operator.index(size) for size in (sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes)
    ]
    if any(size < 0 for size in shape):
        raise ValueError(f"the shape is {shape}, but no size can be negative")
    return shape


def _filled(
    sizes: Sequence[Any],
    value: float | None,
    default: _native.dtype,
    /,
    *,
    dtype: _native.dtype | None = None,
    device: _native.device | str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    result = _native.zeros(sizes_of(sizes), dtype or default, device)
    return (result if value is None else result.fill_(value)).requires_grad_(requires_grad)


def _beside(like: Tensor, options: _Options) -> _Options:
    options["device"] = options.get("device") or like.device
    return options


def _converted(values: Any, default: _native.dtype, options: _Options) -> Tensor:
    options["dtype"] = options.get("dtype") or default
    return tensor(values, **options)


def zeros(*size: _Size, **options: Unpack[_Options]) -> Tensor:
    """Zeros, in float32 by default. Like its kin, it takes `dtype`, `device` and `requires_grad`."""
    return _filled(size, None, _native.float32, **options)


def empty(*size: _Size, **options: Unpack[_Options]) -> Tensor:
    """A tensor whose values are still to be written."""
    return zeros(*size, **options)


def ones(*size: _Size, **options: Unpack[_Options]) -> Tensor:
    """Ones, in float32 by default."""
    return _filled(size, 1, _native.float32, **options)


def full(size: _Size, fill_value: float, **options: Unpack[_Options]) -> Tensor:
    """One value throughout, by default in the type that `tensor` would give it."""
    return _filled([size], fill_value, tensor(fill_value).dtype, **options)


def zeros_like(input: Tensor, **options: Unpack[_Options]) -> Tensor:
    """Zeros in the shape, and by default the type and the device, of `input`."""
    return _filled(input.shape, None, input.dtype, **_beside(input, options))


def empty_like(input: Tensor, **options: Unpack[_Options]) -> Tensor:
    """`empty` in the shape, and by default the type and the device, of `input`."""
    return zeros_like(input, **options)


def ones_like(input: Tensor, **options: Unpack[_Options]) -> Tensor:
    """Ones in the shape, and by default the type and the device, of `input`."""
    return full_like(input, 1, **options)


def full_like(input: Tensor, fill_value: float, **options: Unpack[_Options]) -> Tensor:
    """One value in the shape, and by default the type and the device, of `input`."""
    return _filled(input.shape, fill_value, input.dtype, **_beside(input, options))


def arange(start: float, end: float | None = None, step: float = 1, **options: Unpack[_Options]) -> Tensor:
    """The numbers from `start` up to `end`, or from zero up to `start`: int64 if all are integers, else float32."""
    import numpy as np

    values = np.arange(start, end, step)
    return _converted(values, _native.float32 if values.dtype.kind == "f" else _native.int64, options)


def linspace(start: float, end: float, steps: int, **options: Unpack[_Options]) -> Tensor:
    """`steps` evenly spaced numbers from `start` to `end`, both included."""
    import numpy as np

    return _converted(np.linspace(start, end, steps), _native.float32, options)


def eye(n: int, m: int | None = None, **options: Unpack[_Options]) -> Tensor:
    """A matrix of `n` rows and `m` columns, by default as many, with ones on its diagonal."""
    import numpy as np

    return _converted(np.eye(n, m, dtype=np.float32), _native.float32, options)


def construct(*arguments: Any) -> Tensor:
    """`Tensor(data)` and `Tensor(*sizes)`."""
    if all(isinstance(argument, int) for argument in arguments):
        return zeros(*arguments or [0])
    if len(arguments) > 1:
        raise TypeError(f"Tensor takes sizes, or one list or array, but is given {len(arguments)} other arguments")
    return tensor(arguments[0], _native.float32)


@cache
def _generator() -> "np.random.Generator":
    import numpy as np

    return np.random.default_rng()


def manual_seed(seed: int) -> None:
    """Makes the results of `rand` and its kin repeat. Operators take a `random_seed` of their own."""
    import numpy as np

    _generator().bit_generator.state = np.random.default_rng(seed).bit_generator.state


def _random_type(options: _Options) -> _native.dtype:
    dtype = options.get("dtype") or _native.float32
    if not dtype.is_floating_point:
        raise TypeError(f"the dtype is {dtype}, but a floating-point one is wanted")
    return dtype


def rand(*size: _Size, **options: Unpack[_Options]) -> Tensor:
    """Uniform random numbers from zero up to one."""
    dtype = _random_type(options)
    # Rounding a finer number to the type could give one itself.
    steps = 2 ** {_native.float64: 53, _native.float32: 24, _native.float16: 11, _native.bfloat16: 8}[dtype]
    return _converted(_generator().integers(steps, size=sizes_of(size)) / steps, dtype, options)


def randn(*size: _Size, **options: Unpack[_Options]) -> Tensor:
    """Random numbers from the standard normal distribution."""
    return _converted(_generator().standard_normal(sizes_of(size)), _random_type(options), options)


def rand_like(input: Tensor, **options: Unpack[_Options]) -> Tensor:
    """`rand` in the shape, and by default the type and the device, of `input`."""
    options["dtype"] = options.get("dtype") or input.dtype
    return rand(input.shape, **_beside(input, options))


def randn_like(input: Tensor, **options: Unpack[_Options]) -> Tensor:
    """`randn` in the shape, and by default the type and the device, of `input`."""
    options["dtype"] = options.get("dtype") or input.dtype
    return randn(input.shape, **_beside(input, options))


def randint(
    low: int = 0,
    high: int | Sequence[int] | None = None,
    size: Sequence[int] | None = None,
    **options: Unpack[_Options],
) -> Tensor:
    """Uniform random integers from `low` up to `high`: `randint(high, size)` or `randint(low, high, size)`."""
    if size is None and isinstance(high, Sequence):
        return randint(0, low, high, **options)
    if size is None or isinstance(high, Sequence):
        raise TypeError("randint takes (high, size) or (low, high, size), with a sequence as the size")
    if high is None:
        return randint(0, low, size, **options)
    dtype = options.get("dtype") or _native.int64
    # Filling a tensor refuses a number that its type cannot hold.
    zeros((), dtype=dtype).fill_(low).fill_(high - 1)
    return _converted(_generator().integers(low, high, sizes_of([size])), dtype, options)


def randperm(n: int, **options: Unpack[_Options]) -> Tensor:
    """The integers from zero up to `n`, in a random order."""
    return _converted(_generator().permutation(sizes_of([n])[0]), _native.int64, options)


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """The tensors joined along a dimension that they have."""
    return _native.concatenate(tensors, dim)


concat = concatenate = cat


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """The tensors joined along a new dimension."""
    return cat([part.unsqueeze(dim) for part in tensors], dim)
