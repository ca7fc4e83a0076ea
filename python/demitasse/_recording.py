"""Turning the tape off."""

from collections.abc import Iterator
from contextlib import contextmanager

from demitasse import _native


@contextmanager
def no_grad() -> Iterator[None]:
    """Records nothing for gradients on this thread, inside a `with` block or a function that it decorates."""
    was_recording = _native.set_recording(False)
    try:
        yield
    finally:
        _native.set_recording(was_recording)
