"""Times the exchange of tensors beside PyTorch's, and exits with 1 if a ratio falls short of its target.

Run it on a release build, with nothing else running.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.multiprocessing

import demitasse

SMALL, LARGE = 16, 1 << 26
# Two timings of one call differ by this much, whereas a copy of the large tensor would be thousands of times slower.
FLAT = 0.8
BATCH_SHAPE = (32, 3, 224, 224)
EXCHANGES = {
    "from_numpy": "demitasse.from_numpy(array)",
    "numpy()": "ours.numpy()",
    "asarray": "demitasse.asarray(theirs)",
    "astensor": "demitasse.astensor(array)",
    "from_dlpack": "demitasse.from_dlpack(theirs)",
    "__dlpack__": "torch.from_dlpack(ours)",
}

Timer = Callable[[], float]


def statement_timer(statement: str, size: int = SMALL) -> Timer:
    names = {"demitasse": demitasse, "np": np, "torch": torch, "array": np.zeros(size, np.float32)}
    timer = timeit.Timer(statement, globals={**names, "ours": demitasse.zeros(size), "theirs": torch.zeros(size)})
    return lambda: timer.timeit(5000) / 5000


def produce(framework: str, requests: Any, batches: Any) -> None:
    torch.set_num_threads(1)
    wrap: Callable[[Any], Any] = demitasse.from_numpy if framework == "demitasse" else torch.from_numpy
    while shape := requests.get():
        array = np.ones(shape, np.float32)
        batches.put(None)
        for _ in range(requests.get()):
            batches.put(wrap(array))


def queue_timer(framework: str, shape: tuple[int, ...], count: int) -> Timer:
    """Seconds for a batch in a producer's own memory to reach a consumer, who reads each of its pages."""
    context = (multiprocessing if framework == "demitasse" else torch.multiprocessing).get_context("spawn")
    requests, batches = context.Queue(), context.Queue()
    context.Process(target=produce, args=(framework, requests, batches), daemon=True).start()

    def measure() -> float:
        requests.put(shape)
        batches.get()
        start = time.perf_counter()
        requests.put(count)
        for _ in range(count):
            batches.get().numpy().ravel()[::1024].sum()
        return (time.perf_counter() - start) / count

    measure()
    return measure


def comparisons() -> Iterator[tuple[str, Timer, Timer, float]]:
    """A title, what is timed, what it is held against, and how many times as fast it must be."""
    for title, ours, theirs, target in [
        ("from_numpy, against PyTorch's", EXCHANGES["from_numpy"], "torch.from_numpy(array)", 1.5),
        ("numpy(), against PyTorch's", EXCHANGES["numpy()"], "theirs.numpy()", 1.5),
        ("asarray, against np.from_dlpack", EXCHANGES["asarray"], "np.from_dlpack(theirs)", 2),
        ("a small add, against PyTorch's", "ours + ours", "theirs + theirs", 1),
    ]:
        yield title, statement_timer(ours), statement_timer(theirs), target
    for name, statement in EXCHANGES.items():
        yield f"{name} of 256 MB, against 64 bytes", statement_timer(statement, LARGE), statement_timer(statement), FLAT
    for shape, count in (BATCH_SHAPE, 10), ((32, 100), 200):
        title = f"{list(shape)} over a queue, against PyTorch's"
        yield title, queue_timer("demitasse", shape, count), queue_timer("torch", shape, count), 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="how often the two sides take turns")
    rounds, shortfalls = parser.parse_args().rounds, 0
    print(f"{'':56}{'µs':>10}{'other µs':>10}{'ratio':>8}{'target':>8}")
    for title, ours, theirs, target in comparisons():
        own, other = map(statistics.median, zip(*[(ours(), theirs()) for _ in range(rounds)], strict=True))
        verdict = "" if other / own >= target else "  short"
        shortfalls += bool(verdict)
        print(f"{title:56}{own * 1e6:10.2f}{other * 1e6:10.2f}{other / own:8.2f}{target:8.2f}{verdict}", flush=True)
    return int(shortfalls > 0)


if __name__ == "__main__":
    sys.exit(main())
