"""Functions that combine the elements along some dimensions, and matrix products."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from demitasse import _native
from demitasse._creation import cat, ones
from demitasse._exchange import tensor
from demitasse._functions.elementwise import exp, isinf, log, masked_fill, sqrt
from demitasse._functions.operators import axis_of, local, recorded, records, run, widened
from demitasse._native import Tensor

__all__ = [
    "amax", "amin", "bmm", "count_nonzero", "cumprod", "cumsum", "dot", "logsumexp", "matmul", "mm", "mv", "norm",
    "outer", "prod", "std", "var",
]  # fmt: skip

_Dims: TypeAlias = int | Sequence[int] | None


def _axes(input: Tensor, dim: _Dims) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(input.ndim)
    axes = [axis_of(input, each) for each in dims]
    return axes if input.ndim else []


def _count(input: Tensor, dim: _Dims) -> int:
    return math.prod(input.shape[axis] for axis in _axes(input, dim))


def _real(input: Tensor, name: str) -> Tensor:
    if not input.dtype.is_floating_point:
        raise TypeError(f"the tensor holds {input.dtype}, but {name} needs floating-point numbers")
    return widened(input)


def _without(result: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    """A result that has kept its reduced axes, without them unless `keepdim`."""
    return result if keepdim else result.reshape([size for axis, size in enumerate(result.shape) if axis not in axes])


def _extreme(operator: str, input: Tensor, dim: _Dims, keepdim: bool) -> Tensor:
    input = local(input)
    axes = _axes(input, dim)
    if _count(input, dim) == 0:
        raise IndexError(f"the shape is {list(input.shape)}, but an extreme needs at least one element")
    if not axes:
        return input.clone()
    result = run(operator, widened(input.detach()), axes=tuple(axes)).to(input.dtype)
    if records(input):
        is_extreme = (input == result).to(input.dtype)
        shares = is_extreme / is_extreme.sum(axes, keepdim=True)
        result = recorded(result, (input, lambda gradient: gradient * shares))
    return _without(result, axes, keepdim)


def amax(input: Tensor, dim: _Dims = None, keepdim: bool = False) -> Tensor:
    """The maximum over `dim`, or over all. Elements that tie share the gradient."""
    return _extreme("ReduceMax", input, dim, keepdim)


def amin(input: Tensor, dim: _Dims = None, keepdim: bool = False) -> Tensor:
    """The minimum over `dim`, or over all. Elements that tie share the gradient."""
    return _extreme("ReduceMin", input, dim, keepdim)


def var(
    input: Tensor,
    dim: _Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The variance over `dim`, or over all. It divides by the count less `correction`, which is 1 by default."""
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if correction is None:
        correction = 0 if unbiased is False else 1
    elif unbiased is not None:
        raise TypeError("unbiased and correction are both given")
    input = local(input)
    x = _real(input, "a variance")
    deviations = x - x.mean(dim, keepdim=True)
    return ((deviations * deviations).sum(dim, keepdim) / max(_count(x, dim) - correction, 0)).to(input.dtype)


def _root(squares: Tensor, degree: float = 2) -> Tensor:
    """The root of a sum of powers, with no gradient where that is zero."""
    is_zero = squares == 0
    safe = masked_fill(squares, is_zero, 1)
    return masked_fill(sqrt(safe) if degree == 2 else safe ** (1 / degree), is_zero, 0 if degree > 0 else math.inf)


