"""Pickling: by value as a rule, and by descriptor where `multiprocessing` does it."""

import os
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any

from demitasse import _descriptors, _native
from demitasse._native import Parameter, Tensor

_Layout = tuple[tuple[int, ...], tuple[int, ...], int]


def _leaf(values: Tensor, is_parameter: bool, requires_grad: bool) -> Tensor:
    return Parameter(values, requires_grad) if is_parameter else values.requires_grad_(requires_grad)


def by_value(tensor: Tensor) -> tuple[Any, ...]:
    role = isinstance(tensor, Parameter), tensor.requires_grad
    return restore, (_native.peek(tensor), tensor.dtype, *role, *[str(tensor.device)] * tensor.is_cuda)


def restore(array: Any, dtype: _native.dtype, is_parameter: bool, requires_grad: bool, device: str = "cpu") -> Tensor:
    """Pickles name this function, so its place and its arguments must stay."""
    if dtype is _native.string:
        return _leaf(_native.strings(array), is_parameter, requires_grad)
    return _leaf(_native.from_numpy(array, copy=True).to(device, dtype), is_parameter, requires_grad)


def _by_descriptor(tensor: Tensor) -> tuple[Any, ...]:
    if not tensor.is_leaf:
        raise RuntimeError("the tensor has a history, which cannot cross to another process\nhelp: send its detach()")
    if tensor.dtype is _native.string or tensor.numel() == 0 or tensor.is_cuda:
        return by_value(tensor)
    held = tensor.share_memory_().detach()
    descriptor, start, size = _native.shared_location(held)
    layout = held.shape, held.stride(), held.storage_offset()
    role = isinstance(tensor, Parameter), tensor.requires_grad
    return _receive, (_descriptors.offer(descriptor, held), start, size, held.dtype, layout, *role)


def _receive(
    ticket: _descriptors.Ticket,
    start: int,
    size: int,
    dtype: _native.dtype,
    layout: _Layout,
    is_parameter: bool,
    requires_grad: bool,
) -> Tensor:
    descriptor = _descriptors.claim(ticket)
    try:
        return _leaf(_native.open_shared((descriptor, start, size), dtype, layout), is_parameter, requires_grad)
    finally:
        os.close(descriptor)


# Windows has no descriptors to pass, so there a tensor is sent by value.
if sys.platform != "win32":
    ForkingPickler.register(Tensor, _by_descriptor)
    ForkingPickler.register(Parameter, _by_descriptor)
