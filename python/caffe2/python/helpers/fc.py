"""Fully connected layers."""

from typing import Any

from caffe2.python.helpers._shared import XAVIER, ZEROS, parameter
from caffe2.python.modeling.initializers import Fill
from caffe2.python.modeling.parameter_info import ParameterTags


def fc(
    model: Any,
    blob_in: Any,
    blob_out: Any,
    dim_in: int,
    dim_out: int,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    WeightInitializer: Any = None,
    BiasInitializer: Any = None,
    enable_tensor_core: bool = False,
    **kwargs: Any,
) -> Any:
    """A layer with the parameters `<output>_w` and `<output>_b`. With `freeze_bias`, the latter is not trained."""
    blob_out = blob_out or model.net.NextName()
    bias_tags = [ParameterTags.BIAS, *([ParameterTags.COMPUTED_PARAM] if kwargs.get("freeze_bias") else [])]
    shape = [dim_out, dim_in]
    weight = parameter(model, blob_out + "_w", shape, weight_init or XAVIER, ParameterTags.WEIGHT, WeightInitializer)
    bias = parameter(model, blob_out + "_b", [dim_out], bias_init or ZEROS, bias_tags, BiasInitializer)
    engine = {"engine": "TENSORCORE"} if enable_tensor_core else {}
    return model.net.FC([blob_in, weight, bias], blob_out, **kwargs | engine)


def packed_fc(model: Any, *args: Any, **kwargs: Any) -> Any:
    """The same as `fc`, whose weights are always packed."""
    return fc(model, *args, **kwargs)
