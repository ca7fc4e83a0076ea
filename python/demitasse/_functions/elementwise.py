"""Functions that work element by element, with broadcasting."""

import math
import operator
from collections.abc import Callable
from typing import Any

from demitasse import _native
from demitasse._creation import zeros, zeros_like
from demitasse._functions.operators import (
    Operand,
    local,
    promoted,
    real,
    recorded,
    records,
    run,
    widened,
    with_slopes,
)
from demitasse._native import Tensor

__all__ = [
    "acos", "acosh", "add", "allclose", "asin", "asinh", "atan", "atanh", "ceil", "clamp", "clamp_max", "clamp_min",
    "clip", "cos", "cosh", "div", "eq", "equal", "erf", "exp", "expm1", "floor", "floor_divide", "fmod", "ge", "gt",
    "isclose", "isfinite", "isinf", "isnan", "le", "lerp", "log", "log1p", "log2", "log10", "logical_and",
    "logical_not", "logical_or", "logical_xor", "lt", "masked_fill", "maximum", "minimum", "mul", "nan_to_num", "ne",
    "neg", "pow", "reciprocal", "remainder", "round", "rsqrt", "sign", "sin", "sinh", "sqrt", "square", "sub", "tan",
    "tanh", "trunc", "where",
]  # fmt: skip

_Unary = Callable[[Tensor], Tensor]
_Binary = Callable[[Tensor, Operand], Tensor]


def real_function(operator: str, slope: Callable[[Tensor, Tensor], Tensor] | None = None) -> _Unary:
    """The operator as a function of real numbers, which gives float32 for integers.

    `slope` is its derivative from `x` and `y`, where the declared gradient is missing or takes float32 alone.
    """

    def function(input: Tensor) -> Tensor:
        input = real(local(input))
        x = widened(input)
        if slope is None:
            return run(operator, x).to(input.dtype)
        y = run(operator, x.detach())
        return with_slopes(y, (x, lambda: slope(x.detach(), y))).to(input.dtype)

    function.__doc__ = f"The operator `{operator.removeprefix('onnx::')}` of each element."
    return function


def _rounding(operator: str) -> _Unary:
    """The operator as a function that leaves integers as they are, and whose gradient is zero."""
    of_reals = real_function(operator, lambda x, y: zeros_like(x))

    def function(input: Tensor) -> Tensor:
        input = local(input)
        return of_reals(input) if input.dtype.is_floating_point else input.clone()

    function.__doc__ = of_reals.__doc__
    return function


def _sign_of(symbol: str, combine: Callable[[Any, Any], Any]) -> _Binary:
    def function(input: Tensor, other: Operand) -> Tensor:
        result: Tensor = combine(input if isinstance(input, int | float) else local(input), other)
        return result

    function.__doc__ = f"`input {symbol} other`."
    return function


def _logical(symbol: str, combine: Callable[[Any, Any], Any]) -> _Binary:
    function = _sign_of(symbol, lambda a, b: combine(a != 0, local(b) != 0))
    function.__doc__ = f"The logical {symbol} of each pair, where every number but zero is true."
    return function


exp = real_function("Exp")
log = real_function("Log")
sqrt = real_function("Sqrt")
expm1 = real_function("onnx::Expm1", lambda x, y: y + 1)
log1p = real_function("Log1p", lambda x, y: 1 / (1 + x))
erf = real_function("Erf", lambda x, y: 2 / math.sqrt(math.pi) * exp(-x * x))
sin = real_function("Sin", lambda x, y: run("Cos", x))
cos = real_function("Cos", lambda x, y: -run("Sin", x))
tan = real_function("Tan", lambda x, y: 1 + y * y)
asin = real_function("Asin", lambda x, y: 1 / sqrt(1 - x * x))
acos = real_function("Acos", lambda x, y: -1 / sqrt(1 - x * x))
atan = real_function("Atan", lambda x, y: 1 / (1 + x * x))
sinh = real_function("Sinh", lambda x, y: run("Cosh", x))
cosh = real_function("Cosh", lambda x, y: run("Sinh", x))
tanh = real_function("Tanh", lambda x, y: 1 - y * y)
asinh = real_function("onnx::Asinh", lambda x, y: 1 / sqrt(x * x + 1))
acosh = real_function("onnx::Acosh", lambda x, y: 1 / sqrt(x * x - 1))
atanh = real_function("onnx::Atanh", lambda x, y: 1 / (1 - x * x))
floor = _rounding("Floor")
ceil = _rounding("Ceil")
round = _rounding("onnx::Round")
mul = _sign_of("*", operator.mul)
pow = _sign_of("**", operator.pow)
eq = _sign_of("==", operator.eq)
ne = _sign_of("!=", operator.ne)
lt = _sign_of("<", operator.lt)
le = _sign_of("<=", operator.le)
gt = _sign_of(">", operator.gt)
ge = _sign_of(">=", operator.ge)
logical_and = _logical("and", operator.and_)
logical_or = _logical("or", operator.or_)
logical_xor = _logical("xor", operator.xor)


