"""The files that a model was loaded from. A pickled model carries their content, so it needs none of them."""

import os
import pickle
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

PathLike = str | os.PathLike[str]
Content = bytes | bytearray | memoryview
# A path, with the file's content if that is in memory.
File = tuple[PathLike, bytes | None]
# A name, a type, a shape, and whether it is a sequence and an optional.
Declared = tuple[str, str | None, list[int | str | None] | None, bool, bool]


@dataclass(frozen=True)
class OnnxFile:
    """What an ONNX file says of itself."""

    path: Path
    external_files: list[str]
    metadata: dict[str, str]
    producer_name: str
    domain: str
    version: int | None
    description: str
    graph_name: str
    graph_description: str
    inputs: list[Declared]
    inputs_with_defaults: list[Declared]
    outputs: list[Declared]


def listed(arguments: Iterable[PathLike | Content | Iterable[PathLike | Content]]) -> list[File]:
    """The files that the arguments of `load` name or hold."""
    files: list[File] = []
    for argument in arguments:
        for item in [argument] if isinstance(argument, str | os.PathLike | Content) else argument:
            files.append((f"<bytes {len(files) + 1}>", bytes(item)) if isinstance(item, Content) else (item, None))
    return files


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


class OnnxSource:
    """The content of an ONNX file and of its external data. Files on disk are read again only when it is asked for."""

    def __init__(self, onnx: OnnxFile, named: Sequence[File], nearby: Sequence[File]) -> None:
        self._in_memory = [*named, *nearby] if named[0][1] is not None else []
        self._on_disk: dict[str, Path] = {}
        if self._in_memory:
            return
        # The path of an archive's entry leads through the archive, which holds the external data too.
        holder = next(path for path in [onnx.path, *onnx.path.parents] if path.exists())
        self._on_disk[holder.name] = holder.absolute()
        if holder == onnx.path:
            self._on_disk |= {name: (holder.parent / name).absolute() for name in onnx.external_files}
        self._stamps = {path: _stamp(path) for path in self._on_disk.values()}

    def files(self) -> list[File]:
        """The ONNX file, and then its external data."""
        return self._in_memory or [(name, self._read(path)) for name, path in self._on_disk.items()]

    def keep_in_memory(self) -> None:
        """For files that are about to be deleted."""
        self._in_memory = self.files()

    def _read(self, path: Path) -> bytes:
        if _stamp(path) != self._stamps[path]:
            raise pickle.PicklingError(
                f"{path} has changed or gone since the model was loaded from it, so the model cannot be copied\n"
                "help: load the model from the file's bytes, which it then keeps"
            )
        return path.read_bytes()
