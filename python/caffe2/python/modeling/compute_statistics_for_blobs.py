"""Statistics of blobs while a net runs."""

from collections.abc import Iterable
from typing import Any

from caffe2.python import core
from caffe2.python.modeling._monitor import Monitor, as_float


class ComputeStatisticsForBlobs(Monitor):
    """The minimum, the maximum, the mean and the standard deviation."""

    def __init__(self, blobs: Iterable[Any], logging_frequency: int) -> None:
        super().__init__(blobs, logging_frequency, "_summary", 4)

    def _measure(self, net: core.Net, blob: core.BlobReference) -> Any:
        return net.Summarize(as_float(net, blob), self._result(net, blob), to_file=0)
