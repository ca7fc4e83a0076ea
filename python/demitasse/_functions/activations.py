"""Activations. float32 runs the operator that nets run, and float64, which those lack, a formula."""

import math
from collections.abc import Callable
from typing import Any

from demitasse import _native
from demitasse._functions.elementwise import erf, exp, expm1, log, log1p, masked_fill, tanh, where
from demitasse._functions.operators import axis_of, local, real, run, widened
from demitasse._functions.reductions import amax
from demitasse._native import Tensor

__all__ = [
    "elu", "gelu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "log_softmax", "logsigmoid", "mish", "relu",
    "relu6", "selu", "sigmoid", "silu", "softmax", "softplus", "softsign",
]  # fmt: skip

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


def _activate(operator: str, input: Tensor, formula: Callable[[Tensor], Tensor], **arguments: Any) -> Tensor:
    input = real(local(input))
    if input.dtype is _native.float64:
        return formula(input)
    return run(operator, input.float(), **arguments).to(input.dtype)


def _negative_magnitude(x: Tensor) -> Tensor:
    """`-abs(x)`, whose slope at zero is that of the positive side."""
    return where(x < 0, x, -x)


def _softplus(x: Tensor) -> Tensor:
    return where(x < 0, 0, x) + log1p(exp(_negative_magnitude(x)))


def _sigmoid(x: Tensor) -> Tensor:
    power = exp(_negative_magnitude(x))
    return where(x < 0, power, 1) / (1 + power)


def _elu(x: Tensor, alpha: float) -> Tensor:
    return where(x > 0, x, alpha * expm1(where(x > 0, 0, x)))


def relu(input: Tensor) -> Tensor:
    """Replaces negative values by zero."""
    input = local(input)
    return run("Relu", input) if input.dtype is _native.float32 else masked_fill(input, input <= 0, 0)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    """`clamp`, with no gradient at the two limits."""
    input = local(input)
    return masked_fill(masked_fill(input, input <= min_val, min_val), input >= max_val, max_val)


def relu6(input: Tensor) -> Tensor:
    """Limits values to the range from zero to six."""
    return hardtanh(input, 0, 6)


def leaky_relu(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    """Scales the values that are not positive."""
    input = local(input)
    return where(input > 0, input, input * negative_slope)


def sigmoid(input: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return _activate("Sigmoid", input, _sigmoid)


def logsigmoid(input: Tensor) -> Tensor:
    """`log(sigmoid(x))`, without underflow."""
    return -softplus(-local(input), threshold=math.inf)


def hardsigmoid(input: Tensor) -> Tensor:
    """`relu6(x + 3) / 6`."""
    return _activate("HardSigmoid", input, lambda x: relu6(x + 3) / 6, alpha=1 / 6, beta=0.5)


def hardswish(input: Tensor) -> Tensor:
    """`x * hardsigmoid(x)`."""
    return local(input) * hardsigmoid(input)


def silu(input: Tensor) -> Tensor:
    """`x * sigmoid(x)`."""
    return _activate("Swish", input, lambda x: x * _sigmoid(x))


def mish(input: Tensor) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return _activate("Mish", input, lambda x: x * tanh(_softplus(x)))


def elu(input: Tensor, alpha: float = 1.0) -> Tensor:
    """Keeps positive values, and gives `alpha * (exp(x) - 1)` for the others."""
    input = real(local(input))
    return _elu(widened(input), alpha).to(input.dtype)


def selu(input: Tensor) -> Tensor:
    """`elu` with the constants that keep the mean and the variance."""
    return _activate("Selu", input, lambda x: _SELU_SCALE * _elu(x, _SELU_ALPHA))


def softsign(input: Tensor) -> Tensor:
    """`x / (1 + abs(x))`."""
    return _activate("Softsign", input, lambda x: x / (1 + x.abs()))


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, or `x` where `beta * x` is above the threshold."""
    input = real(local(input))
    scaled = widened(input) * beta
    return where(scaled > threshold, input, _activate("Softplus", scaled, _softplus) / beta).to(input.dtype)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution's mass below `x`. "tanh" approximates that."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f'approximate is {approximate!r}, but "none" or "tanh" is wanted')

    def formula(x: Tensor) -> Tensor:
        if approximate == "none":
            return x * (1 + erf(x / math.sqrt(2))) / 2
        return x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2

    return _activate("Gelu", input, formula, fast_gelu=approximate == "tanh")


def _shifted(x: Tensor, dim: int) -> Tensor:
    return x - amax(x.detach(), dim, keepdim=True)


def softmax(input: Tensor, dim: int, dtype: _native.dtype | None = None) -> Tensor:
    """Probabilities along `dim`, computed in `dtype` if that is given."""
    input = real(local(input).to(dtype=dtype))
    axis = axis_of(input, dim)
    if input.numel() == 0:
        return input.clone()
    if input.dtype is _native.float64 or input.ndim == 0:
        powers = exp(_shifted(input, axis))
        return powers / powers.sum(axis, keepdim=True)
    rows = input.float().transpose(axis, -1)
    return run("Softmax", rows, axis=-1).transpose(axis, -1).contiguous().to(input.dtype)


def log_softmax(input: Tensor, dim: int, dtype: _native.dtype | None = None) -> Tensor:
    """The logarithm of `softmax`, without underflow."""
    input = real(local(input).to(dtype=dtype))
    axis = axis_of(input, dim)
    if input.numel() == 0:
        return input.clone()
    shifted = _shifted(widened(input), axis)
    return (shifted - log(exp(shifted).sum(axis, keepdim=True))).to(input.dtype)
