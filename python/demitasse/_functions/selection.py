"""Functions that sort, pick and rearrange elements."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from demitasse import _native
from demitasse._creation import arange, cat, sizes_of, zeros
from demitasse._exchange import tensor
from demitasse._functions.elementwise import masked_fill
from demitasse._functions.operators import axis_of, local, recorded, records, run, run_all, widened
from demitasse._native import Tensor

__all__ = [
    "argsort", "broadcast_to", "chunk", "diag", "diagonal", "flip", "gather", "index_select", "masked_select",
    "movedim", "nonzero", "repeat_interleave", "roll", "scatter", "scatter_add", "select", "sort", "split", "swapaxes",
    "t", "tile", "topk", "trace", "tril", "triu", "unbind", "unflatten",
]  # fmt: skip


class Picked(NamedTuple):
    """Elements along a dimension, with their positions there."""

    values: Tensor
    indices: Tensor


def _positions(index: Tensor) -> Tensor:
    index = local(index)
    if index.dtype not in (_native.int64, _native.int32):
        raise TypeError(f"the index holds {index.dtype}, but int64 or int32 is wanted")
    return index


def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """For each element of `index`, the element at its place, but at the position along `dim` that it holds."""
    input, index = local(input), _positions(index)
    axis = axis_of(input, dim)
    result = run("onnx::GatherElements", input.detach(), index, axis=axis)
    if not records(input):
        return result
    shape, kept = input.shape, index.clone()

    def backward(gradient: Tensor) -> Tensor:
        gradient = widened(gradient)
        blank = zeros(shape, dtype=gradient.dtype, device=gradient.device)
        return run("onnx::ScatterElements", blank, kept, gradient, axis=axis, reduction="add")

    return recorded(result, (input, backward))


def _scatter(input: Tensor, dim: int, index: Tensor, src: Tensor | float, reduction: str) -> Tensor:
    input, index = local(input), _positions(index).clone()
    axis = axis_of(input, dim)
    if isinstance(src, int | float):
        updates = zeros(index.shape, dtype=input.dtype, device=input.device).fill_(src)
    else:
        updates = local(src)[tuple(map(slice, index.shape))]
    result = run("onnx::ScatterElements", input.detach(), index, updates.detach(), axis=axis, reduction=reduction)

    def to_input(gradient: Tensor) -> Tensor:
        return gradient if reduction == "add" else scatter(gradient, axis, index, 0)

    return recorded(result, (input, to_input), (updates, lambda gradient: gather(gradient, axis, index)))


def scatter(input: Tensor, dim: int, index: Tensor, src: Tensor | float) -> Tensor:
    """A copy with the elements of `src`, or one number, at the places that `gather` would read."""
    return _scatter(input, dim, index, src, "none")


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`scatter` that adds to what is there."""
    return _scatter(input, dim, index, src, "add")


def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices at these positions along `dim`."""
    input, index = local(input), _positions(index)
    axis = axis_of(input, dim)
    if index.ndim > 1:
        raise IndexError(f"the index has the shape {list(index.shape)}, but a vector is wanted")
    along = [index.numel() if at == axis else 1 for at in range(input.ndim)]
    shape = [index.numel() if at == axis else size for at, size in enumerate(input.shape)]
    return gather(input, axis, index.reshape(along).expand(shape))


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """The elements where the mask is true, as a vector."""
    import numpy as np

    input, mask = local(input), local(mask)
    if mask.dtype is not _native.bool_:
        raise TypeError(f"the mask holds {mask.dtype}, but truth values are wanted")
    shape = np.broadcast_shapes(input.shape, mask.shape)
    return input.expand(shape)[mask.expand(shape)]


def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Picked:
    """The `k` largest or smallest elements along `dim`, always in order. Of equal ones the earlier comes first."""
    input = local(input)
    axis = axis_of(input, dim)
    if input.ndim == 0:
        values, indices = topk(input.reshape(1), k, 0, largest)
        return Picked(values.squeeze(0), indices.squeeze(0))
    if not 0 <= k <= input.shape[axis]:
        raise IndexError(f"k is {k}, but the dimension has {input.shape[axis]} elements")
    count = tensor(operator.index(k))
    values, indices = run_all("onnx::TopK", widened(input.detach()), count, output_count=2, axis=axis, largest=largest)
    return Picked(gather(input, axis, indices) if records(input) else values.to(input.dtype), indices)


def sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Picked:
    """The elements along `dim` in order, with NaN as the largest. It is always stable."""
    input = local(input)
    axis = axis_of(input, dim)
    return topk(input, input.shape[axis] if input.ndim else 1, axis, descending)


def argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    """The positions that `sort` gives."""
    return sort(local(input).detach(), dim, descending).indices


def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """The indices of the elements that are not zero: a row for each, or with `as_tuple` a vector for each dimension."""
    indices = run("onnx::NonZero", local(input) != 0)
    return unbind(indices) if as_tuple else indices.T.contiguous()


def select(input: Tensor, dim: int, index: int) -> Tensor:
    """A view of the slice at one position along `dim`."""
    input = local(input)
    return input[(*[slice(None)] * axis_of(input, dim), operator.index(index))]


def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of all slices along `dim`."""
    input = local(input)
    return tuple(select(input, dim, index) for index in range(input.size(dim)))


