"""Feeds, runs and fetches, in the current workspace."""

import importlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from caffe2.proto import caffe2_pb2
from caffe2.python import _import_c_extension, scope
from caffe2.python._predictor import Predictor as Predictor
from caffe2.python._tracebacks import operator_tracebacks as operator_tracebacks
from caffe2.python._workspace_object import StringifyBlobName as StringifyBlobName
from caffe2.python._workspace_object import StringifyNetName as StringifyNetName
from caffe2.python._workspace_object import StringifyProto as StringifyProto
from caffe2.python._workspace_object import Workspace as Workspace
from caffe2.python._workspace_object import named, serialized_plan
from demitasse import _native

C = _import_c_extension

BenchmarkNet = C.benchmark_net
BenchmarkNetOnce = C.benchmark_net_once
Blobs = C.blobs
CreateBlob = C.create_blob
CurrentWorkspace = C.current_workspace
DeserializeBlob = C.deserialize_blob
GetBlobSizeBytes = C.get_blob_size_bytes
GetNameScope = scope.CurrentNameScope
GlobalInit = C.global_init
HasBlob = C.has_blob
RegisteredOperators = C.registered_operators
ResetBlob = C.reset_blob
RootFolder = C.root_folder
SerializeBlob = C.serialize_blob
SwitchWorkspace = C.switch_workspace
Workspaces = C.workspaces

GpuDeviceType = caffe2_pb2.CUDA
has_fbgemm = C.has_fbgemm
has_hip_support = C.has_hip_support
is_asan = C.is_asan


