"""Exports a module, checks the result against it, and fixes the sizes that prove not to be free."""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import torch

from demitasse import _torch as _torch  # Its import refuses a PyTorch that cannot use this NumPy.
from demitasse._model import Model, load

from . import exporters, failures
from .call import Call, Tensors
from .sizes import Axis, Trials, agree, resized, run


@dataclass
class _Candidate:
    """A file that an exporter wrote, and how it fared."""

    path: Path
    model: Model
    is_right_on_example: bool
    free: set[Axis]
    # The sizes that the file declares free, and that are not.
    wrong: set[Axis]
    # Those of which the module takes no other value.
    rigid: set[Axis]

    def merit(self) -> tuple[bool, int]:
        return self.is_right_on_example, len(self.free)


@contextmanager
def _for_inference(module: torch.nn.Module) -> Iterator[None]:
    """Evaluation mode, without the fused kernels of PyTorch's transformer layers, which neither exporter knows."""
    modes = [(each, each.training) for each in module.modules()]
    fused_attention = getattr(torch.backends, "mha", None)
    was_enabled = fused_attention and fused_attention.get_fastpath_enabled()
    try:
        if fused_attention:
            fused_attention.set_fastpath_enabled(False)
        module.eval()
        with torch.no_grad():
            yield
    finally:
        if fused_attention:
            fused_attention.set_fastpath_enabled(was_enabled)
        for each, mode in modes:
            each.training = mode


def _symbols(path: Path) -> dict[Axis, str]:
    """The axes that a file declares free, each with its symbol."""
    ports = onnx.load(path, load_external_data=False).graph.input
    sizes = {(port.name, axis): size for port in ports for axis, size in enumerate(port.type.tensor_type.shape.dim)}
    return {axis: size.dim_param or str(axis) for axis, size in sizes.items() if not size.HasField("dim_value")}


def _fix_sizes(path: Path, axes: set[Axis], example: Tensors) -> None:
    proto = onnx.load(path, load_external_data=False)
    ports = {port.name: port for port in proto.graph.input}
    for name, axis in axes:
        ports[name].type.tensor_type.shape.dim[axis].dim_value = example[name].shape[axis]
    onnx.save(proto, path)


class _Conversion:
    def __init__(self, call: Call, example: Tensors, folder: Path, threads: int | None) -> None:
        self._call = call
        self._example = example
        self._folder = folder
        self._threads = threads
        self._wanted = call.results_for(example)
        self._is_random = not agree(call.results_for(example), self._wanted)
        self._trials = Trials(call, example, is_random=self._is_random)
        self._errors: list[RuntimeError] = []

    def _samples(self) -> Iterator[Tensors]:
        """What to export on. A batch of one is doubled first, since `torch.export` takes short cuts for it."""
        single = {(name, 0): 2 for name, values in self._example.items() if values.shape[:1] == (1,)}
        if single:
            yield resized(self._example, single)
        yield self._example

    def _judged(self, path: Path, allowed: set[Axis] | None = None) -> _Candidate | None:
        """`None` if the file cannot run the example. Sizes that are not `allowed` count as not free."""
        try:
            model = load(path, threads=self._threads)
            found = run(model, self._example)
        except RuntimeError as error:
            self._errors.append(failures.of_loading(self._call, path, error))
            return None
        symbols = _symbols(path)
        is_right = agree(found, self._wanted, compares_values=not self._is_random)
        is_right = is_right and self._trials.holds_for_other_values(model)
        kept = {axis: symbol for axis, symbol in symbols.items() if allowed is None or axis in allowed}
        wrong, rigid = self._trials.judge(model, kept) if is_right else (set(kept), set())
        wrong |= set(symbols) - set(kept)
        return _Candidate(path, model, is_right, set(symbols) - wrong, wrong, rigid)

    def _exported(self) -> _Candidate | None:
        candidate = None
        for number, sample in enumerate(self._samples()):
            # Only the errors for the example itself are worth reporting.
            self._errors.clear()
            path = self._folder / f"exported_{number}.onnx"
            try:
                conditions = exporters.export(self._call, sample, list(self._wanted), path)
            except Exception as error:
                self._errors.append(failures.of_export(self._call, error))
                continue
            self._trials.note_conditions(conditions, _symbols(path), sample)
            candidate = self._judged(path)
            if candidate and candidate.is_right_on_example:
                break
        return candidate

    def _traced(self, allowed: set[Axis] | None) -> _Candidate | None:
        path = self._folder / "traced.onnx"
        try:
            exporters.trace(self._call, self._example, list(self._wanted), path)
        except Exception as error:
            self._errors.append(failures.of_export(self._call, error))
            return None
        return self._judged(path, allowed)

    def _best(self) -> _Candidate:
        exported = self._exported() if exporters.has_todays_exporter() else None
        if exported and exported.is_right_on_example and not exported.wrong:
            return exported
        # What `torch.export` found fixed is fixed, whatever the tracer declares.
        traced = self._traced(exported.free | exported.wrong if exported and exported.is_right_on_example else None)
        candidates = [each for each in (exported, traced) if each]
        if candidates:
            return max(candidates, key=_Candidate.merit)
        if exporters.has_todays_exporter():
            raise self._errors[0]
        raise RuntimeError(f"{self._errors[0]}\nhelp: with torch 2.6 or later and onnxscript, more can be converted")

    def model(self) -> Model:
        best = self._best()
        if not best.is_right_on_example:
            name = type(self._call.model).__name__
            warnings.warn(f"the converted {name} differs from the module on the example", RuntimeWarning, stacklevel=4)
        fixed = best.wrong | best.rigid
        if not fixed:
            return best.model
        _fix_sizes(best.path, fixed, self._example)
        model = load(best.path, threads=self._threads)
        assert model._onnx_source is not None
        model._onnx_source.keep_in_memory()
        return model


def convert(module: torch.nn.Module, example: Any, threads: int | None) -> Model:
    call = Call(module, example)
    with _for_inference(module), tempfile.TemporaryDirectory() as folder:
        return _Conversion(call, call.inputs(example), Path(folder), threads).model()