def split(tensor: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Views of consecutive parts along `dim`: of these sizes, or of one size but for the last."""
    tensor, wanted = local(tensor), split_size_or_sections
    total = tensor.size(dim)
    if isinstance(wanted, Sequence):
        sizes = list(wanted)
    elif wanted > 0 or total == 0:
        sizes = [min(wanted, total - start) for start in range(0, total, max(wanted, 1))] or [0]
    else:
        sizes = [wanted]
    if sum(sizes) != total or min(sizes) < 0:
        raise RuntimeError(f"parts of the sizes {sizes} do not make up a dimension of {total}")
    starts = itertools.accumulate(sizes, initial=0)
    return tuple(tensor.narrow(dim, start, size) for start, size in zip(starts, sizes, strict=False))


def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """`split` into at most `chunks` parts."""
    if chunks < 1:
        raise ValueError(f"chunks is {chunks}, but must be at least 1")
    total = local(input).size(dim)
    return split(input, -(-total // chunks) if total else [0] * chunks, dim)


def t(input: Tensor) -> Tensor:
    """A view of a matrix transposed."""
    input = local(input)
    if input.ndim > 2:
        raise RuntimeError(f"t is for a matrix, but the shape is {list(input.shape)}; use transpose")
    return input.T


def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    """`transpose`."""
    return local(input).transpose(axis0, axis1)


def movedim(input: Tensor, source: int, destination: int) -> Tensor:
    """A view with one dimension at another place."""
    input = local(input)
    order = list(range(input.ndim))
    order.insert(axis_of(input, destination), order.pop(axis_of(input, source)))
    return input.permute(order)


def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """`reshape`, with one dimension made several."""
    input = local(input)
    axis = axis_of(input, dim)
    return input.reshape(*input.shape[:axis], *sizes, *input.shape[axis + 1 :])


def broadcast_to(input: Tensor, size: Sequence[int]) -> Tensor:
    """`expand`."""
    return local(input).expand(size)


def flip(input: Tensor, dims: int | Sequence[int], *more: int) -> Tensor:
    """A copy with the order reversed along these dimensions."""
    input = local(input)
    axes = [axis_of(input, dim) for dim in (dims if isinstance(dims, Sequence) else [dims, *more])]
    for axis in axes if input.ndim else []:
        input = index_select(input, axis, arange(input.shape[axis] - 1, -1, -1, device=input.device))
    return input if axes and input.ndim else input.clone()


def roll(input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None) -> Tensor:
    """A copy with the elements moved along `dims`, or as one vector. Those that leave one end enter at the other."""
    input = local(input)
    if dims is None:
        return roll(input.flatten(), shifts, 0).reshape(input.shape)
    pairs = zip(*([each] if isinstance(each, int) else each for each in (shifts, dims)), strict=True)
    for shift, dim in pairs:
        size = input.size(dim)
        moved = shift % max(size, 1)
        input = cat(split(input, [size - moved, moved], dim)[::-1], dim)
    return input


def tile(input: Tensor, *dims: int | Sequence[int]) -> Tensor:
    """A copy repeated so many times along each dimension, counted from the last."""
    input, counts = local(input), sizes_of(dims)
    rank = max(input.ndim, len(counts))
    counts = [1] * (rank - len(counts)) + counts
    shape = [1] * (rank - input.ndim) + list(input.shape)
    pairs = list(zip(counts, shape, strict=True))
    spaced = input.reshape([each for size in shape for each in (1, size)])
    repeated = spaced.expand([each for pair in pairs for each in pair]).clone()
    return repeated.reshape([count * size for count, size in pairs])


def repeat_interleave(input: Tensor, repeats: int | Tensor, dim: int | None = None) -> Tensor:
    """A copy with each slice along `dim`, or each element, repeated."""
    import numpy as np

    input = local(input)
    if dim is None:
        input, dim = input.flatten(), 0
    positions = np.repeat(np.arange(input.size(dim)), local(repeats).cpu().numpy())
    return index_select(input, dim, tensor(positions, device=input.device))


def _distances_above_diagonal(input: Tensor) -> Tensor:
    if input.ndim < 2:
        raise RuntimeError(f"the shape is {list(input.shape)}, but at least two dimensions are wanted")
    rows, columns = (arange(size, device=input.device) for size in input.shape[-2:])
    return columns - rows.unsqueeze(1)


def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """A copy with zeros above that diagonal of each matrix."""
    return masked_fill(input, _distances_above_diagonal(local(input)) > diagonal, 0)


def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """A copy with zeros below that diagonal of each matrix."""
    return masked_fill(input, _distances_above_diagonal(local(input)) < diagonal, 0)


def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A copy of a diagonal of the matrices in two dimensions, as the last dimension."""
    input = local(input)
    pair = [axis_of(input, dim1), axis_of(input, dim2)]
    matrices = input.permute([axis for axis in range(input.ndim) if axis not in pair] + pair)
    corner = matrices[..., max(-offset, 0) :, max(offset, 0) :]
    size = min(corner.shape[-2:])
    return corner[..., :size, :size].flatten(-2)[..., :: size + 1].clone()


def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """The matrix with a vector on that diagonal, or a copy of that diagonal of a matrix."""
    input = local(input)
    if input.ndim == 2:
        return _diagonal(input, diagonal)
    if input.ndim != 1:
        raise RuntimeError(f"the shape is {list(input.shape)}, but a vector or a matrix is wanted")
    padding = zeros(abs(diagonal), dtype=input.dtype, device=input.device)
    row = cat([padding, input] if diagonal > 0 else [input, padding])
    return triu(tril(row.expand(len(row), len(row)), diagonal), diagonal)


# The argument of `diag` hides the function's name.
_diagonal = diagonal


def trace(input: Tensor) -> Tensor:
    """The sum of a matrix's diagonal."""
    if input.ndim != 2:
        raise RuntimeError(f"the shape is {list(input.shape)}, but a matrix is wanted")
    return diagonal(input).sum()
