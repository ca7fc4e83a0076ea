"""The classes behind `caffe2.python.optimizer`."""
