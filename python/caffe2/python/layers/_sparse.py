"""Layers on lists of ids: tables of embeddings, hashing, and weights for the items."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from caffe2.python import core, schema
from caffe2.python.layers import layers
from caffe2.python.layers.layers import Initializer, ModelLayer, constant, uniform
from caffe2.python.layers.tags import Tags


class _OnIds(ModelLayer):
    """A layer whose input is an `IdList` or an `IdScoreList`."""

    def __init__(self, model: Any, name: str, input_record: Any, **kwargs: Any) -> None:
        super().__init__(model, name, input_record, **kwargs)
        self._has_scores = layers._has_scores(input_record)
        is_list = self._has_scores or layers.almost_equal_schemas(input_record, layers.IdList, check_field_types=False)
        self._require(is_list, f"its input has the columns {input_record.field_names()}, but a list of ids is wanted")
        self._ids = layers.get_key(input_record)

    def _id_limit(self) -> int:
        limit: int = layers.get_categorical_limit(self.input_record)
        self._require(limit, f'the ids "{self._ids()}" need Metadata with a categorical_limit')
        return limit


class SparseLookup(_OnIds):
    """Looks up a row of the shape `inner_shape` for each id, and reduces each list's rows to one.

    Reducers: "Sum", "Mean", "Sqrt" (the sum over the root of the length), "Max", "LogSumExp", "LogMeanExp", and "None",
    which keeps every row. Scores count only for "WeightedSum" and "WeightedMean". "PositionWeighted", "RecencyWeighted"
    and `use_external_weights` are weighted sums that pass a gradient to the scores.
    """

    _PLAIN = ("Sum", "Mean", "Sqrt", "Max", "LogSumExp", "LogMeanExp", "None", "WeightedSum", "WeightedMean")
    _TRAINED = ("PositionWeighted", "RecencyWeighted")

    def __init__(
        self,
        model: Any,
        input_record: Any,
        inner_shape: int | Sequence[int],
        reducer: str,
        weight_init: Initializer | None = None,
        weight_optim: Any = None,
        name: str = "sparse_lookup",
        regularizer: Any = None,
        use_external_weights: bool = False,
        uniform_weight_init_scale_numerator: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, name, input_record, **kwargs)
        known = self._PLAIN + self._TRAINED
        self._require(reducer in known, f'the reducer is "{reducer}", but one of {known} is wanted')
        self._trains_scores = use_external_weights or reducer in self._TRAINED
        self._require(self._has_scores or not self._trains_scores, "its weighted sum needs an IdScoreList")
        is_sum = reducer in ("Sum", "WeightedSum", *self._TRAINED)
        self._require(is_sum or not use_external_weights, f'use_external_weights needs a sum, not "{reducer}"')
        self.reducer = "WeightedSum" if self._trains_scores else reducer
        if not self._has_scores:
            self.reducer = self.reducer.removeprefix("Weighted")

        row = [inner_shape] if isinstance(inner_shape, int) else list(inner_shape)
        self.shape = [self._id_limit(), *row]
        fill = weight_init or uniform(math.sqrt(uniform_weight_init_scale_numerator / self.shape[0]))
        reading = layers.LayerPsParam(self._ids(), layers.get_avg_length(input_record))
        self.w = self.create_param("w", self.shape, fill, weight_optim, reading, regularizer)
        evicts = isinstance(input_record, schema.ListWithEvicted)
        self.reinit_vec = self._state("reinit_vec", row, fill) if evicts else None
        # Nothing reads this, but Caffe2's checkpoints of a table hold it.
        self.scale_bias = self._state("scale_bias", [], constant(0.0))
        self.output_schema = self._floats(row)

    def get_fp16_compatible_parameters(self) -> list[Any]:
        return [self.w]

    def _item_weights(self, net: core.Net) -> Any:
        lengths = self.input_record.lengths()
        if self.reducer == "Sqrt":
            return net.LengthsToWeights(lengths, power=0.5)
        scores = self.input_record.values()
        return scores if self.reducer == "WeightedSum" else net.Mul([scores, net.LengthsToWeights(lengths, power=1.0)])

    def add_ops(self, net: core.Net) -> None:
        ids, lengths, output = self._ids(), self.input_record.lengths(), self.output_schema()
        match self.reducer:
            case "None":
                net.Gather([self.w, ids], output)
            case "Sum" | "Mean":
                getattr(net, f"SparseLengths{self.reducer}")([self.w, ids, lengths], output)
            case "Max":
                net.LengthsMax([net.Gather([self.w, ids]), lengths], output)
            case "LogSumExp" | "LogMeanExp":
                segments = [net.Gather([self.w, ids]), net.LengthsToSegmentIds(lengths)]
                getattr(net, f"SortedSegmentRange{self.reducer}")(segments, output)
            case _:
                inputs = [self.w, self._item_weights(net), ids, lengths]
                net.SparseLengthsWeightedSum(inputs, output, grad_on_weights=self._trains_scores)

    def add_train_ops(self, net: core.Net) -> None:
        if self.reinit_vec is not None:
            net.CopyRowsToTensor([self.w, self.input_record._evicted_values(), self.reinit_vec], self.w)
        self.add_ops(net)


class SparseFeatureHash(_OnIds):
    """Brings ids below `modulo`: by a hash, or else as remainders, with `use_divide_mod` after dividing by `divisor`.

    The default modulo is the ids' `desired_hash_size`, or else their `categorical_limit`.
    """

    def __init__(
        self,
        model: Any,
        input_record: Any,
        seed: int = 0,
        modulo: int | None = None,
        use_hashing: bool = True,
        use_divide_mod: bool = False,
        divisor: int | None = None,
        name: str = "sparse_feature_hash",
        **kwargs: Any,
    ) -> None:
        super().__init__(model, name, input_record, **kwargs)
        self._require(not (use_hashing and use_divide_mod), "choose one of use_hashing and use_divide_mod")
        metadata = self._ids.metadata or schema.Metadata()
        self.modulo = modulo or self.extract_hash_size(metadata)
        self._require(self.modulo > 0, f"modulo is {self.modulo}, but must be positive")
        self.seed, self.use_hashing = seed, use_hashing
        self.divisor = None
        if use_divide_mod:
            self._require(divisor is not None and divisor > 0, f"divisor is {divisor}, but must be positive")
            self.divisor = self._state("divisor", [1], constant(divisor or 1, dtype=core.DataType.INT64))
        self.tags.add(Tags.CPU_ONLY)
        with core.NameScope(self.name, reset=True):
            self.output_schema = schema.NewRecord(model.net, input_record)
        layers.get_key(self.output_schema).set_metadata(metadata._replace(categorical_limit=self.modulo))

    def extract_hash_size(self, metadata: schema.Metadata) -> int:
        return (metadata.feature_specs or schema.FeatureSpec()).desired_hash_size or self._id_limit()

    def add_ops(self, net: core.Net) -> None:
        columns = zip(self.input_record.field_names(), self.input_record.field_blobs(), strict=True)
        for (name, source), target in zip(columns, self.output_schema.field_blobs(), strict=True):
            if name in ("lengths", "values:values"):
                net.Copy(source, target)
            elif self.use_hashing:
                net.IndexHash(source, target, seed=self.seed, modulo=self.modulo)
            else:
                ids = source if self.divisor is None else net.Div([source, self.divisor])
                net.Mod(ids, target, divisor=self.modulo, sign_follow_divisor=True)


class _ItemWeights(_OnIds):
    """Trains a weight for each class that a list's item can fall in. The result serves as the list's scores."""

    def _create_weights(self, name: str, field: str, count: int, optimizer: Any) -> Any:
        self.shape = count
        self.tags.add(Tags.HANDLE_AS_SPARSE_LAYER)
        self.output_schema = schema.Struct((field, self._floats([count], f"{name}_gather")))
        return self.create_param(name, [count], constant(1.0), optimizer)


class PositionWeighted(_ItemWeights):
    """A weight for each position. The longest list is the `categorical_limit` of the lengths, or else of the ids."""

    def __init__(self, model: Any, input_record: Any, weight_optim: Any = None, name: str = "position_weights") -> None:
        super().__init__(model, name, input_record)
        longest = (input_record.lengths.metadata or schema.Metadata()).categorical_limit or self._id_limit()
        self.pos_w = self._create_weights("pos_w", "position_weights", longest, weight_optim)

    def add_ops(self, net: core.Net) -> None:
        net.Gather([self.pos_w, net.LengthsRangeFill(self.input_record.lengths())], self.output_schema.field_blobs())


class BucketWeighted(_ItemWeights):
    """A weight for each bucket of scores: between `bucket_boundaries`, or for each whole number below `max_score`."""

    def __init__(
        self,
        model: Any,
        input_record: Any,
        max_score: int = 0,
        bucket_boundaries: Any = None,
        hash_buckets: bool = True,
        weight_optim: Any = None,
        name: str = "bucket_weighted",
    ) -> None:
        super().__init__(model, name, input_record)
        self._require(self._has_scores, "its input has no scores, but an IdScoreList is wanted")
        self.bucket_boundaries = None if bucket_boundaries is None else list(map(float, bucket_boundaries))
        self.hash_buckets = hash_buckets
        count = int(max_score) if self.bucket_boundaries is None else len(self.bucket_boundaries) + 1
        self._require(count > 0, "it needs bucket_boundaries or a positive max_score")
        self.bucket_w = self._create_weights("bucket_w", "bucket_weights", count, weight_optim)

    def add_ops(self, net: core.Net) -> None:
        if self.bucket_boundaries is None:
            buckets = net.Cast(self.input_record.values(), to=core.DataType.INT32)
        else:
            buckets = net.Bucketize(self.input_record.values(), boundaries=self.bucket_boundaries)
        if self.hash_buckets:
            buckets = net.IndexHash(buckets, seed=0, modulo=self.shape)
        net.Gather([self.bucket_w, buckets], self.output_schema.field_blobs())


class SparseDropoutWithReplacement(_OnIds):
    """Replaces whole lists by the one id `replacement_value`, with a chance for each kind of net."""

    _default_name = "sparse_dropout"
    _operator = "SparseDropoutWithReplacement"

    def __init__(
        self,
        model: Any,
        input_record: Any,
        dropout_prob_train: float,
        dropout_prob_eval: float,
        dropout_prob_predict: float,
        replacement_value: int,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, name or self._default_name, input_record, **kwargs)
        self._require(schema.equal_schemas(input_record, layers.IdList), "its input must be an IdList of int64")
        self._chances = [float(dropout_prob_train), float(dropout_prob_eval), float(dropout_prob_predict)]
        self._require(all(0 <= chance <= 1 for chance in self._chances), f"{self._chances} are not all probabilities")
        self.replacement_value = replacement_value
        self.output_schema = schema.NewRecord(model.net, input_record)

    def _add(self, net: core.Net, chance: float) -> None:
        inputs, outputs = ([record.items(), record.lengths()] for record in (self.input_record, self.output_schema))
        getattr(net, self._operator)(inputs, outputs, ratio=chance, replacement_value=self.replacement_value)

    def add_train_ops(self, net: core.Net) -> None:
        self._add(net, self._chances[0])

    def add_eval_ops(self, net: core.Net) -> None:
        self._add(net, self._chances[1])

    def add_ops(self, net: core.Net) -> None:
        self._add(net, self._chances[2])


class SparseItemwiseDropoutWithReplacement(SparseDropoutWithReplacement):
    """Replaces single ids."""

    _default_name = "sparse_itemwise_dropout"
    _operator = "SparseItemwiseDropoutWithReplacement"


class MergeIdLists(ModelLayer):
    """The union of several lists of ids, row by row."""

    def __init__(self, model: Any, input_record: Any, name: str = "merged") -> None:
        super().__init__(model, name, input_record)
        lists = [field for _, field in input_record.get_children()]
        are_ids = lists and all(schema.equal_schemas(field, layers.IdList) for field in lists)
        self._require(are_ids, f"its input has the columns {input_record.field_names()}, but IdLists are wanted")
        limits = list(map(layers.get_categorical_limit, lists))
        metadata = schema.Metadata(categorical_limit=None if None in limits else max(limits))
        self.output_schema = schema.NewRecord(model.net, schema.List(schema.Scalar(np.int64, metadata=metadata)))

    def add_ops(self, net: core.Net) -> None:
        net.MergeIdLists(self.input_record.field_blobs(), self.output_schema.field_blobs())


class MapToRange(ModelLayer):
    """Numbers the ids that training meets, from 1 to below `max_index`. Other nets freeze that, and give new ids 0."""

    def __init__(
        self, model: Any, input_record: Any, max_index: int, name: str = "map_to_range", **kwargs: Any
    ) -> None:
        super().__init__(model, name, input_record, **kwargs)
        self._row_shape(input_record)
        self._require(max_index > 0, f"max_index is {max_index}, but must be positive")
        self.handler = self._state("handler", None, ("LongIndexCreate", {"max_elements": max_index}))
        indices = schema.Scalar(np.int64, self.get_next_blob_reference("indices"))
        self.output_schema = schema.Struct(("indices", indices), ("handler", self.handler))

    def add_train_ops(self, net: core.Net) -> None:
        indices = net.IndexGet([self.handler, net.Cast(self.input_record(), to=core.DataType.INT64)])
        net.StopGradient(indices, self.output_schema.indices())

    def add_ops(self, net: core.Net) -> None:
        net.IndexFreeze(self.handler, self.handler)
        self.add_train_ops(net)
