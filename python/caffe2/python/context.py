"""Base classes for objects that a `with` block makes current, such as tasks and net builders."""

import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, Self, TypeVar

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class _Active(threading.local):
    def __init__(self) -> None:
        self.entered: list[Managed] = []
        self.defaults: dict[type, Any] = {}


_active = _Active()


class Managed:
    """Inside `with instance:`, `current()` of its class and of each base class gives `instance`, on that thread."""

    @classmethod
    def current(cls, value: Any = None, required: bool = True) -> Self:
        """Gives `value` if there is one, else the innermost instance. Unless `required`, that may be `None`."""
        if value is not None:
            assert isinstance(value, cls), f"wanted a {cls.__name__}, but got {type(value).__name__}"
            return value
        for entered in reversed(_active.entered):
            if isinstance(entered, cls):
                return entered
        if required and cls not in _active.defaults:
            assert issubclass(cls, DefaultManaged), f"this must be done inside `with {cls.__name__}():`"
            _active.defaults[cls] = cls()
        default: Self = _active.defaults.get(cls)  # type: ignore[assignment]
        return default

    def __enter__(self) -> Self:
        _active.entered.append(self)
        return self

    def __exit__(self, *exception: Any) -> None:
        # Contexts of different classes need not nest within each other.
        del _active.entered[max(index for index, entered in enumerate(_active.entered) if entered is self)]

    def __call__(self, func: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        """Decorates a function so that it runs inside this context."""

        @functools.wraps(func)
        def inside(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            with self:
                return func(*args, **kwargs)

        return inside


class DefaultManaged(Managed):
    """A `Managed` class whose `current()` falls back on an instance made with no arguments."""
