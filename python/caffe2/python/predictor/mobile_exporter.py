"""Saving a net as an init net, which holds the weights, and a predict net."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from caffe2.proto import caffe2_pb2
from caffe2.python import core, utils
from caffe2.python.predictor._statistics import with_running_statistics

_FILLS = {
    "bool": "GivenTensorBoolFill",
    "float32": "GivenTensorFill",
    "int16": "GivenTensorInt16Fill",
    "int32": "GivenTensorIntFill",
    "int64": "GivenTensorInt64Fill",
    "object": "GivenTensorStringFill",
    "uint8": "GivenTensorByteStringToUInt8Fill",
}


def add_tensor(net: caffe2_pb2.NetDef, name: Any, blob: np.ndarray[Any, Any]) -> None:
    """Adds an operator that fills a blob with an array's values."""
    if blob.dtype.name not in _FILLS:
        raise TypeError(f'"{name}" is {blob.dtype}, but an init net can hold only {", ".join(_FILLS)}')
    values = [blob.tobytes()] if blob.dtype == np.uint8 else blob
    arguments = [utils.MakeArgument("shape", blob.shape), utils.MakeArgument("values", values)]
    net.op.add(type=_FILLS[blob.dtype.name], output=[str(name)], arg=arguments)


def Export(workspace: Any, net: Any, params: Iterable[Any]) -> tuple[caffe2_pb2.NetDef, caffe2_pb2.NetDef]:
    """The init net and the predict net. The running statistics of batch norms are kept, whether listed or not.

    The inputs are what else the net reads from outside, and the outputs what it writes and never reads.
    """
    init_net, predict_net = caffe2_pb2.NetDef(), caffe2_pb2.NetDef()
    predict_net.CopyFrom(net if isinstance(net, caffe2_pb2.NetDef) else net.Proto())
    weights = with_running_statistics(predict_net, map(str, params))
    ssa, last_versions = core.get_ssa(predict_net)
    reads = dict.fromkeys(read for inputs, _ in ssa for read in inputs)
    inputs = [name for name, version in reads if version == 0 and name not in weights]
    unread = (write for _, outputs in ssa for write in outputs if write not in reads)
    outputs = [name for name, version in unread if version == last_versions[name] and name not in weights]

    for name in weights:
        add_tensor(init_net, name, workspace.FetchBlob(name))
    for name in inputs:
        add_tensor(init_net, name, np.zeros((1, 1), np.float32))
    predict_net.external_input[:] = list(dict.fromkeys([*inputs, *predict_net.external_input]))
    predict_net.external_output[:] = outputs
    return init_net, predict_net
