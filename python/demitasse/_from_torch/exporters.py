"""PyTorch's two ways to write ONNX: `torch.export`, and the tracer that it replaces."""

import inspect
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

import sympy
import torch

from .call import Call, Tensors

_OPTIONS = inspect.signature(torch.onnx.export).parameters


def has_todays_exporter() -> bool:
    # Before 2.6 it cannot find the free sizes by itself.
    return find_spec("onnxscript") is not None and torch.__version__ >= "2.6"


@contextmanager
def _silenced() -> Iterator[None]:
    """Both exporters print, log and warn about their own workings, with whole graphs when they fail."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


class _Observed(torch.nn.Module):  # type: ignore[misc]
    """Takes and returns plain tuples, which both exporters handle, and shows `observe` what they call it with."""

    def __init__(self, call: Call, observe: Callable[[tuple[torch.Tensor, ...]], None]) -> None:
        super().__init__()
        self.model = call.model
        self.named_results = call.named_results
        self.observe = observe
        self.training = False

    def forward(self, *values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        self.observe(values)
        return tuple(self.named_results(*values).values())


def export(call: Call, inputs: Tensors, outputs: list[str], path: Path) -> list[Any]:
    """Writes the file with every size free that the module does not fix.

    Returns the conditions on sizes under which the module took its branches, as SymPy expressions in its symbols.
    """
    free = tuple(dict.fromkeys(range(values.dim()), torch.export.Dim.AUTO) for values in inputs.values())
    # The exported program keeps only ranges of sizes, so the conditions come from the tensors that it is made with.
    environments: list[Any] = []

    def note_environment(values: tuple[torch.Tensor, ...]) -> None:
        environments.extend(size.node.shape_env for x in values for size in x.shape if isinstance(size, torch.SymInt))

    with _silenced():
        program = torch.onnx.export(
            _Observed(call, note_environment),
            tuple(values.clone() for values in inputs.values()),
            input_names=list(inputs),
            output_names=outputs,
            dynamo=True,
            dynamic_shapes=(free,),
            # From 23 on, attention and RMS norm stay single nodes.
            opset_version=23 if torch.__version__ >= "2.9" else 18,
            verbose=False,
        )
        program.save(path, external_data=True)
    return _conditions(environments[-1]) if environments else []


def _conditions(environment: Any) -> list[Any]:
    """A shape environment keeps them in three ways: as they were asked, as ranges, and as replaced symbols."""
    conditions = [each.expr for each in chain(environment.guards, *environment.deferred_runtime_asserts.values())]
    for symbol, bounds in environment.var_to_range.items():
        if bounds.is_singleton():
            conditions.append(sympy.Eq(symbol, bounds.lower))
        else:
            conditions += [symbol >= bounds.lower, symbol <= bounds.upper]
    conditions += [sympy.Eq(symbol, environment.replace(symbol)) for symbol in environment.replacements]
    return conditions


def trace(call: Call, inputs: Tensors, outputs: list[str], path: Path) -> None:
    """Writes the file with all sizes free if the tracer can, or else the batch's alone, or else none."""
    options: dict[str, Any] = {"input_names": list(inputs), "output_names": outputs, "opset_version": 17}
    if "dynamo" in _OPTIONS:
        options["dynamo"] = False
    # The tracer turns its log on as it starts, whatever `verbose` says, and writes it past `sys.stdout`.
    quiet = _Observed(call, lambda _: torch._C._jit_set_onnx_log_enabled(False))
    for most_axes in (None, 1, 0):
        free = {name: {axis: f"{name}_{axis}" for axis in range(x.dim())[:most_axes]} for name, x in inputs.items()}
        try:
            with _silenced():
                torch.onnx.export(
                    quiet, tuple(x.clone() for x in inputs.values()), str(path), dynamic_axes=free, **options
                )
            return
        except torch.onnx.errors.SymbolicValueError:
            if most_axes == 0:
                raise
