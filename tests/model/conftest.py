import pytest
from nets import WEIGHTS, classifier, write_model


@pytest.fixture
def folder(tmp_path):
    """A small classifier of three-channel images."""
    return write_model(tmp_path / "model", classifier(), WEIGHTS)
