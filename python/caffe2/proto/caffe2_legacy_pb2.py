"""What Caffe2 kept of Caffe 1: its records of images, and its ways to pad."""

from typing import Any

from caffe2.proto import caffe2_pb2
from caffe2.proto._schema import define

CaffeDatum: Any = caffe2_pb2.CaffeDatum

define(globals(), "caffe2", {}, {"LegacyPadding": {"NOTSET": 0, "VALID": 1, "SAME": 2, "CAFFE_LEGACY_POOLING": 3}})
