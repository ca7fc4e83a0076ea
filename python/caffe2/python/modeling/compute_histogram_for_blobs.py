"""Histograms of blobs while a net runs."""

from collections.abc import Iterable
from typing import Any

from caffe2.python import core
from caffe2.python.modeling._monitor import Monitor, as_float


class ComputeHistogramForBlobs(Monitor):
    """The share of the values in each bucket, with one more below and one above: of one run, or of all so far."""

    def __init__(
        self,
        blobs: Iterable[Any],
        logging_frequency: int,
        num_buckets: int = 30,
        lower_bound: float = 0.0,
        upper_bound: float = 1.0,
        accumulate: bool = False,
    ) -> None:
        assert num_buckets > 0, f"num_buckets is {num_buckets}, but must be positive"
        suffix = f"_{'acc' if accumulate else 'curr'}_normalized_hist"
        super().__init__(blobs, logging_frequency, suffix, num_buckets + 2)
        self._buckets = {"num_buckets": num_buckets, "lower_bound": lower_bound, "upper_bound": upper_bound}
        self._accumulate = bool(accumulate)

    def _measure(self, net: core.Net, blob: core.BlobReference) -> Any:
        names = [net.NextScopedBlob(f"{blob}_{span}_hist") for span in ("curr", "acc")]
        counts = net.AccumulateHistogram(as_float(net, blob), names, **self._buckets)[self._accumulate]
        return net.NormalizeL1(as_float(net, counts), self._result(net, blob))
