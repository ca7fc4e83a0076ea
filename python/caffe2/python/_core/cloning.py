"""Copies of nets with their blobs renamed."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from caffe2.proto import caffe2_pb2
from demitasse import _native

RemapFunction: TypeAlias = Callable[[caffe2_pb2.OperatorDef, str, dict[str, str]], object]


def clone(
    net: caffe2_pb2.NetDef,
    name: str,
    renames: dict[str, str],
    positions: Iterable[int] | None,
    remap_functions: Mapping[str, RemapFunction],
    update_external_blobs: bool,
) -> caffe2_pb2.NetDef:
    kept = list(range(len(net.op)) if positions is None else positions)
    copy = caffe2_pb2.NetDef.FromString(
        _native.clone_net(net.SerializeToString(), renames, kept, update_external_blobs)
    )
    copy.name = name
    for position, operator in zip(kept, copy.op, strict=True):
        if operator.type in remap_functions:
            # The caller's function takes the place of the built-in renaming, so it gets the arguments as they were.
            _replace_arguments(operator, net.op[position])
            remap_functions[operator.type](operator, f"{name}/" if name else "", renames)
    return copy


def _replace_arguments(operator: caffe2_pb2.OperatorDef, source: caffe2_pb2.OperatorDef) -> None:
    del operator.arg[:]
    operator.arg.extend(source.arg)


def remap_proto(argument: caffe2_pb2.Argument, blob_remap: dict[str, str]) -> None:
    """Renames the blobs of the net that an argument holds."""
    argument.n.CopyFrom(clone(argument.n, argument.n.name, blob_remap, None, {}, False))


def control_op_remap(op: caffe2_pb2.OperatorDef, prefix: str, blob_remap: dict[str, str]) -> None:
    """Renames the blobs that an operator's arguments mention, as `Net.Clone` does by default."""
    _replace_arguments(op, clone(caffe2_pb2.NetDef(op=[op]), "", blob_remap, None, {}, False).op[0])


recurrent_network_op_remap = control_op_remap

DEFAULT_REMAP_FUNCS: dict[str, RemapFunction] = dict.fromkeys(
    ["RecurrentNetwork", "RecurrentNetworkGradient", "If", "While", "AsyncIf"], control_op_remap
)
