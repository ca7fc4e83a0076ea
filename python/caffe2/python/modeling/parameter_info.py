"""What a model knows about one parameter."""

import math
from collections.abc import Sequence
from typing import Any

from caffe2.python import core


class ParameterTags:
    BIAS = "BIAS"
    WEIGHT = "WEIGHT"
    COMPUTED_PARAM = "COMPUTED_PARAM"


class ParameterInfo:
    """A parameter's blob, shape and gradient. `blob_copy` maps a `DataType` to a copy in that precision."""

    def __init__(
        self,
        param_id: int | None,
        param: core.BlobReference,
        key: Any = None,
        shape: Sequence[int] | None = None,
        length: int | None = None,
        grad: Any = None,
        blob_copy: dict[int, core.BlobReference] | None = None,
    ) -> None:
        assert isinstance(param, core.BlobReference), f"a parameter is a BlobReference, not {type(param).__name__}"
        self.param_id, self.name, self.blob, self.key = param_id, str(param), param, key
        self.shape, self.size = shape, None if shape is None else math.prod(shape)
        self.length = max(1, length or 1)
        self.grad, self.blob_copy = grad, blob_copy
        # An optimizer for this parameter alone, in place of the model's.
        self.optimizer: Any = None

    @property
    def parameter(self) -> core.BlobReference:
        return self.blob

    def __str__(self) -> str:
        return self.name
