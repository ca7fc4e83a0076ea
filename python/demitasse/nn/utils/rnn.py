"""Batches of sequences of different lengths, padded or packed. Gradients flow through all of these."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import demitasse
from demitasse._native import Tensor

__all__ = ["PackedSequence", "pack_padded_sequence", "pack_sequence", "pad_packed_sequence", "pad_sequence"]


class PackedSequence(NamedTuple):
    """The first step of every sequence, then the second step of those that have one, and so on, longest first."""

    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None = None
    unsorted_indices: Tensor | None = None


def _prefixes(lengths: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    """Every pair of an index into `lengths` and a number below that length, in order."""
    return np.nonzero(np.arange(lengths.max(initial=0)) < lengths[:, None])


def _padded(rows: Tensor, steps: Any, members: Any, size: tuple[int, int], batch_first: bool, value: float) -> Tensor:
    padded = demitasse.full(
        (*(size[::-1] if batch_first else size), *rows.shape[1:]), value, dtype=rows.dtype, device=rows.device
    )
    padded[(members, steps) if batch_first else (steps, members)] = rows
    return padded


def pack_padded_sequence(
    input: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Packs `[steps, batch, ...]`, or `[batch, steps, ...]`. With `enforce_sorted`, the longest must come first."""
    if input.ndim < 2:
        raise ValueError(f"the input has the shape {input.shape}, but needs dimensions for the steps and the batch")
    by_step = input.transpose(0, 1) if batch_first else input
    (most, count), sizes = by_step.shape[:2], np.asarray(lengths.cpu() if isinstance(lengths, Tensor) else lengths)
    if sizes.shape != (count,) or count == 0 or sizes.dtype.kind not in "iu" or sizes.min() < 1 or sizes.max() > most:
        raise ValueError(f"the lengths are {sizes}, but {count} integers from 1 to {most} are wanted")
    order = np.argsort(-sizes.astype(np.int64), kind="stable")
    if enforce_sorted and (order != np.arange(count)).any():
        raise ValueError(f"the lengths {sizes} are not in decreasing order; pass enforce_sorted=False")
    batch_sizes = np.bincount(_prefixes(sizes)[1])
    steps, ranks = _prefixes(batch_sizes)
    indices = (
        () if enforce_sorted else [demitasse.tensor(each, device=input.device) for each in (order, np.argsort(order))]
    )
    return PackedSequence(by_step[steps, order[ranks]], demitasse.tensor(batch_sizes), *indices)


def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """The reverse of `pack_padded_sequence`: the padded batch in its first order, and the lengths."""
    batch_sizes = np.asarray(sequence.batch_sizes.cpu())
    if batch_sizes.sum() != len(sequence.data):
        raise ValueError(f"the batch sizes add up to {batch_sizes.sum()}, but there are {len(sequence.data)} rows")
    if total_length is not None and total_length < len(batch_sizes):
        raise ValueError(f"total_length is {total_length}, but the longest sequence has {len(batch_sizes)} steps")
    steps, members = _prefixes(batch_sizes)
    if sequence.sorted_indices is not None:
        members = np.asarray(sequence.sorted_indices.cpu())[members]
    lengths = np.bincount(members)
    size = total_length or len(batch_sizes), len(lengths)
    return _padded(sequence.data, steps, members, size, batch_first, padding_value), demitasse.tensor(lengths)


def pad_sequence(sequences: Sequence[Tensor], batch_first: bool = False, padding_value: float = 0.0) -> Tensor:
    """Stacks sequences of the shape `[length, ...]`, each padded to the longest."""
    rows, lengths = demitasse.cat(list(sequences)), np.array([len(sequence) for sequence in sequences])
    members, steps = _prefixes(lengths)
    return _padded(rows, steps, members, (int(lengths.max()), len(lengths)), batch_first, padding_value)


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Packs sequences of the shape `[length, ...]`."""
    lengths = [len(sequence) for sequence in sequences]
    return pack_padded_sequence(pad_sequence(sequences), lengths, enforce_sorted=enforce_sorted)
