"""What `demitasse convert` needs Python for."""

import runpy
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from demitasse._exchange import tensor
from demitasse._lowering.graph import Lowered
from demitasse._native import Tensor

_Inputs = list[tuple[str, Tensor]]


def torch_source(fields: Sequence[Any]) -> tuple[str, _Inputs]:
    if find_spec("torch") is None:
        raise RuntimeError("writing PyTorch source needs torch: pip install torch")
    from demitasse._lowering.module import source_file

    source, weights = source_file(Lowered.of(fields))
    return source, list(weights.items())


def run_torch(path: Path, inputs: _Inputs) -> list[Tensor]:
    import torch

    with torch.no_grad():
        results = runpy.run_path(str(path))["load"]()(*(torch.from_dlpack(values.clone()) for _, values in inputs))
    return [tensor(result) for result in (results if isinstance(results, tuple) else [results])]


def run_onnx(path: Path, inputs: _Inputs) -> list[Tensor] | None:
    if find_spec("onnxruntime") is None:
        return None
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # The file is to be checked, and not the rewriting of it, which changes the rounding of quantised layers.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
        # It lacks kernels for many types and versions that ONNX allows.
        return None
    return [tensor(result) for result in session.run(None, {name: np.asarray(values) for name, values in inputs})]
