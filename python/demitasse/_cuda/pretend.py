"""Makes PyTorch's CPU as strict as a GPU: it refuses what CUDA refuses, and notes what would make the host wait.

A function's calls depend only on its inputs' types and shapes, so only its first run is checked, unless `watch` is on.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from demitasse import _gpus

# PyTorch treats this as the CPU, but the index tells the calls that ask for it from those that ask for the host.
DEVICE = torch.device("cpu", 0)


def _names(text: str) -> set[str]:
    return set(text.split())


_FLOATS_ONLY = _names("""
    addmm avg_pool1d avg_pool2d avg_pool3d baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d convolution_backward dot einsum interpolate linear matmul __matmul__ max_pool1d max_pool2d
    max_pool3d mm mv tensordot
""")
_NO_BOOLS = ["argsort", "sort", "topk"]
_LIMITED_TYPES = [getattr(torch, name) for name in ("uint16", "uint32", "uint64") if hasattr(torch, name)]
# PyTorch promises only to store, convert and view the limited types.
_FOR_ANY_TYPE = _names("""
    __get__ chunk clone contiguous copy_ detach dim double expand flatten float is_floating_point long numel permute
    reshape size split squeeze to tolist type_as unsqueeze view
""")
_READS = _names("""
    __bool__ __float__ __index__ __int__ allclose bincount cpu equal item masked_select nonzero numpy tolist unique
    unique_consecutive
""")
_INDEXING = ["__getitem__", "__setitem__", "index_put", "index_put_"]

_watchers: list[list[str]] = []


@contextlib.contextmanager
def watch() -> Iterator[list[str]]:
    """Gives a list that gets the name of each call that would make the host wait for a GPU."""
    waits: list[str] = []
    _watchers.append(waits)
    try:
        yield waits
    finally:
        _watchers.pop()


def is_watched() -> bool:
    return bool(_watchers) and _gpus.pretended() > 0


def note_wait(name: str) -> None:
    for waits in _watchers:
        waits.append(name)


def place(tensors: Iterable[torch.Tensor], is_on_gpu: bool = True) -> None:
    """Marks tensors as lying on the pretend GPU, or on the host."""
    for tensor in tensors:
        tensor.is_on_pretend_gpu = is_on_gpu


def _is_placed(tensor: torch.Tensor) -> bool | None:
    """`None` for the result of a call that was not seen, such as indexing in PyTorch 2.2. That may lie anywhere."""
    is_on_gpu: bool | None = vars(tensor).get("is_on_pretend_gpu")
    return is_on_gpu


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _check_types(name: str, operands: list[torch.Tensor]) -> None:
    for tensor in operands:
        is_refused = (
            (name in _FLOATS_ONLY and not tensor.is_floating_point())
            or (name in _NO_BOOLS and tensor.dtype == torch.bool)
            or (name not in _FOR_ANY_TYPE and tensor.dtype in _LIMITED_TYPES)
        )
        if is_refused:
            raise RuntimeError(f"CUDA has no kernel of {name} for {tensor.dtype}")


def _check_devices(name: str, operands: list[torch.Tensor]) -> None:
    """CUDA takes a number from the host beside its own tensors, and indices, which it must upload first."""
    on_host = [tensor for tensor in operands if _is_placed(tensor) is False]
    arrays = [tensor for tensor in on_host if tensor.dim() or name in ("cat", "stack")]
    if not arrays:
        return
    if name not in _INDEXING or _is_placed(operands[0]) is False:
        raise RuntimeError(f"{name} got tensors on both the CPU and a GPU")
    note_wait(name)


def _waits(name: str, arguments: Sequence[Any], options: dict[str, Any]) -> bool:
    if name in _INDEXING:
        indices = list(filter(_is_placed, _tensors(arguments[1])))
        return any(index.dtype == torch.bool or index.dim() == 0 for index in indices)
    if name == "repeat_interleave":
        return isinstance(arguments[1], torch.Tensor) and options.get("output_size") is None
    return name in _READS or name in ("arange", "linspace")


def _destination(name: str, arguments: Sequence[Any], options: dict[str, Any]) -> bool | None:
    """Whether a call asks for its result on the GPU, or `None` if it does not say."""
    if name == "cpu":
        return False
    if name == "type_as":
        return _is_placed(arguments[1])
    devices = [value for value in (*arguments, options.get("device")) if isinstance(value, torch.device)]
    return devices[0] == DEVICE if devices else None


class Strict(TorchFunctionMode):  # type: ignore[misc]
    """Follows which tensors lie on the pretend GPU, and checks each call on them."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        arguments: Sequence[Any] = (),
        options: dict[str, Any] | None = None,
    ) -> Any:
        options = options or {}
        name = function.__name__.partition(".")[0]
        operands = list(_tensors([*arguments, *options.values()]))
        is_on_gpu = any(map(_is_placed, operands))
        if is_on_gpu and function == torch.Tensor.device.__get__:
            return DEVICE

        destination = _destination(name, arguments, options)
        if is_on_gpu:
            _check_types(name, operands)
            if name not in ("to", "type_as"):
                _check_devices(name, operands)
            if _waits(name, arguments, options):
                note_wait(name)
        is_moved = name in ("to", "type_as") and {destination, _is_placed(arguments[0])} == {False, True}
        if (is_moved and not (destination and options.get("non_blocking"))) or (name == "tensor" and destination):
            note_wait(name)

        result = function(*arguments, **options)
        if (is_moved or name == "cpu") and result is arguments[0]:
            result = result.clone()
        if destination is not None:
            place(_tensors(result), destination)
        elif is_on_gpu or None not in map(_is_placed, operands):
            place(_tensors(result), is_on_gpu)
        return result
