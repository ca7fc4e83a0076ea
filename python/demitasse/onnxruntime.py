"""ONNX Runtime's Python API for inference, on Demitasse: `import demitasse.onnxruntime as ort`.

Options that only tune ONNX Runtime are accepted and ignored. What would change a result or write a file is refused.
"""

import enum
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from demitasse import _gpus, _native
from demitasse._model import Model, Port, load
from demitasse._sources import Declared, PathLike

__all__ = [
    "ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "InferenceSession", "ModelMetadata", "NodeArg",
    "RunOptions", "SessionOptions", "disable_telemetry_events", "get_all_providers", "get_available_providers",
    "get_device", "set_default_logger_severity", "set_default_logger_verbosity",
]  # fmt: skip

__version__ = _native.__version__

_CPU = "CPUExecutionProvider"
_CUDA = "CUDAExecutionProvider"
_TYPE_NAMES = {"float32": "float", "float64": "double"}
# ONNX Runtime's `version` for a file that states none.
_NO_VERSION = 2**63 - 1

_Providers = Sequence[str | tuple[str, Mapping[str, Any]]]


class GraphOptimizationLevel(enum.IntEnum):
    """Demitasse applies all its rules at every level."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """Demitasse runs one operator at a time in either mode."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    """Demitasse runs the nodes in the order of the file."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class SessionOptions:
    """`intra_op_num_threads` limits the threads of one run, and zero leaves the default. The others have no effect."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise NotImplementedError(f"{path} is a library for ONNX Runtime, which Demitasse cannot load")


@dataclass(slots=True)
class RunOptions:
    """Only `terminate` has an effect: it refuses runs that have not begun."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    terminate: bool = False


@dataclass(frozen=True)
class NodeArg:
    """An input or an output as the file declares it. A size is a number, a name, or `None`."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    """What `get_modelmeta` returns."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def get_all_providers() -> list[str]:
    """The providers that Demitasse has."""
    return [_CUDA, _CPU]


def get_available_providers() -> list[str]:
    """The providers that can run here. CUDA needs PyTorch and a GPU."""
    return [_CUDA, _CPU] if _gpus.count() else [_CPU]


def get_device() -> str:
    """ "GPU" if there is one to run on, and else "CPU"."""
    return "GPU" if _gpus.count() else "CPU"


def set_default_logger_severity(level: int) -> None:
    """Does nothing, since Demitasse keeps no log."""


def set_default_logger_verbosity(level: int) -> None:
    """Does nothing, since Demitasse keeps no log."""


def disable_telemetry_events() -> None:
    """Does nothing, since Demitasse sends none."""


def _node_arg(declared: Declared, inferred: Port | None = None) -> NodeArg:
    name, dtype, shape, is_sequence, is_optional = declared
    if inferred is not None:
        dtype = dtype or inferred.dtype
        shape = list(inferred.shape or []) if shape is None else shape
    kind = f"tensor({_TYPE_NAMES.get(dtype or '', dtype)})"
    if is_sequence:
        kind = f"seq({kind})"
    if is_optional:
        kind = f"optional({kind})"
    return NodeArg(name, kind, list(shape or []))


def _device(providers: _Providers, provider_options: Sequence[Mapping[str, Any]] | None) -> str:
    """The device of the first provider that can run here. As in ONNX Runtime, the CPU is always the last resort."""
    if provider_options is not None and len(provider_options) != len(providers):
        raise ValueError(f"there are {len(providers)} providers, but provider_options has {len(provider_options)}")
    for position, provider in enumerate(providers):
        name, options = (provider, {}) if isinstance(provider, str) else provider
        if name == _CPU:
            break
        if name in get_available_providers():
            options = provider_options[position] if provider_options else options
            return f"cuda:{int(options.get('device_id', 0))}"
        warnings.warn(f"the provider {name!r} is not among the available {get_available_providers()}", stacklevel=3)
    return "cpu"


