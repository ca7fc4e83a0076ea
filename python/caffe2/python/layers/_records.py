"""Layers that rearrange records: joining, splitting, and picking rows, fields or features."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from caffe2.python import core, schema
from caffe2.python.layers.layers import AccessedFeatures, InstantiationContext, ModelLayer


def get_concatenated_feature_to_index(blobs_to_concat: Sequence[schema.Scalar]) -> dict[Any, list[int]] | None:
    """Each feature's positions in the concatenation of columns, from their `feature_to_index`."""
    positions: dict[Any, list[int]] = defaultdict(list)
    start = 0
    for column in blobs_to_concat:
        specs = (column.metadata and column.metadata.feature_specs) or schema.FeatureSpec()
        for feature, indices in (specs.feature_to_index or {}).items():
            positions[feature] += [start + index for index in indices]
        start += sum(column.dtype.shape[:1])
    return dict(positions) or None


class Concat(ModelLayer):
    """Joins the columns along `axis`, or with `add_axis` stacks them there. Axis 0 is the batch."""

    def __init__(
        self, model: Any, input_record: Any, axis: int = 1, add_axis: int = 0, name: str = "concat", **kwargs: Any
    ) -> None:
        super().__init__(model, name, input_record, **kwargs)
        self.axis, self.add_axis = axis, add_axis
        self._require(isinstance(input_record, schema.Struct) and input_record.fields, "it needs a Struct of columns")
        self._require(axis or not add_axis, "no axis can be added before the batch")
        columns = list(input_record.fields.values())
        shapes = [list(self._row_shape(column)) for column in columns]
        self._require(
            0 <= axis <= min(map(len, shapes)) + bool(add_axis), f"rows of the shapes {shapes} have no axis {axis}"
        )
        others = [list(shape) for shape in shapes]
        size = len(shapes) if add_axis else sum(shape.pop(axis - 1) for shape in others if axis)
        self._require(others.count(others[0]) == len(others), f"rows of the shapes {shapes} cannot join on axis {axis}")
        if axis:
            others[0].insert(axis - 1, size)
        self.output_schema = schema.Scalar(
            (columns[0].dtype.base, tuple(others[0])), self.get_next_blob_reference("output")
        )
        if (positions := get_concatenated_feature_to_index(columns)) and axis == 1 and not add_axis:
            self.output_schema.set_metadata(
                schema.Metadata(feature_specs=schema.FeatureSpec(feature_to_index=positions))
            )

    def add_ops(self, net: core.Net) -> None:
        outputs = [self.output_schema(), self.output_schema() + "_concat_dims"]
        net.Concat(self.input_record.field_blobs(), outputs, axis=self.axis, add_axis=self.add_axis)


