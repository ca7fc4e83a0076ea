"""A base class and helpers for tests of nets."""

import os
import tempfile
import unittest
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from caffe2.python import core, workspace

_Test = TypeVar("_Test", bound=Callable[..., Any])
_FLAKY_MARK = "__caffe2_flaky__"


def rand_array(*dims: int) -> NDArray[np.float32]:
    """Uniform values between -0.5 and 0.5."""
    return np.asarray(np.random.uniform(-0.5, 0.5, dims), np.float32)


def randBlob(name: Any, type: Any, *dims: int, offset: float = 0.0) -> None:
    """Feeds uniform values between `offset` and `offset + 1`."""
    workspace.FeedBlob(name, np.asarray(np.random.random(dims) + offset, type))


def randBlobFloat32(name: Any, *dims: int, offset: float = 0.0) -> None:
    randBlob(name, np.float32, *dims, offset=offset)


def randBlobsFloat32(names: Iterable[Any], *dims: int, offset: float = 0.0) -> None:
    for name in names:
        randBlob(name, np.float32, *dims, offset=offset)


def numOps(net: core.Net) -> int:
    return len(net.Proto().op)


def str_compare(a: str | bytes, b: str | bytes, encoding: str = "utf8") -> bool:
    """Whether the two are the same text, as `str` or as `bytes`."""
    return len({text.decode(encoding) if isinstance(text, bytes) else text for text in (a, b)}) == 1


def get_default_test_flags() -> list[str]:
    return ["caffe2"]


def caffe2_flaky(test_method: _Test) -> _Test:
    """Marks a test to be run only when `CAFFE2_RUN_FLAKY_TESTS` is 1, which in turn skips all others."""
    setattr(test_method, _FLAKY_MARK, True)
    return test_method


def is_flaky_test_mode() -> bool:
    return os.environ.get("CAFFE2_RUN_FLAKY_TESTS") == "1"


class TestCase(unittest.TestCase):
    """Each test starts with an empty current workspace, another one as `self.ws`, and no net names taken."""

    # Python 3.12 removed these spellings, which old tests use.
    assertEquals = unittest.TestCase.assertEqual
    assertNotEquals = unittest.TestCase.assertNotEqual
    assertAlmostEquals = unittest.TestCase.assertAlmostEqual
    assertRaisesRegexp = unittest.TestCase.assertRaisesRegex

    def run(self, result: unittest.TestResult | None = None) -> unittest.TestResult | None:
        # This is not in `setUp`, which subclasses often replace without calling it.
        taken = set(core.Net._net_names_used)
        core.Net._net_names_used.clear()
        try:
            return super().run(result)
        finally:
            core.Net._net_names_used.update(taken)

    def setUp(self) -> None:
        if hasattr(getattr(self, self._testMethodName), _FLAKY_MARK) != is_flaky_test_mode():
            self.skipTest("flaky tests run apart from the others, with CAFFE2_RUN_FLAKY_TESTS=1")
        workspace.ResetWorkspace()
        self.ws = workspace.C.Workspace()

    def tearDown(self) -> None:
        workspace.ResetWorkspace()

    def make_tempdir(self) -> Path:
        """A folder that is removed after the test."""
        return Path(self.enterContext(tempfile.TemporaryDirectory(prefix="caffe2_test.")))
