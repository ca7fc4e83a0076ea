"""The Caffe2 API, served by Demitasse."""

from caffe2 import _left_out

_left_out.install()
