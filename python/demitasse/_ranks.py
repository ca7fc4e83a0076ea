"""Which process this is, and how long it waits for the others. Nothing here imports PyTorch."""

import math
import os
import sys
from typing import Any


def started() -> Any:
    """`torch.distributed` if it has its default process group, and otherwise `None`."""
    distributed = sys.modules.get("torch.distributed")
    return distributed if distributed and distributed.is_available() and distributed.is_initialized() else None


def _variable(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal():
        raise ValueError(f"{name} is {text!r}, but a whole number is wanted")
    return int(text)


def get_rank() -> int:
    """This process's number, from zero."""
    return int(distributed.get_rank()) if (distributed := started()) else _variable("RANK", 0)


def get_world_size() -> int:
    """The number of processes."""
    return int(distributed.get_world_size()) if (distributed := started()) else _variable("WORLD_SIZE", 1)


def get_local_rank() -> int:
    """This process's number among those of its machine."""
    return _variable("LOCAL_RANK", get_rank())


def timeout() -> float:
    """The seconds after which a rank that does not answer is taken for lost."""
    text = os.environ.get("DEMITASSE_TIMEOUT") or "300"
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise ValueError(f"DEMITASSE_TIMEOUT is {text!r}, but a positive number of seconds is wanted")
    return seconds
