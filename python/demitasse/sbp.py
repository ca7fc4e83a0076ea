"""How a global tensor lies on its ranks: split along an axis, broadcast to all, or as the terms of a sum."""

from demitasse._global.layout import broadcast, partial_sum, split

__all__ = ["broadcast", "partial_sum", "split"]
