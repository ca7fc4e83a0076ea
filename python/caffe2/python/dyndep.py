"""Stands in for the loading of operator libraries. Every operator that Demitasse has is built in."""

import os

_requested: set[str] = set()


def InitOpsLibrary(name: str, trigger_lazy: bool = True) -> None:
    """Notes that a program asked for a library, and loads nothing: C++ operators cannot run in this runtime.

    If the library had an operator that is not built in, using that operator is an error that names it.
    """
    _requested.add(os.fspath(name))


def GetImportedOpsLibraries() -> set[str]:
    return set(_requested)
