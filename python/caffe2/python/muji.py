"""Sums over the GPUs of one process."""

from collections.abc import Sequence
from typing import Any

from caffe2.proto import caffe2_pb2
from caffe2.python import core, workspace


def OnGPU(gpu_id: int) -> caffe2_pb2.DeviceOption:
    return core.DeviceOption(workspace.GpuDeviceType, gpu_id)


def OnCPU() -> caffe2_pb2.DeviceOption:
    return caffe2_pb2.DeviceOption(device_type=caffe2_pb2.CPU)


def Allreduce(
    net: core.Net, blobs: Sequence[Any], reduced_affix: str = "_reduced", gpu_indices: Sequence[int] | None = None
) -> list[Any]:
    """Gives each blob's GPU the sum of all, under the blob's name with the affix. The GPUs are 0, 1, ... by default."""
    gpus = range(len(blobs)) if gpu_indices is None else gpu_indices
    if len(gpus) != len(blobs):
        raise RuntimeError(f"there are {len(blobs)} blobs, but {len(gpus)} GPUs")
    names = [core.BlobReference(f"{blob}{reduced_affix}", net) for blob in blobs]
    first = OnGPU(gpus[0])
    copies = [net.Copy(blob, net.NextBlob(f"{blob}_on_gpu_{gpus[0]}"), device_option=first) for blob in blobs[1:]]
    net.Sum([blobs[0], *copies], names[0], device_option=first)
    for name, gpu in zip(names[1:], gpus[1:], strict=True):
        net.Copy(names[0], name, device_option=OnGPU(gpu))
    return names


# Each of these was tuned to one wiring of GPUs, and all give the same sum.
Allreduce2 = Allreduce4 = Allreduce4Group2 = Allreduce8 = AllreduceFallback = Allreduce
