"""The low-level interface, which programs reach as `workspace.C`."""

from collections.abc import Sequence
from typing import Any

from caffe2.python._database import DB, Mode, Transaction, create_db, registered_dbs
from caffe2.python._dlpack_operator import DLPackTensorCPU as DLPackTensorCPU
from caffe2.python._dlpack_operator import DLPackTensorCUDA as DLPackTensorCUDA
from caffe2.python._predictor import Predictor as Predictor
from caffe2.python._workspace_object import StringifyBlobName, StringifyNetName, Workspace, named
from demitasse import _gpus, _native
from demitasse._native import BackgroundPlan, Blob, Net, Observer, OpSchema, TensorCPU

__all__ = [
    "DB",
    "BackgroundPlan",
    "Blob",
    "Mode",
    "Net",
    "Observer",
    "OpSchema",
    "TensorCPU",
    "Transaction",
    "Workspace",
    "create_db",
    "registered_dbs",
]

has_hip_support = False
has_mkldnn = use_mkldnn = use_rocm = use_trt = is_asan = False
# The library is not used here. Programs read this to learn whether `Save` can write floats as bfloat16, and it can.
has_fbgemm = True
define_caffe2_no_operator_schema = False

Cursor = _native.DatabaseCursor
read, write, new = Mode.read, Mode.write, Mode.new
num_cuda_devices = _gpus.count
get_device_properties = _gpus.properties
get_gpu_memory_info = _gpus.free_and_total_memory


def __getattr__(name: str) -> bool:
    """These two are found when they are first asked for, since that can import PyTorch."""
    if name not in ("has_cuda_support", "has_gpu_support"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _gpus.count() > 0


def global_init(args: Sequence[str]) -> None:
    """Takes Caffe2's command-line flags. All but one tuned its allocator, logging or executors, and have no effect.

    `--caffe2_operator_throw_if_fp_exceptions` makes it an error to compute an infinity or a NaN from finite inputs.
    """
    for flag, _, value in (argument.partition("=") for argument in args):
        if flag == "--caffe2_operator_throw_if_fp_exceptions":
            _native.require_finite_results(value.lower() in ("", "1", "true"))


def registered_operators() -> list[str]:
    return _native.operator_names()


def op_registry_key(op_type: str, engine: str) -> str:
    return op_type if engine in ("", "DEFAULT") else f"{op_type}_ENGINE_{engine}"


def workspaces() -> list[str]:
    return sorted(named.by_name)


def current_workspace() -> str:
    return named.name


def switch_workspace(name: str | bytes | Workspace, create_if_missing: bool | None = None) -> None:
    if isinstance(name, Workspace):
        named.current = name
        return
    name = name.decode() if isinstance(name, bytes) else name
    if name not in named.by_name:
        if not create_if_missing:
            raise RuntimeError(f'there is no workspace "{name}", only {workspaces()}; pass True to create it')
        named.by_name[name] = Workspace()
    named.name, named.current = name, named.by_name[name]


def create_child_workspace(parent_ws_name: str, child_ws_name: str) -> None:
    """Adds a named workspace that shares another's blobs."""
    if parent_ws_name not in named.by_name:
        raise RuntimeError(f'there is no workspace "{parent_ws_name}", only {workspaces()}')
    named.by_name[child_ws_name] = Workspace(named.by_name[parent_ws_name])


def reset_workspace(root_folder: str | None = None) -> bool:
    named.current = named.by_name[named.name] = Workspace()
    named.current._root_folder = root_folder or "."
    named.current._handle.set_root_folder(root_folder or "")
    _native.run_pending_releases()
    return True


def root_folder() -> str:
    return named.current._root_folder


def blobs() -> list[str]:
    return named.current._handle.blob_names()


def local_blobs() -> list[str]:
    return named.current._handle.local_blob_names()


def has_blob(name: Any) -> bool:
    return named.current.has_blob(name)


def create_blob(name: Any) -> bool:
    named.current.create_blob(name)
    return True


def _blob(name: Any) -> Blob:
    return named.current._handle.blob(StringifyBlobName(name))


def feed_blob(name: Any, arg: Any, device_option: Any = None) -> bool:
    return named.current.feed_blob(name, arg, device_option)


def fetch_blob(name: Any) -> Any:
    return named.current.fetch_blob(name)


def reset_blob(name: Any) -> None:
    """Empties a blob, and frees its memory."""
    _blob(name).reset()


def serialize_blob(name: Any) -> bytes:
    """The blob as the bytes of a `BlobProto`."""
    return _blob(name).serialize(StringifyBlobName(name))


def deserialize_blob(name: Any, serialized: bytes) -> None:
    named.current.create_blob(name).deserialize(serialized)


def get_blob_size_bytes(name: Any) -> int:
    return _blob(name).size_in_bytes()


def run_operator_once(op_def: bytes) -> bool:
    return run_operator_multiple(op_def, 1)


def run_operator_multiple(op_def: bytes, num_runs: int) -> bool:
    return named.current._handle.run_operator(op_def, num_runs)


def run_net_once(net_def: bytes) -> bool:
    return named.current._handle.run_net_once(net_def)


def run_plan(plan_def: bytes) -> bool:
    return named.current._handle.run_plan(plan_def)


def run_plan_in_background(plan_def: bytes) -> BackgroundPlan:
    return named.current._handle.start_plan(plan_def)


def create_net(net_def: bytes, overwrite: bool = False) -> bool:
    named.current.create_net(net_def, overwrite)
    return True


def run_net(name: Any, num_iter: int, allow_fail: bool) -> bool:
    return _net(name).run(num_iter, allow_fail)


def nets() -> list[str]:
    return list(named.current.nets)


def _net(name: Any) -> Net:
    return named.current._handle.net(StringifyNetName(name))


def delete_net(name: Any) -> None:
    named.current._handle.remove_net(StringifyNetName(name))


def add_observer_to_net(net_name: Any, observer_type: str) -> Observer:
    return _net(net_name).add_observer(observer_type)


def remove_observer_from_net(net_name: Any, observer: Observer) -> None:
    _net(net_name).remove_observer(observer)


def num_observers_on_net(net_name: Any) -> int:
    return _net(net_name).observer_count()


def benchmark_net_once(name: Any) -> float:
    """The microseconds that one run takes."""
    return _net(name).time(1) * 1e6


def benchmark_net(name: Any, warmup_runs: int, main_runs: int, run_individual: bool) -> list[float]:
    """Prints and returns the milliseconds per run, followed by those of each operator if `run_individual`."""
    if warmup_runs < 0 or main_runs < 1:
        raise RuntimeError(f"cannot time {main_runs} runs after {warmup_runs} to warm up")
    net = _net(name)
    net.run(warmup_runs)
    total = net.time(main_runs) * 1e3 / main_runs
    print(f'Net "{name}": {total:.4f} ms per run')
    if not run_individual:
        return [total]
    operators = [(kind, seconds * 1e3 / main_runs) for kind, seconds in net.time_operators(main_runs)]
    by_kind: dict[str, list[float]] = {}
    for kind, milliseconds in operators:
        by_kind.setdefault(kind, []).append(milliseconds)
    for kind, times in sorted(by_kind.items(), key=lambda item: -sum(item[1])):
        print(f"{sum(times):12.4f} ms  {len(times):5} x {kind}")
    return [total, *(milliseconds for _, milliseconds in operators)]
