"""Hooks: objects attached to a net that ask for work before and after whatever runs that net.

A hook has `setup(net)`, `exit(net)` or both. Each either adds operators to the net that it gets, or returns nets or
steps of its own. The attribute's key says what the work surrounds: a task, each instance of one, or a node's tasks.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from caffe2.python import core

TASK = "task_setup"
INSTANCE = "task_instance_setup"
NODE = "local_setup"


class Bracket(NamedTuple):
    """The nets and steps to run before and after a step."""

    before: list[Any]
    after: list[Any]

    def around(self, step: core.ExecutionStep, name: str) -> core.ExecutionStep:
        if not any(self):
            return step
        opening = core.execution_step(f"{name}:init", self.before)
        closing = core.execution_step(f"{name}:exit", self.after)
        return core.execution_step(name, [opening, step, closing])


def claim(key: str, parts: Iterable[Any], owner: Any) -> Bracket:
    """The work of the hooks on these nets and steps that nobody has claimed before.

    A net can be part of several tasks, and its hooks must still run once. A hook that has a `_setup_target` is left
    for that owner.
    """
    hooks = []
    for part in parts:
        for hook in core.to_execution_step(part).get_all_attributes(key):
            is_free = not getattr(hook, "_setup_used", False)
            if is_free and getattr(hook, "_setup_target", None) in (None, owner):
                hook._setup_used = True
                hooks.append(hook)
    # Every `setup` comes first, since an `exit` may need blobs that one of them names.
    before = _work_of(hooks, "setup", core.Net(f"{key}/init"))
    after = _work_of(hooks, "exit", core.Net(f"{key}/exit"))
    return Bracket(before, after)


def _work_of(hooks: list[Any], method: str, shared_net: core.Net) -> list[Any]:
    """Calls one method of each hook that has it. What they add to the shared net runs before what they return."""
    returned: list[Any] = []
    for hook in hooks:
        match getattr(hook, method)(shared_net) if hasattr(hook, method) else None:
            case None:
                pass
            case list() | tuple() as several:
                returned.extend(several)
            case one:
                returned.append(one)
    return [shared_net, *returned] if shared_net.Proto().op else returned
