"""Records what the original Caffe2 makes of each operator's examples, for the tests to replay without it.

    python tools/record_original.py "$(benchmarks/environment reference)"

Each example is run as declared and enlarged, with its gradients. Of each result the recording keeps only a summary.
A result that differs from ours is an error, unless docs/conformance.md explains that operator; then it is left out.
"""

import argparse
import json
import math
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from differential import known_differences
from operator_cases import Case, Outcome, Packed, ask_original, pack, placements, run, unpack

from caffe2.proto import caffe2_pb2
from demitasse import _native

RECORDING = Path(__file__).resolve().parents[1] / "tests" / "operators" / "original.jsonl"
# A blob's type, its shape, and a few numbers that stand for its values.
Summary = list[Any]


def cases(name: str) -> Iterator[tuple[str, Case]]:
    """The operator's examples and their enlarged forms, each under a checksum of its arguments and inputs."""
    for definition, arrays in _native.operator_examples(name)[1] + _native.enlarged_examples(name):
        inputs = [pack(array) for array in arrays]
        checksum = zlib.crc32(definition)
        for array in arrays:
            checksum = zlib.crc32(repr(array.shape).encode() + as_bytes(array), checksum)
        operator = caffe2_pb2.OperatorDef.FromString(definition)
        yield f"{checksum:08x}", Case(definition, inputs, _native.operator_traits(name)[1], placements(operator))


def as_bytes(array: Any) -> bytes:
    return repr(array.tolist()).encode() if array.dtype.hasobject else bytes(array.tobytes())


def summarize(packed: Packed) -> Summary:
    """Integers and strings give a checksum. Floats give their norm, and their dot products with two fixed vectors."""
    array = unpack(packed)
    if array.dtype.kind != "f":
        return [array.dtype.name, list(array.shape), zlib.crc32(as_bytes(array))]
    # This keeps huge values from hiding the others.
    values = np.arcsinh(np.nan_to_num(array.ravel().astype(float), nan=1e45, posinf=1e50, neginf=-1e50))
    # A RandomState gives the same numbers in every version of NumPy.
    directions = np.random.RandomState(0).uniform(-1, 1, (2, values.size))
    numbers = [np.linalg.norm(values), *(directions @ values)]
    return [array.dtype.name, list(array.shape), *(float(f"{number:.6g}") for number in numbers)]


def agree(case: Case, found: Summary | None, wanted: Summary) -> bool:
    if found is None or found[:2] != wanted[:2]:
        return False
    if not wanted[0].startswith("float"):
        return found == wanted
    tolerance = wanted[2] * (2e-3 if wanted[0] == "float16" else 5e-5)
    # A small sum of many terms has the rounding error of its terms.
    terms = max((math.prod(shape) for _, shape, _ in case.inputs), default=0) / max(math.prod(wanted[1]), 1)
    return bool(np.allclose(found[2:], wanted[2:], rtol=0, atol=tolerance + 1e-6 + 2e-8 * terms))


def summarize_all(outputs: Outcome, gradients: Outcome) -> dict[str, Summary]:
    summaries = {}
    for outcome in (outputs, gradients):
        if isinstance(outcome, dict):
            summaries |= {name.replace("the gradient of ", "d"): summarize(blob) for name, blob in outcome.items()}
    return summaries


def results(case: Case) -> dict[str, Summary]:
    """Our outputs and gradients."""
    return summarize_all(run(case, False), run(case, True) if case.has_gradient else None)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("python", help="an interpreter that has the original Caffe2")
    python = parser.parse_args().python

    # Quantised blobs cannot be fed.
    names = [name for name in _native.operator_names() if not name.startswith("Int8")]
    all_cases = [(name, checksum, case) for name in names for checksum, case in cases(name)]
    answers = ask_original(python, [(case, flag) for _, _, case in all_cases for flag in (False, True)])

    explained = known_differences()
    lines, faults = [], []
    for (name, checksum, case), outputs, gradients in zip(all_cases, answers[::2], answers[1::2], strict=True):
        ours, theirs = results(case), summarize_all(outputs, gradients)
        is_random = not _native.operator_traits(name)[0] and any(results(case) != ours for _ in range(3))
        if is_random:
            theirs = {}
        kept = {blob: summary for blob, summary in theirs.items() if agree(case, ours.get(blob), summary)}
        if name not in explained:
            faults += [f"{name}: {blob} is {ours.get(blob)}, not {theirs[blob]}" for blob in theirs if blob not in kept]
        lines.append(json.dumps([name, checksum, kept], separators=(",", ":")))
    if faults:
        sys.exit("\n".join(faults))
    RECORDING.write_text("\n".join(lines) + "\n")
    print(f"recorded {len(lines)} cases in {RECORDING.stat().st_size // 1024} kB")
    return 0


if __name__ == "__main__":
    sys.exit(main())
