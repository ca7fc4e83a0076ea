"""Serves one model from a few threads, and prints the throughput and the latency.

A run releases the GIL, and any number of threads may share a model, so a thread pool is all that a server needs.

    python examples/serve.py my_model --shape 1x3x224x224 --workers 1 2 4
"""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import demitasse


def made_up_request(model: demitasse.Model, shape: str | None) -> dict[str, Any]:
    """Ones for each input, in the given shape, or else in the input's own with 1 for each free size."""
    request = {}
    for port in model.inputs:
        if shape is None and port.shape is None:
            raise SystemExit(f"the model does not tell the shape of {port.name!r}; give it with --shape")
        sizes = map(int, shape.split("x")) if shape else (size or 1 for size in port.shape or ())
        request[port.name] = np.ones(tuple(sizes), port.dtype or "float32")
    return request


def serve(model: demitasse.Model, request: dict[str, Any], workers: int, count: int) -> tuple[float, list[float]]:
    """Answers `count` requests. Returns the seconds that all took, and those that each took once a worker had it."""

    def answer(_: int) -> float:
        start = time.perf_counter()
        model.run(request)
        return time.perf_counter() - start

    with ThreadPoolExecutor(workers) as pool:
        # The first run compiles the model for this shape, and each concurrent run then gets its own buffers.
        list(pool.map(answer, range(2 * workers)))
        start = time.perf_counter()
        latencies = list(pool.map(answer, range(count)))
        return time.perf_counter() - start, latencies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a folder, an archive or an ONNX file")
    parser.add_argument("--shape", help="the shape of every input, such as 1x3x224x224")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4], help="the sizes of pool to try")
    parser.add_argument("--requests", type=int, default=200)
    args = parser.parse_args()

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    print("workers  threads each  requests/s  median ms    99% ms")
    for workers in args.workers:
        # The workers divide the cores. One worker answers soonest, and one for each core usually answers the most.
        threads = max(cores // workers, 1)
        model = demitasse.load(args.model, threads=threads)
        seconds, latencies = serve(model, made_up_request(model, args.shape), workers, args.requests)
        median, slow = np.percentile(latencies, [50, 99]) * 1e3
        print(f"{workers:7}{threads:14}{args.requests / seconds:12.1f}{median:11.2f}{slow:10.2f}")


if __name__ == "__main__":
    main()
