import subprocess
import sys
import textwrap

import pytest

from caffe2.python import workspace


@pytest.fixture(autouse=True)
def empty_workspace():
    workspace.ResetWorkspace()


@pytest.fixture
def run_python():
    """Runs a program that must end well, in a process of its own, and gives what it printed."""

    def run(program):
        command = [sys.executable, "-c", textwrap.dedent(program)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stderr
        return result.stdout.split()

    return run
