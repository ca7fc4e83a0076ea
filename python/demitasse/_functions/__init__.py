"""The everyday tensor functions, spelled as in PyTorch. Each is a function of `demitasse` and a method of `Tensor`.

A function is written once, in the module for its kind, and listed in that module's `__all__`. The tables here follow
from those lists, and a test holds each entry against PyTorch.
"""

import functools
from collections.abc import Callable
from typing import Any

from demitasse._functions import activations, elementwise, methods, reductions, selection
from demitasse._functions.operators import local
from demitasse._native import Tensor

_MODULES = (activations, elementwise, reductions, selection)
# `Tensor` has these in Rust. They are functions too.
_NATIVE_REDUCTIONS = ("all", "any", "argmax", "argmin", "max", "mean", "min", "sum")
_NATIVE_OTHERS = (
    "abs",
    "clone",
    "flatten",
    "narrow",
    "numel",
    "permute",
    "reshape",
    "squeeze",
    "transpose",
    "unsqueeze",
)
# These have a twin that ends in `_`.
_IN_PLACE = (
    "ceil", "clamp", "clamp_max", "clamp_min", "clip", "exp", "floor", "log", "masked_fill", "neg", "pow", "relu",
    "round", "scatter", "scatter_add", "sigmoid", "sqrt", "tanh", "tril", "triu",
)  # fmt: skip
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


def _with_numpy_names(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets `axis` and `keepdims` stand for `dim` and `keepdim`, as PyTorch does."""

    @functools.wraps(function)
    def renaming(*arguments: Any, **keywords: Any) -> Any:
        for theirs in _NUMPY_NAMES.keys() & keywords.keys() if keywords else ():
            if _NUMPY_NAMES[theirs] in keywords:
                raise TypeError(f"{theirs} and {_NUMPY_NAMES[theirs]} are both given")
            keywords[_NUMPY_NAMES[theirs]] = keywords.pop(theirs)
        return function(*arguments, **keywords)

    return renaming


def _reduction(name: str) -> Callable[..., Any]:
    """A reduction of the Rust class, with the forms of it that PyTorch adds."""
    native = getattr(Tensor, name)
    of_two = {"max": elementwise.maximum, "min": elementwise.minimum}.get(name)

    @functools.wraps(native)
    def method(self: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
        if of_two and isinstance(dim, Tensor):
            return of_two(self, dim)
        if options and name in ("sum", "mean") and (dtype := options.pop("dtype", None)):
            return native(self.to(dtype), dim, keepdim, **options).to(dtype)
        return native(self, dim, keepdim, **options)

    return _with_numpy_names(method)


def _calling_method(name: str) -> Callable[..., Any]:
    def function(input: Any, *arguments: Any, **keywords: Any) -> Any:
        owner = input if getattr(input, "is_global", False) else local(input)
        return getattr(owner, name)(*arguments, **keywords)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = getattr(Tensor, name).__doc__
    return function


def _listed(module: Any) -> dict[str, Any]:
    """What a module lists in `__all__`. The functions that a factory has made get their names here."""
    found = {name: getattr(module, name) for name in module.__all__}
    for name, function in found.items():
        if "<locals>" in getattr(function, "__qualname__", ""):
            function.__name__ = function.__qualname__ = name
        if callable(function) and "dim" in function.__code__.co_varnames:
            found[name] = _with_numpy_names(function)
    return found


# A global tensor has these methods too, since each rank can apply them to its own part.
ELEMENTWISE = {*_listed(activations), *_listed(elementwise)} - {
    "allclose",
    "equal",
    "log_softmax",
    "masked_fill",
    "softmax",
}
FUNCTIONS = {name: function for module in _MODULES for name, function in _listed(module).items()}
METHODS = FUNCTIONS | _listed(methods) | {f"{name}_": methods.in_place(FUNCTIONS[name]) for name in _IN_PLACE}
FUNCTIONS |= {name: _calling_method(name) for name in (*_NATIVE_REDUCTIONS, *_NATIVE_OTHERS)}

for _name, _method in (METHODS | {name: _reduction(name) for name in _NATIVE_REDUCTIONS}).items():
    setattr(Tensor, _name, _method)
