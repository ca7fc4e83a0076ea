"""Demitasse has no optimizers in PyTorch's style. Asking for one says what to use."""

from functools import partial

from demitasse._left_out import refuse

__all__: list[str] = []
__getattr__ = partial(refuse, __name__)
