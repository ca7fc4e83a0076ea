"""Runs each deterministic operator here and in the original Caffe2, on variations of its declared examples.

    python tools/differential.py "$(benchmarks/environment reference)" [operator ...]

A variation has other values, sizes, types or arguments. Wherever both accept one, their outputs and their gradients
must agree, and a type that the original takes must be taken here. docs/conformance.md lists the exceptions.
"""

# The original runs this file too, on Python 3.9, whose `zip` has no `strict`.
# ruff: noqa: B905

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import pickle
import re
import resource
import signal
import subprocess
import sys
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from caffe2.proto import caffe2_pb2
from caffe2.python import core, utils, workspace

EXPLANATIONS = Path(__file__).resolve().parents[1] / "docs" / "conformance.md"
CASTS = [("float32", "float64"), ("float32", "float16"), ("float32", "int32"), ("int32", "int64"), ("int64", "int32")]
WRONG_TYPE = re.compile(r"but ((float|int|uint)\d+( or )?)+ is wanted")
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


# Running a case, on either side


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
    outcomes: list[Outcome] = []
    while len(outcomes) < len(tasks):
        read_end, write_end = os.pipe()
        if (child := os.fork()) == 0:
            with os.fdopen(write_end, "wb") as pipe:
                # A write out of bounds must not reach the next operator's results.
                kinds = itertools.groupby(tasks[len(outcomes) :], lambda task: kind_of(task[0]))
                for task in next(kinds)[1]:
                    signal.alarm(10)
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


# Making cases


def other_values(rng: Any, array: Any, shape: tuple[int, ...]) -> Any:
    """Floats from the example's range. Other values often mean something together, so they are repeated in order."""
    if array.dtype.kind != "f" or array.size < 2 or not np.isfinite(array).all() or (array == array.round()).all():
        return np.resize(array, shape)
    return rng.uniform(array.min(), array.max(), shape).astype(array.dtype)


def other_argument(rng: Any, operator: Any) -> None:
    declared = workspace.C.OpSchema.get(operator.type).args
    if not declared:
        return
    argument = declared[rng.integers(len(declared))]
    old = utils.ArgsToDict(operator.arg).get(argument.name)
    if argument.description.startswith("0 or 1"):
        new = int(rng.integers(2))
    elif argument.description.startswith("a number"):
        new = float(rng.uniform(0.1, 0.9) if old is None else old * rng.uniform(0.5, 1.5))
    elif isinstance(old, int) or (old is None and "axis" in argument.name):
        new = (old or 0) + int(rng.integers(-1, 3))
    elif "NHWC" in argument.description:
        new = rng.choice(["NCHW", "NHWC"]).item()
    else:
        return
    kept = [each for each in operator.arg if each.name != argument.name]
    del operator.arg[:]
    operator.arg.extend([*kept, utils.MakeArgument(argument.name, new)])


def variation(rng: Any, definition: bytes, arrays: list[Any]) -> tuple[bytes, list[Any]]:
    operator = caffe2_pb2.OperatorDef.FromString(definition)
    # Equal sizes usually have to stay equal.
    sizes = {size: size for array in arrays for size in array.shape}
    sizes.update({size: int(rng.choice([1, 2, 3, 5, 8, 19])) for size in sizes if size > 1 and rng.random() < 0.35})
    arrays = [other_values(rng, array, tuple(map(sizes.get, array.shape))) for array in arrays]
    if rng.random() < 0.3:
        old, new = CASTS[rng.integers(len(CASTS))]
        arrays = [
            array.astype(new) if array.dtype == old and abs(array).max(initial=0) < 1e4 else array for array in arrays
        ]
    for _ in range(rng.integers(3)):
        other_argument(rng, operator)
    return operator.SerializeToString(), arrays


def placements(operator: Any) -> list[list[int | None]]:
    """Each output over the input of its name, and then fewer and fewer of them over the first inputs."""
    schema = workspace.C.OpSchema.get(operator.type)
    inputs = [name for name, _ in schema.input_desc[: len(operator.input)]]
    by_name = [inputs.index(name) if name in inputs else None for name, _ in schema.output_desc[: len(operator.output)]]
    most = min(len(operator.input), len(operator.output))
    return [by_name] * (set(by_name) != {None}) + [list(range(count)) for count in range(most, -1, -1)]


def cases_of(name: str, count: int, seed: int) -> Iterator[Case]:
    from demitasse import _native

    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    has_gradient = _native.operator_traits(name)[1]
    examples = _native.operator_examples(name)[1]
    varied = (variation(rng, *example) for example in itertools.islice(itertools.cycle(examples), count))
    for definition, arrays in itertools.chain(examples, varied):
        operator = caffe2_pb2.OperatorDef.FromString(definition)
        yield Case(definition, list(map(pack, arrays)), has_gradient, placements(operator))


