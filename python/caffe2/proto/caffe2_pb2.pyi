from typing import Any, TypeAlias

from google.protobuf.descriptor import FileDescriptor

DESCRIPTOR: FileDescriptor

CPU: int
CUDA: int
HIP: int
IDEEP: int
MKLDNN: int

Argument: TypeAlias = Any
BlobProto: TypeAlias = Any
DeviceOption: TypeAlias = Any
ExecutionStep: TypeAlias = Any
MetaNetDef: TypeAlias = Any
NetDef: TypeAlias = Any
OperatorDef: TypeAlias = Any
PlanDef: TypeAlias = Any
TensorProto: TypeAlias = Any
TensorShape: TypeAlias = Any

def __getattr__(name: str) -> Any: ...
