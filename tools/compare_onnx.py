"""Holds ONNX files against ONNX Runtime, at two shapes of input and on two threads.

    python tools/compare_onnx.py model.onnx ... [--photo photo.jpg] [--size NAME=A,B] [--value NAME=V] ...

Inputs are made from what each file declares. It needs onnxruntime, and Pillow for a photo.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

import demitasse

# The two values of a free size: on the first axis, on the last two axes of an image, and elsewhere.
BATCHES = (1, 2)
IMAGE_SIDES = ((240, 320), (333, 275))
LENGTHS = (24, 57)

TYPES = {"float": np.float32, "double": np.float64}


def is_image(shape: list[Any]) -> bool:
    return len(shape) in (3, 4) and shape[-3] == 3


def shape_of(port: Any, turn: int, sizes: dict[str, list[float]]) -> list[int]:
    shape = []
    for axis, size in enumerate(port.shape):
        chosen = sizes.get(f"{port.name}:{axis}") or sizes.get(size)
        if chosen:
            shape.append(int(chosen[turn % len(chosen)]))
        elif isinstance(size, int):
            shape.append(size)
        elif is_image(port.shape) and axis >= len(port.shape) - 2:
            shape.append(IMAGE_SIDES[turn][axis - len(port.shape)])
        else:
            shape.append(BATCHES[turn] if axis == 0 else LENGTHS[turn])
    return shape


def make_input(port: Any, turn: int, options: argparse.Namespace) -> NDArray[Any]:
    name = port.type.removeprefix("tensor(").removesuffix(")")
    dtype = np.dtype(TYPES.get(name, name))
    shape = shape_of(port, turn, dict(options.size))
    values = dict(options.value)
    generator = np.random.default_rng(turn)
    if port.name in values:
        return np.resize(np.array(values[port.name], dtype), shape)
    if options.photo and is_image(shape):
        from PIL import Image

        pixels = np.array(Image.open(options.photo).convert("RGB").resize(shape[:-3:-1]))
        return np.broadcast_to(pixels.transpose(2, 0, 1) / 255, shape).astype(dtype)
    if dtype.kind == "f":
        return generator.uniform(-0.5, 0.5, shape).astype(dtype)
    return generator.integers(1, 50, shape).astype(dtype)


def error_of(found: NDArray[Any], wanted: NDArray[Any]) -> float:
    """The largest difference, as a share of the largest value."""
    difference = np.abs(found.astype(float) - wanted.astype(float)).max(initial=0)
    return float(difference / max(np.abs(wanted.astype(float)).max(initial=0), 1e-30))


def in_order_of(wanted: list[NDArray[Any]], found: list[NDArray[Any]]) -> list[NDArray[Any]]:
    """Detections whose scores nearly tie may change places, so each that is wanted gets the closest one still free."""
    if any(ours.shape != theirs.shape for ours, theirs in zip(found, wanted, strict=True)):
        return found
    free, order = list(range(len(found[0]))), []
    for row in range(len(free)):
        distances = sum(
            np.abs(ours[free] - theirs[row]).reshape(len(free), -1).mean(1) / max(np.abs(theirs).max(), 1e-30)
            for ours, theirs in zip(found, wanted, strict=True)
        )
        order.append(free.pop(int(np.argmin(distances))))
    return [ours[order] for ours in found]


def compare(path: Path, options: argparse.Namespace) -> bool:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads
    settings.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, settings)
    model = demitasse.load(path, threads=options.threads)
    verdicts = []
    for turn in range(2):
        feeds = {port.name: make_input(port, turn, options) for port in session.get_inputs()}
        print(path.name, *(f"{name} {list(array.shape)}" for name, array in feeds.items()))
        theirs = session.run(None, feeds)
        ours = [tensor.numpy() for tensor in model.run(feeds).values()]
        if options.detections:
            ours = in_order_of(theirs, ours)
        for name, found, wanted in zip((port.name for port in model.outputs), ours, theirs, strict=True):
            if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
                verdicts.append(False)
                print(f"  {name} is {found.dtype} {found.shape}, but {wanted.dtype} {wanted.shape} is wanted")
                continue
            error = error_of(found, wanted)
            verdicts.append(options.shapes_only or error <= options.tolerance)
            print(f"  {name} {list(found.shape)} differs by {error:.1e} of the largest value")
    return all(verdicts)


def assignment(text: str) -> tuple[str, list[float]]:
    name, _, numbers = text.rpartition("=")
    return name, [float(number) for number in numbers.split(",")]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--photo", help="what inputs with three channels show, from 0 to 1")
    repeated: dict[str, Any] = {"type": assignment, "action": "append", "default": []}
    parser.add_argument("--size", help="the two values of a size, named as in the file or as INPUT:AXIS", **repeated)
    parser.add_argument("--value", help="the elements of an input, which repeat to fill it", **repeated)
    parser.add_argument("--detections", action="store_true", help="each output has a row for each, in any order")
    parser.add_argument("--shapes-only", action="store_true", help="for a model whose values are random or chaotic")
    parser.add_argument("--tolerance", type=float, default=1e-3)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    verdicts = [compare(path, options) for path in options.models]
    print(f"{sum(verdicts)}/{len(verdicts)} match ONNX Runtime")
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())
