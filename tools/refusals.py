"""Finds the uses of operators that the original Caffe2 runs and that are refused here."""

import tomllib
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from operator_cases import Case, ask_original, describe, pack, placements, run
from single_changes import single_changes

from caffe2.proto import caffe2_pb2
from demitasse import _native

LISTED = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())


class Refusal(NamedTuple):
    # An operator, or `Load` for a saved blob.
    operator: str
    change: str
    details: str

    def is_listed(self) -> bool:
        def matches(text: str, patterns: str) -> bool:
            return any(fnmatchcase(text, pattern) for pattern in patterns.split())

        return any(
            matches(self.operator, operators) and matches(self.change, changes)
            for reason in LISTED.values()
            for changes, operators in reason["where"].items()
        )


def refused_here(name: str) -> Iterator[tuple[Refusal, Case, bool]]:
    """Each change that is refused, and whether only its gradient is."""
    has_gradient = _native.operator_traits(name)[1]
    for definition, arrays in _native.operator_examples(name)[1]:
        for change, operator, inputs in single_changes(caffe2_pb2.OperatorDef.FromString(definition), arrays):
            case = Case(operator.SerializeToString(), list(map(pack, inputs)), has_gradient, placements(operator))
            for with_gradients in [False, True][: 1 + has_gradient]:
                if isinstance(error := run(case, with_gradients), str):
                    label = f"gradient:{change}" if with_gradients else change
                    yield Refusal(name, label, f"{error}, for {describe(case)}"), case, with_gradients
                    break


def find(python: str, names: list[str]) -> tuple[int, list[Refusal]]:
    """The number of refusals, and those that the original runs."""
    trials = [trial for name in names for trial in refused_here(name)]
    answers = ask_original(python, [(case, with_gradients) for _, case, with_gradients in trials])
    accepted = [refusal for (refusal, _, _), answer in zip(trials, answers, strict=True) if isinstance(answer, dict)]
    return len(trials), accepted
