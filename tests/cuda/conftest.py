"""These run on the GPUs if there are any, and otherwise on two pretend ones. `scripts/test` gives them a process."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("DEMITASSE_PRETEND_GPUS", "2")

from caffe2.python import workspace
from demitasse._cuda.function import Function


@pytest.fixture(autouse=True)
def empty_workspace():
    workspace.ResetWorkspace()


@pytest.fixture
def calls(monkeypatch):
    """Gets an entry each time that Rust calls a compiled function."""
    seen, call = [], Function.__call__
    monkeypatch.setattr(Function, "__call__", lambda self, inputs: seen.append(self) or call(self, inputs))
    return seen
