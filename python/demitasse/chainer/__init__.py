"""Lets PyTorch and Chainer train each other's models, on the same memory. Importing it makes Chainer importable."""

from demitasse.chainer._link_as_torch import LinkAsTorchModel
from demitasse.chainer._torch_module import TorchModule

__all__ = ["LinkAsTorchModel", "TorchModule"]
