"""Building one operator."""

from collections.abc import Iterable
from typing import Any

from caffe2.proto import caffe2_pb2
from caffe2.python import scope, workspace
from caffe2.python._core.blob import references
from caffe2.python._core.registry import IsOperator
from caffe2.python.utils import MakeArgument


class DataType:
    """The element types, as in `TensorProto.DataType`."""

    UNDEFINED = 0
    FLOAT = 1
    INT32 = 2
    BYTE = 3
    STRING = 4
    BOOL = 5
    UINT8 = 6
    INT8 = 7
    UINT16 = 8
    INT16 = 9
    INT64 = 10
    FLOAT16 = 12
    DOUBLE = 13
    ZERO_COLLISION_HASH = 14
    REBATCHING_BUFFER = 15


def CreateOperator(
    operator_type: str,
    inputs: Any,
    outputs: Any,
    name: str = "",
    control_input: Any = None,
    device_option: caffe2_pb2.DeviceOption | None = None,
    arg: Iterable[caffe2_pb2.Argument] | None = None,
    engine: str | None = None,
    debug_info: str | None = None,
    **kwargs: Any,
) -> caffe2_pb2.OperatorDef:
    """Makes an `OperatorDef` under the current scopes. Further keywords become its arguments.

    An argument that is `None` is left out, so that the operator's default applies.
    """
    operator = caffe2_pb2.OperatorDef(
        type=operator_type,
        name=name,
        input=map(str, references(inputs)),
        output=map(str, references(outputs)),
        control_input=map(str, references(control_input or [])),
        device_option=scope.CurrentDeviceScope() if device_option is None else device_option,
        arg=arg,
        engine=engine,
        debug_info=debug_info,
    )
    if (seed := kwargs.pop("random_seed", None)) is not None:
        operator.device_option.random_seed = seed
    for key, value in kwargs.items():
        if value is not None:
            operator.arg.append(MakeArgument(key, value))
        elif not IsOperator(operator_type):
            raise ValueError(f'argument "{key}" is None, but {operator_type} is not registered and so has no default')
    if workspace.IsImmediate():
        workspace.RunOperatorImmediate(operator)
    return operator


def remap_input(op: caffe2_pb2.OperatorDef, blob_name_remapping: dict[str, str]) -> None:
    op.input[:] = [str(blob_name_remapping.get(name, name)) for name in op.input]
