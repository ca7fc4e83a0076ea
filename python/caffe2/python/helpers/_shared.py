"""What several helpers do alike."""

from collections.abc import Sequence
from typing import Any

from caffe2.python.modeling.initializers import ExternalInitializer, Fill, update_initializer

XAVIER: Fill = ("XavierFill", {})
ZEROS: Fill = ("ConstantFill", {})


def constant(value: float) -> Fill:
    return "ConstantFill", {"value": value}


def parameter(model: Any, name: Any, shape: Sequence[int], fill: Fill, tags: Any, initializer_class: Any = None) -> Any:
    """Creates a parameter, which is filled unless the model was made with `init_params=False`."""
    initializer = update_initializer(initializer_class, None, fill) if model.init_params else ExternalInitializer()
    return model.create_param(name, list(shape), initializer, tags)


def with_engine(use_cudnn: bool, arguments: dict[str, Any]) -> dict[str, Any]:
    """The engine has no effect here, but is kept in the net for other runtimes."""
    return {**arguments, "engine": "CUDNN"} if use_cudnn else arguments


def first(outputs: Any) -> Any:
    return outputs[0] if isinstance(outputs, tuple) else outputs
