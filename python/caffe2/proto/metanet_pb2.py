"""The messages in which a predictor database keeps its nets."""

from typing import Any, TypeAlias

from caffe2.proto import caffe2_pb2

DESCRIPTOR = caffe2_pb2.DESCRIPTOR

BlobsMap: Any = caffe2_pb2.BlobsMap
MetaNetDef: TypeAlias = caffe2_pb2.MetaNetDef
ModelInfo: Any = caffe2_pb2.ModelInfo
NetsMap: Any = caffe2_pb2.NetsMap
PlansMap: Any = caffe2_pb2.PlansMap
StringMap: Any = caffe2_pb2.StringMap