def logical_not(input: Tensor) -> Tensor:
    """Where the elements are zero or false."""
    return local(input) == 0


def neg(input: Tensor) -> Tensor:
    """`-input`."""
    return -local(input)


def square(input: Tensor) -> Tensor:
    """`input * input`."""
    return local(input) ** 2


def reciprocal(input: Tensor) -> Tensor:
    """`1 / input`."""
    return 1 / local(input)


def rsqrt(input: Tensor) -> Tensor:
    """`1 / sqrt(input)`."""
    return 1 / sqrt(input)


def log2(input: Tensor) -> Tensor:
    """The logarithm to the base 2."""
    return _log_to_base(input, 2)


def log10(input: Tensor) -> Tensor:
    """The logarithm to the base 10."""
    return _log_to_base(input, 10)


def _log_to_base(input: Tensor, base: int) -> Tensor:
    # In float64, a power of the base comes out as a whole float32.
    input = real(local(input))
    return (log(input.double()) / math.log(base)).to(input.dtype)


def sign(input: Tensor) -> Tensor:
    """-1, 0 or 1."""
    input = local(input)
    y = ((input > 0).long() - (input < 0).long()).to(input.dtype)
    return with_slopes(y, (input, lambda: zeros_like(y)))


def trunc(input: Tensor) -> Tensor:
    """Rounds toward zero."""
    return where(local(input) < 0, ceil(input), floor(input))


def add(input: Tensor, other: Operand, *, alpha: float = 1) -> Tensor:
    """`input + alpha * other`."""
    return local(input) + (other if alpha == 1 else alpha * other)


def sub(input: Tensor, other: Operand, *, alpha: float = 1) -> Tensor:
    """`input - alpha * other`."""
    return local(input) - (other if alpha == 1 else alpha * other)