def _to_numpy(value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, list):
        return [_to_numpy(item) for item in value]
    array = value.cpu().numpy()
    if value.dtype is _native.string:
        return np.array([text.decode() for text in array.flat], object).reshape(array.shape)
    return array if array.flags.writeable else array.copy()


class InferenceSession:
    """An ONNX model, from its path or its bytes. Any number of threads may run it at once."""

    def __init__(
        self,
        path_or_bytes: PathLike | bytes,
        sess_options: SessionOptions | None = None,
        providers: _Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        disabled_optimizers: object = None,
    ) -> None:
        self._options = sess_options or SessionOptions()
        if self._options.optimized_model_filepath:
            raise NotImplementedError("optimized_model_filepath is set, but Demitasse writes no optimised model")
        if self._options.enable_profiling:
            raise NotImplementedError("enable_profiling is set; use `demitasse bench --trace FILE` instead")
        self._source = path_or_bytes
        self._load(_device(providers or [], provider_options))

    def _load(self, device: str) -> None:
        model = load(self._source, threads=self._options.intra_op_num_threads or None, device=device)
        if model._onnx is None:
            raise ValueError("the model is not an ONNX file; open it with demitasse.load")
        self._model: Model = model
        self._file = model._onnx
        self._device = device

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """Returns the named outputs, or all of them, as NumPy arrays."""
        if run_options is not None and run_options.terminate:
            raise RuntimeError("the run is refused, because `terminate` is set in its options")
        known = [port.name for port in self._model.outputs]
        if unknown := [name for name in output_names or [] if name not in known]:
            raise ValueError(f"the outputs {unknown} are asked for, but the model has {known}")
        results = self._model_for(input_feed).run(self._typed(input_feed))
        return [_to_numpy(results[name]) for name in output_names or known]

    def _model_for(self, input_feed: Mapping[str, Any]) -> Model:
        """The model to run. A fed weight would outlast the run, so a run that feeds one gets a model of its own."""
        others = input_feed.keys() - self._model._input_names
        if not others:
            return self._model
        if unknown := sorted(others - {name for name, *_ in self._file.inputs_with_defaults}):
            raise ValueError(f"{unknown} are fed, but the model's inputs are {self._model._input_names}")
        return load(self._source, threads=self._options.intra_op_num_threads or None, device=self._device)

    def _typed(self, input_feed: Mapping[str, Any]) -> dict[str, Any]:
        """The feeds, with each nested list as an array of the type that its input declares."""
        feeds = dict(input_feed)
        for port in self._model.inputs:
            if isinstance(feeds.get(port.name), list) and not port.is_sequence and port.dtype != "string":
                feeds[port.name] = np.array(feeds[port.name], port.dtype)
        return feeds

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that have no initializer."""
        return [_node_arg(declared) for declared in self._file.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [_node_arg(*pair) for pair in zip(self._file.outputs, self._model.outputs, strict=True)]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have an initializer. A run that feeds one loads the model again, which is slow."""
        return [_node_arg(declared) for declared in self._file.inputs_with_defaults]

    def get_modelmeta(self) -> ModelMetadata:
        file = self._file
        version = _NO_VERSION if file.version is None else file.version
        texts = file.producer_name, file.graph_name, file.domain, file.description, file.graph_description
        return ModelMetadata(*texts, version, dict(file.metadata))

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [_CPU] if self._device == "cpu" else [_CUDA, _CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        if self._device == "cpu":
            return {_CPU: {}}
        return {_CUDA: {"device_id": self._device.removeprefix("cuda:")}, _CPU: {}}

    def set_providers(
        self, providers: _Providers | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Loads the model again, for the device of these providers."""
        self._load(_device(providers or [], provider_options))

    def disable_fallback(self) -> None:
        """Does nothing: a run that fails is never repeated on another device."""

    def io_binding(self) -> NoReturn:
        raise NotImplementedError("there is no IOBinding; a model from demitasse.load takes and returns GPU tensors")
