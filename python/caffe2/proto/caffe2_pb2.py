"""The messages of `caffe2.proto`.

The classes are built at import from the schema that the Rust code uses, since generated modules only work with
the protobuf versions near the one that generated them.
"""

from typing import Any

from google.protobuf import descriptor_pool
from google.protobuf.internal import builder

from demitasse import _native

_GPU_FIELD, _GPU_ALIAS = "cuda_gpu_id", "device_id"


def _redirect_gpu_alias(message_class: Any) -> None:
    """Makes the name that later editions of Caffe2 gave to field 2 reach that field, and never its own."""

    def redirected(method: Any) -> Any:
        return lambda self, name, *rest: method(self, _GPU_FIELD if name == _GPU_ALIAS else name, *rest)

    def initialize(self: Any, **fields: Any) -> None:
        if _GPU_ALIAS in fields:
            fields[_GPU_FIELD] = fields.pop(_GPU_ALIAS)
        plain_initialize(self, **fields)

    plain_initialize = message_class.__init__
    message_class.__init__ = initialize
    for name in ("__getattribute__", "__setattr__", "HasField", "ClearField"):
        setattr(message_class, name, redirected(getattr(message_class, name)))


DESCRIPTOR = descriptor_pool.Default().AddSerializedFile(_native.file_descriptor())
builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())
_redirect_gpu_alias(globals()["DeviceOption"])

# Device types also go by their names without the prefix, as in `caffe2_pb2.CUDA`.
for _device_type in DESCRIPTOR.enum_types_by_name["DeviceTypeProto"].values:
    globals()[_device_type.name.removeprefix("PROTO_")] = _device_type.number