def std(
    input: Tensor,
    dim: _Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The square root of `var`."""
    input = local(input)
    return _root(var(_real(input, "a deviation"), dim, unbiased, keepdim, correction=correction)).to(input.dtype)


def norm(input: Tensor, p: float | str | None = "fro", dim: _Dims = None, keepdim: bool = False) -> Tensor:
    """The p-norm of the elements along `dim`, or of all. "fro" is 2."""
    if isinstance(p, str) and p != "fro":
        raise ValueError(f'p is {p!r}, but a number or "fro" is wanted')
    degree = 2 if p is None or isinstance(p, str) else p
    input = local(input)
    x = _real(input, "a norm")
    if degree == 0:
        result = (x != 0).sum(dim, keepdim)
    elif math.isinf(degree):
        result = (amax if degree > 0 else amin)(x.abs(), dim, keepdim)
    else:
        result = _root((x.abs() ** degree).sum(dim, keepdim), degree)
    return result.to(input.dtype)


def logsumexp(input: Tensor, dim: _Dims, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(x)))` over `dim`, without overflow."""
    input = local(input)
    x = widened(input) if input.dtype.is_floating_point else input.float()
    shift: Any = 0
    if x.numel():
        largest = amax(x.detach(), dim, keepdim=True)
        shift = masked_fill(largest, isinf(largest), 0)
    result = _without(log(exp(x - shift).sum(dim, keepdim=True)) + shift, _axes(x, dim), keepdim)
    return result.to(input.dtype) if input.dtype.is_floating_point else result


def count_nonzero(input: Tensor, dim: _Dims = None) -> Tensor:
    """The number of elements along `dim`, or of all, that are not zero."""
    return (local(input) != 0).sum(dim)


def _accumulating(input: Tensor, dtype: _native.dtype | None) -> tuple[Tensor, _native.dtype]:
    """The tensor to add up or multiply, and the type of the result, which for integers is int64."""
    input = local(input).to(dtype=dtype)
    return widened(input), input.dtype if dtype or input.dtype.is_floating_point else _native.int64


def prod(input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: _native.dtype | None = None) -> Tensor:
    """The product along `dim`, or of all elements."""
    x, dtype = _accumulating(input, dtype)
    axes = _axes(x, dim)
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    factors = x.reshape(x.numel()) if dim is None or x.ndim == 0 else x.unsqueeze(0).transpose(0, axes[0] + 1)
    if len(factors) == 0:
        factors = ones(1, *factors.shape[1:], dtype=x.dtype, device=x.device)
    # Products of halves need no division for their gradient, so zeros do it no harm.
    while len(factors) > 1:
        half = len(factors) // 2
        factors = cat([factors[:half] * factors[half : 2 * half], factors[2 * half :]])
    return _without(factors.reshape(kept), axes, keepdim).to(dtype, copy=True)


def cumsum(input: Tensor, dim: int, *, dtype: _native.dtype | None = None) -> Tensor:
    """The running sum along `dim`."""
    x, dtype = _accumulating(input, dtype)
    axis = tensor(axis_of(x, dim))
    if x.ndim == 0:
        return x.to(dtype, copy=True)
    sums = run("onnx::CumSum", x.detach(), axis)
    return recorded(sums, (x, lambda gradient: run("onnx::CumSum", gradient, axis, reverse=True))).to(dtype)


def cumprod(input: Tensor, dim: int, *, dtype: _native.dtype | None = None) -> Tensor:
    """The running product along `dim`."""
    x, dtype = _accumulating(input, dtype)
    axis = axis_of(x, dim)
    size = x.shape[axis] if x.ndim else 0
    # After each pass, an element is the product of twice as many of those before it.
    reach = 1
    while reach < size:
        products = x.narrow(axis, reach, size - reach) * x.narrow(axis, 0, size - reach)
        x = cat([x.narrow(axis, 0, reach), products], axis)
        reach *= 2
    return x.to(dtype, copy=True)


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """`input @ other`."""
    return (input if getattr(input, "is_global", False) else local(input)) @ other


def _require_ranks(name: str, input: Tensor, other: Tensor, ranks: tuple[int, int]) -> None:
    if (input.ndim, other.ndim) != ranks:
        shapes = f"{list(input.shape)} and {list(other.shape)}"
        raise RuntimeError(f"the shapes are {shapes}, but {name} takes {ranks[0]} and {ranks[1]} dimensions")


def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of two matrices."""
    _require_ranks("mm", input, mat2, (2, 2))
    return matmul(input, mat2)


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """The products of two batches of matrices."""
    _require_ranks("bmm", input, mat2, (3, 3))
    return matmul(input, mat2)


def mv(input: Tensor, vec: Tensor) -> Tensor:
    """The product of a matrix and a vector."""
    _require_ranks("mv", input, vec, (2, 1))
    return matmul(input, vec)


def dot(input: Tensor, other: Tensor) -> Tensor:
    """The inner product of two vectors."""
    _require_ranks("dot", input, other, (1, 1))
    return matmul(input, other)


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """The outer product of two vectors."""
    _require_ranks("outer", input, vec2, (1, 1))
    return local(input).unsqueeze(1) * vec2
