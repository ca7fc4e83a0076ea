"""The weights that a model's list of parameters leaves out."""

from collections.abc import Iterable

from caffe2.proto import caffe2_pb2
from caffe2.python import core


def with_running_statistics(net: caffe2_pb2.NetDef, parameters: Iterable[str], inputs: Iterable[str] = ()) -> list[str]:
    """The parameters, followed by the means and variances that the net's batch norms read and nothing else gives."""
    given_outside = core.get_undefined_blobs(core.get_ssa(net)[0]) - set(inputs)
    statistics = [name for op in net.op if op.type == "SpatialBN" for name in op.input[3:5] if name in given_outside]
    return list(dict.fromkeys([*parameters, *statistics]))
