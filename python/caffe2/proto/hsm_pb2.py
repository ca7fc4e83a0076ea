"""The tree of classes of a hierarchical softmax."""

from typing import Any

from caffe2.proto import caffe2_pb2

DESCRIPTOR = caffe2_pb2.DESCRIPTOR

HierarchyProto: Any = caffe2_pb2.HierarchyProto
NodeProto: Any = caffe2_pb2.NodeProto
PathNodeProto: Any = caffe2_pb2.PathNodeProto
PathProto: Any = caffe2_pb2.PathProto
TreeProto: Any = caffe2_pb2.TreeProto
