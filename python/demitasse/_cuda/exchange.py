"""Hands a GPU's tensors to other frameworks and takes theirs, with the work on both sides' streams kept in order."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from demitasse import _gpus

# DLPack's numbers.
_CPU, _CUDA = 1, 2


def dlpack_device(gpu: int) -> tuple[int, int]:
    return (_CPU, 0) if _gpus.pretended() else (_CUDA, gpu)


def export(tensor: torch.Tensor, stream: int | None, options: Sequence[Any]) -> Any:
    """A DLPack capsule. PyTorch makes the consumer's stream wait for the current one.

    No stream means the legacy default one, which is 1. Left to itself, PyTorch would not wait at all.
    """
    if stream is None and tensor.is_cuda:
        stream = 1
    named = zip(("max_version", "dl_device", "copy"), options, strict=True)
    with torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext():
        return tensor.__dlpack__(stream=stream, **{name: value for name, value in named if value is not None})


def array_interface(tensor: torch.Tensor) -> dict[str, Any]:
    """Version 3, which names the stream to wait for. There 1 is the default stream, which PyTorch calls 0."""
    fields = tensor.__cuda_array_interface__
    return {**fields, "version": 3, "stream": torch.cuda.current_stream(tensor.device).cuda_stream or 1}


def from_interface(source: Any) -> torch.Tensor:
    """PyTorch ignores the stream that the interface names, so its own is made to wait for that here."""
    if source.__cuda_array_interface__["data"][1]:
        raise BufferError("the array is read-only, which PyTorch would ignore; copy it first")
    stream, tensor = source.__cuda_array_interface__.get("stream"), torch.as_tensor(source)
    if stream is not None:
        theirs = (
            torch.cuda.default_stream(tensor.device)
            if stream == 1
            else torch.cuda.ExternalStream(stream, tensor.device)
        )
        torch.cuda.current_stream(tensor.device).wait_stream(theirs)
    return tensor
