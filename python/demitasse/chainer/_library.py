"""Imports Chainer 7.8.1, which relies on two things that NumPy and setuptools have since removed."""

import importlib
import importlib.util
import sys
import types
from typing import Any

import numpy as np


def _import() -> Any:
    if importlib.util.find_spec("chainer") is None:
        raise ImportError("Chainer is not installed; docs/chainer.md has the command that installs it")
    # `as_strided` reads these two lists, one when it is imported and one when it is differentiated.
    vars(np).setdefault(
        "sctypes",
        {"int": [np.int8, np.int16, np.int32, np.int64], "float": [np.float16, np.float32, np.float64, np.longdouble]},
    )
    # That module only warns about old installations, and needs `numpy.distutils` and `pkg_resources` to do so.
    checks = types.ModuleType("chainer._environment_check")
    vars(checks)["check"] = lambda: None
    sys.modules.setdefault(checks.__name__, checks)
    return importlib.import_module("chainer")


chainer = _import()
