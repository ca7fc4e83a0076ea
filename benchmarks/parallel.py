"""Data-parallel training: two ranks of one thread against one, beside PyTorch's DistributedDataParallel.

Each rank trains the same convolutional net on a batch of its own, on a core of its own, over loopback.

Ranks move in step, so whatever slows one core slows both. On a shared host that is mostly other guests. So the table
has the best stretch of ten steps, as the other benchmarks take their best round, and beside it the median stretch.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np

STRETCH = 10
BATCH, SIDE, CHANNELS, CLASSES = 64, 32, [3, 32, 64, 128], 10
FEATURES = CHANNELS[-1] * (SIDE >> (len(CHANNELS) - 1)) ** 2
LAYERS = list(itertools.pairwise(CHANNELS))


def ours(images: np.ndarray, labels: np.ndarray) -> Callable[[], object]:
    from caffe2.python import brew, data_parallel_model, model_helper, optimizer, workspace

    def forward(model, loss_scale):
        x = "images"
        for index, channels in enumerate(LAYERS):
            x = brew.conv(model, x, f"conv{index}", *channels, kernel=3, pad=1)
            x = brew.max_pool(model, brew.relu(model, x, x), f"pool{index}", kernel=2, stride=2)
        scores = brew.fc(model, x, "scores", FEATURES, CLASSES)
        _, loss = model.net.SoftmaxWithLoss([scores, "labels"], ["softmax", "loss"])
        return [model.net.Scale(loss, "scaled_loss", scale=loss_scale)]

    def inputs(model):
        model.net.StopGradient("images", "images")

    def update(model):
        return optimizer.build_sgd(model, 0.001, momentum=0.9)

    model = model_helper.ModelHelper("classifier")
    data_parallel_model.Parallelize_CPU(model, inputs, forward, optimizer_builder_fun=update, devices=[0])
    workspace.FeedBlob("cpu_0/images", images)
    workspace.FeedBlob("cpu_0/labels", labels.astype(np.int32))
    data_parallel_model.RunInitNet(model)
    return lambda: workspace.RunNet(model.net)


def pytorch(images: np.ndarray, labels: np.ndarray) -> Callable[[], object]:
    import torch
    from torch import nn

    layers = [layer for pair in LAYERS for layer in (nn.Conv2d(*pair, 3, padding=1), nn.ReLU(True), nn.MaxPool2d(2))]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(FEATURES, CLASSES))
    if torch.distributed.get_world_size() > 1:
        model = nn.parallel.DistributedDataParallel(model)
    sgd = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
    x, y = torch.from_numpy(images), torch.from_numpy(labels)

    def step() -> None:
        sgd.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        sgd.step()

    return step


ENGINES = {"Demitasse": ours, "PyTorch": pytorch}


def run_rank(engine: str, store: str, rank: int, size: int, stretches: int) -> None:
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    import torch.distributed

    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    random = np.random.default_rng(rank)
    step = ENGINES[engine](
        random.standard_normal((BATCH, 3, SIDE, SIDE), np.float32), random.integers(CLASSES, size=BATCH)
    )
    for _ in range(3):
        step()
    for _ in range(stretches):
        torch.distributed.barrier()
        start = time.perf_counter()
        for _ in range(STRETCH):
            step()
        torch.distributed.barrier()
        print(size * BATCH * STRETCH / (time.perf_counter() - start))
    torch.distributed.destroy_process_group()


def throughputs(engine: str, size: int, stretches: int) -> list[float]:
    """Images per second in each stretch, of all ranks together."""
    settings = {"OMP_NUM_THREADS": "1", "DEMITASSE_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, f"--stretches={stretches}", "--rank", engine, f"{folder}/store"]
        ranks = [
            subprocess.Popen([*command, str(rank), str(size)], env=os.environ | settings, stdout=subprocess.PIPE)
            for rank in range(size)
        ]
        printed = [rank.communicate()[0] for rank in ranks]
    if any(rank.returncode for rank in ranks):
        sys.exit(f"{engine} failed on {size} ranks")
    by_rank = [map(float, text.split()[-stretches:]) for text in printed]
    return [min(rates) for rates in zip(*by_rank, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stretches", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rank", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank:
        engine, store, rank, size = options.rank
        return run_rank(engine, store, int(rank), int(size), options.stretches)
    if len(os.sched_getaffinity(0)) < 2:
        sys.exit("two cores are needed")
    cases = [(engine, size) for engine in ENGINES for size in (1, 2)]
    rounds = [{case: throughputs(*case, options.stretches) for case in cases} for _ in range(options.rounds)]
    print("| Engine | Stretch | One rank, images/s | Two ranks | Ratio |\n|---|---|--:|--:|--:|")
    for engine, (name, pick) in itertools.product(ENGINES, [("best", max), ("median", statistics.median)]):
        one, two = (pick([rate for each in rounds for rate in each[engine, size]]) for size in (1, 2))
        print(f"| {engine} | {name} | {one:.0f} | {two:.0f} | {two / one:.2f} |")


if __name__ == "__main__":
    main()
