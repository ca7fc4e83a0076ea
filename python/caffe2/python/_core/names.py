"""Unique names for nets, steps and tasks."""

import threading


class UniqueNames(set[str]):
    """The names that are taken. A name that is asked for again gets `_1`, `_2` and so on."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last_suffix: dict[str, int] = {}

    def claim(self, wanted: str) -> str:
        with self._lock:
            # Counting on from the last suffix keeps this constant in time. A name that was given back starts anew.
            name, suffix = wanted, self._last_suffix.get(wanted, 0) if wanted in self else 0
            while name in self:
                suffix += 1
                name = f"{wanted}_{suffix}"
            self._last_suffix[wanted] = suffix
            self.add(name)
            return name
