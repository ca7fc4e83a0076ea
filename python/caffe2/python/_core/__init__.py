"""The parts of `caffe2.python.core`."""
