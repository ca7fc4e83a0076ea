"""Parameters, activations, and helpers for sequences. There is no `Module`: use `brew` or PyTorch."""

from functools import partial
from typing import TYPE_CHECKING

from demitasse._left_out import refuse
from demitasse._native import Parameter
from demitasse.nn import functional, utils

__all__ = ["Parameter", "functional", "utils"]

if not TYPE_CHECKING:
    __getattr__ = partial(refuse, __name__)
