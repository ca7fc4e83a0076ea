"""Optimizers for some parameters, in place of the one that is built for the whole model.

with UseOptimizer({"WEIGHT": AdamOptimizer(), "BIAS": SgdOptimizer()}):
    brew.fc(model, "data", "hidden", 64, 32)
"""

from typing import Any

from caffe2.python import context
from caffe2.python.modifier_context import DEFAULT_MODIFIER, ModifierContext, UseModifierBase

DEFAULT_OPTIM = DEFAULT_MODIFIER


class OptimizerContext(ModifierContext, context.DefaultManaged):
    """The optimizers that the enclosing `UseOptimizer` blocks have chosen, by parameter tag."""

    def has_optimizer(self, name: str) -> bool:
        return name in self._modifiers

    def get_optimizer(self, name: str) -> Any:
        return self._get(name, "optimizer")


class UseOptimizer(UseModifierBase):
    """Gives the parameters created in the block this optimizer, or the one that a dictionary has for their tag."""

    def _context_class(self) -> Any:
        return OptimizerContext
