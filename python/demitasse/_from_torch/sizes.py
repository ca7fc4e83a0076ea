"""Finds which sizes of an exported model are free, by running it beside its module at others.

Neither exporter can be taken at its word. The tracer declares free whatever it is told to. `torch.export` assumes that
no size is one, and leaves out of the file the conditions under which it took the module's branches.
"""

import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from enum import IntEnum
from typing import Any

import torch

from demitasse._model import Model

from .call import Call, Tensors

# An input's name, and one of its axes.
Axis = tuple[str, int]

# The share of the largest value by which a result may differ, and the share of integers that may, as after an argmax.
_TOLERANCE = 1e-3
_NARROW_TOLERANCE = 3e-2
_INTEGER_TOLERANCE = 0.02

# PyTorch has conditions of its own on very large sizes, such as what 32 bits can index. Those are not tried.
_LARGEST_SIZE = 4096

# A size that must be tried with inputs of more elements than this, and more than four times the example's, is fixed.
_MAX_ELEMENTS = 1 << 22


def resized(inputs: Tensors, sizes: Mapping[Axis, int]) -> Tensors:
    """The inputs cut short or repeated, so that their values stay ones that the module takes."""
    result = dict(inputs)
    for (name, axis), size in sizes.items():
        values = result[name]
        result[name] = values.index_select(axis, torch.arange(size, device=values.device) % values.shape[axis])
    return result


def _varied(values: torch.Tensor) -> torch.Tensor:
    """Floats that all differ, since an example of zeros or repeated rows would hide a wrong result."""
    if not values.is_floating_point():
        return values
    noise = torch.rand(values.shape, generator=torch.Generator().manual_seed(0)).to(values)
    return values * (1 - noise / 8) if values.any() else noise


def _is_close(found: torch.Tensor, wanted: torch.Tensor) -> bool:
    if wanted.numel() == 0:
        return True
    if not wanted.is_floating_point():
        return bool((found != wanted).double().mean() <= _INTEGER_TOLERANCE)
    share = _TOLERANCE if wanted.element_size() > 2 else _NARROW_TOLERANCE
    largest = wanted.nan_to_num(0, 0, 0).abs().max().item()
    return bool(torch.allclose(found.double(), wanted.double(), rtol=0, atol=share * largest, equal_nan=True))


def agree(found: Tensors, wanted: Tensors, *, compares_values: bool = True) -> bool:
    if [values.shape for values in found.values()] != [values.shape for values in wanted.values()]:
        return False
    pairs = zip(found.values(), wanted.values(), strict=True)
    return not compares_values or all(_is_close(ours.cpu(), theirs.cpu()) for ours, theirs in pairs)


def run(model: Model, inputs: Tensors) -> Tensors:
    # The tracer drops an input that nothing reads.
    results = model.run({port.name: inputs[port.name].cpu() for port in model.inputs})
    return {name: torch.from_dlpack(values) for name, values in results.items()}


def _other_sides(condition: Any, example: Mapping[str, int]) -> dict[str, int]:
    """For each symbol, the nearest size at which a condition fails that held for the example, if there is one."""
    bounds = {abs(int(atom)) + step for atom in condition.atoms() if atom.is_Integer for step in (-1, 0, 1)}
    candidates = [size for size in {*range(33), *bounds} if 1 <= size <= _LARGEST_SIZE]
    found = {}
    for symbol in condition.free_symbols:
        alone = condition.subs({other: example[other.name] for other in condition.free_symbols - {symbol}})
        sizes = sorted(candidates, key=lambda size: abs(size - example[symbol.name]))
        if failing := next((size for size in sizes if not alone.subs(symbol, size)), None):
            found[symbol.name] = failing
    return found


def _grouped(keys: Mapping[Axis, Hashable]) -> list[list[Axis]]:
    groups = defaultdict(list)
    for axis, key in keys.items():
        groups[key].append(axis)
    return list(groups.values())


class _Verdict(IntEnum):
    """What came of trying some sizes. Of several trials, the highest counts."""

    MODULE_FAILS = 0
    AGREES = 1
    MODEL_FAILS = 2
    DIFFERS = 3


