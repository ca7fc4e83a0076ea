import signal

import pytest

from caffe2.python import workspace


@pytest.fixture(autouse=True)
def empty_workspace():
    workspace.SwitchWorkspace("default")
    workspace.ResetWorkspace()


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_raises():
    """A shell's background jobs ignore SIGINT, and the tests that send it would never end."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)
