"""Convolutions, with the parameters `<output>_w` and `<output>_b`."""

from typing import Any

from caffe2.python.helpers._shared import XAVIER, ZEROS, parameter
from caffe2.python.helpers.array_helpers import concat
from caffe2.python.modeling.initializers import Fill
from caffe2.python.modeling.parameter_info import ParameterTags


def _convolution(
    model: Any,
    kind: str,
    blob_in: Any,
    blob_out: Any,
    dim_in: int,
    dim_out: int,
    window: list[int],
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    WeightInitializer: Any = None,
    BiasInitializer: Any = None,
    group: int = 1,
    transform_inputs: Any = None,
    use_cudnn: bool = False,
    order: str = "NCHW",
    cudnn_exhaustive_search: bool = False,
    ws_nbytes_limit: int | None = None,
    no_bias: bool = False,
    **arguments: Any,
) -> Any:
    if dim_in % group or dim_out % group:
        raise ValueError(f'"{blob_out}" has {dim_in} and {dim_out} channels, which do not part into {group} groups')
    if kind == "Conv" and "engine" in arguments and (arguments["engine"] == "CUDNN") != bool(use_cudnn):
        raise ValueError(f'"{blob_out}" has use_cudnn={use_cudnn}, but the engine "{arguments["engine"]}"')
    blob_out = blob_out or model.net.NextName()
    filters, channels = (dim_out, dim_in // group) if kind == "Conv" else (dim_in, dim_out // group)
    shape = [filters, channels, *window] if order == "NCHW" else [filters, *window, channels]
    weight = parameter(model, blob_out + "_w", shape, weight_init or XAVIER, ParameterTags.WEIGHT, WeightInitializer)
    inputs = [blob_in, weight]
    if not no_bias:
        inputs += [
            parameter(model, blob_out + "_b", [dim_out], bias_init or ZEROS, ParameterTags.BIAS, BiasInitializer)
        ]
    if transform_inputs is not None:
        transform_inputs(model, blob_out, inputs)
    if use_cudnn:
        arguments |= {
            "engine": "CUDNN",
            "exhaustive_search": cudnn_exhaustive_search,
            "ws_nbytes_limit": ws_nbytes_limit,
        }
    return getattr(model.net, kind)(inputs, blob_out, order=order, group=None if group == 1 else group, **arguments)


def _planar(kernel: Any) -> dict[str, Any]:
    if isinstance(kernel, list | tuple):
        assert len(kernel) == 2, f"a 2-D kernel has one size or two, not {kernel}; use conv_nd for other ranks"
        return {"window": list(kernel), "kernel_h": kernel[0], "kernel_w": kernel[1]}
    return {"window": [kernel, kernel], "kernel": kernel}


def conv(
    model: Any,
    blob_in: Any,
    blob_out: Any,
    dim_in: int,
    dim_out: int,
    kernel: Any,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    WeightInitializer: Any = None,
    BiasInitializer: Any = None,
    group: int = 1,
    transform_inputs: Any = None,
    **kwargs: Any,
) -> Any:
    """A 2-D convolution. `transform_inputs(model, blob_out, inputs)` may replace the operator's inputs."""
    initializers = {"WeightInitializer": WeightInitializer, "BiasInitializer": BiasInitializer}
    kwargs |= {"weight_init": weight_init, "bias_init": bias_init, "group": group, "transform_inputs": transform_inputs}
    return _convolution(model, "Conv", blob_in, blob_out, dim_in, dim_out, **_planar(kernel), **initializers, **kwargs)


def conv_nd(
    model: Any, blob_in: Any, blob_out: Any, dim_in: int, dim_out: int, kernel: Any, *args: Any, **kwargs: Any
) -> Any:
    """`conv`, with as many dimensions as `kernel` has sizes."""
    window = list(kernel) if isinstance(kernel, list | tuple) else [kernel]
    return _convolution(model, "Conv", blob_in, blob_out, dim_in, dim_out, window, *args, kernels=window, **kwargs)


def conv_transpose(
    model: Any,
    blob_in: Any,
    blob_out: Any,
    dim_in: int,
    dim_out: int,
    kernel: Any,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    **kwargs: Any,
) -> Any:
    kwargs |= {"weight_init": weight_init, "bias_init": bias_init}
    return _convolution(model, "ConvTranspose", blob_in, blob_out, dim_in, dim_out, **_planar(kernel), **kwargs)


def group_conv(
    model: Any,
    blob_in: Any,
    blob_out: Any,
    dim_in: int,
    dim_out: int,
    kernel: Any,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    group: int = 1,
    **kwargs: Any,
) -> Any:
    return conv(model, blob_in, blob_out, dim_in, dim_out, kernel, weight_init, bias_init, group=group, **kwargs)


def group_conv_deprecated(
    model: Any,
    blob_in: Any,
    blob_out: Any,
    dim_in: int,
    dim_out: int,
    kernel: Any,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    group: int = 1,
    order: str = "NCHW",
    **kwargs: Any,
) -> Any:
    """A grouped convolution as separate ones, each with parameters of its own, as old checkpoints have them."""
    if dim_in % group or dim_out % group:
        raise ValueError(f'"{blob_out}" has {dim_in} and {dim_out} channels, which do not part into {group} groups')
    parts = ["_" + blob_out + f"_gconv_split_{index}" for index in range(group)]
    model.net.DepthSplit(blob_in, parts, order=order)
    settings = dim_in // group, dim_out // group, kernel, weight_init, bias_init
    results = [
        conv(model, part, blob_out + f"_gconv_{i}", *settings, order=order, **kwargs) for i, part in enumerate(parts)
    ]
    return concat(model, results, blob_out, order=order)
