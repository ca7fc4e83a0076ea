"""Where blobs live, and the copies that bring them to the operators that read them. No GPU is needed."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from caffe2.proto import caffe2_pb2
from caffe2.python._core.blob import blob_name
from caffe2.python._core.net import Net
from demitasse import _native

Devices: TypeAlias = dict[str, caffe2_pb2.DeviceOption]


def DeviceOption(
    device_type: int,
    device_id: int = 0,
    random_seed: int | None = None,
    node_name: str | None = None,
    numa_node_id: int | None = None,
    extra_info: Iterable[str] | None = None,
) -> caffe2_pb2.DeviceOption:
    assert numa_node_id is None or device_type == caffe2_pb2.CPU, "only a CPU has a NUMA node"
    return caffe2_pb2.DeviceOption(
        device_type=device_type,
        device_id=device_id,
        random_seed=random_seed,
        node_name=node_name,
        numa_node_id=numa_node_id,
        extra_info=extra_info,
    )


def IsGPUDeviceType(device_type: int) -> bool:
    return device_type in (caffe2_pb2.CUDA, caffe2_pb2.HIP)


def device_equal(src: caffe2_pb2.DeviceOption, dst: caffe2_pb2.DeviceOption) -> bool:
    return (src.device_type, src.device_id) == (dst.device_type, dst.device_id)


def device_option_equal(
    opt1: caffe2_pb2.DeviceOption | None,
    opt2: caffe2_pb2.DeviceOption | None,
    ignore_node_name: bool = True,
    ignore_random_seed: bool = True,
) -> bool:
    """Whether two options mean the same device. All CPUs are one device."""

    def identity(option: caffe2_pb2.DeviceOption) -> tuple[Any, ...]:
        number = option.device_type != caffe2_pb2.CPU and option.device_id
        return (
            option.device_type,
            number,
            ignore_node_name or option.node_name,
            ignore_random_seed or option.random_seed,
        )

    return opt1 is opt2 if opt1 is None or opt2 is None else identity(opt1) == identity(opt2)


def InferOpBlobDevices(op: caffe2_pb2.OperatorDef) -> tuple[list[Any], list[Any]]:
    """The device of each input and of each output."""
    inputs, outputs = _native.operator_devices(op.SerializeToString())
    return list(map(caffe2_pb2.DeviceOption.FromString, inputs)), list(map(caffe2_pb2.DeviceOption.FromString, outputs))


def InferOpBlobDevicesAsDict(op: caffe2_pb2.OperatorDef) -> tuple[Devices, Devices]:
    inputs, outputs = InferOpBlobDevices(op)
    return dict(zip(op.input, inputs, strict=True)), dict(zip(op.output, outputs, strict=True))


def InferOpDeviceAsBlobDevices(op: caffe2_pb2.OperatorDef) -> tuple[list[Any], list[Any]]:
    return [op.device_option] * len(op.input), [op.device_option] * len(op.output)


def InferBlobDevices(net: Net) -> Devices:
    """The device of the last operator that writes each blob."""
    return {name: operator.device_option for operator in net.Proto().op for name in operator.output}


class RemapEntry:
    """A blob and a device, as the key under which the name of its copy on that device is kept."""

    def __init__(self, blob: str, device: caffe2_pb2.DeviceOption) -> None:
        self.blob = blob
        self.device = device

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemapEntry) and self.blob == other.blob and device_equal(self.device, other.device)

    def __hash__(self) -> int:
        return hash(self.blob)


def InjectCrossDeviceCopies(
    net: Net,
    blob_to_device: Devices | None = None,
    blob_remap: dict[RemapEntry, str] | None = None,
    placeHolderOps: Iterable[str] | None = None,
) -> tuple[Net, Devices]:
    """Clones a net, with a copy before each operator whose input lives on another device.

    `blob_to_device` says where blobs live before the net runs (external inputs default to the CPU), and `blob_remap`
    which copies exist already. Both are updated. The types in `placeHolderOps` need not be registered.
    """
    devices = {} if blob_to_device is None else blob_to_device
    copies = {} if blob_remap is None else blob_remap
    proto, devices_after, copies_after = _native.inject_copies(
        net.Proto().SerializeToString(),
        [(blob_name(blob), device.SerializeToString()) for blob, device in devices.items()],
        [(blob_name(entry.blob), entry.device.SerializeToString(), blob_name(copy)) for entry, copy in copies.items()],
        list(placeHolderOps or []),
    )
    parse = caffe2_pb2.DeviceOption.FromString
    devices.update((blob, parse(device)) for blob, device in devices_after)
    copies.clear()
    copies.update((RemapEntry(blob, parse(device)), copy) for blob, device, copy in copies_after)

    result = net.Clone(f"{net}_cross_device", op_id_mask=[])
    name = result.Name()
    result.Proto().ParseFromString(proto)
    result.Proto().name = name
    return result, devices


def InjectDeviceCopiesAmongNets(
    nets: Sequence[Net], blob_to_device_init: Devices | None = None
) -> tuple[list[Net], Devices]:
    """Injects copies into nets that run one after the other, so that later nets reuse the copies of earlier ones."""
    devices = dict(blob_to_device_init or {})
    copies: dict[RemapEntry, str] = {}
    return [InjectCrossDeviceCopies(net, devices, copies)[0] for net in nets], devices


def InjectDeviceCopiesAmongNetsWithoutB2D(nets: Sequence[Net], blob_to_device_init: Devices | None = None) -> list[Net]:
    return InjectDeviceCopiesAmongNets(nets, blob_to_device_init)[0]
