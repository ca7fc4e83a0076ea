"""Activations."""

from typing import Any

from caffe2.python.helpers._shared import constant, parameter, with_engine
from caffe2.python.modeling.initializers import Fill


def relu(model: Any, blob_in: Any, blob_out: Any, use_cudnn: bool = False, order: str = "NCHW", **kwargs: Any) -> Any:
    return model.net.Relu(blob_in, blob_out, order=order, **with_engine(use_cudnn, kwargs))


def tanh(model: Any, blob_in: Any, blob_out: Any, use_cudnn: bool = False, order: str = "NCHW", **kwargs: Any) -> Any:
    return model.net.Tanh(blob_in, blob_out, order=order, **with_engine(use_cudnn, kwargs))


def prelu(
    model: Any, blob_in: Any, blob_out: Any, num_channels: int = 1, slope_init: Fill | None = None, **kwargs: Any
) -> Any:
    """A leaky ReLU whose slopes, `<output>_slope`, are learned."""
    slope = parameter(model, blob_out + "_slope", [num_channels], slope_init or constant(0.25), None)
    return model.net.PRelu([blob_in, slope], blob_out, **kwargs)
