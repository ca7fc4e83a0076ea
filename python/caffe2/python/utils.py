"""Conversions between protobuf messages and Python values, and small helpers for scripts."""

import functools
import numbers
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from google.protobuf import text_format
from google.protobuf.message import DecodeError, Message

from caffe2.proto import caffe2_pb2
from demitasse import _gpus, _native

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from caffe2.python.core import BlobReference, Net

OPTIMIZER_ITERATION_NAME = "optimizer_iteration"
ITERATION_MUTEX_NAME = "iteration_mutex"

_Result = TypeVar("_Result")


def _as_bytes(value: str | bytes | Message) -> bytes:
    if isinstance(value, Message):
        return value.SerializeToString()
    return value.encode() if isinstance(value, str) else value


# The types that an argument can hold, the fields for one and for many, and the conversion. The first match wins.
_ARGUMENT_FIELDS: list[tuple[Any, str, str, Callable[[Any], Any]]] = [
    (int | np.integer | np.bool_, "i", "ints", int),
    (float | numbers.Real, "f", "floats", float),
    (caffe2_pb2.NetDef, "n", "nets", lambda net: net),
    (str | bytes | Message, "s", "strings", _as_bytes),
]


def MakeArgument(key: str, value: Any) -> caffe2_pb2.Argument:
    """Makes an argument of a number, string or message, or of a sequence or array of them."""
    for types, single, _, convert in _ARGUMENT_FIELDS:
        if isinstance(value, types):
            return caffe2_pb2.Argument(name=key, **{single: convert(value)})
    if not isinstance(value, Iterable):
        raise ValueError(f'argument "{key}" is {value!r}, but must be a number, string, message or a list of them')
    values = value.ravel().tolist() if isinstance(value, np.ndarray) else list(value)
    found = set(map(type, values))
    for types, _, repeated, convert in _ARGUMENT_FIELDS:
        if all(issubclass(kind, types) for kind in found):
            return caffe2_pb2.Argument(name=key, **{repeated: list(map(convert, values))})
    names = ", ".join(sorted(kind.__name__ for kind in found))
    raise ValueError(f'argument "{key}" is a list of {names}, but must hold only numbers, only strings or only nets')


def ArgsToDict(args: Iterable[caffe2_pb2.Argument]) -> dict[str, Any]:
    """Maps each argument's name to its value, which is `None` where it has none."""

    def value_of(argument: caffe2_pb2.Argument) -> Any:
        return next((value for field, value in argument.ListFields() if field.name != "name"), None)

    return {argument.name: value_of(argument) for argument in args if argument.HasField("name")}


def OpAlmostEqual(
    op_a: caffe2_pb2.OperatorDef, op_b: caffe2_pb2.OperatorDef, ignore_fields: str | list[str] | None = None
) -> bool:
    """Whether two operators are equal apart from the named fields."""
    ignored = [ignore_fields] if isinstance(ignore_fields, str) else ignore_fields or []
    first, second = ({field.name: value for field, value in op.ListFields()} for op in (op_a, op_b))
    return all(first.get(name) == second.get(name) for name in {*first, *second} if name not in ignored)


def Caffe2TensorToNumpyArray(tensor: caffe2_pb2.TensorProto) -> "NDArray[Any]":
    return _native.array_from_proto(tensor.SerializeToString())


def NumpyArrayToCaffe2Tensor(arr: "NDArray[Any] | np.generic", name: str | None = None) -> caffe2_pb2.TensorProto:
    tensor = caffe2_pb2.TensorProto.FromString(_native.array_to_proto(np.asarray(arr)))
    if name:
        tensor.name = name
    return tensor


def CaffeBlobToNumpyArray(blob: Any) -> "NDArray[np.float32]":
    """Reads a `BlobProto` of Caffe, the predecessor, whose older files give four sizes in place of a shape."""
    shape = (blob.num, blob.channels, blob.height, blob.width) if blob.num else tuple(blob.shape.dim)
    return np.array(blob.data, np.float32).reshape(shape)


