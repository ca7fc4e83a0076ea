"""What the function of a `PythonDLPack` operator gets in place of tensors."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import demitasse
from caffe2.proto import caffe2_pb2
from demitasse import _native


class DLPackTensorCPU:
    """A blob that is read and written through DLPack capsules."""

    def __init__(self, tensor: _native.TensorCPU) -> None:
        self._tensor = tensor

    @property
    def data(self) -> Any:
        """A capsule on the blob's own memory."""
        return self._tensor.data.__dlpack__()

    def feed(self, capsule: Any) -> None:
        """Copies in the tensor of a capsule."""
        self._tensor.feed(_native.from_capsule(capsule).numpy())

    @property
    def _shape(self) -> list[int]:
        return list(self._tensor.shape)

    def _reshape(self, shape: Sequence[int]) -> None:
        self._tensor.reshape(shape)


class DLPackTensorCUDA:
    """`DLPackTensorCPU` for an operator on a GPU."""

    def __init__(self, tensor: _native.TensorCPU, device: Any) -> None:
        self._tensor = tensor
        self._device = device

    @property
    def data(self) -> Any:
        """A capsule on the blob's own memory."""
        return self._tensor._blob().to_torch().__dlpack__()

    def feed(self, capsule: Any) -> None:
        """Copies in the tensor of a capsule."""
        self._tensor._blob().feed(demitasse.tensor(importlib.import_module("torch").from_dlpack(capsule)), self._device)

    @property
    def _shape(self) -> list[int]:
        return list(self._tensor.shape)

    def _reshape(self, shape: Sequence[int]) -> None:
        self._tensor.reshape(shape)
        self._tensor._blob().feed(self._tensor.fetch(), self._device)


def through_dlpack(function: Callable[..., object], device: Any) -> Callable[..., object]:
    def wrap(tensor: _native.TensorCPU) -> DLPackTensorCPU | DLPackTensorCUDA:
        return DLPackTensorCUDA(tensor, device) if device.device_type == caffe2_pb2.CUDA else DLPackTensorCPU(tensor)

    def call(inputs: Sequence[Any], outputs: Sequence[Any], *workspace: Any) -> object:
        return function(list(map(wrap, inputs)), list(map(wrap, outputs)), *workspace)

    return call