class Trials:
    """Runs a model and its module at other sizes than the example's."""

    def __init__(self, call: Call, example: Tensors, *, is_random: bool) -> None:
        self._call = call
        self._example = example
        self._is_random = is_random
        # Sizes to try beside the usual ones.
        self._suspects: dict[Axis, set[int]] = defaultdict(set)
        # The axes that the module compared with one number.
        self._compared: set[Axis] = set()

    def note_conditions(self, conditions: Iterable[Any], symbols: Mapping[Axis, str], sample: Tensors) -> None:
        """Has later trials cover the other side of each condition on sizes that held when `sample` was exported."""
        sizes = {symbol: sample[name].shape[axis] for (name, axis), symbol in symbols.items()}
        for condition in conditions:
            if not all(symbol.name in sizes for symbol in condition.free_symbols):
                continue
            others = _other_sides(condition, sizes)
            for axis in (axis for axis, symbol in symbols.items() if symbol in others):
                self._suspects[axis].add(others[symbols[axis]])
                if condition.is_Equality and len(condition.free_symbols) == 1:
                    self._compared.add(axis)

    def _size(self, axis: Axis) -> int:
        return int(self._example[axis[0]].shape[axis[1]])

    def _is_too_large(self, sizes: Mapping[Axis, int]) -> bool:
        for name, values in self._example.items():
            shape = torch.Size(sizes.get((name, axis), size) for axis, size in enumerate(values.shape))
            if shape.numel() > max(_MAX_ELEMENTS, 4 * values.numel()):
                return True
        return False

    def _verdict(self, model: Model, sizes: Mapping[Axis, int]) -> _Verdict:
        try:
            inputs = {name: _varied(values) for name, values in resized(self._example, sizes).items()}
            with warnings.catch_warnings(action="ignore"):
                wanted = self._call.results_for(inputs)
        except Exception:
            return _Verdict.MODULE_FAILS
        try:
            found = run(model, inputs)
        except RuntimeError:
            return _Verdict.MODEL_FAILS
        return _Verdict.AGREES if agree(found, wanted, compares_values=not self._is_random) else _Verdict.DIFFERS

    def holds_for_other_values(self, model: Model) -> bool:
        return self._verdict(model, {}) != _Verdict.DIFFERS

    def _verdict_on_group(self, model: Model, axes: list[Axis]) -> _Verdict:
        """The verdict over several sizes, which all the axes take together."""
        size = self._size(axes[0])
        verdict = _Verdict.MODULE_FAILS
        for other in sorted({1, size + 1, 2 * size}.union(*(self._suspects[axis] for axis in axes)) - {size}):
            sizes = dict.fromkeys(axes, other)
            verdict = max(verdict, _Verdict.DIFFERS if self._is_too_large(sizes) else self._verdict(model, sizes))
            if verdict == _Verdict.DIFFERS:
                break
        return verdict

    def judge(self, model: Model, symbols: Mapping[Axis, str]) -> tuple[set[Axis], set[Axis]]:
        """The axes at whose other sizes the model is wrong, and those at which the module takes no other size."""
        verdicts: dict[Axis, _Verdict] = {}

        def unsettled() -> set[Axis]:
            return {axis for axis in verdicts if verdicts[axis] in (_Verdict.MODULE_FAILS, _Verdict.MODEL_FAILS)}

        by_symbol = _grouped(symbols)
        for axes in by_symbol:
            verdicts |= dict.fromkeys(axes, self._verdict_on_group(model, axes))
        # An axis that cannot change alone may change with its like in other inputs, as a mask does with its tokens.
        for axes in _grouped({axis: (axis[1], self._size(axis)) for axis in symbols}):
            if axes not in by_symbol and (pending := unsettled().intersection(axes)):
                verdict = self._verdict_on_group(model, axes)
                verdicts |= {axis: verdict or verdicts[axis] for axis in pending}
        # Doubling keeps any sum among sizes, such as that of the past tokens and the new ones.
        if len(pending := unsettled() - self._compared) > 1:
            verdict = self._verdict(model, {axis: 2 * self._size(axis) for axis in pending})
            verdicts |= {axis: verdict for axis in pending if verdicts[axis] == _Verdict.MODULE_FAILS}
        wrong = {axis for axis in verdicts if verdicts[axis] > _Verdict.AGREES}
        untried = {axis for axis in verdicts if verdicts[axis] == _Verdict.MODULE_FAILS}
        # The sizes of several inputs may be tied in a way that no trial kept.
        return wrong, untried if len(self._example) == 1 else untried & self._compared
