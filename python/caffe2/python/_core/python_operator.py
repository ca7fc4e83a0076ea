"""Operators that are Python functions."""

import itertools
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from caffe2.proto import caffe2_pb2
from caffe2.python._core.operator import CreateOperator
from caffe2.python._dlpack_operator import through_dlpack
from caffe2.python._workspace_object import Workspace
from caffe2.python.utils import ArgsToDict
from demitasse import _native


class _Functions(NamedTuple):
    forward: Callable[..., object]
    gradient: Callable[..., object] | None
    pass_workspace: bool


# An operator names its functions by a token, and may be run from a copy of its definition at any later time.
_by_token: dict[str, _Functions] = {}
_serial_numbers = itertools.count()


def _build(function: Any) -> Any:
    """A function stands for itself, and `(builder, args, kwargs)` for the function that the builder returns."""
    return function[0](*function[1], **function[2]) if isinstance(function, tuple) else function


def _register(f: Any, grad_f: Any, python_func_type: Any, pass_workspace: bool) -> dict[str, Any]:
    """Keeps the functions under a new token, and returns the arguments of an operator that calls them."""
    if python_func_type:
        pair = python_func_type(f)
        f, grad_f = pair.forward, pair.backward
    functions = _Functions(_build(f), _build(grad_f), pass_workspace)
    if not callable(functions.forward):
        raise TypeError(f"a Python operator needs a function, but got {functions.forward!r}")
    token = f"{getattr(functions.forward, '__name__', 'function')}:{next(_serial_numbers)}"
    _by_token[token] = functions
    return {"token": token, "pass_workspace": True} if pass_workspace else {"token": token}


def python_arguments(f: Any, grad_f: Any, python_func_type: Any, pass_workspace: bool) -> dict[str, Any]:
    """The arguments by which a `Python` operator finds its functions. Builders run once per operator created."""
    if not isinstance(f, tuple):
        return _register(f, grad_f, python_func_type, pass_workspace)
    assert grad_f is None or isinstance(grad_f, tuple), "f is a builder tuple, so grad_f must be one too"
    return {
        "pickled_builder": pickle.dumps(f),
        "pickled_grad_builder": pickle.dumps(grad_f) if grad_f else b"",
        "pass_workspace": pass_workspace,
    }


def CreatePythonOperator(
    f: Any,
    inputs: Any,
    outputs: Any,
    grad_f: Any = None,
    pass_workspace: bool = False,
    python_func_type: Any = None,
    *args: Any,
    **kwargs: Any,
) -> caffe2_pb2.OperatorDef:
    """Makes an operator that calls `f(inputs, outputs)` with two lists of tensors.

    `grad_f` gets the inputs, the outputs and the outputs' gradients as its inputs, and writes the inputs' gradients.
    """
    arguments = kwargs | _register(f, grad_f, python_func_type, pass_workspace)
    return CreateOperator("Python", inputs, outputs, *args, **arguments)


def _instantiate(definition: bytes) -> Callable[[list[Any], list[Any], _native.Workspace], object]:
    """Finds the function for a Python operator, or its gradient, that is being created."""
    operator = caffe2_pb2.OperatorDef.FromString(definition)
    arguments = ArgsToDict(operator.arg)
    is_gradient = operator.type.endswith("Gradient")
    if "token" in arguments:
        token = arguments["token"].decode()
        if token not in _by_token:
            raise RuntimeError(f'no Python function is registered as "{token}"; was the net built by another process?')
        forward, gradient, pass_workspace = _by_token[token]
        function = gradient if is_gradient else forward
    else:
        builder = arguments.get("pickled_grad_builder" if is_gradient else "pickled_builder")
        function = _build(pickle.loads(builder)) if builder else None
        pass_workspace = bool(arguments.get("pass_workspace"))
    if function is None:
        raise RuntimeError(f"this {operator.type} operator was made without {'grad_f' if is_gradient else 'f'}")
    if operator.type.startswith("PythonDLPack"):
        function = through_dlpack(function, operator.device_option)
    if pass_workspace:
        return lambda inputs, outputs, workspace: function(inputs, outputs, Workspace._wrap(workspace))
    return lambda inputs, outputs, _: function(inputs, outputs)


_native.set_python_operator_factory(_instantiate)
