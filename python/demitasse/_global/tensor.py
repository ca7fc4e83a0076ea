"""The global tensor: one piece on each rank, computed by the local operators and recorded on the local tape."""

import itertools
import json
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias

from demitasse import _functions, _native, _ranks
from demitasse._creation import empty, ones
from demitasse._global import choice, layout, views
from demitasse._global.layout import Distribution, Layout, Shape, broadcast, partial_sum, split
from demitasse._global.moving import move, move_recorded, stand_in, world
from demitasse._native import Tensor

if TYPE_CHECKING:
    from numpy.typing import NDArray

_Operand: TypeAlias = "GlobalTensor | float"
_Dims: TypeAlias = int | Sequence[int] | None
_Sbp: TypeAlias = Layout | Sequence[Layout]
_Method: TypeAlias = Callable[["GlobalTensor", _Operand], "GlobalTensor"]

# The layouts in which an operator turns partial sums into a partial sum.
_LINEAR: dict[Callable[..., Any], list[tuple[Layout, ...]]] = {
    operator.neg: [(partial_sum,)],
    operator.add: [(partial_sum, partial_sum)],
    operator.sub: [(partial_sum, partial_sum)],
    operator.mul: [(partial_sum, broadcast), (broadcast, partial_sum)],
    operator.matmul: [(partial_sum, broadcast), (broadcast, partial_sum)],
    operator.truediv: [(partial_sum, broadcast)],
}


def _checked(placement: object, sbp: object, dtype: _native.dtype) -> tuple[layout.placement, Layout]:
    if not isinstance(placement, layout.placement):
        raise TypeError(f"the placement is {placement!r}, but a demitasse.placement is wanted")
    only = sbp[0] if isinstance(sbp, list | tuple) and len(sbp) == 1 else sbp
    if not isinstance(only, Layout):
        raise TypeError(f"sbp is {sbp!r}, but one of sbp.broadcast, sbp.split(axis) and sbp.partial_sum is wanted")
    if dtype == _native.string or (dtype == _native.bool_ and only == partial_sum):
        raise TypeError(f"a tensor of {dtype} cannot lie as {only}")
    return placement, only


def from_local(local: Tensor, placement: layout.placement, sbp: _Sbp) -> "GlobalTensor":
    """`Tensor.to_global`. A broadcast takes the values of the placement's first rank."""
    placement, sbp = _checked(placement, sbp, local.dtype)
    ranks, axis = placement.ranks, sbp.axis
    name = next(name for name, value in vars(_native).items() if value is local.dtype)
    facts = [json.dumps([local.shape, name, local.requires_grad])]
    if _ranks.get_world_size() > 1:
        facts = world().gather_texts(f"to_global as {sbp} on {placement}", facts[0])
    parts = [json.loads(facts[rank]) for rank in ranks]

    def shared(shape: list[int], *others: object) -> object:
        return [size if at != axis else None for at, size in enumerate(shape)], others

    def described(shape: list[int], name: str, requires_grad: bool) -> str:
        return f"{name} {shape}{' that requires grad' * requires_grad}"

    for rank, part in zip(ranks, parts, strict=True):
        if shared(*part) != shared(*parts[0]):
            raise RuntimeError(
                f"the ranks disagree: for {sbp}, rank {ranks[0]} gives {described(*parts[0])}, "
                f"but rank {rank} gives {described(*part)}"
            )
    shape, name, requires_grad = parts[0]
    source = target = Distribution(tuple(shape), placement, sbp)
    if axis is not None:
        cuts = (0, *itertools.accumulate(part[0][axis] for part in parts))
        source = target = replace(target, shape=(*shape[:axis], cuts[-1], *shape[axis + 1 :]))
        if cuts[1:] != tuple(target.box(rank)[axis].stop for rank in ranks):
            source = replace(target, cuts=cuts)
    if not target.is_here:
        local = stand_in(target, getattr(_native, name)).requires_grad_(requires_grad)
    if sbp != broadcast:
        return GlobalTensor(move_recorded(local.to(placement._device()), source, target), target)
    first = replace(target, placement=layout.placement(placement.type, ranks[:1]))
    piece = local._derive(move(local, first, target), lambda gradient: move(gradient, target.of_gradient(), target))
    return GlobalTensor(piece, target)


