"""Compares the throughput of one model behind several threads with ONNX Runtime's, in turns, in one run.

Each engine may use all the cores, and is called by 1, 2, 4 and 8 threads at once.

    python benchmarks/serving.py --python .venv/bin/python minilm mobilenet_v2
"""

import argparse
import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import zoo
from harness import HERE, environment
from turns import milliseconds, race_all, serve, speed_up

CALLERS = [1, 2, 4, 8]
REQUESTS = 32


def serve_requests(engine: str, path: str, name: str, callers: int, cores: int) -> None:
    """Runs in the engine's process. One timed call is a whole batch of requests."""
    feeds = runpy.run_path(str(HERE / "zoo_models.py"))["MODELS"][name].feeds()[0]
    run = getattr(zoo, engine)(path, cores, None)
    with ThreadPoolExecutor(callers) as pool:
        serve(dict, [lambda: list(pool.map(run, [feeds] * REQUESTS))])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=["minilm", "mobilenet_v2"], help="models of zoo_models.py")
    parser.add_argument("--python", default=sys.executable, help="the interpreter that holds the product")
    parser.add_argument("--cores", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--turns", type=int, default=6)
    parser.add_argument("--one", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        serve_requests(*args.one[:3], int(args.one[3]), args.cores)
        return 0

    pythons = {"onnxruntime": environment("peers"), "product": args.python}
    store = Path(pythons["onnxruntime"]).parents[2] / "zoo"
    subprocess.run([sys.executable, HERE / "zoo.py", "--python", args.python, "--turns=0", *args.names], check=True)
    print(f"{'requests a second':20}{'callers':>8}{'onnxruntime':>14}{'product':>10}  speed-up")
    for name in args.names:
        for callers in CALLERS:
            job = [store / name / "model.onnx", name, str(callers), f"--cores={args.cores}"]
            commands = {engine: [python, __file__, "--one", engine, *job] for engine, python in pythons.items()}
            theirs, ours = race_all(commands, args.cores, args.turns).values()
            rates = [REQUESTS * 1e3 / milliseconds(result) for result in (theirs, ours)]
            print(f"{name:20}{callers:8}{rates[0]:14.0f}{rates[1]:10.0f}  {speed_up(ours, theirs):.2f}x", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
