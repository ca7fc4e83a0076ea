"""Runs a program's script in this process, offline, and from the same random numbers on any Caffe2."""

from __future__ import annotations

import random
import re
import socket
import sys
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

RANDOM_FILLS = {"GaussianFill", "MSRAFill", "UniformFill", "XavierFill"}


def _refuse_network(*address: Any, **options: Any) -> NoReturn:
    raise OSError(f"the script tried to reach {address}")


def _share_random_numbers() -> None:
    """Replaces the weights that an init net draws by ones that depend only on their names and shapes."""
    import numpy as np

    from caffe2.python import workspace

    random.seed(0)
    np.random.seed(0)
    run_once = workspace.RunNetOnce

    def run_and_refill(net: Any) -> Any:
        result = run_once(net)
        proto = net.Proto() if hasattr(net, "Proto") else net
        for op in getattr(proto, "op", []):
            if op.type in RANDOM_FILLS and workspace.HasBlob(op.output[0]):
                drawn = workspace.FetchBlob(op.output[0])
                name_on_any_device = re.sub(r"^[cg]pu_\d+/", "", op.output[0])
                values = np.random.RandomState(zlib.crc32(name_on_any_device.encode())).standard_normal(drawn.shape)
                values /= np.sqrt(np.prod(drawn.shape[1:]))
                workspace.FeedBlob(op.output[0], values.astype(drawn.dtype), op.device_option)
        return result

    workspace.RunNetOnce = run_and_refill


def run_script(path: Path, arguments: Sequence[str] = (), edits: Mapping[str, str] | None = None) -> dict[str, Any]:
    """Gives the script's globals. `edits` maps patterns in its text to their replacements, and each must match."""
    import numpy as np

    # NumPy 1.23 removed this function.
    np.asscalar = np.ndarray.item
    source = path.read_text(encoding="utf-8")
    for pattern, replacement in (edits or {}).items():
        source, count = re.subn(pattern, replacement, source, flags=re.MULTILINE)
        assert count, f"{path} has no {pattern}"
    socket.getaddrinfo = _refuse_network
    _share_random_numbers()
    sys.argv = [str(path), *arguments]
    names = {"__name__": "__main__", "__file__": str(path)}
    exec(compile(source, str(path), "exec", dont_inherit=True), names)
    return names


def sizes(**values: int) -> dict[str, str]:
    """Edits that give other values to a script's constants."""
    return {rf"^{name} = \d+": f"{name} = {value}" for name, value in values.items()}


def figures(label: str, values: Any) -> str:
    import numpy as np

    numbers = np.ravel(values)
    assert numbers.size and np.isfinite(numbers).all(), numbers
    return " ".join([label, *(f"{number:.6g}" for number in numbers)])


def write_lmdb(path: Path, rows: Sequence[Sequence[Any]]) -> None:
    """Writes each row of arrays as a `TensorProtos`."""
    from caffe2.proto import caffe2_pb2
    from caffe2.python import utils

    records = [caffe2_pb2.TensorProtos(protos=map(utils.NumpyArrayToCaffe2Tensor, row)) for row in rows]
    write_records(path, [record.SerializeToString() for record in records])


def write_records(path: Path, records: Sequence[bytes]) -> None:
    import lmdb

    path.mkdir(parents=True)
    with lmdb.open(str(path), map_size=1 << 28) as database, database.begin(write=True) as transaction:
        for number, record in enumerate(records):
            transaction.put(b"%08d" % number, record)
