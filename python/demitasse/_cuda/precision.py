"""Keeps float32 exact. Unlike PyTorch's matrix products, its convolutions round to TF32 by default."""

import contextlib
import threading
from collections.abc import Iterator

import torch

_lock = threading.RLock()


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Turns TF32 off, and afterwards leaves each setting exactly as it was.

    A setting that was never made reads as the wider one that it follows, and writing that back would cut the tie. So
    the widest is changed first. A narrower one that does not follow has been made, and can be restored.
    """
    cudnn = torch.backends.cudnn
    exact: str | bool
    if hasattr(cudnn, "conv"):
        owners, name, exact = [torch.backends, cudnn, cudnn.conv, cudnn.rnn], "fp32_precision", "ieee"
    else:
        owners, name, exact = [cudnn], "allow_tf32", False
    with _lock, contextlib.ExitStack() as restore:
        for owner in owners:
            before = getattr(owner, name)
            if before != exact:
                restore.callback(setattr, owner, name, before)
                setattr(owner, name, exact)
        yield
