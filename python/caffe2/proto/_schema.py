"""Builds the classes of the messages that only Python programs use, from tables of their fields."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.internal import builder

from caffe2.proto import caffe2_pb2

_Field = descriptor_pb2.FieldDescriptorProto


def _field(number: int, declaration: str) -> _Field:
    label, kind, name, *default = declaration.split()
    field = _Field(number=number, name=name, label=getattr(_Field, f"LABEL_{label.upper()}"))
    if kind.islower():
        field.type = getattr(_Field, f"TYPE_{kind.upper()}")
    else:
        field.type_name = f".{kind}"
    if default:
        field.default_value = default[0]
    return field


def define(
    module: dict[str, Any],
    package: str,
    messages: Mapping[str, Mapping[int, str]],
    enums: Mapping[str, Mapping[str, int]] | None = None,
) -> None:
    """Fills the globals of a `_pb2` module. A field is declared as `label type name`, and then any default."""
    stem = module["__name__"].removesuffix("_pb2").replace(".", "/")
    file = descriptor_pb2.FileDescriptorProto(name=f"{stem}.proto", package=package)
    file.dependency.append(caffe2_pb2.DESCRIPTOR.name)
    for name, fields in messages.items():
        file.message_type.add(name=name, field=[_field(*field) for field in fields.items()])
    for name, values in (enums or {}).items():
        file.enum_type.add(name=name, value=[{"name": value, "number": number} for value, number in values.items()])
    module["DESCRIPTOR"] = descriptor_pool.Default().AddSerializedFile(file.SerializeToString())
    builder.BuildTopDescriptorsAndMessages(module["DESCRIPTOR"], module["__name__"], module)
