"""Ways to give a parameter its first value."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from caffe2.python import core
from caffe2.python._core.blob import references
from caffe2.python.modeling.parameter_info import ParameterInfo

Fill: TypeAlias = tuple[str, dict[str, Any]]


class Initializer:
    """Fills the parameter with an operator, such as `Initializer("GaussianFill", std=0.01)`."""

    def __init__(self, operator_name: str | None = None, **kwargs: Any) -> None:
        self.operator_name, self.operator_kwargs = operator_name, kwargs

    def update(self, operator_name: str, kwargs: dict[str, Any]) -> None:
        if self.operator_name is not None:
            raise ValueError(f"this initializer uses {self.operator_name} already, and cannot use {operator_name}")
        self.operator_name, self.operator_kwargs = operator_name, kwargs

    def _fill(self, name: Any, init_net: core.Net, shape: Sequence[int]) -> Any:
        assert self.operator_name is not None, f'the initializer of "{name}" names no operator'
        return getattr(init_net, self.operator_name)([], name, shape=shape, **self.operator_kwargs)

    def create_param(self, param_name: Any, init_net: core.Net, shape: Sequence[int]) -> ParameterInfo:
        return ParameterInfo(None, self._fill(param_name, init_net, shape), shape=shape)


class ExternalInitializer:
    """Adds no operator: the parameter is loaded, or made by another model."""

    def create_param(self, param_name: Any, init_net: core.Net, shape: Sequence[int]) -> ParameterInfo:
        return ParameterInfo(None, core.BlobReference(references(param_name)[0], init_net), shape=shape)


class PseudoFP16Initializer(Initializer):
    """A float16 parameter, with a float32 copy for the optimizer to update."""

    def create_param(self, param_name: Any, init_net: core.Net, shape: Sequence[int]) -> ParameterInfo:
        precise = self._fill(param_name + "_fp32", init_net, shape)
        half = init_net.FloatToHalf(precise, param_name)
        return ParameterInfo(None, half, shape=shape, blob_copy={core.DataType.FLOAT: precise})


class ReversePseudoFP16Initializer(Initializer):
    """A float32 parameter, with a float16 copy."""

    def create_param(self, param_name: Any, init_net: core.Net, shape: Sequence[int]) -> ParameterInfo:
        precise = self._fill(param_name, init_net, shape)
        half = init_net.FloatToHalf(precise, param_name + "_fp16")
        return ParameterInfo(None, precise, shape=shape, blob_copy={core.DataType.FLOAT16: half})


def update_initializer(
    initializer_class: type[Initializer] | None,
    operator_name_and_kwargs: Fill | None,
    default_operator_name_and_kwargs: Fill,
) -> Initializer:
    """An initializer from a class and an `(operator, arguments)` pair, either of which may be missing."""
    name, arguments = (operator_name_and_kwargs or default_operator_name_and_kwargs)[:2]
    return (initializer_class or Initializer)(name, **arguments)
