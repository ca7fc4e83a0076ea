"""Stands in for the deferred loading of operator libraries. As in `dyndep`, nothing is loaded."""

from collections.abc import Callable

from caffe2.python.dyndep import GetImportedOpsLibraries as GetImportedOpsLibraries
from caffe2.python.dyndep import InitOpsLibrary


def RegisterOpsLibrary(name: str) -> None:
    InitOpsLibrary(name)


def SetErrorHandler(handler: Callable[[Exception], object]) -> None:
    """The handler is never called, since no loading can fail."""
