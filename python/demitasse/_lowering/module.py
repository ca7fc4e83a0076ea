"""A whole model as the source of a `torch.nn.Module`, and as that module."""

import re

import torch

from demitasse import _torch as _torch  # Its import refuses a PyTorch that cannot use this NumPy.
from demitasse._native import Tensor

from .graph import Lowered
from .source import executed, with_helpers
from .writer import Writer, dtype_name

_LOAD = '''def load(path: str | Path | None = None) -> Model:
    """The model with its weights, which lie beside this file unless a path is given. Call `train()` to fine-tune."""
    model = Model()
    model.load_state_dict(read_safetensors(Path(path or Path(__file__).with_suffix(".safetensors"))))
    return model.eval()'''


def _class(lowered: Lowered) -> tuple[str, dict[str, Tensor]]:
    writer = Writer(lowered, occupied=dir(torch.nn.Module()), training="self.training")
    forward = [*writer.body(), f"return {', '.join(writer.results())}"]
    if any(re.search(r"\bdevice\b", line) for line in forward):
        forward.insert(0, f"device = {writer.parameters[0]}.device" if writer.parameters else "device = None")
    attributes = ["super().__init__()"]
    for name, values in writer.stored.items():
        if dtype_name(values) == "string":
            raise RuntimeError(f"{name!r} holds strings, which PyTorch has no tensors for")
        dtype = "" if dtype_name(values) == "float32" else f", dtype=torch.{dtype_name(values)}"
        zeros = f"torch.zeros({list(values.shape)}{dtype})"
        is_trained = name in writer.trained
        attributes.append(
            f"self.{name} = nn.Parameter({zeros})" if is_trained else f'self.register_buffer("{name}", {zeros})'
        )
    signature = ", ".join(["self", *(f"{name}: Tensor" for name in writer.parameters)])
    returned = "Tensor" if len(lowered.outputs) == 1 else "tuple[Tensor, ...]"
    lines = ["class Model(nn.Module):", "    def __init__(self) -> None:", *(f"        {line}" for line in attributes)]
    lines += ["", f"    def forward({signature}) -> {returned}:", *(f"        {line}" for line in forward)]
    return "\n".join(lines), writer.stored


def source_file(lowered: Lowered) -> tuple[str, dict[str, Tensor]]:
    """A Python file that needs only torch, and the weights that it loads."""
    source, weights = _class(lowered)
    return '"""A model that Demitasse converted. It needs only PyTorch."""\n\n' + with_helpers(source, _LOAD), weights


def _empty_module(source: str) -> torch.nn.Module:
    kind = executed(source)["Model"]
    # No file holds the class, so a pickle carries its source.
    kind.__reduce_ex__ = lambda self, _: (_empty_module, (source,), self.__dict__)
    return kind()


def module(lowered: Lowered) -> torch.nn.Module:
    source, weights = _class(lowered)
    result = _empty_module(with_helpers(source))
    result.load_state_dict({name: torch.from_dlpack(values.clone()) for name, values in weights.items()})
    return result.eval()
