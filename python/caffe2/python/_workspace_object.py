"""`Workspace` objects, and the named ones that the functions of `workspace` act on."""

from typing import Any, Self

from google.protobuf.message import Message

from caffe2.proto import caffe2_pb2
from caffe2.python import _tracebacks
from demitasse import _native


def StringifyProto(obj: Any) -> bytes:
    """Serializes a message, or an object that has a `Proto()`. Bytes pass through."""
    if isinstance(obj, Message):
        return obj.SerializeToString()
    if isinstance(obj, bytes):
        return obj
    if hasattr(type(obj), "Proto"):
        return StringifyProto(obj.Proto())
    raise TypeError(f"wanted a protobuf message, its bytes, a Net or a Plan, but got {type(obj).__name__}")


def _name(value: Any, class_name: str) -> str:
    if isinstance(value, bytes):
        return value.decode()
    is_named = isinstance(value, str) or any(base.__name__ == class_name for base in type(value).__mro__)
    assert is_named, f"wanted a string or a {class_name}, but got {type(value).__name__}"
    return str(value)


def StringifyBlobName(name: Any) -> str:
    return name if type(name) is str else _name(name, "BlobReference")


def StringifyNetName(name: Any) -> str:
    return name if type(name) is str else _name(name, "Net")


def serialized_plan(plan_or_step: Any) -> bytes:
    from caffe2.python import core

    return StringifyProto(core.Plan(plan_or_step) if isinstance(plan_or_step, core.ExecutionStep) else plan_or_step)


class _CurrentWorkspace:
    def __get__(self, instance: object, owner: type) -> "Workspace":
        return named.current


class Workspace:
    """Blobs and nets. Many threads may use one at once."""

    current = _CurrentWorkspace()

    def __init__(self, parent: "Workspace | None" = None) -> None:
        """With a parent, it shares the parent's blobs and keeps new ones to itself."""
        self._handle: _native.Workspace = _native.Workspace() if parent is None else parent._handle.child()
        self._root_folder = "."

    @classmethod
    def _wrap(cls, handle: _native.Workspace) -> Self:
        workspace = cls()
        workspace._handle = handle
        return workspace

    @property
    def blobs(self) -> dict[str, _native.Blob]:
        return self._handle.blobs()

    @property
    def nets(self) -> dict[str, _native.Net]:
        return self._handle.nets()

    def create_blob(self, name: Any) -> _native.Blob:
        return self._handle.create_blob(StringifyBlobName(name))

    def has_blob(self, name: Any) -> bool:
        return self._handle.has_blob(StringifyBlobName(name))

    def remove_blob(self, blob: Any) -> bool:
        return self._handle.remove_blob(StringifyBlobName(blob))

    def feed_blob(self, name: Any, arr: Any, device_option: caffe2_pb2.DeviceOption | None = None) -> bool:
        return self._handle.feed(StringifyBlobName(name), arr, device_option)

    def fetch_blob(self, name: Any) -> Any:
        return self._handle.fetch(StringifyBlobName(name))

    def create_net(self, net: Any, overwrite: bool = False) -> _native.Net:
        return self._handle.create_net(StringifyProto(net), overwrite)

    def run(self, obj: Any) -> None:
        """Runs an operator, a net or a plan once."""
        proto = obj.Proto() if hasattr(type(obj), "Proto") else obj
        if isinstance(proto, caffe2_pb2.OperatorDef):
            self._handle.run_operator(proto.SerializeToString())
        elif isinstance(proto, caffe2_pb2.NetDef):
            self._handle.run_net_once(proto.SerializeToString())
        elif isinstance(proto, caffe2_pb2.PlanDef):
            self._handle.run_plan(proto.SerializeToString())
        else:
            raise ValueError(f"a workspace runs an operator, a net or a plan, not {type(obj).__name__}")


class _NamedWorkspaces:
    """The process's workspaces. All threads share the choice of the current one."""

    def __init__(self) -> None:
        self.name = "default"
        self.current = Workspace()
        self.by_name = {self.name: self.current}


named = _NamedWorkspaces()
_native.set_operator_error_hook(_tracebacks.annotate)
