"""Finds the environments of the other engines."""

import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent


def environment(name: str) -> str:
    """The interpreter of an environment, which is built on first use."""
    return subprocess.check_output([HERE / "environment", name], text=True).strip()
