"""What the function of a `PythonDLPack` operator gets in place of tensors."""

from collections.abc import Callable, Sequence
from typing import Any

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


def through_dlpack(function: Callable[..., object]) -> Callable[..., object]:
    def call(inputs: Sequence[Any], outputs: Sequence[Any], *workspace: Any) -> object:
        return function(list(map(DLPackTensorCPU, inputs)), list(map(DLPackTensorCPU, outputs)), *workspace)

    return call
