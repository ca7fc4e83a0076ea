"""Joining tensors."""

from typing import Any

from caffe2.python.helpers._shared import first


def concat(model: Any, blobs_in: Any, blob_out: Any, **kwargs: Any) -> Any:
    """Joins along `axis`, or else along the channels."""
    if "axis" in kwargs:
        kwargs.pop("order", None)
    return first(model.net.Concat(blobs_in, [blob_out, "_" + blob_out + "_concat_dims"], **kwargs))


def depth_concat(model: Any, blobs_in: Any, blob_out: Any, **kwargs: Any) -> Any:
    return concat(model, blobs_in, blob_out, **kwargs)
