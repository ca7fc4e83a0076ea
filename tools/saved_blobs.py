"""Has the original Caffe2 save a blob of each kind, and checks that each is read here and saved again with no loss."""

# The original runs this file too, on Python 3.9.
from __future__ import annotations

import itertools
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from caffe2.proto import caffe2_pb2
from caffe2.python import core, workspace

DTYPES = ["float16", "float32", "float64", "bool", "int8", "uint8", "int16", "uint16", "int32", "int64", "object"]
KEY_TYPES = {"int32": core.DataType.INT32, "int64": core.DataType.INT64}
Options = caffe2_pb2.BlobSerializationOptions


def run(kind: str, inputs: list[str], outputs: list[str], **arguments: Any) -> None:
    workspace.RunOperatorOnce(core.CreateOperator(kind, inputs, outputs, **arguments))


def feed(name: str, dtype: str, shape: tuple[int, ...]) -> None:
    values = np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape)
    workspace.FeedBlob(name, values.astype(bytes).astype(object) if dtype == "object" else values.astype(dtype))


def make_blobs(folder: Path) -> Iterator[str]:
    """Puts one thing after another into the blob `x`, and says what it is."""
    for dtype, shape in itertools.product(DTYPES, [(), (0,), (2, 0), (2, 3)]):
        feed("x", dtype, shape)
        yield f"{dtype} {list(shape)}"
    workspace.FeedBlob("x", b"text")
    yield "a string"
    workspace.CreateBlob("x")
    yield "nothing"
    feed("values", "float32", (2, 3))
    run("Int8Quantize", ["values"], ["x"], Y_scale=0.5, Y_zero_point=3)
    yield "Int8Quantize"
    run("Int8GivenIntTensorFill", [], ["x"], shape=[2], values=[-70000, 5], Y_scale=0.5, Y_zero_point=0)
    yield "Int8GivenIntTensorFill"
    feed("x", "float32", (2, 3))
    run("Free", ["x"], ["x"])
    yield "Free"
    for kind, dtype in [("IntIndexCreate", "int32"), ("LongIndexCreate", "int64"), ("StringIndexCreate", "object")]:
        for is_frozen in (False, True):
            feed("keys", dtype, (3,))
            run(kind, [], ["x"])
            run("IndexGet", ["x", "keys"], ["numbers"])
            if is_frozen:
                run("IndexFreeze", ["x"], ["x"])
            yield kind + " frozen" * is_frozen
    for keys, values in itertools.product(KEY_TYPES, repeat=2):
        run("CreateMap", [], ["x"], key_dtype=KEY_TYPES[keys], value_dtype=KEY_TYPES[values])
        yield f"CreateMap {keys} {values}"
        feed("keys", keys, (1,))
        feed("values", values, (1,))
        run("KeyValueToMap", ["keys", "values"], ["x"])
        yield f"KeyValueToMap {keys} {values}"
    feed("values", "float32", (2, 3))
    run("Save", ["values"], [], db=str(folder / "records"), db_type="minidb", absolute_path=1)
    run("PackRecords", ["values"], ["x"], fields=["a"])
    yield "PackRecords"
    run("CreateTreeCursor", [], ["x"], fields=["a"])
    run("ReadNextBatch", ["x", "values"], ["batch"])
    yield "CreateTreeCursor advanced"
    creators: dict[str, dict[str, Any]] = {
        "CreateAtomicBool": {},
        "CreateBlobsQueue": {},
        "CreateCounter": {"init_count": 7},
        "CreateDB": {"db": str(folder / "records"), "db_type": "minidb"},
        "CreateMutex": {},
        "CreateRebatchingQueue": {},
        "CreateScope": {},
        "CreateTensorVector": {},
        "CreateTreeCursor": {"fields": ["a"]},
        "StatRegistryCreate": {},
        "TimerBegin": {},
    }
    for kind, arguments in creators.items():
        run(kind, [], ["x"], **arguments)
        yield kind


def file_arguments(path: Path) -> dict[str, Any]:
    return {"db": str(path), "db_type": "minidb", "absolute_path": 1}


def save_all(folder: Path) -> None:
    """In the original: saves each blob in each way, and notes those that it can load again, as they then are."""
    ways = {
        "whole": {},
        "in chunks": {"chunk_size": 2},
        "as bfloat16": {
            "options": caffe2_pb2.SerializationOptions(options=[Options(float_format=Options.FLOAT_BFLOAT16)])
        },
    }
    saved = []
    for label in make_blobs(folder):
        for way, arguments in ways.items():
            path = folder / str(len(saved))
            try:
                run("Save", ["x"], [], **file_arguments(path), **arguments)
                saved.append((f"{label}, {way}", path, loaded(path)))
            except RuntimeError:
                continue
        workspace.C.reset_blob("x")
    (folder / "saved").write_bytes(pickle.dumps(saved))


def loaded(path: Path) -> bytes:
    blobs = workspace.C.Workspace()
    blobs.run(core.CreateOperator("Load", [], ["x"], **file_arguments(path)))
    copy = path.with_suffix(".copy")
    blobs.run(core.CreateOperator("Save", ["x"], [], **file_arguments(copy)))
    return copy.read_bytes()


def reload_all(folder: Path) -> None:
    """In the original: loads what was saved here."""
    results = {}
    for _, path, _ in pickle.loads((folder / "saved").read_bytes()):
        try:
            results[path] = loaded(path.with_suffix(".ours"))
        except RuntimeError as error:
            results[path] = str(error).partition("\n")[0]
    (folder / "reloaded").write_bytes(pickle.dumps(results))


def check(python: str) -> tuple[int, dict[str, str]]:
    """The number of blobs, and what went wrong with each of those that did not come back the same."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def ask(task: str, answer: str) -> Any:
            done = subprocess.run([python, "-E", __file__, task, name], capture_output=True)
            if done.returncode:
                sys.exit(f"{python} could not {task} the blobs:\n{done.stderr.decode(errors='replace')[-2000:]}")
            return pickle.loads((folder / answer).read_bytes())

        saved = ask("save", "saved")
        problems = {}
        for label, path, _ in saved:
            try:
                path.with_suffix(".ours").write_bytes(loaded(path))
            except RuntimeError as error:
                problems[label] = str(error).partition("\n")[0]
        reloaded = ask("reload", "reloaded")
    for label, path, wanted in saved:
        if reloaded[path] != wanted:
            problems.setdefault(label, f"it comes back as {reloaded[path]!r}, and not as {wanted!r}")
    return len(saved), problems


if __name__ == "__main__":
    {"save": save_all, "reload": reload_all}[sys.argv[1]](Path(sys.argv[2]))
