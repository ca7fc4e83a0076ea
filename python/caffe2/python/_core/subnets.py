"""The backward pass of a net that an operator holds."""

from collections.abc import Iterable, Mapping
from typing import Any

from caffe2.proto import caffe2_pb2
from caffe2.python._core.gradients import GradientRegistry
from caffe2.python.utils import MakeArgument
from demitasse import _native


def operator(kind: str, inputs: Iterable[Any], outputs: Iterable[Any], **arguments: Any) -> caffe2_pb2.OperatorDef:
    """An operator to which no scope applies."""
    made = [MakeArgument(name, value) for name, value in arguments.items()]
    return caffe2_pb2.OperatorDef(type=kind, input=map(str, inputs), output=map(str, outputs), arg=made)


def read_first(operators: Iterable[caffe2_pb2.OperatorDef]) -> list[str]:
    """The blobs that are read before they are written, in that order."""
    found: dict[str, bool] = {}
    for each in operators:
        for name, is_read in [(name, True) for name in each.input] + [(name, False) for name in each.output]:
            found.setdefault(name, is_read)
    return [name for name, is_read in found.items() if is_read]


def written(operators: Iterable[caffe2_pb2.OperatorDef]) -> list[str]:
    return list(dict.fromkeys(name for each in operators for name in each.output))


def differentiate(
    operators: Iterable[caffe2_pb2.OperatorDef], seeds: Mapping[str, str], inputs: Iterable[str]
) -> tuple[list[caffe2_pb2.OperatorDef], dict[str, str]]:
    """The backward pass, and the dense gradient of the value that each of `inputs` has before the operators run.

    Each gradient lies in a blob of its own, which is no seed. Inputs that none reaches are left out.
    """
    body = [each.SerializeToString() for each in operators]
    named_seeds = {str(blob): str(seed) for blob, seed in seeds.items()}
    backward, gradients = _native.body_backward(body, named_seeds, list(map(str, inputs)), GradientRegistry._makers())
    return list(map(caffe2_pb2.OperatorDef.FromString, backward)), gradients