def apply(function: Callable[..., Tensor], *operands: _Operand) -> "GlobalTensor":
    """A matrix product or an elementwise function, in the layout that is cheapest to reach."""
    tensors = [operand for operand in operands if isinstance(operand, GlobalTensor)]
    placement = tensors[0].placement
    for operand in operands:
        if not isinstance(operand, GlobalTensor | int | float):
            raise TypeError(f"a global tensor meets a {type(operand).__name__}, but needs a number or another like it")
        if isinstance(operand, GlobalTensor) and operand.placement != placement:
            raise RuntimeError(f"the operands lie on {placement} and {operand.placement}; move one with to_global")
    number = Distribution((), placement, broadcast)
    sources = [operand._distribution if isinstance(operand, GlobalTensor) else number for operand in operands]
    shapes = [source.shape for source in sources]
    axes = choice.product_axes(*shapes) if function is operator.matmul else choice.elementwise_axes(*shapes)
    shape, candidates = choice.signatures(shapes, *axes)
    if any(source.layout == partial_sum for source in sources) and all(x.dtype.is_floating_point for x in tensors):
        candidates += [choice.Signature(layouts, partial_sum) for layouts in _LINEAR.get(function, [])]
    chosen = choice.cheapest(sources, candidates)

    def piece(operand: _Operand, wanted: Layout) -> Tensor | float:
        if isinstance(operand, GlobalTensor):
            return operand.to_global(sbp=wanted)._piece
        return operand if wanted == broadcast or _ranks.get_rank() == placement.ranks[0] else 0

    return GlobalTensor(function(*map(piece, operands, chosen.operands)), Distribution(shape, placement, chosen.result))


def _binary(function: Callable[..., Any]) -> _Method:
    return lambda self, other: apply(function, self, other)


def _arithmetic(function: Callable[..., Any]) -> tuple[_Method, _Method, _Method]:
    """The plain, the reflected and the in-place method."""
    return (
        _binary(function),
        lambda self, other: apply(function, other, self),
        lambda self, other: self.copy_(apply(function, self, other)),
    )


