"""A net in single-assignment form, where each write makes a new version of a blob."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from caffe2.proto import caffe2_pb2
from caffe2.python._core.blob import BlobLike, blob_name
from demitasse import _native

Versioned: TypeAlias = tuple[str, int]
Ssa: TypeAlias = list[tuple[list[Versioned], list[Versioned]]]


def get_ssa(net: Any, blob_versions: dict[str, int] | None = None) -> tuple[Ssa, dict[str, int]]:
    """The versions that each operator reads and writes, and every blob's last version. Inputs have version 0.

    `blob_versions` holds the versions to start from, and is updated. A list of nets gives a list of results.
    """
    versions = {} if blob_versions is None else blob_versions
    if isinstance(net, list):
        return [get_ssa(each, versions) for each in net], versions  # type: ignore[misc]
    proto = net if isinstance(net, caffe2_pb2.NetDef) else net.Proto()
    ssa, last_versions = _native.single_assignment(proto.SerializeToString(), versions)
    versions.update(last_versions)
    return ssa, versions


def get_undefined_blobs(ssa: Ssa) -> set[str]:
    """The blobs that are read before anything writes them."""
    return {name for inputs, _ in ssa for name, version in inputs if version == 0}


def get_output_producers(ssa: Ssa) -> dict[Versioned, int]:
    """The position of the operator that writes each version."""
    return {written: index for index, (_, outputs) in enumerate(ssa) for written in outputs}


def get_op_ids_in_path(
    ssa: Ssa, blob_versions: Mapping[str, int], inputs: Iterable[BlobLike], outputs: Iterable[BlobLike]
) -> list[int]:
    """The positions of the operators that are needed to compute `outputs` from `inputs`."""

    def last_versions(blobs: Iterable[BlobLike]) -> list[Versioned]:
        return [(name, blob_versions[name]) for name in map(blob_name, blobs)]

    return _native.operators_between(ssa, last_versions(inputs), last_versions(outputs))
