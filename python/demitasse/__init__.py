"""Demitasse: the Caffe2 runtime, written anew in Rust."""

from demitasse._native import __version__ as __version__
