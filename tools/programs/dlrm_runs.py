"""DLRM's `dlrm_s_caffe2.py`, unchanged, on the random data that it makes itself."""

from __future__ import annotations

import re
import subprocess
import sys
from functools import partial
from pathlib import Path

CHECKOUT = "dlrm"
SIZES = "--data-size=64 --mini-batch-size=8 --nepochs=3 --print-freq=8 --learning-rate=0.1"


def train(flags: str, checkout: Path) -> str:
    command = [sys.executable, str(checkout / "dlrm_s_caffe2.py"), *SIZES.split(), *flags.split()]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(printed)
    losses = re.findall(r" loss (\S+?),?\s", printed)
    assert losses and "nan" not in losses, losses
    return "losses " + " ".join(losses)


FLAGS = {
    "sgd": "--optimizer=sgd",
    "adagrad": "--optimizer=adagrad",
    "rwsadagrad": "--optimizer=rwsadagrad",
    "cross_entropy": "--loss-function=bce --round-targets=True --arch-interaction-op=cat --test-freq=8",
    "weighted": "--weighted-pooling=learned --optimizer=adagrad",
    "profiled": "--enable-profiling --caffe2-net-type=async_scheduling --save-proto-types-shapes",
}
CASES = {name: partial(train, flags) for name, flags in FLAGS.items()}
CASES |= {f"{name}_gpus": partial(train, f"{FLAGS[name]} --use-gpu") for name in ("sgd", "cross_entropy")}