def TryReadProtoWithClass(cls: Any, s: str | bytes) -> Any:
    """Parses a message from text or, failing that, from the binary format."""
    try:
        return text_format.Parse(s, cls())
    except (text_format.ParseError, UnicodeDecodeError):
        return cls.FromString(_as_bytes(s))


def GetContentFromProto(obj: Message, function_map: Mapping[type, Callable[[Any], _Result]]) -> _Result | None:
    """Applies the function that is listed for the message's class."""
    function = function_map.get(type(obj))
    return function(obj) if function else None


def GetContentFromProtoString(s: str | bytes, function_map: Mapping[type, Callable[[Any], _Result]]) -> _Result:
    """Parses `s` as the first of the listed classes that it fits, and applies that class's function."""
    for message_class, function in function_map.items():
        try:
            message = TryReadProtoWithClass(message_class, s)
        except DecodeError:
            continue
        return function(message)
    raise DecodeError(f"the data is none of {', '.join(listed.__name__ for listed in function_map)}")


def ConvertProtoToBinary(proto_class: Any, filename: str, out_filename: str) -> None:
    message = TryReadProtoWithClass(proto_class, Path(filename).read_bytes())
    Path(out_filename).write_bytes(message.SerializeToString())


def GetGPUMemoryUsageStats() -> dict[str, Any]:
    """The bytes that PyTorch's allocator has in use on each GPU, now and at most. Its own tensors count too."""
    usage = np.array([_gpus.memory_usage(gpu) for gpu in range(_gpus.count())], np.int64).reshape(-1, 2)
    now, peak = usage.T
    return {"total_by_gpu": now, "max_by_gpu": peak, "total": now.sum(), "max_total": peak.sum()}


def ResetBlobs(blobs: Iterable[Any]) -> None:
    """Frees the memory of blobs in the current workspace."""
    from caffe2.python import workspace

    for blob in blobs:
        workspace.ResetBlob(blob)


class DebugMode:
    """Opens the debugger where a function raises, and exits afterwards."""

    @classmethod
    def run(cls, func: Callable[[], _Result]) -> _Result:
        try:
            return func()
        except Exception as error:
            import pdb

            print(f"Debugging {error!r}", file=sys.stderr)
            pdb.post_mortem(error.__traceback__)
            sys.exit(1)


def debug(f: Callable[..., _Result]) -> Callable[..., _Result]:
    """Decorates a function so that it runs under `DebugMode`."""
    return functools.wraps(f)(lambda *args, **kwargs: DebugMode.run(functools.partial(f, *args, **kwargs)))


def raiseIfNotEqual(a: Any, b: Any, msg: str) -> None:
    if a != b:
        raise ValueError(f"{msg}. {a} != {b}")


def BuildUniqueMutexIter(
    init_net: "Net", net: "Net", iter: str | None = None, iter_mutex: str | None = None, iter_val: int = 0
) -> "BlobReference":
    """Gives the iteration counter that `net` advances on each run, and creates it if `init_net` has none yet."""
    from caffe2.python import core

    name = iter or OPTIMIZER_ITERATION_NAME
    if init_net.BlobIsDefined(name):
        return init_net.GetBlobRef(name)
    with core.DeviceScope(core.DeviceOption(caffe2_pb2.CPU, extra_info=["device_type_override:cpu"])):
        counter: BlobReference = init_net.ConstantFill([], name, shape=[1], value=iter_val, dtype=core.DataType.INT64)
        net.AtomicIter([init_net.CreateMutex([], iter_mutex or ITERATION_MUTEX_NAME), counter], counter)
    return counter


def EnumClassKeyVals(cls: type) -> dict[str, str]:
    """The string constants of a class, by their upper-case names."""
    constants = {name: getattr(cls, name) for name in dir(cls) if name == name.upper()}
    strings = {name: value for name, value in constants.items() if isinstance(value, str)}
    assert len(set(strings.values())) == len(strings), f"two constants of {cls.__name__} have the same value"
    return strings


def NHWC2NCHW(tensor: "NDArray[Any]") -> "NDArray[Any]":
    return np.moveaxis(tensor, -1, 1)


def NCHW2NHWC(tensor: "NDArray[Any]") -> "NDArray[Any]":
    return np.moveaxis(tensor, 1, -1)
