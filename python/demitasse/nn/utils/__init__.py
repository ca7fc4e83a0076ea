"""Helpers for networks."""

from demitasse.nn.utils import rnn

__all__ = ["rnn"]
