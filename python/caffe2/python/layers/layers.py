"""The base of all layers, their registry, and the schemas of sparse features."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from caffe2.proto import caffe2_pb2
from caffe2.python import core, schema, scope, utils, workspace
from caffe2.python.layers.tags import TagContext

IdList = schema.List(np.int64)
IdScoreList = schema.Map(np.int64, np.float32)
IdListWithEvicted = schema.ListWithEvicted(np.int64)
IdScoreListWithEvicted = schema.MapWithEvicted(np.int64, np.float32)

Initializer = tuple[str, dict[str, Any]]


def almost_equal_schemas(
    record: schema.Field,
    original_schema: schema.Field,
    check_field_names: bool = True,
    check_field_types: bool = True,
    check_field_metas: bool = False,
) -> bool:
    """`schema.equal_schemas`, where a list of ids may have a column of evicted ones too."""
    if isinstance(record, schema.ListWithEvicted) and not isinstance(original_schema, schema.ListWithEvicted):
        record = schema.List(record.items, record.lengths)
    return schema.equal_schemas(record, original_schema, check_field_names, check_field_types, check_field_metas)


def _has_scores(record: schema.Field) -> bool:
    return almost_equal_schemas(record, IdScoreList, check_field_types=False)


def get_key(record: Any) -> Any:
    """The column of ids, in a list of ids with or without scores."""
    if _has_scores(record):
        return record.keys
    if almost_equal_schemas(record, IdList, check_field_types=False):
        return record.items
    raise NotImplementedError(f"wanted an IdList or an IdScoreList, but got the columns {record.field_names()}")


def get_categorical_limit(record: schema.Field) -> Any:
    return (get_key(record).metadata or schema.Metadata()).categorical_limit


def get_avg_length(record: Any) -> Any:
    return (record.lengths.metadata or schema.Metadata()).expected_value


def set_request_only(field: schema.Field) -> None:
    """Marks features that are the same for all candidates of one request."""
    for column in field.all_scalars():
        metadata = column.metadata or schema.Metadata()
        specs = (metadata.feature_specs or schema.FeatureSpec())._replace(feature_is_request_only=True)
        column.set_metadata(metadata._replace(feature_specs=specs))


def is_request_only_scalar(scalar: schema.Field) -> bool:
    specs = [metadata and metadata.feature_specs for metadata in scalar.field_metadata()]
    return bool(specs) and all(spec and spec.feature_is_request_only for spec in specs)


class InstantiationContext:
    """The nets that are made of one model."""

    ACCUMULATE_PRED = "accumulate_pred"
    EVAL = "eval"
    PREDICTION = "prediction"
    TRAINING = "training"


_registry: dict[str, Any] = {}


def register_layer(name: str, layer: Any) -> None:
    """Makes a subclass of `ModelLayer` a method of every `LayerModelHelper`."""
    assert name not in _registry, f'a layer named "{name}" exists already'
    _registry[name] = layer


def layer_exists(name: str) -> bool:
    return name in _registry


def get_layer_class(name: str) -> Any:
    return _registry[name]


def create_layer(layer_name: str, *args: Any, **kwargs: Any) -> Any:
    return get_layer_class(layer_name)(*args, **kwargs)


class LayerPsParam(NamedTuple):
    """How a table is read, for a trainer that spreads tables over servers."""

    sparse_key: Any
    average_length: Any


class AccessedFeatures(NamedTuple):
    type: str
    ids: set[int]


class LayerParameter:
    """A blob with the operator that fills it, and what trains it."""

    def __init__(
        self,
        parameter: Any = None,
        optimizer: Any = None,
        initializer: caffe2_pb2.OperatorDef | None = None,
        ps_param: LayerPsParam | None = None,
        regularizer: Any = None,
    ) -> None:
        assert isinstance(parameter, core.BlobReference), f"a parameter is a BlobReference, not {parameter!r}"
        self.parameter = parameter
        self.optimizer = optimizer
        self.initializer = initializer
        self.ps_param = ps_param
        self.regularizer = regularizer

    @property
    def shape(self) -> list[int] | None:
        """The shape that the initializer gives, if it makes a tensor."""
        if self.initializer is None:
            return None
        shapes, _ = workspace.InferShapesAndTypes([caffe2_pb2.NetDef(op=[self.initializer])], {})
        return shapes.get(str(self.parameter))

    def __str__(self) -> str:
        return str(self.parameter)


def constant(value: float, **arguments: Any) -> Initializer:
    return "ConstantFill", {"value": value, **arguments}


def uniform(bound: float) -> Initializer:
    return "UniformFill", {"min": -bound, "max": bound}


class ModelLayer:
    """A function from one record to another. It declares parameters and outputs at once, and adds operators later.

    A subclass sets `output_schema` in its constructor, and defines `add_ops` for prediction. Evaluation does the same
    unless it defines `add_eval_ops`, and training does what evaluation does unless it defines `add_train_ops`.
    """

    def __init__(
        self,
        model: Any,
        prefix: str,
        input_record: Any,
        predict_input_record_fields: Any = None,
        tags: Iterable[str] | None = None,
        **kwargs: Any,
    ) -> None:
        self.model = model
        self.name: str = model.next_layer_name(prefix)
        self.kwargs = kwargs
        self.tags = {*(tags or []), *TagContext.current().tags}
        self.params: list[LayerParameter] = []
        self._require(isinstance(input_record, schema.Field), f"its input is {input_record!r}, but a record is wanted")
        self._input_record = input_record
        fields = predict_input_record_fields
        self._predict_input_record = fields and input_record[fields if isinstance(fields, list) else [fields]]
        self.request_only = is_request_only_scalar(input_record)
        self._output_schema: Any = None
        self._predict_output_schema: Any = None
        self._exported_params: list[tuple[Any, Any]] = []

    def get_type(self) -> str:
        return type(self).__name__

    # Records

    @property
    def input_record(self) -> Any:
        return self._input_record

    @property
    def predict_input_record(self) -> Any:
        return self._predict_input_record or self._input_record

    @property
    def output_schema(self) -> Any:
        self._require(self._output_schema is not None, "its constructor has set no output_schema")
        return self._output_schema

    @output_schema.setter
    def output_schema(self, record: Any) -> None:
        self._output_schema = record

    @property
    def predict_output_schema(self) -> Any:
        return self.output_schema if self._predict_output_schema is None else self._predict_output_schema

    @predict_output_schema.setter
    def predict_output_schema(self, record: Any) -> None:
        self._predict_output_schema = record

    def get_next_blob_reference(self, name: str) -> Any:
        with scope.NameScope(self.name, reset=True):
            return self.model.net.NextScopedBlob(name)

    def _floats(self, shape: Sequence[int] = (), name: str = "output") -> schema.Scalar:
        """A new column whose rows have this shape."""
        return schema.Scalar((np.float32, tuple(shape)), self.get_next_blob_reference(name))

    def _require(self, condition: Any, problem: str) -> None:
        if not condition:
            raise AssertionError(f'{self.get_type()} "{self.name}": {problem}')

    def _require_fields(self, *names: str) -> None:
        record = self.input_record
        has_all = isinstance(record, schema.Struct) and all(name in record for name in names)
        self._require(has_all, f"its input has the columns {record.field_names()}, but needs the fields {list(names)}")

    def _row_shape(self, column: Any, rank: int | None = None) -> tuple[int, ...]:
        """The shape of each row of a `Scalar`."""
        self._require(isinstance(column, schema.Scalar), f"it got the columns {column.field_names()}, but wants one")
        shape: tuple[int, ...] = column.field_type().shape
        self._require(rank in (None, len(shape)), f"its input has rows of the shape {shape}, but needs rank {rank}")
        return shape

    # Parameters

    def create_param(
        self,
        param_name: str,
        shape: Sequence[int] | None,
        initializer: Initializer | None,
        optimizer: Any,
        ps_param: LayerPsParam | None = None,
        regularizer: Any = None,
    ) -> Any:
        """`initializer` is the name of an operator and its arguments. An optimizer of `None` is the model's."""
        with scope.NameScope(self.name, reset=True):
            param = self.model.create_param(param_name, shape, initializer, optimizer, ps_param, regularizer)
        self.params.append(param)
        return param.parameter

    def _state(self, name: str, shape: Sequence[int] | None, initializer: Initializer) -> Any:
        """A parameter that is saved with the others, but not trained."""
        return self.create_param(name, shape, initializer, self.model.NoOptim)

    def _iteration_counter(self) -> list[Any]:
        """The inputs of an `AtomicIter`."""
        mutex = self._state("mutex", None, ("CreateMutex", {}))
        return [mutex, self._state("iteration", [1], constant(0, dtype=core.DataType.INT64))]

    def get_parameters(self) -> list[LayerParameter]:
        return self.params

    def get_fp16_compatible_parameters(self) -> list[Any]:
        return []

    def get_memory_usage(self) -> int:
        """The bytes of the parameters, at four for each element."""
        return sum(4 * math.prod(param.shape or [0]) for param in self.params)

    def get_accessed_features(self) -> dict[str, list[AccessedFeatures]]:
        """The features that the layer picks from each of its input's fields."""
        return {}

    def add_init_params(self, init_net: core.Net) -> None:
        """Fills the parameters, except those that another layer shares and has filled."""
        device = scope.CurrentDeviceScope()
        for param in self.params:
            if param.initializer is not None and not init_net.BlobIsDefined(param.parameter):
                fill = caffe2_pb2.OperatorDef()
                fill.CopyFrom(param.initializer)
                if device is not None and not fill.HasField("device_option"):
                    fill.device_option.CopyFrom(device)
                init_net.extend_ops([fill])

    # Operators

    def add_operators(
        self, net: core.Net, init_net: core.Net | None = None, context: str = InstantiationContext.TRAINING
    ) -> None:
        builders = {
            InstantiationContext.TRAINING: self.add_train_ops,
            InstantiationContext.EVAL: self.add_eval_ops,
            InstantiationContext.PREDICTION: self.add_ops,
            InstantiationContext.ACCUMULATE_PRED: self.add_ops_to_accumulate_pred,
        }
        known = list(utils.EnumClassKeyVals(InstantiationContext).values())
        self._require(context in builders, f"the context is {context!r}, but one of {known} is wanted")
        self._require(init_net is not None or context != InstantiationContext.TRAINING, "training needs an init net")
        with scope.NameScope(self.name, reset=True):
            if init_net is not None:
                self.add_init_params(init_net)
            builders[context](net)
            if context in (InstantiationContext.TRAINING, InstantiationContext.EVAL):
                self.add_param_copy_operators(net)

    def add_ops(self, net: core.Net) -> None:
        raise NotImplementedError(f"{self.get_type()} does not define add_ops")

    def add_eval_ops(self, net: core.Net) -> None:
        self.add_ops(net)

    def add_train_ops(self, net: core.Net) -> None:
        self.add_eval_ops(net)

    def add_ops_to_accumulate_pred(self, net: core.Net) -> None:
        self.add_eval_ops(net)

    # Metrics

    def export_output_for_metrics(self) -> None:
        self.model.add_metric_field(f"{self.name}/output", self.output_schema)

    def export_params_for_metrics(self) -> None:
        for param in self.params:
            copy = self.get_next_blob_reference(f"{param.parameter.GetUnscopedName()}_copy")
            self._exported_params.append((param.parameter, copy))
            self.model.add_metric_field(str(param), schema.Scalar((np.float32, tuple(param.shape or [])), copy))

    def add_param_copy_operators(self, net: core.Net) -> None:
        for param, copy in self._exported_params:
            net.Copy(param, copy)
