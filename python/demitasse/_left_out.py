"""The answer to a program that asks for PyTorch's layers or optimizers, which Demitasse does not rebuild."""

from typing import NoReturn


def refuse(module: str, name: str) -> NoReturn:
    """The `__getattr__` of a module that has only a part of its namesake in PyTorch."""
    message = f"module {module!r} has no attribute {name!r}"
    if not name.startswith("_"):
        message += (
            ": Demitasse has tensors and gradients, but no layers, losses or optimizers in PyTorch's style\n"
            "help: build and train a net with caffe2.python.brew and caffe2.python.optimizer, or use PyTorch; "
            "demitasse.from_torch and Model.to_torch carry a model across"
        )
    raise AttributeError(message)
