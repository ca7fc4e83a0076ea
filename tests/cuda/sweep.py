"""Runs each operator's examples, and their gradients, on the CPU and on a GPU."""

import warnings

import numpy as np

from caffe2.proto import caffe2_pb2
from caffe2.python import core, workspace
from demitasse import _native


def with_gradient(operator, outputs):
    """The operators of its gradient from the first output that has one, with the inputs that those need."""
    for position, name in enumerate(operator.output):
        seeds = [f"{name}_grad" if other == position else None for other in range(len(operator.output))]
        if getattr(outputs[name], "dtype", None) == np.float32:
            try:
                gradient, _ = core.GradientRegistry.GetGradientForOp(operator, seeds)
            except Exception:
                continue
            seed = np.cos(np.arange(outputs[name].size, dtype="f")).reshape(outputs[name].shape)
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
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        blobs.run(placed)
    return {name: blobs.fetch_blob(name) for name in placed.output}, _native.fallback_count() == before


def cases(name):
    """Each operator that the examples lead to, with the example's number, its inputs, and the CPU's results."""
    for number, (definition, arrays) in enumerate(_native.operator_examples(name)[1]):
        operator = caffe2_pb2.OperatorDef.FromString(definition)
        arrays = dict(zip(operator.input, arrays, strict=True))
        outputs, _ = run(operator, arrays, caffe2_pb2.DeviceOption())
        yield number, operator, arrays, outputs
        backward, seeds = with_gradient(operator, outputs)
        known = arrays | outputs | seeds
        for step in backward:
            try:
                outputs, _ = run(step, known, caffe2_pb2.DeviceOption())
            except RuntimeError:
                # As in Caffe2, some uses have no gradient, such as a batched product with a vector.
                break
            yield number, step, dict(known), outputs
            known |= outputs
