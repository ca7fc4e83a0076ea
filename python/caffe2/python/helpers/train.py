"""Pieces of a training loop."""

from typing import Any

from caffe2.proto import caffe2_pb2
from caffe2.python import core
from caffe2.python._parameters import in_scope


def _one_element(model: Any, name: Any, value: float, **kwargs: Any) -> Any:
    """A blob that the init net fills with a single number."""
    return model.param_init_net.ConstantFill([], name, shape=[1], value=value, **kwargs)


def iter(model: Any, blob_out: Any, **kwargs: Any) -> Any:
    """A blob on the CPU that counts the runs of the net."""
    kwargs["device_option"] = core.DeviceOption(caffe2_pb2.CPU)
    counter = _one_element(model, blob_out, 0, dtype=core.DataType.INT64, **kwargs)
    return model.net.Iter(counter, counter, **kwargs)


def accuracy(model: Any, blob_in: Any, blob_out: Any, **kwargs: Any) -> Any:
    """The share of rows whose label is among the `top_k` highest scores, from `[scores, labels]`."""
    return model.net.Accuracy(blob_in, blob_out, **kwargs)


def add_weight_decay(model: Any, weight_decay: float) -> None:
    """Adds `weight_decay` times each weight of the current name scope to its gradient.

    Biases are left alone, and so are weights that have no gradient. The factor is the blob `wd`, which can be fed.
    """
    if weight_decay <= 0:
        return
    gradients = _dense_gradients(model, in_scope(model.weights))
    factor = _one_element(model, "wd", float(weight_decay))
    unit = _one_element(model, "ONE", 1.0)
    for weight, gradient in gradients.items():
        model.net.WeightedSum([gradient, unit, weight, factor], gradient)


def _dense_gradients(model: Any, weights: list[Any]) -> dict[Any, Any]:
    if weights and not model.param_to_grad:
        raise RuntimeError(f'call AddGradientOperators on the model "{model.name}" before adding weight decay')
    gradients = {weight: model.param_to_grad[weight] for weight in weights if weight in model.param_to_grad}
    if sparse := [str(weight) for weight, gradient in gradients.items() if isinstance(gradient, core.GradientSlice)]:
        raise ValueError(f"weight decay needs dense gradients, but those of {sparse} are sparse")
    return gradients
