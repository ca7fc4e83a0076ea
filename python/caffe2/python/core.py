"""Builds operators, nets, gradients and plans."""

from collections.abc import Sequence
from typing import Any

from caffe2.proto import caffe2_pb2
from caffe2.python import _import_c_extension as C
from caffe2.python import control_ops_grad, scope, utils, workspace
from caffe2.python._after_import import import_after as _import_after
from caffe2.python._core.blob import BlobReference, GradientSlice, ScopedBlobReference, ScopedName, output_to_list
from caffe2.python._core.cloning import DEFAULT_REMAP_FUNCS, control_op_remap, recurrent_network_op_remap, remap_proto
from caffe2.python._core.devices import (
    DeviceOption,
    InferBlobDevices,
    InferOpBlobDevices,
    InferOpBlobDevicesAsDict,
    InferOpDeviceAsBlobDevices,
    InjectCrossDeviceCopies,
    InjectDeviceCopiesAmongNets,
    InjectDeviceCopiesAmongNetsWithoutB2D,
    IsGPUDeviceType,
    RemapEntry,
    device_equal,
    device_option_equal,
)
from caffe2.python._core.gradients import IR, GetIndexFromGradientList, GradientRegistry
from caffe2.python._core.net import Net, clone_and_bind_net, get_net_name
from caffe2.python._core.operator import CreateOperator, DataType, remap_input
from caffe2.python._core.plan import (
    ExecutionStep,
    Plan,
    add_nets_in_order,
    execution_step,
    scoped_execution_step,
    to_execution_step,
)
from caffe2.python._core.python_operator import CreatePythonOperator
from caffe2.python._core.registry import REGISTERED_OPERATORS as _REGISTERED_OPERATORS
from caffe2.python._core.registry import IsOperator, IsOperatorWithEngine, RefreshRegisteredOperators
from caffe2.python._core.ssa import get_op_ids_in_path, get_output_producers, get_ssa, get_undefined_blobs
from caffe2.python.scope import DeviceScope, NameScope

__all__ = [
    "DEFAULT_REMAP_FUNCS",
    "IR",
    "BlobReference",
    "C",
    "CreateOperator",
    "CreatePythonOperator",
    "DataType",
    "DeviceOption",
    "DeviceScope",
    "ExecutionStep",
    "GetGlobalInitArgs",
    "GetIndexFromGradientList",
    "GlobalInit",
    "GradientRegistry",
    "GradientSlice",
    "InferBlobDevices",
    "InferOpBlobDevices",
    "InferOpBlobDevicesAsDict",
    "InferOpDeviceAsBlobDevices",
    "InjectCrossDeviceCopies",
    "InjectDeviceCopiesAmongNets",
    "InjectDeviceCopiesAmongNetsWithoutB2D",
    "IsGPUDeviceType",
    "IsOperator",
    "IsOperatorWithEngine",
    "NameScope",
    "Net",
    "Plan",
    "RefreshRegisteredOperators",
    "RemapEntry",
    "ScopedBlobReference",
    "ScopedName",
    "SetEnginePref",
    "SetGlobalEnginePref",
    "SetOpEnginePref",
    "SetPerOpEnginePref",
    "add_nets_in_order",
    "caffe2_pb2",
    "clone_and_bind_net",
    "control_op_remap",
    "control_ops_grad",
    "device_equal",
    "device_option_equal",
    "execution_step",
    "get_net_name",
    "get_op_ids_in_path",
    "get_output_producers",
    "get_ssa",
    "get_undefined_blobs",
    "output_to_list",
    "recurrent_network_op_remap",
    "remap_input",
    "remap_proto",
    "scope",
    "scoped_execution_step",
    "to_execution_step",
    "utils",
    "workspace",
]

_import_after("torch", "caffe2.python._torch_ops")

_global_init_arguments: list[str] = []


def GlobalInit(args: Sequence[str]) -> None:
    _global_init_arguments.extend(args[1:])
    workspace.GlobalInit(args)


def GetGlobalInitArgs() -> list[str]:
    return list(_global_init_arguments)


def _GetRegisteredOperators() -> set[str]:
    return set(_REGISTERED_OPERATORS)


def SetEnginePref(*preferences: Any) -> None:
    """Has no effect, since each operator has a single implementation that serves every engine."""


SetPerOpEnginePref = SetGlobalEnginePref = SetOpEnginePref = SetEnginePref
