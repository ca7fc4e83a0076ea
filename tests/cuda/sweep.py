"""Runs each operator's examples, and their gradients, on the CPU and on a GPU."""

import os
import re
import warnings
from typing import NamedTuple

import numpy as np
import pytest

from caffe2.proto import caffe2_pb2
from caffe2.python import core, workspace
from demitasse import _native
from demitasse._cuda import pretend

# Quantised blobs cannot be fed, and stay on the CPU.
NAMES = [name for name in _native.operator_names(with_private=True) if _native.operator_examples(name)[1]]
NAMES = [name for name in NAMES if "Int8" not in name]
GPU = core.DeviceOption(workspace.GpuDeviceType, workspace.NumCudaDevices() - 1)
only_pretended = pytest.mark.skipif("DEMITASSE_PRETEND_GPUS" not in os.environ, reason="needs a pretend GPU")


class Run(NamedTuple):
    outputs: dict
    is_lowered: bool
    waits: list


def with_gradient(operator, outputs):
    """The operators of its gradient from the first output that has one, with the inputs that those need."""
    for position, name in enumerate(operator.output):
        seeds = [f"{name}_grad" if other == position else None for other in range(len(operator.output))]
        if getattr(outputs[name], "dtype", None) in (np.float32, np.float64):
            try:
                gradient, _ = core.GradientRegistry.GetGradientForOp(operator, seeds)
            except Exception:
                continue
            seed = np.cos(np.arange(outputs[name].size, dtype=outputs[name].dtype)).reshape(outputs[name].shape)
            return list(gradient), {seeds[position]: seed}
    return [], {}


def run(operator, arrays, device):
    placed, blobs = caffe2_pb2.OperatorDef(), workspace.C.Workspace()
    placed.CopyFrom(operator)
    placed.device_option.CopyFrom(device)
    placed.device_option.random_seed = 1
    for name, place in zip(placed.input, core.InferOpBlobDevices(placed)[0], strict=True):
        blobs.create_blob(name).feed(arrays[name], place)
    before = _native.fallback_count()
    with warnings.catch_warnings(), pretend.watch() as waits:
        warnings.simplefilter("ignore")
        blobs.run(placed)
    return Run({name: blobs.fetch_blob(name) for name in placed.output}, _native.fallback_count() == before, waits)


def cases(name, vary=None):
    """Each operator that the examples lead to, with the example's number, its inputs, and the CPU's results.

    `vary` changes the inputs of the examples, of which those that the CPU then refuses are left out.
    """
    for number, (definition, arrays) in enumerate(_native.operator_examples(name)[1]):
        operator = caffe2_pb2.OperatorDef.FromString(definition)
        arrays = dict(zip(operator.input, arrays, strict=True))
        try:
            arrays = vary(arrays) if vary else arrays
            outputs = run(operator, arrays, caffe2_pb2.DeviceOption()).outputs
        except RuntimeError:
            if vary:
                continue
            raise
        yield number, operator, arrays, outputs
        backward, seeds = with_gradient(operator, outputs)
        known = arrays | outputs | seeds
        for step in backward:
            try:
                outputs = run(step, known, caffe2_pb2.DeviceOption()).outputs
            except RuntimeError:
                # As in Caffe2, some uses have no gradient, such as a batched product with a vector.
                break
            yield number, step, dict(known), outputs
            known |= outputs


def assert_same(operator, found, wanted):
    for blob, values in wanted.items():
        if re.fullmatch("Dropout|onnx::(Random.*|Multinomial)", operator.type) or not isinstance(values, np.ndarray):
            continue
        assert (found[blob].dtype, found[blob].shape) == (values.dtype, values.shape), operator
        if values.dtype.kind == "f":
            tolerance = 4e-3 if values.dtype == np.float16 else 1e-4
            np.testing.assert_allclose(found[blob], values, rtol=tolerance, atol=tolerance, err_msg=str(operator))
        else:
            np.testing.assert_array_equal(found[blob], values, err_msg=str(operator))
