"""Pieces of a training loop."""

from typing import Any

from caffe2.proto import caffe2_pb2
from caffe2.python import core, scope


def iter(model: Any, blob_out: Any, **kwargs: Any) -> Any:
    """A blob on the CPU that counts the runs of the net."""
    kwargs["device_option"] = core.DeviceOption(caffe2_pb2.CPU)
    counter = model.param_init_net.ConstantFill([], blob_out, shape=[1], value=0, dtype=core.DataType.INT64, **kwargs)
    return model.net.Iter(counter, counter, **kwargs)


def accuracy(model: Any, blob_in: Any, blob_out: Any, **kwargs: Any) -> Any:
    """The share of rows whose label is among the `top_k` highest scores, from `[scores, labels]`."""
    return model.net.Accuracy(blob_in, blob_out, **kwargs)


def add_weight_decay(model: Any, weight_decay: float) -> None:
    """Adds `weight_decay` times each weight of the current name scope to its gradient. Biases are left alone."""
    if weight_decay > 0:
        decay = model.param_init_net.ConstantFill([], "wd", shape=[1], value=float(weight_decay))
        one = model.param_init_net.ConstantFill([], "ONE", shape=[1], value=1.0)
        for weight in model.weights:
            if str(weight).startswith(scope.CurrentNameScope()):
                gradient = model.param_to_grad[weight]
                model.net.WeightedSum([gradient, one, weight, decay], gradient)