# Comparing


def difference(ours: Outcome, theirs: dict[str, Packed]) -> str | None:
    if isinstance(ours, str):
        return f"only the original accepts it ({ours.rpartition(': ')[2]})"
    for name in sorted(ours.keys() & theirs.keys()):
        found, wanted = unpack(ours[name]), unpack(theirs[name])
        if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            return f"{name} is {found.dtype} {found.shape}, but there {wanted.dtype} {wanted.shape}"
        tolerance = 1e-2 if found.dtype == np.float16 else 5e-4
        same = np.isclose(found, wanted, tolerance, tolerance, True) if found.dtype.kind == "f" else found == wanted
        if not np.all(same):
            return f"{name} holds {found[~same].flat[0]}, but there {wanted[~same].flat[0]}"
    return None


def known_differences() -> set[str]:
    """The operators that the manual says differ from the original's."""
    section = EXPLANATIONS.read_text().partition("## Known differences")[2]
    first_column = re.findall(r"^\|([^|]*)", section, re.MULTILINE)
    return set(re.findall(r"`(\w+)`", " ".join(first_column)))


def describe(case: Case) -> str:
    arguments = utils.ArgsToDict(caffe2_pb2.OperatorDef.FromString(case.operator).arg)
    return f"{', '.join(f'{dtype} {list(shape)}' for dtype, shape, _ in case.inputs)} with {arguments}"


def try_here(case: Case, with_gradients: bool) -> tuple[tuple[Case, bool], Outcome] | None:
    """The task for the original and our outcome, if they are worth comparing."""
    outcome = run(case, with_gradients)
    if isinstance(outcome, dict):
        return (case, with_gradients), outcome
    # The original accepts much that is out of bounds, so of our refusals only those of a type are put to it. It checks
    # no type in place, or with nothing to compute.
    if WRONG_TYPE.search(outcome) and all(values for _, _, values in case.inputs):
        return (case._replace(placements=[[]]), with_gradients), outcome
    return None


def ask_original(python: str, tasks: list[tuple[Case, bool]]) -> list[Outcome]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "cases").write_bytes(pickle.dumps([(tuple(case), flag) for case, flag in tasks]))
        environment = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
        done = subprocess.run([python, "-E", __file__, "--serve", folder], env=environment, capture_output=True)
        if done.returncode:
            sys.exit(f"{python} could not run the cases:\n{done.stderr.decode(errors='replace')[-2000:]}")
        return list(pickle.loads(Path(folder, "outcomes").read_bytes()))


def main() -> int:
    from demitasse import _native

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("python", help="an interpreter that has the original Caffe2")
    parser.add_argument("operators", nargs="*", help="all by default")
    parser.add_argument("--cases", type=int, default=30, help="the variations to try of each operator")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="show explained differences too")
    options = parser.parse_args()

    names = options.operators or workspace.RegisteredOperators()
    # Quantised blobs cannot be fed, so compare_int8.py has those operators.
    names = [name for name in names if _native.operator_traits(name)[0] and not name.startswith("Int8")]
    cases = [case for name in names for case in cases_of(name, options.cases, options.seed)]
    tasks = [(case, flag) for case in cases for flag in [False, True][: 1 + case.has_gradient]]
    accepted = [trial for task in tasks if (trial := try_here(*task))]
    answers = ask_original(options.python, [task for task, _ in accepted])

    compared, reports, refusals = Counter[str](), {}, {}
    for ((case, _), ours), theirs in zip(accepted, answers, strict=True):
        if isinstance(theirs, str):
            refusals.setdefault(kind_of(case), theirs)
            continue
        compared[kind_of(case)] += 1
        if problem := difference(ours, theirs):
            reports.setdefault(kind_of(case), f"{problem}, for {describe(case)}")
    # An operator that the original lacks, or that has no CPU kernel there, is not shared.
    for name, refusal in refusals.items():
        if name not in compared and "Cannot create operator" not in refusal:
            reports[name] = f"the original accepts no case: {refusal}"

    explained = known_differences()
    for name, report in reports.items():
        if options.verbose or name not in explained:
            print(f"{name}: {report}")
    unexplained = len(reports.keys() - explained)
    print(f"{compared.total()} results of {len(compared)} operators compared: ", end="")
    print(f"{len(reports) - unexplained} operators differ as the docs explain, and {unexplained} otherwise")
    return int(unexplained > 0)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(Path(sys.argv[2]))
    else:
        sys.exit(main())