class Split(ModelLayer):
    """Cuts a column along `axis` into `num_splits` equal parts, or into parts of the sizes `split`."""

    def __init__(
        self,
        model: Any,
        input_record: Any,
        num_splits: int = 1,
        axis: int = 1,
        name: str = "split",
        split: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, name, input_record, **kwargs)
        shape = self._row_shape(input_record)
        self._require(1 <= axis <= len(shape), f"axis is {axis}, but its input has rows of the shape {shape}")
        total = shape[axis - 1]
        self.axis = axis
        self.split = list(split or [total // num_splits] * num_splits)
        self._require(sum(self.split) == total, f"{total} values cannot be cut into parts of the sizes {self.split}")
        types = [(input_record.dtype.base, (*shape[: axis - 1], size, *shape[axis:])) for size in self.split]
        parts = [schema.Scalar(dtype, self.get_next_blob_reference(f"output_{at}")) for at, dtype in enumerate(types)]
        self.output_schema = schema.Tuple(*parts)

    def add_ops(self, net: core.Net) -> None:
        net.Split(self.input_record(), self.output_schema.field_blobs(), axis=self.axis, split=self.split)


class GatherRecord(ModelLayer):
    """The rows `indices` of the field `record`, which may hold lists."""

    def __init__(self, model: Any, input_record: Any, name: str = "gather_record", **kwargs: Any) -> None:
        super().__init__(model, name, input_record, **kwargs)
        self._require_fields("indices", "record")
        self.output_schema = schema.NewRecord(model.net, input_record.record)

    def _gather(self, net: core.Net, source: Any, target: Any, lengths: Any) -> None:
        """`lengths` is how many items of `source` each row has, or `None` if it is outside any list."""
        indices = self.input_record.indices()
        if isinstance(source, schema.Scalar) and lengths is None:
            net.Gather([source(), indices], target())
        elif isinstance(source, schema.Scalar):
            net.LengthsGather([source(), lengths, indices], target())
        elif isinstance(source, schema.Struct):
            for name, field in source.get_children():
                self._gather(net, field, target[name], lengths)
        else:
            self._require(type(source) is schema.List, f"it cannot pick rows of a {type(source).__name__}")
            self._gather(net, source.lengths, target.lengths, lengths)
            inner = source.lengths()
            if lengths is not None:
                # LengthsSum takes floats, which are exact for rows of up to 16 million items.
                inner = net.Cast(net.LengthsSum([net.Cast(inner, to="float"), lengths]), to="int32")
            self._gather(net, source["values"], target["values"], inner)

    def add_ops(self, net: core.Net) -> None:
        self._gather(net, self.input_record.record, self.output_schema, None)


class SelectRecordByContext(ModelLayer):
    """Gives each net the field that is named after its `InstantiationContext`, or else a default one."""

    def __init__(
        self,
        model: Any,
        input_record: Any,
        name: str = "select_record_by_context",
        check_field_metas: bool = True,
        use_copy: bool = False,
        default_output_record_field: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, name, input_record, **kwargs)
        self._require(isinstance(input_record, schema.Struct) and input_record.fields, "it needs a Struct of records")
        self.use_copy = use_copy
        self._default = default_output_record_field
        for field, record in input_record.get_children():
            is_alike = schema.equal_schemas(record, input_record[0], check_field_metas=check_field_metas)
            self._require(is_alike, f'the field "{field}" is {record}, but the first one is {input_record[0]}')
        self.output_schema = schema.NewRecord(model.net, input_record[0])

    def _select(self, net: core.Net, context: str) -> None:
        field = context if context in self.input_record else self._default or context
        self._require_fields(field)
        for source, target in zip(
            self.input_record[field].field_blobs(), self.output_schema.field_blobs(), strict=True
        ):
            (net.Copy if self.use_copy else net.Alias)(source, target)

    def add_ops(self, net: core.Net) -> None:
        self._select(net, InstantiationContext.PREDICTION)

    def add_eval_ops(self, net: core.Net) -> None:
        self._select(net, InstantiationContext.EVAL)

    def add_train_ops(self, net: core.Net) -> None:
        self._select(net, InstantiationContext.TRAINING)

    def add_ops_to_accumulate_pred(self, net: core.Net) -> None:
        self._select(net, InstantiationContext.ACCUMULATE_PRED)


# The names that the columns of each kind of list get in the output.
_LIST_COLUMNS = {"ID_LIST": ["values"], "ID_SCORE_LIST": ["ids", "scores"], "EMBEDDING": ["values"]}


class FeatureSparseToDense(ModelLayer):
    """Gives each listed feature of a map a fixed position. `input_specs` pairs fields with `FeatureSpec`s.

    FLOAT features become a vector, with `default_dense_value` (0 or NaN) where one is absent. Features that are lists
    become `ranges`, a start and a length for each, beside the columns of all their items.
    """

    def __init__(
        self,
        model: Any,
        input_record: Any,
        input_specs: Sequence[tuple[str, schema.FeatureSpec]],
        name: str = "feature_sparse_to_dense",
        default_dense_value: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, name, input_record, **kwargs)
        self._require_fields(*(field for field, _ in input_specs))
        self.input_specs = input_specs
        self._default = float(default_dense_value or 0)
        self.output_schema = schema.Struct(*((field, self._output_for(field, specs)) for field, specs in input_specs))

    def _output_for(self, field: str, specs: schema.FeatureSpec) -> schema.Field:
        kind, count = specs.feature_type, len(specs.feature_ids)
        self._require(
            kind in ("FLOAT", *_LIST_COLUMNS), f'"{field}" is {kind}, not FLOAT or one of {list(_LIST_COLUMNS)}'
        )
        self._require(
            len(specs.feature_names) == count, f'"{field}" has {count} ids for the names {specs.feature_names}'
        )
        record: schema.Field
        if kind == "FLOAT":
            record = self._floats([count], f"{field}_output")
        else:
            types = {"ranges": np.dtype((np.int32, (count, 2)))}
            types.update(zip(_LIST_COLUMNS[kind], self.input_record[field].values["values"].field_types(), strict=True))
            blobs = {name: self.get_next_blob_reference(f"{field}_{name}") for name in types}
            record = schema.Struct(*((name, schema.Scalar(dtype, blobs[name])) for name, dtype in types.items()))
        schema.attach_metadata_to_scalars(record, schema.Metadata(feature_specs=specs))
        return record

    def add_ops(self, net: core.Net) -> None:
        for field, specs in self.input_specs:
            features = self.input_record[field]
            dense, *items = self.output_schema[field].field_blobs()
            if specs.feature_type == "FLOAT":
                values, absent = features.values(), net.Const(self._default)
            else:
                values, absent = net.LengthsToRanges(features.values.lengths()), net.Const([0, 0], dtype=np.int32)
                for source, target in zip(features.values["values"].field_blobs(), items, strict=True):
                    net.Alias(source, target)
            net.SparseToDenseMask([features.keys(), values, absent, features.lengths()], dense, mask=specs.feature_ids)

    def get_metadata(self) -> list[tuple[dict[str, Any], list[Any], list[Any]]]:
        """For each field: its features, and the blobs and types of its output."""
        entries = []
        for field, specs in self.input_specs:
            features = {"type": specs.feature_type, "names": specs.feature_names, "ids": specs.feature_ids}
            if specs.feature_type == "FLOAT":
                features["cardinality"] = 1
            entries.append((features, self.output_schema[field].field_blobs(), self.output_schema[field].field_types()))
        return entries

    def get_accessed_features(self) -> dict[str, list[AccessedFeatures]]:
        accessed = defaultdict(list)
        for field, specs in self.input_specs:
            accessed[field].append(AccessedFeatures(specs.feature_type, set(specs.feature_ids)))
        return accessed
