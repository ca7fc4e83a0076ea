"""Parameters, and helpers for sequences."""

from demitasse._native import Parameter
from demitasse.nn import utils

__all__ = ["Parameter", "utils"]
