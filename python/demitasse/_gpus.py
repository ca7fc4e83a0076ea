"""How many GPUs there are. PyTorch is imported for that only where there is a driver."""

import ctypes
import os
from functools import cache
from importlib.util import find_spec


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
