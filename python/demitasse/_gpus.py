"""The GPUs that there are. PyTorch is imported for that only where there is a driver."""

import ctypes
import os
from functools import cache
from importlib.util import find_spec
from typing import Any


@cache
def pretended() -> int:
    """The number of GPUs that are PyTorch's CPU under another name."""
    text = os.environ.get("DEMITASSE_PRETEND_GPUS") or "0"
    if not text.isdecimal():
        raise ValueError(f"DEMITASSE_PRETEND_GPUS is {text!r}, but a number of GPUs is wanted")
    return int(text)


@cache
def count() -> int:
    if find_spec("torch") is None:
        return 0
    if pretended():
        return pretended()
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    import torch

    return int(torch.cuda.device_count())


def current() -> int:
    """What "cuda" without an index means."""
    if pretended() or not count():
        return 0
    import torch

    return int(torch.cuda.current_device())


def require(gpu: int) -> None:
    if gpu >= count():
        reason = f"there are {count()} GPUs" if find_spec("torch") else "GPUs need PyTorch, which is not installed"
        raise RuntimeError(
            f"cuda:{gpu} is asked for, but {reason}\n"
            'help: demitasse.load(..., device="cpu") runs a model on the CPU, whichever devices it names'
        )


def memory_usage(gpu: int) -> tuple[int, int]:
    """The bytes that PyTorch's allocator has in use, and their peak. It does not count a pretend GPU's."""
    if pretended():
        return 0, 0
    import torch

    return torch.cuda.memory_allocated(gpu), torch.cuda.max_memory_allocated(gpu)


def free_and_total_memory(gpu: int | None = None) -> tuple[int, int] | None:
    """In bytes, or `None` without a GPU. A pretend one has none of its own."""
    if not count():
        return None
    require(gpu or 0)
    if pretended():
        return 0, 0
    import torch

    free, total = torch.cuda.mem_get_info(gpu)
    return free, total


def properties(gpu: int) -> dict[str, Any] | None:
    """Its name, the version of its architecture and the bytes of its memory, or `None` without a GPU."""
    if not count():
        return None
    require(gpu)
    if pretended():
        return {"name": "pretend", "major": 0, "minor": 0, "totalGlobalMem": 0}
    import torch

    found = torch.cuda.get_device_properties(gpu)
    return {"name": found.name, "major": found.major, "minor": found.minor, "totalGlobalMem": found.total_memory}
