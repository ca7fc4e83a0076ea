"""Normalisation layers."""

from typing import Any

from caffe2.python.helpers._shared import constant, first, parameter, with_engine
from caffe2.python.modeling.parameter_info import ParameterTags


def _suffixed(name: Any, *suffixes: str) -> list[Any]:
    return [name + suffix for suffix in suffixes]


def _scale_and_bias(
    model: Any, names: list[Any], shape: list[int], values: Any, classes: Any = (None, None)
) -> list[Any]:
    parts = zip(names, values, [ParameterTags.WEIGHT, ParameterTags.BIAS], classes, strict=True)
    return [parameter(model, name, shape, constant(float(value)), tag, kind) for name, value, tag, kind in parts]


def _running_statistics(model: Any, blob_out: Any, channels: int, classes: Any) -> list[Any]:
    parts = zip(_suffixed(blob_out, "_rm", "_riv"), [0.0, 1.0], classes, strict=True)
    tag = ParameterTags.COMPUTED_PARAM
    return [parameter(model, name, [channels], constant(value), tag, kind) for name, value, kind in parts]


def lrn(model: Any, blob_in: Any, blob_out: Any, order: str = "NCHW", use_cudnn: bool = False, **kwargs: Any) -> Any:
    return first(model.net.LRN(blob_in, [blob_out, "_" + blob_out + "_scale"], order=order, **kwargs))


def softmax(model: Any, blob_in: Any, blob_out: Any = None, use_cudnn: bool = False, **kwargs: Any) -> Any:
    return model.net.Softmax(blob_in, blob_out, **with_engine(use_cudnn, kwargs))


def instance_norm(model: Any, blob_in: Any, blob_out: Any, dim_in: int, order: str = "NCHW", **kwargs: Any) -> Any:
    blob_out = blob_out or model.net.NextName()
    affine = _scale_and_bias(model, _suffixed(blob_out, "_s", "_b"), [dim_in], [1, 0])
    saved = [] if kwargs.get("is_test") else _suffixed(blob_out, "_sm", "_siv")
    return first(model.net.InstanceNorm([blob_in, *affine], [blob_out, *saved], order=order, **kwargs))


def spatial_bn(
    model: Any,
    blob_in: Any,
    blob_out: Any,
    dim_in: int,
    init_scale: float = 1.0,
    init_bias: float = 0.0,
    ScaleInitializer: Any = None,
    BiasInitializer: Any = None,
    RunningMeanInitializer: Any = None,
    RunningVarianceInitializer: Any = None,
    order: str = "NCHW",
    **kwargs: Any,
) -> Any:
    """Batch normalisation. Its parameters end in `_s` and `_b`, and its running statistics in `_rm` and `_riv`."""
    blob_out = blob_out or model.net.NextName()
    names, classes = _suffixed(blob_out, "_s", "_b"), [ScaleInitializer, BiasInitializer]
    affine = _scale_and_bias(model, names, [dim_in], [init_scale, init_bias], classes)
    running = _running_statistics(model, blob_out, dim_in, [RunningMeanInitializer, RunningVarianceInitializer])
    updated = [] if kwargs.get("is_test") else [*running, *_suffixed(blob_out, "_sm", "_siv")]
    return first(model.net.SpatialBN([blob_in, *affine, *running], [blob_out, *updated], order=order, **kwargs))


def spatial_gn(
    model: Any,
    blob_in: Any,
    blob_out: Any,
    dim_in: int,
    init_scale: float = 1.0,
    init_bias: float = 0.0,
    ScaleInitializer: Any = None,
    BiasInitializer: Any = None,
    RunningMeanInitializer: Any = None,
    RunningVarianceInitializer: Any = None,
    order: str = "NCHW",
    **kwargs: Any,
) -> Any:
    """Group normalisation. It takes the arguments of `spatial_bn`, but keeps no running statistics."""
    blob_out = blob_out or model.net.NextName()
    names, classes = _suffixed(blob_out, "_s", "_b"), [ScaleInitializer, BiasInitializer]
    affine = _scale_and_bias(model, names, [dim_in], [init_scale, init_bias], classes)
    return first(
        model.net.GroupNorm([blob_in, *affine], _suffixed(blob_out, "", "_mean", "_std"), order=order, **kwargs)
    )


def layer_norm(
    model: Any,
    blob_in: Any,
    blob_out: Any,
    dim_in: Any,
    axis: int = 1,
    epsilon: float = 1e-4,
    initial_scale: float = 1.0,
    initial_bias: float = 0.0,
) -> Any:
    """Normalises the dimensions from `axis` on, whose sizes are `dim_in`. Gives the result, mean and deviation."""
    shape = list(dim_in) if isinstance(dim_in, list | tuple) else [dim_in]
    affine = _scale_and_bias(model, _suffixed(blob_out, "_scale", "_bias"), shape, [initial_scale, initial_bias])
    outputs = _suffixed(blob_out, "", "_mean", "_std")
    return model.net.LayerNorm([blob_in, *affine], outputs, axis=axis, epsilon=epsilon, elementwise_affine=True)


def moments_with_running_stats(
    model: Any,
    blob_in: Any,
    blob_out: Any,
    dim_in: int,
    RunningMeanInitializer: Any = None,
    RunningVarianceInitializer: Any = None,
    order: str = "NCHW",
    **kwargs: Any,
) -> Any:
    """Each channel's mean and variance over a batch of images. Running statistics are created, but not updated."""
    _running_statistics(model, blob_out, dim_in, [RunningMeanInitializer, RunningVarianceInitializer])
    axes = [0, 2, 3] if order == "NCHW" else [0, 1, 2]
    return model.net.Moments(
        blob_in, _suffixed(blob_out, "_sm", "_sv"), axes=axes, order=order, keepdims=False, **kwargs
    )
