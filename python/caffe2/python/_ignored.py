"""Warnings for arguments that Caffe2's functions accept and that have no effect."""

import warnings
from collections.abc import Iterable


def warn_ignored(owner: str, names: Iterable[str], advice: str) -> None:
    """Warns of each name, at the line that called the function which calls this."""
    for name in names:
        warnings.warn(f'{owner} ignores the argument "{name}"\nhelp: {advice}', stacklevel=3)
