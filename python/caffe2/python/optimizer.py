"""Optimizers. Each `build_*` adds the updates of all parameters to a model that has its gradient operators.

`max_gradient_norm` lowers the rate of any step in which the norm of all gradients together is larger.
`allow_lr_injection` multiplies the rate by a factor that `set_lr_injection` changes between runs.
`parameters` has no effect, as in Caffe2: all of the model's parameters are updated.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from caffe2.proto import caffe2_pb2
from caffe2.python import core, workspace
from caffe2.python._ignored import warn_ignored
from caffe2.python._optimizer.adaptive import FP16_ENGINES as FP16_ENGINES
from caffe2.python._optimizer.adaptive import AdadeltaOptimizer as AdadeltaOptimizer
from caffe2.python._optimizer.adaptive import AdagradOptimizer as AdagradOptimizer
from caffe2.python._optimizer.adaptive import AdamOptimizer as AdamOptimizer
from caffe2.python._optimizer.adaptive import DecayAdagradOptimizer as DecayAdagradOptimizer
from caffe2.python._optimizer.adaptive import FtrlOptimizer as FtrlOptimizer
from caffe2.python._optimizer.adaptive import GFtrlOptimizer as GFtrlOptimizer
from caffe2.python._optimizer.adaptive import StormOptimizer as StormOptimizer
from caffe2.python._optimizer.adaptive import WngradOptimizer as WngradOptimizer
from caffe2.python._optimizer.base import AuxOptimizerParams as AuxOptimizerParams
from caffe2.python._optimizer.base import Optimizer as Optimizer
from caffe2.python._optimizer.base import instance_count as _optimizer_instance_count
from caffe2.python._optimizer.momentum import FP16SgdOptimizer as FP16SgdOptimizer
from caffe2.python._optimizer.momentum import MultiPrecisionSgdOptimizer as MultiPrecisionSgdOptimizer
from caffe2.python._optimizer.momentum import RmsPropOptimizer as RmsPropOptimizer
from caffe2.python._optimizer.momentum import SgdOptimizer as SgdOptimizer
from caffe2.python._optimizer.momentum import WeightDecayBuilder as WeightDecayBuilder
from caffe2.python._optimizer.momentum import YellowFinOptimizer as YellowFinOptimizer
from caffe2.python.model_helper import ModelHelper
from caffe2.python.modeling.parameter_info import ParameterInfo

_LEARNING_RATE_INJECTION = "lr_injection"
_PARAMETERS_ADVICE = "as in Caffe2, all are updated; give a parameter an optimizer of its own to treat it differently"
_Optimizer = TypeVar("_Optimizer", bound=Optimizer)


def reset_optimizer_instance_count() -> None:
    """Numbers the optimizers from zero again. The number is part of their blobs' names."""
    _optimizer_instance_count.clear()


def get_lr_injection() -> Any:
    return workspace.FetchBlob(_LEARNING_RATE_INJECTION)


def set_lr_injection(lr_injection_value: float) -> None:
    workspace.FeedBlob(_LEARNING_RATE_INJECTION, np.array([lr_injection_value], np.float32))


def _get_param_to_device(model: ModelHelper) -> dict[str, Any]:
    return {**core.InferBlobDevices(model.net), **core.InferBlobDevices(model.param_init_net)}


def get_param_device(
    param_name: str, grad: Any, param_to_device: Mapping[str, Any] | None = None, default_device: Any = None
) -> Any:
    """The device of a parameter, or else that of its gradient."""
    gradient = [grad.values, grad.indices] if isinstance(grad, core.GradientSlice) else [grad]
    found = ((param_to_device or {}).get(str(name)) for name in [param_name, *gradient])
    device = next((device for device in found if device is not None), default_device)
    assert device is not None, f'no operator tells on which device "{param_name}" or its gradient lies'
    return device


def _clipping_ratio(model: ModelHelper, placed: Sequence[tuple[ParameterInfo, Any]], limit: float) -> Any:
    net, squares = model.net, []
    with core.NameScope("norm_clipped_grad_update"):
        for index, (info, device) in enumerate(placed):
            values = info.grad.values if isinstance(info.grad, core.GradientSlice) else info.grad
            with core.DeviceScope(device):
                squares.append(net.EnsureCPUOutput(net.SumSqrElements(values, f"grad_{index}_squared_sum")))
        with core.DeviceScope(core.DeviceOption(caffe2_pb2.CPU)):
            norm = net.Pow(net.Sum(squares, "grad_squared_full_sum"), "global_norm", exponent=0.5)
            allowed = model.param_init_net.ConstantFill([], "clip_norm", shape=[], value=float(limit))
            return net.Div([allowed, net.Max([norm, allowed], "max_norm")], "norm_ratio")


def _placed_parameters(model: ModelHelper) -> list[tuple[ParameterInfo, Any]]:
    model.Validate()
    devices = _get_param_to_device(model)
    return [(info, get_param_device(info.name, info.grad, devices)) for info in model.GetOptimizationParamInfo()]


