"""Choosing, by a `with` block, what applies to the parameters that are created inside it."""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from typing import Any, Self

DEFAULT_MODIFIER = "DEFAULT"


class ModifierContext:
    """Modifiers by parameter tag. Those of an inner block hide those of an outer one."""

    def __init__(self) -> None:
        self._modifiers: ChainMap[str, Any] = ChainMap()

    def _choose(self, tags: Iterable[str]) -> Any:
        """The modifier of the last tag that has one, or else the default, or else `None`."""
        names = [*reversed(list(tags)), DEFAULT_MODIFIER]
        return next((self._modifiers[name] for name in names if name in self._modifiers), None)

    def _get(self, name: str, kind: str) -> Any:
        assert name in self._modifiers, f'no {kind} is in use for "{name}", only for {list(self._modifiers)}'
        return self._modifiers[name]

    def push_modifiers(self, modifiers: Mapping[str, Any]) -> None:
        self._modifiers = self._modifiers.new_child(dict(modifiers))

    def pop_modifiers(self) -> None:
        assert len(self._modifiers.maps) > 1, "there are no modifiers to pop"
        self._modifiers = self._modifiers.parents


class UseModifierBase:
    """A block with one modifier for all parameters, or a dictionary of them by tag."""

    def __init__(self, modifier_or_dict: Any) -> None:
        is_dict = isinstance(modifier_or_dict, dict)
        self._modifiers = modifier_or_dict if is_dict else {DEFAULT_MODIFIER: modifier_or_dict}

    def _context_class(self) -> Any:
        raise NotImplementedError

    def __enter__(self) -> Self:
        self._context_class().current().push_modifiers(self._modifiers)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._context_class().current().pop_modifiers()
