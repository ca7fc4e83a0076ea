"""PyTorch modules as models, by way of ONNX."""

from typing import TYPE_CHECKING, Any

from demitasse._model import Model

if TYPE_CHECKING:
    import torch


def from_torch(module: "torch.nn.Module", example: Any, *, threads: int | None = None) -> Model:
    """Compiles a module as it is in evaluation mode. It needs the packages `onnx` and `onnxscript`.

    `example` is a tensor, a tuple of them, or a dict by the names of `forward`'s parameters. A size stays free if the
    model agrees with the module at other sizes, for which the module is called several times. The model refuses another
    value for any other size. The weights are copied.
    """
    # Importing `demitasse` must not import torch.
    from .conversion import convert

    return convert(module, example, threads)
