"""Imports one of our modules as soon as the program has imported another, which we must not import ourselves."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Follower:
    """A finder that leaves the search to the other finders, and adds a step to the loader that they return."""

    def __init__(self, leader: str, follower: str) -> None:
        self._leader = leader
        self._follower = follower

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._leader:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later_finders)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_follow(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == self._leader and self in sys.meta_path:
                sys.meta_path.remove(self)
                importlib.import_module(self._follower)

        spec.loader.exec_module = execute_and_follow  # type: ignore[method-assign]
        return spec


def import_after(leader: str, follower: str) -> None:
    if sys.modules.get(leader):
        importlib.import_module(follower)
    else:
        sys.meta_path.insert(0, _Follower(leader, follower))
