"""What the tensor functions are made of: declared operators, PyTorch's type rules, and gradients given as functions."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

from demitasse import _native
from demitasse._creation import full_like
from demitasse._exchange import as_tensor, tensor
from demitasse._native import Tensor

Operand: TypeAlias = Tensor | float
Backward: TypeAlias = Callable[[Tensor], Tensor]

_HALVES = (_native.float16, _native.bfloat16)


@lru_cache(maxsize=1024)
def _definition(operator: str, **arguments: Any) -> bytes:
    from caffe2.proto.caffe2_pb2 import OperatorDef
    from caffe2.python.utils import MakeArgument

    definition = OperatorDef(type=operator, arg=[MakeArgument(*pair) for pair in arguments.items()])
    return bytes(definition.SerializeToString())


def run_all(operator: str, *inputs: Tensor, output_count: int, **arguments: Any) -> list[Tensor]:
    """Runs a declared operator. If an input requires grad, the tape records the operator's declared gradient."""
    outputs: list[Any] = _native.call_operator(_definition(operator, **arguments), inputs, output_count)
    return outputs


def run(operator: str, *inputs: Tensor, **arguments: Any) -> Tensor:
    """`run_all` for one output."""
    return run_all(operator, *inputs, output_count=1, **arguments)[0]


def local(value: Any) -> Tensor:
    """A tensor, an array or a list as a tensor."""
    if isinstance(value, Tensor):
        return value
    if getattr(value, "is_global", False):
        raise TypeError("this function takes no global tensor\nhelp: give it to_local(), or use the tensor's methods")
    return as_tensor(value)


def axis_of(input: Tensor, dim: int) -> int:
    """`dim`, counted from the front. A tensor without dimensions counts as having one."""
    rank = max(input.ndim, 1)
    if not -rank <= dim < rank:
        raise IndexError(f"dim is {dim}, but the tensor has {input.ndim} dimensions")
    return dim % rank


def widened(input: Tensor) -> Tensor:
    """The tensor in a type that the operators compute in."""
    if input.dtype.is_floating_point:
        return input.float() if input.dtype in _HALVES else input
    return input if input.dtype is _native.uint64 else input.long()


def real(input: Tensor) -> Tensor:
    """The tensor if it holds floating-point numbers, and else a float32 copy."""
    return input if input.dtype.is_floating_point else input.float()


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


def promoted(a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    """Two operands as tensors of the type that their sum would have. A number gets no dimensions."""
    if _is_number(a) and _is_number(b):
        a = tensor(a)
    operands: list[Any] = [operand if _is_number(operand) else local(operand) for operand in (a, b)]
    probes: list[Any] = [
        operand if _is_number(operand) else _native.zeros([0] * min(operand.ndim, 1), operand.dtype, None)
        for operand in operands
    ]
    dtype = (probes[0] + probes[1]).dtype
    first, second = (
        _native.zeros([], dtype, None).fill_(operand) if _is_number(operand) else operand.to(dtype)
        for operand in operands
    )
    return first, second


def records(*inputs: Tensor) -> bool:
    """Whether a result of these inputs would go on the tape."""
    if not any(input.requires_grad for input in inputs):
        return False
    is_recording = _native.set_recording(False)
    _native.set_recording(is_recording)
    return is_recording


def recorded(result: Tensor, *sources: tuple[Tensor, Backward]) -> Tensor:
    """`result`, recorded as computed from each source, whose function turns the result's gradient into its own.

    It serves the operators that declare no gradient, or one for float32 alone. The functions must read only tensors
    that the caller cannot change.
    """
    shape = result.shape

    def record(input: Tensor, values: Tensor, backward: Backward) -> Tensor:
        return input._derive(values, lambda gradient: backward(gradient.reshape(shape)))

    wanted = [(input, backward) for input, backward in sources if input.requires_grad]
    for position, (input, backward) in enumerate(wanted):
        # The tape takes one source at a time. Adding a negative zero changes no number.
        result = (
            result + record(input, full_like(result, -0.0), backward) if position else record(input, result, backward)
        )
    return result


def with_slopes(result: Tensor, *sources: tuple[Tensor, Callable[[], Tensor]]) -> Tensor:
    """`recorded` for an element-wise result. Each function computes the result's slope by its source."""

    def source(input: Tensor, slope: Tensor) -> tuple[Tensor, Backward]:
        return input.to(result.device).expand(result.shape), lambda gradient: gradient * slope

    return recorded(result, *(source(input, slope()) for input, slope in sources if records(input)))
