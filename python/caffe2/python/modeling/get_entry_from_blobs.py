"""Single entries of blobs while a net runs."""

from collections.abc import Iterable
from typing import Any

from caffe2.python import core
from caffe2.python.modeling._monitor import Monitor


class GetEntryFromBlobs(Monitor):
    """The element of a matrix in row `i1` and column `i2`, or the whole row if `i2` is -1."""

    def __init__(self, blobs: Iterable[Any], logging_frequency: int, i1: int = 0, i2: int = 0) -> None:
        if i1 < 0 or i2 < -1:
            raise ValueError(f"the position ({i1}, {i2}) is negative; only i2 may be -1, for the whole row")
        super().__init__(blobs, logging_frequency, f"_{i1}_{'all' if i2 == -1 else i2}")
        self._bounds = {"starts": [i1, max(i2, 0)], "ends": [i1 + 1, -1 if i2 == -1 else i2 + 1]}

    def _measure(self, net: core.Net, blob: core.BlobReference) -> Any:
        return net.Slice(blob, self._result(net, blob), **self._bounds)
