"""Choosing regularizers by name in a `with` block, for the code that builds layers inside it."""

from typing import Any

from caffe2.python import context
from caffe2.python.modifier_context import ModifierContext, UseModifierBase


class RegularizerContext(ModifierContext, context.DefaultManaged):
    def has_regularizer(self, name: str) -> bool:
        return name in self._modifiers

    def get_regularizer(self, name: str) -> Any:
        return self._get(name, "regularizer")


class UseRegularizer(UseModifierBase):
    def _context_class(self) -> Any:
        return RegularizerContext
