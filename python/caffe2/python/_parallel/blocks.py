"""Block-wise model update filtering (Chen and Huo, 2016): copies train apart, and their mean drives one more step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from caffe2.python import core
from caffe2.python._parallel.replicas import Replicas


class BlockNets(NamedTuple):
    start: core.Net
    """Takes the first device's parameters for the merged model, at rest."""
    merge: core.Net
    """Moves the merged model towards the mean of the copies, and gives it to each of them."""


def build(
    replicas: Replicas, world: Any, stems: Sequence[str], rate: float, momentum: float | None, nesterov: bool
) -> BlockNets:
    count = len(replicas.devices) * replicas.shards
    momentum = 1 - 1 / count if momentum is None else float(momentum)
    start, merge = core.Net("global_model_init"), core.Net("global_model")
    for stem in stems:
        copies = replicas.copies(stem)
        param = copies[0]
        with core.DeviceScope(replicas.leader):
            merged = start.Copy(param, param + "_g")
            velocity = start.ConstantFill(param, param + "_v", value=0.0)
            replicas.add_up(merge, copies)
            if world is not None:
                merge.Allreduce([world, param], param)
            gap = merge.Sub([merge.Scale(param, scale=1 / count), merged])
            faster = merge.Add([merge.Scale(velocity, scale=momentum), merge.Scale(gap, scale=float(rate))])
            merge.Add([merged, faster], merged)
            if nesterov:
                merge.Sub([merged, merge.Scale(merge.Sub([faster, velocity]), scale=momentum)], merged)
            merge.Copy(faster, velocity)
            merge.Copy(merged, param)
        replicas.spread(merge, copies)
    return BlockNets(start, merge)


def reset_momenta(net: core.Net, training_net: core.Net) -> None:
    """Lets `net` clear the momentum that each copy has gathered during a block."""
    for update in training_net.Proto().op:
        if update.type == "MomentumSGDUpdate":
            momentum = core.BlobReference(update.input[1])
            net.ConstantFill(momentum, momentum, value=0.0, device_option=update.device_option)
