"""The backward pass of a net that an operator holds."""

from collections.abc import Iterable, Mapping
from typing import Any

from caffe2.proto import caffe2_pb2
from caffe2.python._core.blob import GradientSlice
from caffe2.python._core.gradients import GradientRegistry
from caffe2.python.utils import MakeArgument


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
    # A blob may be overwritten, so its first value gets a name. `Alias` hands a gradient on without an operator.
    entries = {name: f"{name} (on entry)" for name in inputs}
    aliases = [operator("Alias", [entry], [name]) for name, entry in entries.items()]
    # The gradient of `Copy` reads its input for the device alone, which would keep a loop from overwriting it.
    body = [operator("Alias", each.input, each.output) if each.type == "Copy" else each for each in operators]
    backward, found = GradientRegistry.GetBackwardPass([*aliases, *body], dict(seeds))
    by_name = {str(blob): gradient for blob, gradient in found.items()}
    gradients: dict[str, str] = {}
    for name, gradient in ((name, by_name[entry]) for name, entry in entries.items() if entry in by_name):
        gradients[name], taken = f"{name}_own_grad", {*seeds.values(), *gradients.values()}
        if isinstance(gradient, GradientSlice):
            backward.append(operator("SparseToDense", [*gradient, name], [gradients[name]]))
        elif gradient in taken:
            backward.append(operator("Copy", [gradient], [gradients[name]]))
        else:
            gradients[name] = str(gradient)
    return backward, gradients
