"""These run on the GPUs if there are any, and otherwise on two pretend ones. `scripts/test` gives them a process."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("DEMITASSE_PRETEND_GPUS", "2")

from caffe2.python import workspace


@pytest.fixture(autouse=True)
def empty_workspace():
    workspace.ResetWorkspace()
