"""Rewrites of a net in place. `demitasse.load` and `workspace.Predictor` do these and more by themselves."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from caffe2.python import core, utils, workspace
from caffe2.python.nomnigraph import NNModule, NodeRef


def _arguments(node: NodeRef) -> dict[str, Any]:
    return utils.ArgsToDict(node.annotation.operator_def.arg)


def _convolutions_before(nn: NNModule, kind: str) -> Iterator[tuple[NodeRef, NodeRef]]:
    """Each convolution whose result nothing reads but one operator of this kind, with that operator."""
    for conv in nn.controlFlow:
        if conv.name != "Conv" or conv.outputs[0] in nn._results:
            continue
        readers = conv.outputs[0].consumers
        if [reader.name for reader in readers] == [kind] and readers[0].inputs[0] is conv.outputs[0]:
            yield conv, readers[0]


def _absorb(nn: NNModule, conv: NodeRef, follower: NodeRef) -> None:
    """Lets a convolution write its follower's result, under another name if that is the name of its input."""
    (between,), (result,) = conv.outputs, follower.outputs
    nn.deleteNode(follower)
    if result.name == conv.inputs[0].name and result not in nn._results:
        renamed = nn.createUniqueDataNode(result.name) if result.consumers else between
        nn.replaceAllUsesWith(result, renamed)
        result = renamed
    nn.deleteEdge(conv, between)
    nn.createEdge(conv, result)


def _add_nnpack(nn: NNModule) -> None:
    for node in nn.operators:
        if node.name == "Conv" and _arguments(node).get("order", b"NCHW") == b"NCHW":
            node.annotation.operator_def.engine = "NNPACK"


def _fuse_relu(nn: NNModule) -> None:
    for conv, relu in _convolutions_before(nn, "Relu"):
        if conv.annotation.operator_def.engine == "NNPACK":
            _absorb(nn, conv, relu)
            # Engines are ignored here, so the type says what NNPACK read from the argument.
            conv._value = type(conv.operator)("ConvRelu")
            conv.annotation.operator_def.arg.append(utils.MakeArgument("activation", "Relu"))


def _fuse_batch_norm(nn: NNModule) -> None:
    """The folded weights are new blobs of the current workspace, so other nets can go on using the old ones."""
    for conv, norm in _convolutions_before(nn, "SpatialBN"):
        constants = [*conv.inputs[1:], *norm.inputs[1:]]
        is_known = all(not tensor.hasProducer() and workspace.HasBlob(tensor.name) for tensor in constants)
        is_same_order = _arguments(conv).get("order", b"NCHW") == _arguments(norm).get("order", b"NCHW")
        if not (is_known and is_same_order and _arguments(norm).get("is_test") and len(norm.outputs) == 1):
            continue
        weights, *bias, scale, shift, mean, variance = (workspace.FetchBlob(tensor.name) for tensor in constants)
        factor = scale / np.sqrt(variance + _arguments(norm).get("epsilon", 1e-5))
        folded = {"weights": (weights.T * factor).T, "bias": (sum(bias) - mean) * factor + shift}
        stem = conv.inputs[1].name
        for tensor in conv.inputs[1:]:
            nn.deleteEdge(tensor, conv)
        for role, values in folded.items():
            tensor = nn.createUniqueDataNode(f"{stem}_folded_{role}")
            while workspace.HasBlob(tensor.name):
                tensor = nn.createUniqueDataNode(f"{stem}_folded_{role}")
            place = conv.annotation.device_option if conv.annotation.hasDeviceOption() else None
            workspace.FeedBlob(tensor.name, np.ascontiguousarray(values, weights.dtype), place)
            nn.createEdge(tensor, conv)
        _absorb(nn, conv, norm)


_TRANSFORMS = {"AddNNPACK": _add_nnpack, "FuseNNPACKConvRelu": _fuse_relu, "FuseConvBN": _fuse_batch_norm}


class Transformer:
    """Each transform is a method that takes a net: `AddNNPACK`, `FuseNNPACKConvRelu` and `FuseConvBN`."""

    @classmethod
    def runTransform(cls, transform_name: str, net: core.Net) -> None:
        getattr(cls(), transform_name)(net)

    def __getattr__(self, transform_name: str) -> Callable[[core.Net], None]:
        if transform_name not in _TRANSFORMS:
            raise AttributeError(f'there is no transform "{transform_name}", only {list(_TRANSFORMS)}')
        return functools.partial(_apply, _TRANSFORMS[transform_name])


def _apply(transform: Callable[[NNModule], None], net: core.Net) -> None:
    nn = NNModule(net)
    transform(nn)
    net.Proto().CopyFrom(nn.convertToCaffe2Proto())


def fuseNNPACKConvRelu(net: core.Net) -> None:
    _apply(_fuse_relu, net)


def fuseConvBN(net: core.Net) -> None:
    _apply(_fuse_batch_norm, net)


def optimizeForMKLDNN(net: core.Net, training_mode: bool = False) -> None:
    raise NotImplementedError("there is no IDEEP device\nhelp: demitasse.load fuses the plain net for the CPU")
