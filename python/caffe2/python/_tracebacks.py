"""Remembers which line of Python added each operator, to show when the operator fails."""

import os
import sys
from collections import defaultdict
from types import FrameType

_PACKAGE_FOLDER = os.path.dirname(__file__) + os.sep
_DEPTH = 8

# By net name and position: the innermost calls outside this package, as (file, line, function).
operator_tracebacks: defaultdict[str, dict[int, list[tuple[str, int, str]]]] = defaultdict(dict)


def record(net_name: str, position: int) -> None:
    calls: list[tuple[str, int, str]] = []
    frame: FrameType | None = sys._getframe(1)
    while frame and len(calls) < _DEPTH:
        code = frame.f_code
        if not code.co_filename.startswith(_PACKAGE_FOLDER):
            calls.append((code.co_filename, frame.f_lineno, code.co_name))
        frame = frame.f_back
    operator_tracebacks[net_name][position] = calls


def shift(net_name: str, inserted_at: int) -> None:
    """Follows the insertion of an operator."""
    stacks = operator_tracebacks[net_name].items()
    operator_tracebacks[net_name] = {position + (position >= inserted_at): calls for position, calls in stacks}


def annotate(error: BaseException, net_name: str, position: int) -> None:
    """Adds a note on where the operator that raised `error` was added, if that is known."""
    if calls := operator_tracebacks.get(net_name, {}).get(position):
        lines = (f'  File "{file}", line {line}, in {function}' for file, line, function in reversed(calls))
        error.add_note("\n".join([f'Operator {position} of net "{net_name}" was added at:', *lines]))
