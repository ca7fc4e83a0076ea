"""The CUDA device: memory from PyTorch's allocator, and operators as its calls, queued on its current stream.

A pretend GPU is the same code on PyTorch's CPU. Its storages carry its index, and are as opaque to Rust as a GPU's.
"""

from torch.utils.dlpack import from_dlpack

from demitasse import _torch as _torch  # Its import refuses a PyTorch that cannot use this NumPy.

from .exchange import array_interface, dlpack_device, export, from_interface
from .function import compiled, warn
from .memory import allocate, copy, exposed, gpu_of, share, view

__all__ = [
    "allocate",
    "array_interface",
    "compiled",
    "copy",
    "dlpack_device",
    "export",
    "exposed",
    "from_dlpack",
    "from_interface",
    "gpu_of",
    "share",
    "view",
    "warn",
]
