"""The Caffe2 API, served by Demitasse."""
