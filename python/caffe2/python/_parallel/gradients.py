"""The sum of the replicas' gradients: in a few buffers, each reduced while the backward pass fills the next."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from caffe2.python import core, workspace
from caffe2.python._parallel.replicas import Replicas, inserting
from caffe2.python.model_helper import ModelHelper

# The first buffer is small, so that the network is busy early; later ones are large, so that latency counts little.
_FIRST_ELEMENTS, _LATER_ELEMENTS = 1 << 18, 1 << 22


@dataclass
class _Bucket:
    gradients: list[Sequence[Any]] = field(default_factory=list)
    elements: float = 0
    position: int = 0
    """Where in the net the backward pass has done with all of them."""


def _buckets(model: ModelHelper, gradients: Mapping[Any, Sequence[Any]]) -> list[_Bucket]:
    """`gradients` has each device's gradient for a parameter of the leader."""
    shapes, types = workspace.InferShapesAndTypes([model.param_init_net], {})
    ends = {name: index + 1 for index, op in enumerate(model.net.Proto().op) for name in [*op.input, *op.output]}
    ready = {param: max(ends.get(str(blob), 0) for blob in blobs) for param, blobs in gradients.items()}
    buckets: list[_Bucket] = []
    filling: dict[object, _Bucket] = {}
    for param in sorted(gradients, key=ready.__getitem__):
        # A buffer holds one type, so a parameter of an unknown type has its own.
        kind = types.get(str(param)) or str(param)
        limit = _FIRST_ELEMENTS if len(buckets) == 1 else _LATER_ELEMENTS
        if kind not in filling or filling[kind].elements >= limit:
            buckets.append(_Bucket())
            filling[kind] = buckets[-1]
        bucket = filling[kind]
        bucket.gradients.append(gradients[param])
        bucket.elements += math.prod(shapes.get(str(param), []))
        bucket.position = ready[param]
    return sorted(buckets, key=lambda bucket: bucket.position)


def _join_slices(model: ModelHelper, replicas: Replicas, stem: str) -> None:
    """Gives every device all devices' rows of a sparse gradient."""
    if replicas.shards > 1:
        raise NotImplementedError(
            f'the gradient of "{stem}" is sparse, and only dense ones are summed between processes\n'
            "help: read the table through EnsureDense"
        )
    params = replicas.copies(stem)
    joined = [replicas.copies(f"{stem}_grad_{part}") for part in ("all_indices", "all_values")]
    for parts, names in zip(zip(*(model.param_to_grad[param] for param in params), strict=True), joined, strict=True):
        outputs = [names[0], core.BlobReference(f"{names[0]}_sizes")]
        model.net.Concat(replicas.collect(model.net, parts), outputs, axis=0, device_option=replicas.leader)
        replicas.spread(model.net, names)
    for param, indices, values in zip(params, *joined, strict=True):
        model.param_to_grad[param] = model._parameters_info[param].grad = core.GradientSlice(indices, values)


def add_sums(model: ModelHelper, replicas: Replicas, world: Any, to_all_devices: bool) -> list[Any]:
    """Adds the operators, and returns the blobs whose memory they rely on."""
    if len(replicas.devices) == replicas.shards == 1:
        return []
    net, dense, seen = model.net, {}, set()
    stems = replicas.common_stems(model.param_to_grad)
    if replicas.shards > 1:
        for param in model.param_to_grad:
            if replicas.stem(param) not in stems or replicas.device_of(param) is None:
                raise NotImplementedError(f'"{param}" is trained outside the devices, so the shards would drift apart')
    for stem in stems:
        params = replicas.copies(stem)
        gradients = [model.param_to_grad[param] for param in params]
        if isinstance(gradients[0], core.GradientSlice):
            _join_slices(model, replicas, stem)
        elif gradients[0] not in seen:
            seen.add(gradients[0])
            dense[params[0]] = gradients

    buckets = _buckets(model, dense)
    buffers = [replicas.copies(f"{net.Name()}_bucket_{index}") for index in range(len(buckets))]
    pending = [core.BlobReference(f"{names[0]}_pending") for names in buffers]
    for bucket, names, ticket in reversed(list(zip(buckets, buffers, pending, strict=True))):
        with inserting(net, bucket.position):
            for device, name, parts in zip(replicas.devices, names, zip(*bucket.gradients, strict=True), strict=True):
                net.UnsafeCoalesce(list(parts), [*parts, name], device_option=replicas.option(device))
            replicas.add_up(net, names)
            if world is not None:
                net.AllreduceStart([world, names[0]], ticket, device_option=replicas.leader)
    for names, ticket in zip(buffers, pending, strict=True):
        if world is not None:
            net.AllreduceFinish([ticket, names[0]], names[0], device_option=replicas.leader)
        if to_all_devices:
            replicas.spread(net, names)
    return [*pending, *(name for names in buffers for name in names)]
