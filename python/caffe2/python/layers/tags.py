"""Tags on layers, which chiefly say which of a model's nets leave a layer out."""

from collections.abc import Iterable
from contextlib import ContextDecorator
from typing import Any, ClassVar, Self

from caffe2.python import context


class TagContext(context.DefaultManaged):
    """The tags that new layers get."""

    def __init__(self, tags: list[str] | None = None) -> None:
        self.tags = tags or []

    def add_tags(self, tags: Iterable[str]) -> None:
        self.tags += tags

    def remove_tags(self, tags: list[str]) -> None:
        start = len(self.tags) - len(tags)
        assert self.tags[start:] == tags, f"the tags {tags} are not the last of {self.tags}"
        del self.tags[start:]


class Tags(ContextDecorator):
    """A `with` block or a decorator, within which layers get a tag or a list of them."""

    EXCLUDE_FROM_TRAIN = "exclude_from_train"
    EXCLUDE_FROM_EVAL = "exclude_from_eval"
    EXCLUDE_FROM_PREDICTION = "exclude_from_prediction"
    EXCLUDE_FROM_ACCUMULATE_PRED = "exclude_from_accumulate_pred"
    TRAIN_ONLY: ClassVar = [EXCLUDE_FROM_PREDICTION, EXCLUDE_FROM_EVAL, EXCLUDE_FROM_ACCUMULATE_PRED]
    EVAL_ONLY: ClassVar = [EXCLUDE_FROM_PREDICTION, EXCLUDE_FROM_TRAIN, EXCLUDE_FROM_ACCUMULATE_PRED]
    PREDICTION_ONLY: ClassVar = [EXCLUDE_FROM_TRAIN, EXCLUDE_FROM_EVAL, EXCLUDE_FROM_ACCUMULATE_PRED]

    # These are hints for a program's own trainer. Nothing here reads them.
    PREPROCESSING = "preprocessing"
    HANDLE_AS_SPARSE_LAYER = "handle_as_sparse_layer"
    PREFER_GPU = "prefer_gpu"
    CPU_ONLY = "cpu_only"
    LOCAL = "local"
    SPARSE_SHARDED = "sparse_sharded"
    SPARSE_DONT_SHARD = "sparse_dont_shard"
    COMPONENT = "component:"
    PIPELINE = "pipeline:"
    HOGWILD_DENSE = "hogwild_dense"
    EXTRA_INFO = "extra_info:"
    EMPTY_TAG = "empty_tag"
    DT_TAGS = (SPARSE_SHARDED, SPARSE_DONT_SHARD, COMPONENT, HOGWILD_DENSE)
    PREDICTION_SCHEMA = "prediction_schema"
    FEATURE_TRANSFORM = "feature_transform"
    FEATURE_TRANSFORM_SCHEMA = "feature_transform_schema"

    def __init__(self, tags: str | list[str]) -> None:
        self.tags = [tags] if isinstance(tags, str) else list(tags)

    def __enter__(self) -> Self:
        TagContext.current().add_tags(self.tags)
        return self

    def __exit__(self, *exception: Any) -> None:
        TagContext.current().remove_tags(self.tags)
