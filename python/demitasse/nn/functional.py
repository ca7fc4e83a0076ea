"""The activations, under the names that PyTorch gives them here."""

from functools import partial
from typing import TYPE_CHECKING

from demitasse._functions import activations
from demitasse._functions.activations import *  # noqa: F403
from demitasse._functions.elementwise import tanh
from demitasse._left_out import refuse

__all__ = ["tanh"]
__all__ += activations.__all__

if not TYPE_CHECKING:
    __getattr__ = partial(refuse, __name__)
