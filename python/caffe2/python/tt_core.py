"""Cores for the `TT` operator, whose weights are a tensor train (Oseledets, 2011)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np


def _core_shapes(inp_sizes: Sequence[int], out_sizes: Sequence[int], tt_ranks: Sequence[int]) -> list[tuple[int, ...]]:
    fits = len(inp_sizes) == len(out_sizes) == len(tt_ranks) - 1
    assert fits, f"the sizes {inp_sizes} and {out_sizes} must be equally many, and the ranks {tt_ranks} one more"
    return list(zip(tt_ranks[:-1], inp_sizes, out_sizes, tt_ranks[1:], strict=True))


def _split(tensor: Any, sizes: Sequence[int], ranks: Sequence[int]) -> list[Any]:
    """Takes one core after another off the front, by a truncated singular value decomposition."""
    cores = []
    for size, before, after in zip(sizes[:-1], ranks[:-2], ranks[1:-1], strict=True):
        left, values, right = np.linalg.svd(np.reshape(tensor, (before * size, -1)), full_matrices=False)
        cores.append(left[:, :after])
        tensor = values[:after, None] * right[:after]
    return [*cores, tensor]


def _joined(cores: Sequence[Any]) -> Any:
    return np.concatenate([np.ravel(core) for core in cores]).astype(np.float32)


def tt_svd(W: Any, sizes: Sequence[int], tt_ranks: Sequence[int]) -> Any:
    """The cores of a tensor with these sizes, one after another."""
    return _joined(_split(W, sizes, tt_ranks))


def matrix_to_tt(W: Any, inp_sizes: Sequence[int], out_sizes: Sequence[int], tt_ranks: Sequence[int]) -> Any:
    """The cores with which `TT` comes closest to an `FC` whose weights are `W`."""
    shapes, count = _core_shapes(inp_sizes, out_sizes, tt_ranks), len(inp_sizes)
    assert W.size == math.prod([*inp_sizes, *out_sizes]), f"weights {W.shape} do not fit {inp_sizes} and {out_sizes}"
    paired = W.T.reshape(*inp_sizes, *out_sizes).transpose(np.arange(2 * count).reshape(2, count).T.ravel())
    cores = _split(paired, np.multiply(inp_sizes, out_sizes).tolist(), tt_ranks)
    return _joined([core.reshape(shape).transpose(1, 3, 0, 2) for core, shape in zip(cores, shapes, strict=True)][::-1])


def init_tt_cores(inp_sizes: Sequence[int], out_sizes: Sequence[int], tt_ranks: Sequence[int], seed: int = 1234) -> Any:
    """Random cores, all but the last of which are orthogonal before they are scaled."""
    random, carried = np.random.RandomState(seed), np.eye(1)
    cores: list[Any] = []
    for before, *middle, after in _core_shapes(inp_sizes, out_sizes, tt_ranks):
        core = (carried @ random.normal(size=(before, math.prod(middle) * after))).reshape(-1, after)
        if len(cores) + 1 < len(inp_sizes):
            core, carried = np.linalg.qr(core)
        cores.append(core)
    return _joined(cores) * np.float32(0.1 / math.prod([*inp_sizes, *tt_ranks]) ** (1 / len(inp_sizes)))
