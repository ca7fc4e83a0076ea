"""Batch norm over the batches of all devices of a process."""

from collections import deque
from collections.abc import Sequence

from caffe2.proto import caffe2_pb2
from caffe2.python import core, utils
from caffe2.python._parallel.replicas import Replicas

# The operator that gives one device's sums, and which of the batch norm's inputs it reads.
_SUMS = {"SpatialBN": ("ChannelStats", [0]), "SpatialBNGradient": ("ChannelBackpropStats", [0, 3, 4, 2])}


def _needs_sums(operator: caffe2_pb2.OperatorDef) -> bool:
    return operator.type in _SUMS and not utils.ArgsToDict(operator.arg).get("is_test")


def _add_together(net: core.Net, replicas: Replicas, operators: Sequence[caffe2_pb2.OperatorDef]) -> None:
    kind, positions = _SUMS[operators[0].type]
    order = utils.ArgsToDict(operators[0].arg).get("order")
    sums = [[core.BlobReference(f"{operator.output[-1]}_sums_{part}") for part in (0, 1)] for operator in operators]
    for operator, names in zip(operators, sums, strict=True):
        inputs = [core.BlobReference(operator.input[position]) for position in positions]
        getattr(net, kind)(inputs, names, order=order, device_option=operator.device_option)
    for names in map(list, zip(*sums, strict=True)):
        replicas.add_up(net, names)
        replicas.spread(net, names)
    for operator, names in zip(operators, sums, strict=True):
        operator.input.extend(map(str, names))
        operator.arg.append(utils.MakeArgument("num_batches", len(operators)))
    net.extend_ops(operators)


def combine(net: core.Net, replicas: Replicas) -> None:
    """Reorders the net so that the devices reach each batch norm together, and share their sums there."""
    lanes: dict[int, deque[caffe2_pb2.OperatorDef]] = {device: deque() for device in replicas.devices}
    before, after, late = list[caffe2_pb2.OperatorDef](), list[caffe2_pb2.OperatorDef](), set[str]()
    for operator in caffe2_pb2.NetDef.FromString(net.Proto().SerializeToString()).op:
        devices = (replicas.device_of(name) for name in [*operator.output, *operator.input])
        device = next((device for device in devices if device is not None), None)
        if device is None and late.isdisjoint(operator.input):
            before.append(operator)
            continue
        (after if device is None else lanes[device]).append(operator)
        late.update(operator.output)
    if len({sum(map(_needs_sums, lane)) for lane in lanes.values()}) > 1:
        raise ValueError("combine_spatial_bn needs the same batch norms on every device")
    del net.Proto().op[:]
    net.extend_ops(before)
    while True:
        for lane in lanes.values():
            while lane and not _needs_sums(lane[0]):
                net.extend_ops([lane.popleft()])
        if not any(lanes.values()):
            break
        _add_together(net, replicas, [lane.popleft() for lane in lanes.values()])
    net.extend_ops(after)
