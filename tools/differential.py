"""Runs each deterministic operator here and in the original Caffe2, on variations of its declared examples.

    python tools/differential.py "$(benchmarks/environment reference)" [operator ...]

A variation has other values, sizes, types or arguments. Wherever both accept one, their outputs and their gradients
must agree; docs/conformance.md lists the exceptions. Whatever the original runs must run here, and whatever it saves
must load; refusals.toml lists the exceptions.
"""

import argparse
import itertools
import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import refusals
import saved_blobs
from operator_cases import Case, Packed, ask_original, describe, kind_of, pack, placements, run, unpack

from caffe2.proto import caffe2_pb2
from caffe2.python import utils, workspace
from demitasse import _native

EXPLANATIONS = Path(__file__).resolve().parents[1] / "docs" / "conformance.md"
CASTS = [("float32", "float64"), ("float32", "float16"), ("float32", "int32"), ("int32", "int64"), ("int64", "int32")]


# Making cases


def other_values(rng: Any, array: Any, shape: tuple[int, ...]) -> Any:
    """Floats from the example's range. Other values often mean something together, so they are repeated in order."""
    if array.dtype.kind != "f" or array.size < 2 or not np.isfinite(array).all() or (array == array.round()).all():
        return np.resize(array, shape)
    return rng.uniform(array.min(), array.max(), shape).astype(array.dtype)


def other_argument(rng: Any, operator: Any) -> None:
    declared = [argument for argument in workspace.C.OpSchema.get(operator.type).args if argument.name != "to_file"]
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


def cases_of(name: str, count: int, seed: int) -> Iterator[Case]:
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    has_gradient = _native.operator_traits(name)[1]
    examples = _native.operator_examples(name)[1]
    varied = (variation(rng, *example) for example in itertools.islice(itertools.cycle(examples), count))
    for definition, arrays in itertools.chain(examples, varied):
        operator = caffe2_pb2.OperatorDef.FromString(definition)
        yield Case(definition, list(map(pack, arrays)), has_gradient, placements(operator))


# Comparing


def difference(ours: dict[str, Packed], theirs: dict[str, Packed]) -> str | None:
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


def compare_results(python: str, names: list[str], options: argparse.Namespace) -> int:
    """Prints the differences on random variations, and gives the number of operators with an unexplained one."""
    cases = [case for name in names for case in cases_of(name, options.cases, options.seed)]
    tasks = [(case, flag) for case in cases for flag in [False, True][: 1 + case.has_gradient]]
    accepted = [(task, outcome) for task in tasks if isinstance(outcome := run(*task), dict)]
    answers = ask_original(python, [task for task, _ in accepted])

    compared, reports, errors = Counter[str](), {}, {}
    for ((case, _), ours), theirs in zip(accepted, answers, strict=True):
        if isinstance(theirs, str):
            errors.setdefault(kind_of(case), theirs)
            continue
        compared[kind_of(case)] += 1
        if problem := difference(ours, theirs):
            reports.setdefault(kind_of(case), f"{problem}, for {describe(case)}")
    # An operator that the original lacks, or that has no CPU kernel there, is not shared.
    for name, error in errors.items():
        if name not in compared and "Cannot create operator" not in error:
            reports[name] = f"the original accepts no case: {error}"

    explained = known_differences()
    for name, report in reports.items():
        if options.verbose or name not in explained:
            print(f"{name}: {report}")
    unexplained = len(reports.keys() - explained)
    print(f"{compared.total()} results of {len(compared)} operators compared: ", end="")
    print(f"{len(reports) - unexplained} operators differ as the docs explain, and {unexplained} otherwise")
    return unexplained


def find_refusals(python: str, names: list[str], options: argparse.Namespace) -> int:
    """Prints what only the original accepts, and gives the number of those that are not listed."""
    asked, found = refusals.find(python, names)
    blobs, problems = (0, {}) if options.operators else saved_blobs.check(python)
    found += [refusals.Refusal("Load", f"blob:{label}", problem) for label, problem in problems.items()]
    unlisted = [refusal for refusal in found if not refusal.is_listed()]
    for refusal in found if options.verbose else unlisted:
        print(f"{refusal.operator} {refusal.change}: {refusal.details}")
    print(f"{asked} refused variations and {blobs} saved blobs put to the original: ", end="")
    print(f"{len(found) - len(unlisted)} refusals are listed, and {len(unlisted)} unlisted")
    return len(unlisted)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("python", help="an interpreter that has the original Caffe2")
    parser.add_argument("operators", nargs="*", help="all by default")
    parser.add_argument("--cases", type=int, default=30, help="the variations to try of each operator")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="show what is explained or listed too")
    parser.add_argument("--only", choices=["results", "refusals"], help="one of the two checks")
    options = parser.parse_args()

    names = options.operators or workspace.RegisteredOperators()
    # Quantised blobs cannot be fed, so compare_int8.py has those operators.
    names = [name for name in names if _native.operator_traits(name)[0] and not name.startswith("Int8")]
    checks = {"results": compare_results, "refusals": find_refusals}
    faults = [check(options.python, names, options) for name, check in checks.items() if options.only in (None, name)]
    return int(any(faults))


if __name__ == "__main__":
    sys.exit(main())
