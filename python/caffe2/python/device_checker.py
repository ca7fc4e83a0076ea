"""Checks that an operator or a net gives the same results on several devices."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from caffe2.proto import caffe2_pb2
from caffe2.python import core, workspace


class DeviceChecker:
    """Holds each device against the first. The checks print what differs, and return whether all agree."""

    def __init__(self, threshold: float, device_options: Sequence[caffe2_pb2.DeviceOption]) -> None:
        self._threshold = threshold
        self._device_options = device_options

    def _agree(
        self,
        operators: Iterable[caffe2_pb2.OperatorDef],
        inputs: Mapping[Any, Any],
        outputs: Sequence[Any],
        input_devices: Mapping[str, caffe2_pb2.DeviceOption],
    ) -> bool:
        net, results = caffe2_pb2.NetDef(op=operators), []
        for device in self._device_options:
            wanted: dict[str, caffe2_pb2.DeviceOption] = {}
            for operator in reversed(net.op):
                operator.device_option.CopyFrom(device)
                wanted |= core.InferOpBlobDevicesAsDict(operator)[0]
            scratch = workspace.C.Workspace()
            for name, value in inputs.items():
                scratch.feed_blob(name, np.array(value), {**wanted, **input_devices}.get(name, device))
            scratch.run(net)
            results.append([scratch.fetch_blob(name) for name in outputs])

        differing = [
            f'"{name}" is\n{found}\non device {position}, but on the first it is\n{first}'
            for position, result in enumerate(results[1:], 1)
            for name, found, first in zip(outputs, result, results[0], strict=True)
            if np.shape(found) != np.shape(first) or not np.allclose(found, first, self._threshold, self._threshold)
        ]
        for difference in differing:
            print(difference)
        return not differing

    def CheckSimple(
        self,
        op: caffe2_pb2.OperatorDef,
        inputs: Sequence[Any],
        outputs_to_check: Iterable[int],
        input_device_options: Mapping[str, caffe2_pb2.DeviceOption] | None = None,
    ) -> bool:
        outputs = [op.output[position] for position in outputs_to_check]
        return self._agree([op], dict(zip(op.input, inputs, strict=False)), outputs, input_device_options or {})

    def CheckNet(
        self,
        net: caffe2_pb2.NetDef,
        inputs: Mapping[Any, Any] | None = None,
        blobs_to_check: Iterable[Any] | None = None,
        ignore: Iterable[Any] | None = None,
    ) -> bool:
        """By default, every blob that the net writes is compared."""
        written = [name for operator in net.op for name in operator.output]
        ignored = set(ignore or [])
        outputs = [name for name in (written if blobs_to_check is None else blobs_to_check) if name not in ignored]
        return self._agree(net.op, inputs or {}, outputs, {})
