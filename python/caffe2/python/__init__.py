"""Builds and runs Caffe2 nets. Start with `core` and `workspace`."""