def div(input: Tensor, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """`input / other`, rounded if `rounding_mode` is "floor" or "trunc"."""
    if rounding_mode is None:
        return local(input) / other
    if rounding_mode not in ("floor", "trunc"):
        raise ValueError(f'rounding_mode is {rounding_mode!r}, but None, "floor" or "trunc" is wanted')
    a, b = promoted(input, other)
    quotient = _quotient(widened(a.detach()), widened(b.detach()), rounding_mode == "floor")
    return with_slopes(quotient, *((each, lambda: zeros_like(quotient)) for each in (a, b))).to(a.dtype)


def _quotient(a: Tensor, b: Tensor, rounds_down: bool) -> Tensor:
    if a.dtype.is_floating_point and not rounds_down:
        return trunc(a / b)
    rest = run("onnx::Fmod", a, b)
    whole = where(b == 0, a / b, round((a - rest) / b)) if a.dtype.is_floating_point else run("Div", a, b)
    if not rounds_down:
        return whole
    was_rounded_up = (rest != 0) & (b != 0) & ((rest < 0) != (b < 0))
    return whole - was_rounded_up.to(whole.dtype)


def floor_divide(input: Operand, other: Operand) -> Tensor:
    """`input // other`."""
    return div(*promoted(input, other), rounding_mode="floor")


def _remainder(operator: str, rounding_mode: str, input: Operand, other: Operand) -> Tensor:
    a, b = promoted(input, other)
    x, y = widened(a.detach()), widened(b.detach())
    rest = run(operator, x, y)
    slopes = (a, lambda: zeros_like(rest) + 1), (b, lambda: -div(x, y, rounding_mode=rounding_mode))
    return with_slopes(rest, *slopes).to(a.dtype)


def remainder(input: Operand, other: Operand) -> Tensor:
    """`input % other`, which has the sign of `other`."""
    return _remainder("onnx::Mod", "floor", input, other)


def fmod(input: Operand, other: Operand) -> Tensor:
    """The remainder with the sign of `input`."""
    return _remainder("onnx::Fmod", "trunc", input, other)


def _extreme(operator: str, loses: _Binary, input: Operand, other: Operand, share_of_tie: float) -> Tensor:
    """The larger or smaller of two. Where they are equal, `input` gets that share of the gradient."""
    a, b = promoted(input, other)
    result = run(operator, widened(a.detach()), widened(b.detach()))

    def slope(own: Tensor, rival: Tensor, share: float) -> Tensor:
        return (~loses(own, rival)).to(result.dtype) - (1 - share) * (own == rival).to(result.dtype)

    slopes = (a, lambda: slope(a, b, share_of_tie)), (b, lambda: slope(b, a, 1 - share_of_tie))
    return with_slopes(result, *slopes).to(a.dtype)


def maximum(input: Tensor, other: Operand) -> Tensor:
    """The larger of each pair. A NaN wins."""
    return _extreme("onnx::Max", lt, input, other, 0.5)


def minimum(input: Tensor, other: Operand) -> Tensor:
    """The smaller of each pair. A NaN wins."""
    return _extreme("onnx::Min", gt, input, other, 0.5)


def clamp_min(input: Tensor, min: Operand) -> Tensor:
    """Raises the elements below `min` to it."""
    return _extreme("onnx::Max", lt, input, min, 1)


def clamp_max(input: Tensor, max: Operand) -> Tensor:
    """Lowers the elements above `max` to it."""
    return _extreme("onnx::Min", gt, input, max, 1)


def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Limits the elements to the range from `min` to `max`."""
    if min is None and max is None:
        raise ValueError("clamp needs min or max")
    raised = input if min is None else clamp_min(input, min)
    return raised if max is None else clamp_max(raised, max)


clip = clamp


def where(condition: Tensor, input: Operand, other: Operand) -> Tensor:
    """`input` where the condition holds, and `other` elsewhere."""
    condition = local(condition)
    if condition.dtype is not _native.bool_:
        raise TypeError(f"the condition holds {condition.dtype}, but truth values are wanted")
    a, b = promoted(input, other)
    result = run("onnx::Where", condition, a.detach(), b.detach())
    if not records(a, b):
        return result
    mask = condition.clone()

    def source(operand: Tensor, is_chosen: Tensor) -> tuple[Tensor, _Unary]:
        def backward(gradient: Tensor) -> Tensor:
            return run("onnx::Where", is_chosen, gradient, zeros((), dtype=gradient.dtype))

        return operand.to(result.device).expand(result.shape), backward

    return recorded(result, source(a, mask), source(b, ~mask))


def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """A copy with `value` where the mask is true."""
    input = local(input)
    return where(mask, zeros((), dtype=input.dtype).fill_(value), input)


def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """`input + weight * (end - input)`."""
    return local(input) + weight * (end - local(input))


def isnan(input: Tensor) -> Tensor:
    """Where the elements are not a number."""
    input = local(input)
    return input != input


def isinf(input: Tensor) -> Tensor:
    """Where the elements are infinite."""
    input = local(input)
    return (input == math.inf) | (input == -math.inf)


def isfinite(input: Tensor) -> Tensor:
    """Where the elements are neither infinite nor NaN."""
    return ~(isnan(input) | isinf(input))


_LARGEST = {
    _native.float16: 65504.0,
    _native.bfloat16: (2 - 2**-7) * 2.0**127,
    _native.float32: (2 - 2**-23) * 2.0**127,
    _native.float64: (2 - 2**-52) * 2.0**1023,
}


def nan_to_num(input: Tensor, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    """Replaces NaN and the infinities, those by default by the type's largest numbers."""
    input = local(input)
    if not input.dtype.is_floating_point:
        return input.clone()
    largest = _LARGEST[input.dtype]
    result = masked_fill(input, isnan(input), nan)
    result = masked_fill(result, input == math.inf, largest if posinf is None else posinf)
    return masked_fill(result, input == -math.inf, -largest if neginf is None else neginf)


def isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Where the difference is at most `atol + rtol * abs(other)`."""
    a, b = (real(widened(each.detach())) for each in promoted(input, other))
    gap = (a - b).abs()
    close = (a == b) | (isfinite(gap) & (gap <= atol + rtol * b.abs()))
    return close | (isnan(a) & isnan(b)) if equal_nan else close


def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Whether `isclose` holds everywhere."""
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


def equal(input: Tensor, other: Tensor) -> bool:
    """Whether the shapes and all elements are equal."""
    return local(input).shape == local(other).shape and bool((local(input) == other).all())
