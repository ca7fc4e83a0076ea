"""The gradients of `Do`, `If` and `While`, under Caffe2's names. The backward pass has them built in."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from caffe2.proto import caffe2_pb2
from caffe2.python._core import cloning
from caffe2.python._core.gradients import operator_gradient

_Made: TypeAlias = tuple[list[caffe2_pb2.OperatorDef], list[str | None]]


def getNetArgument(op: caffe2_pb2.OperatorDef, net_name: str) -> caffe2_pb2.NetDef | None:
    return next((argument.n for argument in op.arg if argument.name == net_name), None)


def gen_do_gradient(op: caffe2_pb2.OperatorDef, g_output: Sequence[Any]) -> _Made:
    """A `Do` that runs the backward pass on the blobs that the forward one left in the scope."""
    return operator_gradient(op, g_output, is_built_in=True)


def gen_if_gradient(op: caffe2_pb2.OperatorDef, g_output: Sequence[Any]) -> _Made:
    """An `If` on the same condition. An input that only the other branch reaches gets zeros."""
    return operator_gradient(op, g_output, is_built_in=True)


def gen_while_gradient(op: caffe2_pb2.OperatorDef, g_output: Sequence[Any]) -> _Made:
    """A `While` that takes the passes back out of the body's scope, and adds up the gradients of what they all read."""
    return operator_gradient(op, g_output, is_built_in=True)


def disambiguate_grad_if_op_output(grad_op: caffe2_pb2.OperatorDef, idx: int, new_grad_output: str) -> None:
    """Renames an output of an `If`, in its branches too."""
    cloning.control_op_remap(grad_op, "", {grad_op.output[idx]: new_grad_output})
    grad_op.output[idx] = new_grad_output
