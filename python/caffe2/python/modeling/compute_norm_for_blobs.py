"""Norms of blobs while a net runs."""

from collections.abc import Iterable
from typing import Any

from caffe2.python import core
from caffe2.python.modeling._monitor import Monitor, as_float


class ComputeNormForBlobs(Monitor):
    """The sum, or the mean, of the magnitudes raised to `p`, over a whole blob or one row of a matrix."""

    def __init__(
        self,
        blobs: Iterable[Any],
        logging_frequency: int,
        p: int = 2,
        compute_averaged_norm: bool = False,
        row_index: int | None = None,
    ) -> None:
        if row_index is not None and row_index < 0:
            raise ValueError(f"row_index is {row_index}, but must not be negative")
        super().__init__(blobs, logging_frequency, f"{'_averaged' if compute_averaged_norm else ''}_l{p}_norm")
        self._p, self._is_averaged, self.row_index = p, compute_averaged_norm, row_index

    def _measure(self, net: core.Net, blob: core.BlobReference) -> Any:
        if (row := self.row_index) is not None:
            blob = net.Slice(blob, net.NextScopedBlob(f"{blob}_row_{row}"), starts=[row, 0], ends=[row + 1, -1])
        norm = net.LpNorm(as_float(net, blob), self._result(net, blob), p=self._p, average=self._is_averaged)
        net.StopGradient(norm, norm)
        return norm
