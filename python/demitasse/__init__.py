"""Demitasse: the Caffe2 runtime, written anew in Rust."""

from demitasse._model import Model, Port, load
from demitasse._native import Tensor
from demitasse._native import __version__ as __version__

__all__ = ["Model", "Port", "Tensor", "load"]
