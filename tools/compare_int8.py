"""Compares each Int8 operator with the original Caffe2's, on random shapes and arguments.

python tools/compare_int8.py /path/to/python-with-caffe2
"""

from __future__ import annotations

import argparse
import math
import os
import pickle
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from caffe2.python import core, workspace

NAMES = """
    Quantize Dequantize Conv ConvRelu ConvTranspose FC Add AddRelu Sum SumRelu Relu LeakyRelu Sigmoid Softmax MaxPool
    MaxPoolRelu AveragePool AveragePoolRelu Concat ChannelShuffle Flatten Reshape Slice Transpose ResizeNearest RoIAlign
""".split()  # noqa: SIM905

# Only built-in types cross between the interpreters, whose versions of NumPy differ.
Arguments = dict[str, Any]
Operator = tuple[str, list[str], Arguments]


class Case:
    """Fills for the inputs, and one operator that the original accepts."""

    def __init__(self, name: str, seed: int) -> None:
        self.random = random.Random(f"{name} {seed}")
        self.fills: list[Operator] = []
        self.shape = [self.size(1, 2), self.size(4, 11), self.size(4, 11), self.size(1, 40)]
        self.input = self.quantization(0.01, 0.05)
        arguments = self.build(name if name in ("Relu", "LeakyRelu") else name.removesuffix("Relu"))
        self.operators = [*self.fills, (f"Int8{name}", [f"x{index}" for index in range(len(self.fills))], arguments)]

    def size(self, least: int, most: int) -> int:
        return self.random.randint(least, most)

    def quantization(self, least: float, most: float) -> Arguments:
        # The original refuses a ReLU whose zero point is 255.
        return {"Y_scale": self.random.uniform(least, most), "Y_zero_point": self.size(0, 254)}

    def add_bytes(self, shape: list[int], quantization: Arguments) -> None:
        values = self.random.randbytes(math.prod(shape))
        self.fills.append(("Int8GivenTensorFill", [], {"shape": shape, "values": values, **quantization}))

    def add_floats(self, shape: list[int], values: list[float]) -> None:
        self.fills.append(("GivenTensorFill", [], {"shape": shape, "values": values}))

    def add_weights(self, shape: list[int], outputs: int) -> Arguments:
        weights = self.quantization(0.001, 0.01)
        self.add_bytes(shape, weights)
        unit, values = self.input["Y_scale"] * weights["Y_scale"], [self.size(-9999, 9999) for _ in range(outputs)]
        self.fills.append(("Int8GivenIntTensorFill", [], {"shape": [outputs], "values": values, "Y_scale": unit}))
        return self.quantization(100 * unit, 400 * unit * (math.prod(shape) / outputs) ** 0.5)

    def window(self, least: int) -> Arguments:
        kernels = self.random.choice([[3, 3], [self.size(least, 4), self.size(1, 4)]])
        pads = [self.size(0, kernel - 1) for kernel in kernels * 2]
        return {"kernels": kernels, "strides": [self.size(1, 3), self.size(1, 3)], "pads": pads, "order": "NHWC"}

    def build(self, name: str) -> Arguments:
        shape, groups = self.shape, self.size(1, 4)
        if name == "Quantize":
            self.add_floats(shape, [self.random.gauss(0, 3) for _ in range(math.prod(shape))])
            return self.input
        if name in ("Conv", "ChannelShuffle"):
            groups += name == "ChannelShuffle"
            shape[3] = groups * self.size(1, 12)
        if name == "Softmax":
            shape = [self.size(1, 9), self.size(1, 90)]
        self.add_bytes(shape, self.input)
        if name in ("Conv", "ConvTranspose", "FC"):
            return self.product(name, groups)
        if name in ("Add", "Sum"):
            self.add_bytes(shape, self.quantization(0.01, 0.05))
        if name == "Concat":
            axis = self.size(0, 3)
            self.add_bytes([*shape[:axis], self.size(1, 5), *shape[axis + 1 :]], self.input)
            return {**self.input, "axis": axis}
        if name == "RoIAlign":
            corners = [[self.random.uniform(low, low + 6) for low in (0, 0, 6, 6)] for _ in range(3)]
            self.add_floats([3, 5], [value for box in corners for value in (float(self.size(0, shape[0] - 1)), *box)])
        output, probability = self.quantization(0.02, 0.08), {"Y_scale": 1 / 256, "Y_zero_point": 0}
        bins = {"pooled_h": self.size(1, 4), "pooled_w": self.size(1, 4), "sampling_ratio": self.size(0, 2)}
        area = self.random.choice([self.window(2), self.window(2), {"global_pooling": 1, "order": "NHWC"}])
        cut = self.size(0, 3)
        table: dict[str, Arguments] = {
            "Dequantize": {},
            "Add": output,
            "Sum": output,
            "Relu": self.input,
            "LeakyRelu": {**output, "alpha": self.random.uniform(0.01, 0.9)},
            "Sigmoid": probability,
            "Softmax": probability,
            "MaxPool": {**self.input, **self.window(2)},
            "AveragePool": {**output, **area},
            "ChannelShuffle": {**self.input, "group": groups, "order": "NHWC", "kernel": 1},
            "Flatten": {**self.input, "axis": self.size(0, 4)},
            "Reshape": {**self.input, "shape": self.random.choice([[0, -1], [-1, shape[-1]], shape[::-1]])},
            "Slice": {
                **self.input,
                "starts": [int(axis == cut and 0 < axis < 3) for axis in range(4)],
                "ends": [-1] * 4,
            },
            "Transpose": {**self.input, "axes": self.random.sample(range(4), 4)},
            "ResizeNearest": {**self.input, "height_scale": self.size(1, 6) / 2, "width_scale": self.size(1, 6) / 2},
            "RoIAlign": {**output, **bins, "spatial_scale": 0.5, "order": "NHWC"},
        }
        return table[name]

    def product(self, name: str, groups: int) -> Arguments:
        channels, outputs, window = self.shape[3], self.size(1, 40), self.window(1)
        if name == "FC":
            return self.add_weights([outputs, math.prod(self.shape[1:])], outputs)
        if name == "ConvTranspose":
            window["adjs"] = [self.size(0, stride - 1) for stride in window["strides"]]
            return {**window, **self.add_weights([channels, *window["kernels"], outputs], outputs)}
        groups, outputs = self.random.choice([(1, outputs), (groups, groups * outputs), (channels, channels)])
        window["dilations"] = [self.size(1, 1 + (kernel < 3)) for kernel in window["kernels"]]
        weights = [outputs, *window["kernels"], channels // groups]
        return {**window, "group": groups, **self.add_weights(weights, outputs)}


def run(operators: list[Operator]) -> tuple[list[int], list[float]]:
    """The shape of the result, and its values in steps."""
    for index, (kind, inputs, arguments) in enumerate(operators):
        outputs = [f"x{index}", "old_shape"][: 1 + (kind == "Int8Reshape")]
        workspace.RunOperatorOnce(core.CreateOperator(kind, inputs, outputs, **arguments))
    if kind == "Int8Dequantize":
        steps = workspace.FetchBlob(outputs[0]) / operators[0][2]["Y_scale"]
    else:
        steps = workspace.FetchInt8Blob(outputs[0]).data
    return list(steps.shape), steps.ravel().tolist()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter that has the original caffe2.python")
    parser.add_argument("names", nargs="*", default=NAMES, help="operators, without Int8")
    parser.add_argument("--cases", type=int, default=300, help="for each operator")
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    cases = [(name, seed) for name in options.names for seed in range(options.cases)]
    results = (run(Case(name, seed).operators) for name, seed in cases)
    if options.write:
        options.write.write_bytes(pickle.dumps(list(results)))
        return 0

    with tempfile.TemporaryDirectory() as folder:
        file, environment = Path(folder) / "results", {**os.environ, "PYTHONPATH": ""}
        command = [options.python, __file__, *sys.argv[1:], "--write", file]
        # The original remarks on every inefficient window, so its output is shown only if it fails.
        original = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if original.returncode:
            sys.exit(f"the original failed:\n{original.stderr}")
        originals = pickle.loads(file.read_bytes())
    failures = Counter(
        name
        for (name, _), ours, theirs in zip(cases, results, originals, strict=True)
        if ours[0] != theirs[0] or any(abs(a - b) > 1 for a, b in zip(ours[1], theirs[1], strict=True))
    )
    summary = f"{len(cases) - failures.total()} of {len(cases)} cases of {len(options.names)} operators"
    print(f"{summary} are within one step of the original" + (f"; the rest: {dict(failures)}" if failures else ""))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
