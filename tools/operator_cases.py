"""One use of an operator, and running it here or in the original Caffe2."""

# The original runs this file too, on Python 3.9, whose `zip` has no `strict`.
# ruff: noqa: B905

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import resource
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from caffe2.proto import caffe2_pb2
from caffe2.python import core, utils, workspace

# The interpreters differ in their versions of NumPy, so an array crosses as its type, its shape and its bytes, or a
# list of its strings.
Packed = tuple[str, tuple[int, ...], Any]
# The blobs by name, or else why there are none.
Outcome = Any


class Case(NamedTuple):
    operator: bytes
    inputs: list[Packed]
    has_gradient: bool
    # For each output the input that it overwrites, if any. The original demands some of these, and forbids others.
    placements: list[list[int | None]]


def pack(array: Any) -> Packed:
    return array.dtype.name, array.shape, array.ravel().tolist() if array.dtype.hasobject else array.tobytes()


def unpack(packed: Packed) -> Any:
    dtype, shape, values = packed
    array = np.array(values, dtype) if isinstance(values, list) else np.frombuffer(values, dtype)
    return array.reshape(shape)


def gradients(operator: Any, outputs: list[Any]) -> dict[str, Any]:
    """The dense gradient of each input, for a fixed gradient of each float output."""
    given = [f"dy{position}" if output.dtype == np.float32 else None for position, output in enumerate(outputs)]
    for gradient, output in zip(given, outputs):
        if gradient:
            values = np.sin(np.arange(output.size) * 1.7 + 0.6).reshape(output.shape)
            workspace.FeedBlob(gradient, np.asarray(values, np.float32))
    backward, wanted = core.GradientRegistry.GetGradientForOp(operator, given)
    workspace.RunOperatorsOnce(backward)
    found = {}
    for name, gradient in zip(operator.input, wanted):
        if isinstance(gradient, core.GradientSlice):
            found[f"the gradient of {name}"] = dense = np.zeros_like(workspace.FetchBlob(name))
            np.add.at(dense, *workspace.FetchBlobs(gradient))
        elif gradient:
            found[f"the gradient of {name}"] = workspace.FetchBlob(gradient)
    return found


def run(case: Case, with_gradients: bool, placement: Sequence[int | None] = ()) -> Outcome:
    operator = caffe2_pb2.OperatorDef.FromString(case.operator)
    labels = list(operator.output)
    for output, source in enumerate(placement):
        operator.output[output] = labels[output] if source is None else operator.input[source]
    workspace.ResetWorkspace()
    try:
        for name, packed in zip(operator.input, case.inputs):
            workspace.FeedBlob(name, unpack(packed))
        workspace.RunOperatorOnce(operator)
        outputs = workspace.FetchBlobs(operator.output)
        blobs = gradients(operator, outputs) if with_gradients else dict(zip(labels, outputs))
    except Exception as error:
        return str(error).partition("\n")[0]
    return {name: pack(blob) for name, blob in blobs.items() if isinstance(blob, np.ndarray)}


def run_in_original(case: Case, with_gradients: bool) -> Outcome:
    for placement in [[]] if with_gradients else case.placements:
        outcome = run(case, with_gradients, placement)
        if isinstance(outcome, dict):
            break
    return outcome


def serve(folder: Path) -> None:
    """Runs the cases in the original. It checks little, so they run in a child that starts again after each crash."""
    tasks = [(Case(*case), with_gradients) for case, with_gradients in pickle.loads((folder / "cases").read_bytes())]
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The first error loads the symbols for its backtrace, which no child should have to do again.
    run(Case(core.CreateOperator("Relu", "missing", "y").SerializeToString(), [], False, []), False)
    outcomes: list[Outcome] = []
    while len(outcomes) < len(tasks):
        read_end, write_end = os.pipe()
        if (child := os.fork()) == 0:
            with os.fdopen(write_end, "wb") as pipe:
                # A write out of bounds must not reach the next operator's results.
                kinds = itertools.groupby(tasks[len(outcomes) :], lambda task: kind_of(task[0]))
                for task in next(kinds)[1]:
                    signal.alarm(10)
                    # A bad argument can send it into an endless loop. A small case needs far less CPU time than this.
                    is_small = sum(len(values) for _, _, values in task[0].inputs) < 10_000
                    signal.setitimer(signal.ITIMER_PROF, 0.5 if is_small else 0)
                    pickle.dump(run_in_original(*task), pipe)
                    pipe.flush()
            os._exit(0)
        os.close(write_end)
        # A crash can cut an outcome off.
        with os.fdopen(read_end, "rb") as pipe, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                outcomes.append(pickle.load(pipe))
        if os.waitpid(child, 0)[1] and len(outcomes) < len(tasks):
            outcomes.append("it crashed")
    (folder / "outcomes").write_bytes(pickle.dumps(outcomes))


def kind_of(case: Case) -> str:
    return str(caffe2_pb2.OperatorDef.FromString(case.operator).type)


def placements(operator: Any) -> list[list[int | None]]:
    """Each output over the input of its name, and then fewer and fewer of them over the first inputs."""
    schema = workspace.C.OpSchema.get(operator.type)
    inputs = [name for name, _ in schema.input_desc[: len(operator.input)]]
    by_name = [inputs.index(name) if name in inputs else None for name, _ in schema.output_desc[: len(operator.output)]]
    most = min(len(operator.input), len(operator.output))
    return [by_name] * (set(by_name) != {None}) + [list(range(count)) for count in range(most, -1, -1)]


def describe(case: Case) -> str:
    arguments = utils.ArgsToDict(caffe2_pb2.OperatorDef.FromString(case.operator).arg)
    return f"{', '.join(f'{dtype} {list(shape)}' for dtype, shape, _ in case.inputs)} with {arguments}"


def ask_original(python: str, tasks: list[tuple[Case, bool]]) -> list[Outcome]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "cases").write_bytes(pickle.dumps([(tuple(case), flag) for case, flag in tasks]))
        environment = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
        done = subprocess.run([python, "-E", __file__, folder], env=environment, capture_output=True)
        if done.returncode:
            sys.exit(f"{python} could not run the cases:\n{done.stderr.decode(errors='replace')[-2000:]}")
        return list(pickle.loads(Path(folder, "outcomes").read_bytes()))


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