def _build(
    model: ModelHelper, optimizer: _Optimizer, max_gradient_norm: float | None = None, allow_lr_injection: bool = False
) -> _Optimizer:
    placed = _placed_parameters(model)
    factor = None if max_gradient_norm is None else _clipping_ratio(model, placed, max_gradient_norm)
    if allow_lr_injection:
        injection: Any = core.BlobReference(_LEARNING_RATE_INJECTION)
        if not model.param_init_net.BlobIsDefined(injection):
            model.param_init_net.ConstantFill([], injection, shape=[1], value=1.0)
        factor = injection if factor is None else model.net.Mul([factor, injection], "lr_multiplier", broadcast=1)
    optimizer.add_lr_multiplier(factor)
    for info, device in placed:
        with core.DeviceScope(device):
            (info.optimizer or optimizer)(model.net, model.param_init_net, info)
    return optimizer


def add_weight_decay(model: ModelHelper, weight_decay: float) -> None:
    """Adds L2 decay to the gradients of the weights, and not of the biases. Call it before building an optimizer."""
    decay, weights = WeightDecayBuilder(weight_decay), set(model.weights)
    for info, device in _placed_parameters(model):
        if info.blob in weights:
            with core.DeviceScope(device):
                decay(model.net, model.param_init_net, info)


def build_sgd(
    model: ModelHelper,
    base_learning_rate: float,
    max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False,
    **kwargs: Any,
) -> SgdOptimizer:
    return _build(model, SgdOptimizer(base_learning_rate, **kwargs), max_gradient_norm, allow_lr_injection)


def build_multi_precision_sgd(
    model: ModelHelper,
    base_learning_rate: float,
    max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False,
    **kwargs: Any,
) -> MultiPrecisionSgdOptimizer:
    return _build(
        model, MultiPrecisionSgdOptimizer(base_learning_rate, **kwargs), max_gradient_norm, allow_lr_injection
    )


def build_adagrad(
    model: ModelHelper,
    base_learning_rate: float,
    parameters: Any = None,
    max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False,
    **kwargs: Any,
) -> AdagradOptimizer:
    if parameters is not None:
        warn_ignored("build_adagrad", ["parameters"], _PARAMETERS_ADVICE)
    return _build(model, AdagradOptimizer(base_learning_rate, **kwargs), max_gradient_norm, allow_lr_injection)


def build_wngrad(
    model: ModelHelper,
    base_learning_rate: float,
    parameters: Any = None,
    max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False,
    **kwargs: Any,
) -> WngradOptimizer:
    if parameters is not None:
        warn_ignored("build_wngrad", ["parameters"], _PARAMETERS_ADVICE)
    return _build(model, WngradOptimizer(base_learning_rate, **kwargs), max_gradient_norm, allow_lr_injection)


def build_storm(
    model: ModelHelper,
    base_learning_rate: float,
    parameters: Any = None,
    max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False,
    **kwargs: Any,
) -> StormOptimizer:
    if parameters is not None:
        warn_ignored("build_storm", ["parameters"], _PARAMETERS_ADVICE)
    return _build(model, StormOptimizer(base_learning_rate, **kwargs), max_gradient_norm, allow_lr_injection)


def build_adadelta(
    model: ModelHelper,
    base_learning_rate: float,
    parameters: Any = None,
    max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False,
    **kwargs: Any,
) -> AdadeltaOptimizer:
    if parameters is not None:
        warn_ignored("build_adadelta", ["parameters"], _PARAMETERS_ADVICE)
    return _build(model, AdadeltaOptimizer(base_learning_rate, **kwargs), max_gradient_norm, allow_lr_injection)


def build_adam(
    model: ModelHelper,
    base_learning_rate: float,
    max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False,
    **kwargs: Any,
) -> AdamOptimizer:
    return _build(model, AdamOptimizer(base_learning_rate, **kwargs), max_gradient_norm, allow_lr_injection)


def build_decay_adagrad(
    model: ModelHelper,
    base_learning_rate: float,
    max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False,
    **kwargs: Any,
) -> DecayAdagradOptimizer:
    return _build(model, DecayAdagradOptimizer(base_learning_rate, **kwargs), max_gradient_norm, allow_lr_injection)


def build_rms_prop(
    model: ModelHelper,
    base_learning_rate: float,
    max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False,
    **kwargs: Any,
) -> RmsPropOptimizer:
    return _build(model, RmsPropOptimizer(base_learning_rate, **kwargs), max_gradient_norm, allow_lr_injection)


def build_fp16_sgd(model: ModelHelper, base_learning_rate: float, **kwargs: Any) -> FP16SgdOptimizer:
    return _build(model, FP16SgdOptimizer(base_learning_rate, **kwargs))


def build_yellowfin(model: ModelHelper, base_learning_rate: float = 0.1, **kwargs: Any) -> YellowFinOptimizer:
    return _build(model, YellowFinOptimizer(base_learning_rate, **kwargs))


def build_ftrl(model: ModelHelper, engine: str = "SIMD", **kwargs: Any) -> FtrlOptimizer:
    return _build(model, FtrlOptimizer(engine=engine, **kwargs))


def build_gftrl(model: ModelHelper, engine: str = "", **kwargs: Any) -> GFtrlOptimizer:
    return _build(model, GFtrlOptimizer(engine=engine, **kwargs))