def __getattr__(name: str) -> bool:
    if name not in ("has_cuda_support", "has_gpu_support"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return NumGpuDevices() > 0


def NumGpuDevices() -> int:
    return C.num_cuda_devices()


NumCudaDevices = NumGpuDevices
GetDeviceProperties = C.get_device_properties
GetGPUMemoryInfo = C.get_gpu_memory_info


def GetCUDAVersion() -> int:
    """As in 12040 for 12.4, and zero without a GPU."""
    version = importlib.import_module("torch").version.cuda if NumGpuDevices() else None
    major, minor, *_ = map(int, (version or "0.0").split("."))
    return 1000 * major + 10 * minor


def GetCuDNNVersion() -> int:
    return NumGpuDevices() and (importlib.import_module("torch").backends.cudnn.version() or 0)


def GetHIPVersion() -> int:
    return 0


def GetGpuPeerAccessPattern() -> Any:
    """PyTorch copies between any two GPUs, through the host where it must."""
    return np.ones((NumGpuDevices(),) * 2, bool)


def IsNUMAEnabled() -> bool:
    return False


# Workspaces


def ResetWorkspace(root_folder: str | None = None) -> bool:
    """Drops every blob and net of the current workspace."""
    if root_folder is not None:
        os.makedirs(root_folder, exist_ok=True)
    return C.reset_workspace(root_folder or RootFolder())


@contextmanager
def WorkspaceGuard(workspace_name: str) -> Iterator[None]:
    """Works in another workspace, which is created if need be."""
    outer = CurrentWorkspace()
    SwitchWorkspace(workspace_name, True)
    try:
        yield
    finally:
        SwitchWorkspace(outer)


# Blobs


def FeedBlob(name: Any, arr: Any, device_option: caffe2_pb2.DeviceOption | None = None) -> bool:
    """Copies an array, a string or a `TensorProto` into a blob. The name scope does not apply.

    A `torch.Tensor` is not copied: it and the blob become one object. One that lies elsewhere than the given or the
    current device is copied there, as an array is.
    """
    device = scope.CurrentDeviceScope() if device_option is None else device_option
    return named.current._handle.feed(name if type(name) is str else StringifyBlobName(name), arr, device)


def FetchBlob(name: Any) -> Any:
    """A copy of a blob: an array for a tensor, and bytes for a string."""
    return named.current._handle.fetch(name if type(name) is str else StringifyBlobName(name))


def FetchTorch(name: Any) -> Any:
    """The `torch.Tensor` that a blob is one object with from now on: values, size and shape change together."""
    return named.current._handle.blob(StringifyBlobName(name)).to_torch()


class Int8Tensor(NamedTuple):
    """Integers that stand for `(data - zero_point) * scale`."""

    data: np.ndarray[Any, Any]
    scale: float
    zero_point: int


def FetchInt8Blob(name: Any) -> Int8Tensor:
    """A copy of a quantised blob."""
    return Int8Tensor(*named.current._handle.blob(StringifyBlobName(name)).fetch_quantized())


def FetchInt8BlobRealVal(name: Any) -> np.ndarray[Any, Any]:
    """The floats that a quantised blob stands for."""
    data, scale, zero_point = FetchInt8Blob(name)
    return (data.astype(np.int32) - zero_point).astype(np.float32) * np.float32(scale)


def FetchBlobs(names: Iterable[Any]) -> list[Any]:
    return list(map(FetchBlob, names))


class _BlobDict:
    """The current workspace as a dictionary, which fetches and feeds."""

    def __getitem__(self, name: Any) -> Any:
        return FetchBlob(name)

    def __setitem__(self, name: Any, value: Any) -> None:
        FeedBlob(name, value)

    def __contains__(self, name: Any) -> bool:
        return HasBlob(name)

    def __iter__(self) -> Iterator[str]:
        return iter(Blobs())

    def __len__(self) -> int:
        return len(Blobs())


blobs = _BlobDict()

_DTYPES_BY_CPP_NAME = {"float": "float32", "double": "float64", "int": "int32", "long": "int64", "c10::Half": "float16"}


def FillRandomNetworkInputs(
    net: Any, input_dims: Sequence[Sequence[Sequence[int]]], input_types: Sequence[Sequence[str]]
) -> None:
    """Feeds random values to the blobs that a net reads and does not write first.

    Shapes and C++ type names are listed per operator and input. Floats lie in [0, 1), and integers are 0 or 1.
    """
    operators = caffe2_pb2.NetDef.FromString(StringifyProto(net)).op
    wanted = [len(operator.input) for operator in operators]
    for what, given in ("shapes", input_dims), ("types", input_types):
        if (found := list(map(len, given))) != wanted:
            raise RuntimeError(f"the operators have {wanted} inputs, but {found} {what} were given")
    seen: set[str] = set()
    for operator, shapes, types in zip(operators, input_dims, input_types, strict=True):
        for name, shape, type_name in zip(operator.input, shapes, types, strict=True):
            if name not in seen:
                dtype = np.dtype(_DTYPES_BY_CPP_NAME.get(type_name, type_name.removesuffix("_t")))
                values = np.random.random(shape) if dtype.kind == "f" else np.random.randint(2, size=shape)
                FeedBlob(name, np.asarray(values, dtype))
        seen.update(operator.input, operator.output)


# Running


def RunOperatorOnce(operator: Any) -> bool:
    return named.current._handle.run_operator(StringifyProto(operator))


def RunOperatorsOnce(operators: Iterable[Any]) -> bool:
    return all(map(RunOperatorOnce, operators))


def RunOperatorMultiple(operator: Any, num_runs: int) -> bool:
    return C.run_operator_multiple(StringifyProto(operator), num_runs)


def RunNetOnce(net: Any) -> bool:
    return C.run_net_once(StringifyProto(net))


def CreateNet(net: Any, overwrite: bool = False, input_blobs: Iterable[Any] | None = None) -> bool:
    """Prepares a net for `RunNet`. Its inputs must exist; those in `input_blobs` are created empty."""
    for name in input_blobs or []:
        CreateBlob(name)
    return C.create_net(StringifyProto(net), overwrite)


def RunNet(name: Any, num_iter: int = 1, allow_fail: bool = False) -> bool:
    """Runs a net that was created. With `allow_fail`, an operator that reports failure gives `False`."""
    return named.current._handle.net(StringifyNetName(name)).run(num_iter, allow_fail)


def RunPlan(plan_or_step: Any) -> bool:
    return C.run_plan(serialized_plan(plan_or_step))


def RunPlanInBackground(plan_or_step: Any) -> _native.BackgroundPlan:
    return C.run_plan_in_background(serialized_plan(plan_or_step))


def GetNetName(net: Any) -> str:
    return str(net.name) if isinstance(net, caffe2_pb2.NetDef) else StringifyNetName(net)


# Questions about nets


def GetOperatorCost(operator: Any, blobs: Iterable[Any]) -> tuple[int, int, int]:
    """The floating-point operations, bytes written and bytes read of an operator whose inputs are these blobs."""
    return named.current._handle.operator_cost(StringifyProto(operator), list(map(StringifyBlobName, blobs)))


def InferShapesAndTypes(
    nets: Iterable[Any],
    blob_dimensions: Mapping[Any, Sequence[int]] | None = None,
    nets_proto: bool = False,
    blob_types: Mapping[Any, int] | None = None,
) -> tuple[dict[str, list[int]], dict[str, int]]:
    """The shape and `DataType` of each blob for which they can be known without a run.

    It starts from the blobs of the workspace, or else from `blob_dimensions`, where the default type is float.
    """
    assert blob_dimensions is not None or blob_types is None, "blob_types needs blob_dimensions"
    types = {StringifyBlobName(name): data_type for name, data_type in (blob_types or {}).items()}
    given = None
    if blob_dimensions is not None:
        shapes = {StringifyBlobName(name): list(shape) for name, shape in blob_dimensions.items()}
        given = [(name, shape, types.get(name, caffe2_pb2.TensorProto.FLOAT)) for name, shape in shapes.items()]
    known = named.current._handle.infer_shapes(list(map(StringifyProto, nets)), given)
    return {name: shape for name, shape, _ in known}, {name: data_type for name, _, data_type in known}


def ApplyTransform(transform_key: str, net: Any) -> caffe2_pb2.NetDef:
    """A transformed copy of a net. "ConvToNNPack" marks the convolutions on the CPU for that engine."""
    if transform_key != "ConvToNNPack":
        raise RuntimeError(f'there is no transform "{transform_key}", only "ConvToNNPack"')
    transformed = caffe2_pb2.NetDef.FromString(StringifyProto(net))
    for operator in transformed.op:
        if operator.type == "Conv" and operator.device_option.device_type == caffe2_pb2.CPU:
            operator.engine = "NNPACK"
    return transformed


def ApplyTransformIfFaster(
    transform_key: str,
    net: Any,
    init_net: Any,
    *,
    warmup_runs: int = 5,
    main_runs: int = 10,
    improvement_threshold: float = 1.01,
) -> caffe2_pb2.NetDef:
    """The transformed net if it runs `improvement_threshold` times as fast, and otherwise the net as it was."""

    def seconds(candidate: caffe2_pb2.NetDef) -> float:
        scratch = Workspace()
        scratch.run(caffe2_pb2.NetDef.FromString(StringifyProto(init_net)))
        created = scratch.create_net(candidate)
        created.run(warmup_runs)
        return created.time(main_runs)

    plain, transformed = caffe2_pb2.NetDef.FromString(StringifyProto(net)), ApplyTransform(transform_key, net)
    return transformed if seconds(plain) > improvement_threshold * seconds(transformed) else plain


# Immediate mode, in which each operator also runs as it is created, in a workspace apart

_immediate_workspace_name = "_CAFFE2_IMMEDIATE"
_immediate_root_folder = ""


def IsImmediate() -> bool:
    return bool(_immediate_root_folder)


def StartImmediate(i_know: bool = False) -> None:
    """Runs each operator as it is created, so that a net can be inspected while it is built."""
    import tempfile

    global _immediate_root_folder
    StopImmediate()
    _immediate_root_folder = tempfile.mkdtemp(prefix="caffe2_immediate.")
    with WorkspaceGuard(_immediate_workspace_name):
        ResetWorkspace(_immediate_root_folder)
    if not i_know:
        print("Immediate mode is on: operators run as they are created, so give their inputs to FeedImmediate first.")


def StopImmediate() -> None:
    import shutil

    global _immediate_root_folder
    if IsImmediate():
        with WorkspaceGuard(_immediate_workspace_name):
            C.reset_workspace()
        shutil.rmtree(_immediate_root_folder)
        _immediate_root_folder = ""


def _immediate() -> Workspace:
    return named.by_name.setdefault(_immediate_workspace_name, Workspace())


def ImmediateBlobs() -> list[str]:
    return list(_immediate().blobs)


def RunOperatorImmediate(op: caffe2_pb2.OperatorDef) -> None:
    _immediate().run(op)


def FetchImmediate(name: Any) -> Any:
    return _immediate().fetch_blob(name)


def FeedImmediate(name: Any, arr: Any, device_option: caffe2_pb2.DeviceOption | None = None) -> bool:
    return _immediate().feed_blob(name, arr, device_option)
