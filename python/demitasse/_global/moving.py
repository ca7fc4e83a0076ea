"""From one distribution to another: the only place where a global tensor's values travel."""

import math
from typing import TYPE_CHECKING, TypeAlias

from demitasse import _ranks
from demitasse._creation import cat, empty, ones, zeros
from demitasse._global.layout import Distribution, broadcast, partial_sum, split
from demitasse._native import Tensor, dtype, float32, float64, int32, int64

if TYPE_CHECKING:
    from demitasse._group import Group

_Box: TypeAlias = tuple[range, ...]


def world() -> "Group":
    from demitasse import _group

    return _group.world()


def stand_in(distribution: Distribution, dtype: dtype) -> Tensor:
    """What a rank outside the placement computes with."""
    return ones(distribution.local_shape(), dtype=dtype, device=distribution.placement._device())


def _parcel(source: Distribution, target: Distribution, sender: int, receiver: int) -> _Box | None:
    """The indices that one rank gives another, or itself. A receiver adds up what it gets."""
    senders, receivers = source.placement.ranks, target.placement.ranks
    if sender not in senders or receiver not in receivers:
        return None
    if source.layout == broadcast:
        if sender != (receiver if receiver in senders else senders[receivers.index(receiver) % len(senders)]):
            return None
        if target.layout == partial_sum and receiver != receivers[0]:
            return None
    elif target.layout == partial_sum and receiver != (sender if sender in receivers else receivers[0]):
        return None
    pairs = zip(source.box(sender), target.box(receiver), strict=True)
    box = tuple(range(max(held.start, wanted.start), min(held.stop, wanted.stop)) for held, wanted in pairs)
    return box if all(box) else None


def _needs_others(source: Distribution, target: Distribution) -> bool:
    senders, receivers = set(source.placement.ranks), set(target.placement.ranks)
    if source.layout == broadcast:
        return not receivers <= senders
    if target.layout == partial_sum or len(receivers) == 1:
        return not senders <= receivers
    return (source.placement.ranks, source.layout, source.cuts) != (target.placement.ranks, target.layout, target.cuts)


def _part(piece: Tensor, held: _Box, box: _Box) -> Tensor:
    for axis, (whole, wanted) in enumerate(zip(held, box, strict=True)):
        piece = piece.narrow(axis, wanted.start - whole.start, len(wanted))
    return piece


def _volume(box: _Box | None) -> int:
    return 0 if box is None else math.prod(map(len, box))


def _exchange(work: str, piece: Tensor, source: Distribution, target: Distribution) -> list[tuple[_Box, Tensor]]:
    """What the other ranks give this one."""
    group = world()
    me, ranks = group.rank, range(group.size)
    sent = [None if rank == me else _parcel(source, target, me, rank) for rank in ranks]
    awaited = [None if rank == me else _parcel(source, target, rank, me) for rank in ranks]
    parts = [_part(piece, source.box(me), box).reshape(-1) for box in sent if box is not None]
    counts = [list(map(_volume, boxes)) for boxes in (awaited, sent)]
    incoming = empty(sum(counts[0]), dtype=piece.dtype, device=piece.device)
    group.exchange(work, incoming, cat(parts) if parts else incoming[:0], *counts)
    received, start = [], 0
    for box in awaited:
        if box is not None:
            received.append((box, incoming.narrow(0, start, _volume(box)).reshape(tuple(map(len, box)))))
            start += _volume(box)
    return received


def move(piece: Tensor, source: Distribution, target: Distribution) -> Tensor:
    """This rank's piece of `target`, from its piece of `source`. Nothing is recorded."""
    piece, me = piece.detach().to(target.placement._device()), _ranks.get_rank()
    if source == target:
        return piece
    work, travels = f"moving {piece.dtype} {source} to {target}", _needs_others(source, target)
    if travels and (source.layout, target.layout) == (partial_sum, broadcast):
        if len(source.placement.ranks) == _ranks.get_world_size() and piece.dtype in (float32, float64, int32, int64):
            total = piece.clone()
            world().allreduce(work, total)
            return total if target.is_here else stand_in(target, piece.dtype)
        # Each rank sums one slice and hands it round, so that none receives every term in full.
        flat = [Distribution((math.prod(source.shape),), side.placement, side.layout) for side in (source, target)]
        slices = flat[0].with_layout(split(0))
        return move(move(piece.reshape(-1), flat[0], slices), slices, flat[1]).reshape(target.local_shape())
    received = _exchange(work, piece, source, target) if travels else []
    if not target.is_here:
        return stand_in(target, piece.dtype)
    if (own := _parcel(source, target, me, me)) is not None:
        received.append((own, _part(piece, source.box(me), own)))
    if len(received) == 1 and received[0][0] == target.box(me):
        # A view would let a change to one tensor reach some of the copies of another.
        return received[0][1] if own is None else received[0][1].clone()
    result = zeros(target.local_shape(), dtype=piece.dtype, device=piece.device)
    for box, values in received:
        part = _part(result, target.box(me), box)
        part.copy_(part + values if source.layout == partial_sum else values)
    return result


def move_recorded(piece: Tensor, source: Distribution, target: Distribution) -> Tensor:
    """`move`, through which gradients flow."""
    if source == target:
        return piece
    back = target.of_gradient(), source.of_gradient()
    return piece._derive(move(piece, source, target), lambda gradient: move(gradient, *back))
