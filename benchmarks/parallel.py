"""Data-parallel training: two ranks of one thread against one, beside PyTorch's DistributedDataParallel.

Each rank trains the same convolutional net on a batch of its own, on a core of its own, over loopback.

On a shared host a core's speed changes from second to second. So one rank on each core, and then two on both, take
turns at stretches of ten steps, and the table has the medians. One rank's figure is the mean of the two cores.
Since two ranks move at the pace of the slower, the last column holds them against that one alone.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from subprocess import PIPE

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


def run_rank(engine: str, store: str, rank: int, size: int, core: int) -> None:
    """Times a stretch for each line of the standard input."""
    os.sched_setaffinity(0, [core])
    import torch.distributed

    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    random = np.random.default_rng(rank)
    step = ENGINES[engine](
        random.standard_normal((BATCH, 3, SIDE, SIDE), np.float32), random.integers(CLASSES, size=BATCH)
    )
    for _ in sys.stdin:
        step()
        start = time.perf_counter()
        for _ in range(STRETCH):
            step()
        print(size * BATCH * STRETCH / (time.perf_counter() - start), flush=True)
    torch.distributed.destroy_process_group()


@contextmanager
def job(engine: str, cores: list[int]) -> Iterator[Callable[[], float]]:
    """Starts a rank on each core. The function runs a stretch, and gives the images per second of all together."""
    settings = {"OMP_NUM_THREADS": "1", "DEMITASSE_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        ranks = []
        for rank, core in enumerate(cores):
            command = [
                sys.executable,
                __file__,
                "--rank",
                engine,
                f"{folder}/store",
                *map(str, (rank, len(cores), core)),
            ]
            process = subprocess.Popen(command, env=os.environ | settings, stdin=PIPE, stdout=PIPE, text=True)
            ranks.append(stack.enter_context(process))

        def stretch() -> float:
            for rank in ranks:
                print(file=rank.stdin, flush=True)
            return min(float(rank.stdout.readline() or sys.exit(f"{engine} failed")) for rank in ranks)

        stretch()
        yield stretch
        for rank in ranks:
            rank.stdin.close()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--need", type=float, default=1.6, help="least ratio for Demitasse")
    parser.add_argument("--rank", nargs=5, help=argparse.SUPPRESS)
    options, cores = parser.parse_args(), sorted(os.sched_getaffinity(0))[:2]
    if options.rank:
        run_rank(*options.rank[:2], *map(int, options.rank[2:]))
        return 0
    if len(cores) < 2:
        sys.exit("two cores are needed")
    print("| Engine | One rank, images/s | Two ranks | Ratio | To the slower core |\n|---|--:|--:|--:|--:|")
    ratios = {}
    for engine in ENGINES:
        with job(engine, cores[:1]) as first, job(engine, cores[1:]) as second, job(engine, cores) as both:
            rounds = np.array([(first(), second(), both()) for _ in range(options.rounds)])
        one, slower, two = np.median([rounds[:, :2].mean(1), rounds[:, :2].min(1), rounds[:, 2]], axis=1)
        ratios[engine] = two / one
        print(f"| {engine} | {one:.0f} | {two:.0f} | {two / one:.2f} | {two / slower:.2f} |", flush=True)
    return int(ratios["Demitasse"] < options.need)


if __name__ == "__main__":
    sys.exit(main())
