"""Dropout."""

from typing import Any

from caffe2.python.helpers._shared import first, with_engine


def dropout(model: Any, blob_in: Any, blob_out: Any, use_cudnn: bool = False, **kwargs: Any) -> Any:
    assert "is_test" in kwargs, f'dropout needs is_test, to know whether "{blob_out}" is for training'
    return first(model.net.Dropout(blob_in, [blob_out, "_" + blob_out + "_mask"], **with_engine(use_cudnn, kwargs)))
