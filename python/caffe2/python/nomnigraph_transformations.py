"""Transformations of a `nomnigraph.NNModule`."""

from caffe2.python import core, utils
from caffe2.python.nomnigraph import NNModule, NodeRef


def _transposed(nn: NNModule, tensor: NodeRef) -> NodeRef:
    transpose = nn.createNode(core.CreateOperator("NCHW2NHWC", [], []))
    result = nn.createUniqueDataNode(f"{tensor.name}_nhwc")
    nn.createEdge(tensor, transpose)
    nn.createEdge(transpose, result)
    return result


def transpose_network(nn: NNModule) -> None:
    """Makes each NCHW convolution an NHWC one. Every tensor that the net had keeps its name and its layout."""
    channels_last: dict[NodeRef, NodeRef] = {}
    for conv in nn.controlFlow:
        definition = conv.annotation.operator_def
        if conv.name != "Conv" or utils.ArgsToDict(definition.arg).get("order") == b"NHWC":
            continue
        others = [argument for argument in definition.arg if argument.name != "order"]
        new = nn.createNode(definition)
        del new.annotation.operator_def.arg[:]
        new.annotation.operator_def.arg.extend([*others, utils.MakeArgument("order", "NHWC")])
        image, weights, *bias = conv.inputs
        for tensor in image, weights:
            if tensor not in channels_last:
                channels_last[tensor] = _transposed(nn, tensor)
        for tensor in channels_last[image], channels_last[weights], *bias:
            nn.createEdge(tensor, new)

        (result,) = conv.outputs
        channels_last[result] = nn.createUniqueDataNode(f"{result.name}_nhwc")
        back = nn.createNode(core.CreateOperator("NHWC2NCHW", [], []))
        nn.createEdge(new, channels_last[result])
        nn.createEdge(channels_last[result], back)
        nn.replaceProducer(result, back)
        nn.deleteNode(conv)
