"""Demitasse: the Caffe2 runtime, written anew in Rust, with tensors that other frameworks share without copying."""

import importlib as _importlib
import typing as _typing

from demitasse import _functions, _native
from demitasse import _pickling as _pickling
from demitasse._creation import (
    arange,
    cat,
    concat,
    concatenate,
    empty,
    empty_like,
    eye,
    full,
    full_like,
    linspace,
    manual_seed,
    ones,
    ones_like,
    rand,
    rand_like,
    randint,
    randn,
    randn_like,
    randperm,
    stack,
    zeros,
    zeros_like,
)
from demitasse._exchange import as_tensor, asarray, astensor, collate_to_array, from_dlpack, is_tensor, tensor
from demitasse._from_torch import from_torch
from demitasse._global.layout import placement
from demitasse._model import Model, Port, load
from demitasse._native import (
    Tensor,
    bfloat16,
    device,
    dtype,
    float16,
    float32,
    float64,
    from_numpy,
    int8,
    int16,
    int32,
    int64,
    string,
    uint8,
    uint16,
    uint32,
    uint64,
)
from demitasse._native import __version__ as __version__
from demitasse._quantize import quantize
from demitasse._recording import no_grad

# These stay out of `__all__`, where some would hide Python's own types.
bool, half, float, double, int, long = _native.bool_, float16, float32, float64, int32, int64

if _typing.TYPE_CHECKING:
    from demitasse import env as env
    from demitasse import nn as nn
    from demitasse import onnxruntime as onnxruntime
    from demitasse import ops as ops
    from demitasse import sbp as sbp

    def __getattr__(name: str) -> _typing.Callable[..., _typing.Any]:
        """The tensor functions. They stay out of `__all__`, where `sum` and others would hide Python's own."""

else:
    globals().update(_functions.FUNCTIONS)

    def __getattr__(name):
        if name in ("env", "nn", "onnxruntime", "ops", "optim", "sbp"):
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "Model", "Port", "Tensor", "arange", "as_tensor", "asarray", "astensor", "bfloat16", "cat", "collate_to_array",
    "concat", "concatenate", "device", "dtype", "empty", "empty_like", "eye", "float16", "float32", "float64",
    "from_dlpack", "from_numpy", "from_torch", "full", "full_like", "int8", "int16", "int32", "int64", "is_tensor",
    "linspace", "load", "manual_seed", "no_grad", "ones", "ones_like", "placement", "quantize", "rand", "rand_like",
    "randint", "randn", "randn_like", "randperm", "stack", "string", "tensor", "uint8", "uint16", "uint32", "uint64",
    "zeros", "zeros_like",
]  # fmt: skip
