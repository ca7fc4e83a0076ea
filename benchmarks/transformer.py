"""Compares MiniLM at 128 tokens with ONNX Runtime, in turns, in one run. It needs huggingface_hub and onnxruntime."""

import argparse
import statistics
import sys
import time
from functools import partial

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import demitasse

ROUNDS, RUNS = 7, 15


def median_seconds(run) -> float:
    times = []
    for _ in range(RUNS):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    # The engine's threads stop spinning before the other's turn.
    time.sleep(0.2)
    return statistics.median(times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--need", type=float, default=0, help="least speed-up")
    args = parser.parse_args()

    path, options = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), onnxruntime.SessionOptions()
    options.intra_op_num_threads = args.threads
    ids = np.random.default_rng(0).integers(1000, 30000, (1, 128))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    ours = partial(demitasse.load(path, threads=args.threads).run, inputs)
    theirs = partial(onnxruntime.InferenceSession(path, options).run, None, inputs)
    np.testing.assert_allclose(*ours().values(), *theirs(), atol=1e-4)
    rounds = [(median_seconds(ours), median_seconds(theirs)) for _ in range(ROUNDS)]
    own, peer = map(min, zip(*rounds, strict=True))
    print(f"{own * 1e3:.2f} ms, ONNX Runtime {peer * 1e3:.2f} ms: {peer / own:.2f}x")
    return int(peer / own < args.need)


if __name__ == "__main__":
    sys.exit(main())
