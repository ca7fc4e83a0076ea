"""Runs each engine in a process of its own, on the same cores."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent


def environment(name: str) -> str:
    """The interpreter of an environment, which is built on first use."""
    return subprocess.check_output([HERE / "environment", name], text=True).strip()


def run_pinned(command: list[str | Path], threads: int) -> Any:
    """Runs a command on this many cores, and returns the JSON on its last line."""
    cores = sorted(os.sched_getaffinity(0))[:threads]
    done = subprocess.run(
        command,
        env=os.environ | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)},
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        sys.exit(f"{done.stderr[-2000:]}\n{' '.join(map(str, command))} failed")
    return json.loads(done.stdout.splitlines()[-1])