class GlobalTensor:
    """A tensor that lies on several ranks. Every rank makes the same calls on it, those outside its placement too."""

    is_global, is_local = True, False
    __array_ufunc__ = None

    def __init__(self, piece: Tensor, distribution: Distribution) -> None:
        self._piece, self._distribution = piece, distribution
        self._leaf: Tensor | None = None

    @property
    def shape(self) -> Shape:
        """That of the whole tensor."""
        return self._distribution.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> _native.dtype:
        return self._piece.dtype

    @property
    def placement(self) -> layout.placement:
        return self._distribution.placement

    @property
    def sbp(self) -> tuple[Layout]:
        return (self._distribution.layout,)

    def size(self, dim: int | None = None) -> Shape | int:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"<global tensor of {self.dtype} {self._distribution}>"

    # Moving

    def to_global(self, placement: layout.placement | None = None, sbp: _Sbp | None = None) -> "GlobalTensor":
        """The same values on other ranks or in another layout."""
        target = Distribution(self.shape, *_checked(placement or self.placement, sbp or self.sbp, self.dtype))
        if target == self._distribution:
            return self
        return GlobalTensor(move_recorded(self._piece, self._distribution, target), target)

    def to_local(self) -> Tensor:
        """This rank's piece, on the same memory. It is empty outside the placement."""
        own, piece = self._distribution, self._piece
        if not own.is_here:
            return piece._derive(empty(0, dtype=self.dtype, device=piece.device), lambda _: stand_in(own, piece.dtype))
        if own.layout != broadcast:
            return piece
        return piece._derive(piece, lambda gradient: move(gradient, own, own.of_gradient()))

    def numpy(self) -> "NDArray[Any]":
        """The whole tensor, on every rank."""
        everywhere = Distribution(self.shape, layout.all_device_placement("cpu"), broadcast)
        return move(self._piece, self._distribution, everywhere).numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError("a global tensor becomes an array only by numpy(), which every rank must call")

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def item(self) -> Any:
        return self.numpy().item()

    def __float__(self) -> float:
        return float(self.item())

    def __bool__(self) -> bool:
        return bool(self.item())

    # Gradients

    @property
    def requires_grad(self) -> bool:
        return self._piece.requires_grad

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Makes it a leaf, whose `grad` has its layout and is summed over the ranks once in each backward pass."""
        if requires_grad == self.requires_grad:
            return self
        if not requires_grad:
            if self._leaf is None:
                raise RuntimeError("the tensor was computed from one that requires grad\nhelp: use detach()")
            self._piece, self._leaf = self._piece.detach(), None
            return self
        own, leaf = self._distribution, self._piece.detach().requires_grad_()
        was_recording = _native.set_recording(True)
        self._piece, self._leaf = leaf._derive(leaf, lambda gradient: move(gradient, own.of_gradient(), own)), leaf
        _native.set_recording(was_recording)
        return self

    @property
    def grad(self) -> "GlobalTensor | None":
        piece = None if self._leaf is None else self._leaf.grad
        return None if piece is None else GlobalTensor(piece, self._distribution)

    @grad.setter
    def grad(self, grad: "GlobalTensor | None") -> None:
        if self._leaf is not None:
            self._leaf.grad = None if grad is None else self._fitted(grad, self._distribution)
        elif grad is not None:
            raise RuntimeError("only a leaf that requires grad has a gradient")

    def detach(self) -> "GlobalTensor":
        return GlobalTensor(self._piece.detach(), self._distribution)

    def backward(self, gradient: "GlobalTensor | None" = None, retain_graph: bool = False) -> None:
        own = self._distribution
        if gradient is None:
            if self.numel() != 1:
                raise RuntimeError(f"the shape is {list(self.shape)}, but only one element has an implied gradient")
            one = ones(self.shape, dtype=self.dtype, device=self._piece.device)
            gradient = GlobalTensor(one, own.with_layout(broadcast))
        self._piece.backward(self._fitted(gradient, own.of_gradient()), retain_graph)

    def _fitted(self, other: "GlobalTensor", target: Distribution) -> Tensor:
        if not isinstance(other, GlobalTensor) or other.shape != self.shape:
            raise RuntimeError(f"got {other!r}, but a global tensor of the shape {list(self.shape)} is wanted")
        return move(other._piece, other._distribution, target)

    def copy_(self, source: "GlobalTensor") -> Self:
        """Takes on the values of another, and keeps its own layout."""
        values, is_recording = self._fitted(source, self._distribution), _native.set_recording(False)
        _native.set_recording(is_recording)
        if is_recording and (self.requires_grad or source.requires_grad):
            raise RuntimeError("a change in place to a global tensor has no gradient\nhelp: make it under no_grad()")
        self._piece.detach().copy_(values)
        return self

    def zero_(self) -> Self:
        return self.copy_(GlobalTensor(self._piece.detach().clone().zero_(), self._distribution))

    # Operators

    __add__, __radd__, __iadd__ = _arithmetic(operator.add)
    __sub__, __rsub__, __isub__ = _arithmetic(operator.sub)
    __mul__, __rmul__, __imul__ = _arithmetic(operator.mul)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic(operator.truediv)
    __pow__, __rpow__, __ipow__ = _arithmetic(operator.pow)
    __and__, __rand__, __iand__ = _arithmetic(operator.and_)
    __or__, __ror__, __ior__ = _arithmetic(operator.or_)
    __xor__, __rxor__, __ixor__ = _arithmetic(operator.xor)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__, __imod__ = _arithmetic(operator.mod)
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic(operator.matmul)
    __lt__, __le__, __gt__, __ge__ = map(_binary, [operator.lt, operator.le, operator.gt, operator.ge])
    __eq__, __ne__ = map(_binary, [operator.eq, operator.ne])  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> "GlobalTensor":
        return apply(operator.neg, self)

    def __invert__(self) -> "GlobalTensor":
        return apply(operator.invert, self)

    def abs(self) -> "GlobalTensor":
        return apply(operator.abs, self)

    __abs__ = abs

    def to(self, dtype: _native.dtype) -> "GlobalTensor":
        return apply(lambda piece: piece.to(dtype=dtype), self)

    def __getattr__(self, name: str) -> Callable[..., "GlobalTensor"]:
        """The element-wise methods of a local tensor, such as `exp` and `clamp`."""
        if name not in _functions.ELEMENTWISE:
            raise AttributeError(f"a global tensor has no attribute {name!r}; use to_local() for other operations")

        def method(*arguments: _Operand, **options: Any) -> "GlobalTensor":
            if any(isinstance(option, GlobalTensor | Tensor) for option in options.values()):
                raise TypeError(f"a tensor is given to {name} by name, but a global tensor takes them by position")
            return apply(lambda piece, *others: getattr(piece, name)(*others, **options), self, *arguments)

        return method

    def _axes(self, dim: _Dims) -> list[int]:
        dims = [dim] if isinstance(dim, int) else dim or range(self.ndim)
        if not all(-self.ndim <= axis < self.ndim for axis in dims):
            raise IndexError(f"dim is {dim}, but the tensor has {self.ndim} dimensions")
        return [axis % self.ndim for axis in dims]

    def transpose(self, dim0: int, dim1: int) -> "GlobalTensor":
        order, own = list(range(self.ndim)), self._distribution.layout
        first, second = self._axes([dim0, dim1])
        order[first], order[second] = second, first
        shape = tuple(self.shape[axis] for axis in order)
        result = Distribution(shape, self.placement, own if own.axis is None else split(order[own.axis]))
        return GlobalTensor(self._piece.transpose(first, second), result)

    @property
    def T(self) -> "GlobalTensor":
        if self.ndim > 2:
            raise RuntimeError(f"T is for a matrix, but the shape is {list(self.shape)}; use transpose")
        return self.transpose(0, 1) if self.ndim == 2 else self

    def _rearranged(
        self, shape: Shape, new_axis: int | None, change: Callable[[Tensor, Shape], Tensor]
    ) -> "GlobalTensor":
        """The result of `change`, which gets a piece and the shape that it is to have.

        A split stays, along `new_axis`. Without one, every rank gets the whole tensor first.
        """
        source, own = self, self._distribution.layout
        if own.axis is not None:
            own = broadcast if new_axis is None else split(new_axis)
            source = self.to_global(sbp=broadcast) if new_axis is None else self
        result = Distribution(shape, self.placement, own)
        if not result.is_here:
            return GlobalTensor(source._piece.reshape(result.local_shape()), result)
        return GlobalTensor(change(source._piece, result.local_shape()), result)

    def __getitem__(self, key: Any) -> "GlobalTensor":
        """A copy of the elements that a local tensor would give. A split stays if the key takes its whole axis."""
        items = key if isinstance(key, tuple) else (key,)
        items = tuple(item.numpy() if isinstance(item, GlobalTensor) else item for item in items)
        shape = empty(()).expand(self.shape)[items].shape
        axis = self._distribution.layout.axis
        new_axis = None if axis is None else views.axis_after_indexing(self.shape, items, axis)
        return self._rearranged(shape, new_axis, lambda piece, _: piece[items].clone())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("the tensor has no dimensions")
        return self.shape[0]

    def _reshaped_like(self, method: str, *arguments: Any) -> "GlobalTensor":
        shape = getattr(empty(()).expand(self.shape), method)(*arguments).shape
        axis = self._distribution.layout.axis
        new_axis = None if axis is None else views.axis_after_reshaping(self.shape, shape, axis)
        return self._rearranged(shape, new_axis, lambda piece, local_shape: piece.reshape(local_shape).clone())

    def reshape(self, *shape: Any) -> "GlobalTensor":
        """A copy in another shape. A split stays if its axis is neither divided nor merged with another."""
        return self._reshaped_like("reshape", *shape)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "GlobalTensor":
        return self._reshaped_like("flatten", start_dim, end_dim)

    def squeeze(self, dim: int | None = None) -> "GlobalTensor":
        return self._reshaped_like("squeeze", dim)

    def unsqueeze(self, dim: int) -> "GlobalTensor":
        return self._reshaped_like("unsqueeze", dim)

    def _reduced(self, axes: list[int], keepdim: bool) -> Distribution:
        kept, own = [axis for axis in range(self.ndim) if keepdim or axis not in axes], self._distribution.layout
        if own.axis is not None:
            own = partial_sum if own.axis in axes else split(kept.index(own.axis))
        return Distribution(tuple(1 if axis in axes else self.shape[axis] for axis in kept), self.placement, own)

    def sum(self, dim: _Dims = None, keepdim: bool = False) -> "GlobalTensor":
        axes = self._axes(dim)
        return GlobalTensor(self._piece.sum(axes, keepdim), self._reduced(axes, keepdim))

    def mean(self, dim: _Dims = None, keepdim: bool = False) -> "GlobalTensor":
        return self.sum(dim, keepdim) / math.prod(self.shape[axis] for axis in self._axes(dim))

    def any(self, dim: _Dims = None, keepdim: bool = False) -> "GlobalTensor":
        return (self != 0).sum(dim, keepdim) > 0

    def all(self, dim: _Dims = None, keepdim: bool = False) -> "GlobalTensor":
        return (self == 0).sum(dim, keepdim) == 0

    def _with_whole(self, axes: list[int]) -> "GlobalTensor":
        """This tensor in a layout that leaves these axes in one piece."""
        layouts = [broadcast, *(split(axis) for axis in range(self.ndim) if axis not in axes)]
        candidates = [choice.Signature((each,), each) for each in layouts]
        return self.to_global(sbp=choice.cheapest([self._distribution], candidates).result)

    def _position(self, method: str, dim: int | None, keepdim: bool) -> "GlobalTensor":
        source = self._with_whole(self._axes(dim))
        return GlobalTensor(getattr(source._piece, method)(dim, keepdim), source._reduced(self._axes(dim), keepdim))

    def _extreme(self, method: str, dim: int | None, keepdim: bool) -> Any:
        axes, own = self._axes(dim), self._distribution.layout
        if dim is not None:
            source = self._with_whole(axes)
            pair = getattr(source._piece, method)(dim, keepdim)
            return pair._make(GlobalTensor(piece, source._reduced(axes, keepdim)) for piece in pair)
        if own.axis is not None and self.numel():
            # Only each rank's own extreme travels. The ranks without elements come last, as in any split.
            best = getattr(self._piece, method)() if self._piece.numel() else self._piece
            count = min(len(self.placement.ranks), self.shape[own.axis])
            source = GlobalTensor(best.reshape(best.numel()), Distribution((count,), self.placement, split(0)))
        else:
            source = self
        result = self._reduced(axes, keepdim).with_layout(broadcast)
        return GlobalTensor(getattr(source.to_global(sbp=broadcast)._piece, method)().reshape(result.shape), result)

    def max(self, dim: int | None = None, keepdim: bool = False) -> Any:
        """The largest element, or those along `dim` with their positions."""
        return self._extreme("max", dim, keepdim)

    def min(self, dim: int | None = None, keepdim: bool = False) -> Any:
        """The smallest element, or those along `dim` with their positions."""
        return self._extreme("min", dim, keepdim)

    def argmax(self, dim: int | None = None, keepdim: bool = False) -> "GlobalTensor":
        return self._position("argmax", dim, keepdim)

    def argmin(self, dim: int | None = None, keepdim: bool = False) -> "GlobalTensor":
        return self._position("argmin", dim, keepdim)
