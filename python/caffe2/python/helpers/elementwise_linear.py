"""A scale and a bias for each feature."""

from typing import Any

from caffe2.python.helpers._shared import constant, parameter
from caffe2.python.modeling.initializers import Fill
from caffe2.python.modeling.parameter_info import ParameterTags


def elementwise_linear(
    model: Any,
    blob_in: Any,
    blob_out: Any,
    dim: int,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    **kwargs: Any,
) -> Any:
    blob_out = blob_out or model.net.NextName()
    scale = parameter(model, blob_out + "_w", [dim], weight_init or constant(1.0), ParameterTags.WEIGHT)
    bias = parameter(model, blob_out + "_b", [dim], bias_init or constant(0.0), ParameterTags.BIAS)
    return model.net.ElementwiseLinear([blob_in, scale, bias], blob_out, **kwargs)
