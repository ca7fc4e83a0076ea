"""Layers for a `ModelHelper`: `brew.fc(model, "x", "y", dim_in=4, dim_out=2)`.

A helper's keywords come from the call, then from the innermost `arg_scope`, then from `model.arg_scope`.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from caffe2.python.helpers import algebra as _algebra
from caffe2.python.helpers import array_helpers as _arrays
from caffe2.python.helpers import control_ops as _control_ops
from caffe2.python.helpers import conv as _conv
from caffe2.python.helpers import db_input as _db_input
from caffe2.python.helpers import dropout as _dropout
from caffe2.python.helpers import elementwise_linear as _elementwise_linear
from caffe2.python.helpers import fc as _fc
from caffe2.python.helpers import nonlinearity as _nonlinearity
from caffe2.python.helpers import normalization as _normalization
from caffe2.python.helpers import pooling as _pooling
from caffe2.python.helpers import quantization as _quantization
from caffe2.python.helpers import tools as _tools
from caffe2.python.helpers import train as _train
from caffe2.python.helpers.arg_scope import arg_scope as arg_scope
from caffe2.python.helpers.arg_scope import get_current_scope

_helpers: dict[str, Callable[..., Any]] = {}


def has_helper(helper_or_helper_name: Callable[..., Any] | str) -> bool:
    return getattr(helper_or_helper_name, "__name__", helper_or_helper_name) in _helpers


def Register(helper: Callable[..., Any]) -> None:
    """Makes a function whose first parameter is the model available as `brew.<its name>`."""
    if has_helper(helper):
        raise AttributeError(f"brew has a helper {helper.__name__} already")
    parameters = inspect.signature(helper).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    @functools.wraps(helper)
    def scoped(*args: Any, **kwargs: Any) -> Any:
        of_model = getattr(args[0] if args else kwargs.get("model"), "arg_scope", {})
        defaults = {key: value for key, value in of_model.items() if takes_any or key in parameters}
        defaults |= get_current_scope().get(helper.__name__, {})
        for positional in list(parameters)[: len(args)]:
            defaults.pop(positional, None)
        return helper(*args, **defaults | kwargs)

    _helpers[helper.__name__] = scoped


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in _helpers:
        raise AttributeError(f"brew has no helper {name}; add one with brew.Register")
    return _helpers[name]


def __dir__() -> list[str]:
    return ["Register", "arg_scope", "has_helper", *_helpers]


for _module in (
    *(_algebra, _arrays, _control_ops, _conv, _db_input, _dropout, _elementwise_linear),
    *(_fc, _nonlinearity, _normalization, _pooling, _quantization, _tools, _train),
):
    for _name, _function in inspect.getmembers(_module, inspect.isfunction):
        if _function.__module__ == _module.__name__ and not _name.startswith("_"):
            Register(_function)
