"""The copies of a model: one on each device of each shard."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from caffe2.proto import caffe2_pb2
from caffe2.python import core


@dataclass(frozen=True)
class Replicas:
    """A blob's stem is its name within a device's scope: "w" for "gpu_1/w". The first device leads the others."""

    device_type: int
    prefix: str
    devices: Sequence[int]
    rendezvous: Mapping[str, Any] | None

    @property
    def shards(self) -> int:
        return int(self.rendezvous["num_shards"]) if self.rendezvous else 1

    def option(self, device: int) -> caffe2_pb2.DeviceOption:
        return core.DeviceOption(self.device_type, device)

    @property
    def leader(self) -> caffe2_pb2.DeviceOption:
        return self.option(self.devices[0])

    def namescope(self, device: int) -> str:
        return f"{self.prefix}_{device}/"

    @contextmanager
    def scope(self, device: int) -> Iterator[None]:
        with core.DeviceScope(self.option(device)), core.NameScope(f"{self.prefix}_{device}"):
            yield

    def device_of(self, blob: Any) -> int | None:
        return next((device for device in self.devices if str(blob).startswith(self.namescope(device))), None)

    def stem(self, blob: Any) -> str:
        return str(blob) if self.device_of(blob) is None else str(blob).partition("/")[2]

    def copies(self, stem: str) -> list[core.BlobReference]:
        return [core.BlobReference(self.namescope(device) + stem) for device in self.devices]

    def common_stems(self, blobs: Iterable[Any]) -> list[str]:
        """The stems of which every device has a copy among the blobs, in order."""
        names = dict.fromkeys(map(str, blobs))
        stems = dict.fromkeys(self.stem(name) for name in names if self.device_of(name) is not None)
        return [stem for stem in stems if all(str(copy) in names for copy in self.copies(stem))]

    def collect(self, net: core.Net, blobs: Sequence[Any]) -> list[Any]:
        """One blob of each device, where the leader can read them."""
        if self.device_type == caffe2_pb2.CPU:
            return list(blobs)
        names = [core.BlobReference(f"{blob}_on_leader") for blob in blobs[1:]]
        for blob, name in zip(blobs[1:], names, strict=True):
            net.Copy(blob, name, device_option=self.leader)
        return [blobs[0], *names]

    def add_up(self, net: core.Net, blobs: Sequence[Any]) -> None:
        """Gives the leader's blob the sum of all."""
        if len(blobs) > 1:
            net.Sum(self.collect(net, blobs), blobs[0], device_option=self.leader)

    def spread(self, net: core.Net, blobs: Sequence[Any]) -> None:
        """Copies the leader's blob to the others."""
        for device, blob in zip(self.devices[1:], blobs[1:], strict=True):
            net.Copy(blobs[0], blob, device_option=self.option(device))

    def connect(self, net: core.Net, name: str, seconds: float | None = None) -> Any:
        """Adds the creation of a common world of the shards."""
        assert self.rendezvous is not None
        settings = self.rendezvous
        seconds = seconds or settings.get("timeout_sec")
        return net.CreateCommonWorld(
            settings.get("kv_handler") or [],
            core.BlobReference(name),
            rank=settings["shard_id"],
            size=self.shards,
            timeout_ms=seconds and round(1000 * seconds),
            interface=settings.get("interface") or None,
            transport=settings.get("transport"),
        )


@contextmanager
def inserting(net: core.Net, position: int) -> Iterator[None]:
    """Moves the operators that the block adds to a position."""
    start = len(net.Proto().op)
    yield
    operators = net.Proto().op
    added = [caffe2_pb2.OperatorDef.FromString(operator.SerializeToString()) for operator in operators[start:]]
    del operators[start:]
    for offset, operator in enumerate(added):
        net.insert_op_at_idx(operator, position + offset)
