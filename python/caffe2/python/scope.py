"""The name prefix and the device that new operators take. Each thread has its own."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from caffe2.proto import caffe2_pb2

_NAMESCOPE_SEPARATOR = "/"


class _Scopes(threading.local):
    name = ""
    device: caffe2_pb2.DeviceOption | None = None


_current = _Scopes()


@contextmanager
def _replaced(attribute: str, value: object) -> Iterator[None]:
    outer = getattr(_current, attribute)
    setattr(_current, attribute, value)
    try:
        yield
    finally:
        setattr(_current, attribute, outer)


def CurrentNameScope() -> str:
    """The prefix of blob names, which is empty or ends in a slash."""
    return _current.name


def CurrentDeviceScope() -> caffe2_pb2.DeviceOption | None:
    return _current.device


@contextmanager
def NameScope(prefix: str | None, reset: bool = False) -> Iterator[None]:
    """Puts `prefix/` before the names that are given as strings: after the outer prefix, or in its place."""
    assert isinstance(prefix, str | None), f"a name scope needs a string, but got {type(prefix).__name__}"
    outer = "" if reset else _current.name
    with _replaced("name", outer + prefix + _NAMESCOPE_SEPARATOR if prefix else outer):
        yield


@contextmanager
def DeviceScope(scope: caffe2_pb2.DeviceOption | None, node_name: str | None = None) -> Iterator[None]:
    """Places new operators on a device. The node name and `extra_info` carry over from the outer scope."""
    assert scope or node_name, "a device scope needs a DeviceOption or a node name"
    device = caffe2_pb2.DeviceOption()
    if scope:
        assert isinstance(scope, caffe2_pb2.DeviceOption), f"wanted a DeviceOption, but got {type(scope).__name__}"
        device.CopyFrom(scope)
    if node_name:
        device.node_name = node_name
    if (outer := _current.device) is not None:
        if outer.HasField("node_name") and not device.HasField("node_name"):
            device.node_name = outer.node_name
        device.extra_info.extend(outer.extra_info)
    device.extra_info.sort()
    with _replaced("device", device):
        yield


def EmptyNameScope() -> AbstractContextManager[None]:
    """Suspends the name scope."""
    return _replaced("name", "")


def EmptyDeviceScope() -> AbstractContextManager[None]:
    """Suspends the device scope."""
    return _replaced("device", None)
