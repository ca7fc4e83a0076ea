"""Default keywords for helpers, for the length of a `with` block."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class _Defaults(threading.local):
    def __init__(self) -> None:
        self.by_helper: dict[str, dict[str, Any]] = {}


_defaults = _Defaults()


def get_current_scope() -> dict[str, dict[str, Any]]:
    """This thread's default keywords, by the name of the helper."""
    return _defaults.by_helper


@contextmanager
def arg_scope(single_helper_or_list: Any, **kwargs: Any) -> Iterator[None]:
    helpers = single_helper_or_list if isinstance(single_helper_or_list, list) else [single_helper_or_list]
    assert all(map(callable, helpers)), f"an arg_scope is for helper functions, but got {helpers}"
    outer = _defaults.by_helper
    _defaults.by_helper = outer | {helper.__name__: outer.get(helper.__name__, {}) | kwargs for helper in helpers}
    try:
        yield
    finally:
        _defaults.by_helper = outer
