"""Compares training steps on a GPU with PyTorch's, in turns, with float32 on both sides.

With DEMITASSE_PRETEND_GPUS it still shows that the nets train with no operator falling back, but its times are a CPU's.
"""

import statistics
import sys
import time
import warnings

import steps
import torch

from caffe2.python import core, workspace

STEPS = 30


def measure(step) -> float:
    """Each step reads its loss, and so waits for the device."""
    times, losses = [], []
    for _ in range(STEPS):
        start = time.perf_counter()
        losses.append(step())
        times.append(time.perf_counter() - start)
    if losses[-1] > 0.8 * losses[0]:
        sys.exit(f"the loss went from {losses[0]} to {losses[-1]}")
    return statistics.median(times)


def main() -> None:
    warnings.filterwarnings("error", ".*has no lowering")
    is_real = torch.cuda.is_available()
    print(torch.cuda.get_device_name() if is_real else "a pretend GPU", "with torch", torch.__version__)
    for name in ("resnet20", "recommender"):
        workspace.ResetWorkspace()
        with core.DeviceScope(core.DeviceOption(workspace.GpuDeviceType)):
            ours = measure(getattr(steps, f"caffe2_{name}")())
        with torch.device("cuda" if is_real else "cpu"):
            step = getattr(steps, f"torch_{name}")()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            theirs = measure(step)
        print(f"{name:12} {ours * 1e3:8.2f} ms, PyTorch {theirs * 1e3:8.2f} ms: {theirs / ours:.2f}x, with no fallback")


if __name__ == "__main__":
    main()
