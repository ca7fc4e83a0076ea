"""Times the import of `caffe2` beside the original's, and a net of 100,000 operators beside one of 10,000."""

import os
import subprocess
import sys
import time

import numpy as np
from harness import environment

from caffe2.python import core, workspace

ROUNDS = 5
STAGES = ["building", "differentiating", "cloning", "running"]


def import_seconds(python: str) -> float:
    """With byte code kept, as `pip` installs it."""
    command, start = [python, "-c", "from caffe2.python import core, workspace"], time.perf_counter()
    subprocess.run(command, env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""}, check=True, capture_output=True)
    return time.perf_counter() - start


def stage_seconds(length: int) -> np.ndarray:
    workspace.ResetWorkspace()
    workspace.FeedBlob("x", np.float32([3]))
    net, blob, marks = core.Net("long"), "x", [time.perf_counter()]
    for _ in range(length):
        blob = net.Negative(blob)
    marks.append(time.perf_counter())
    net.AddGradientOperators([blob])
    marks.append(time.perf_counter())
    clone = net.Clone("clone")
    marks.append(time.perf_counter())
    workspace.RunNetOnce(clone)
    return np.diff([*marks, time.perf_counter()])


def main() -> None:
    pythons = sys.executable, environment("reference")
    ours, theirs = np.min([[import_seconds(python) for python in pythons] for _ in range(ROUNDS)], axis=0)
    print(f"importing: {ours:.2f} s, which is {ours / theirs:.0%} of the original's")
    short, long = np.min([[stage_seconds(10_000), stage_seconds(100_000)] for _ in range(ROUNDS)], axis=0)
    for stage, few, many in zip(STAGES, short, long, strict=True):
        print(f"{stage} 100,000 operators: {many:.2f} s, which is {many / few:.1f} times as long as 10,000")


if __name__ == "__main__":
    main()
