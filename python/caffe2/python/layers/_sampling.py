"""Layers that sample: classes to train on, and examples to keep."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from caffe2.python import core, schema
from caffe2.python.layers.layers import ModelLayer, constant, get_layer_class


class SamplingTrainableMixin:
    """A layer whose parameters have a row for each class, so that `SamplingTrain` can train some rows at a time.

    It gives `param_blobs`, and `_add_ops(net, params)`.
    """

    _sampled_params: list[Any] | None = None

    @property
    def param_blobs(self) -> list[Any]:
        raise NotImplementedError(f"{type(self).__name__} does not define param_blobs")

    @property
    def train_param_blobs(self) -> list[Any]:
        return self._sampled_params or self.param_blobs

    @train_param_blobs.setter
    def train_param_blobs(self, blobs: list[Any]) -> None:
        self._sampled_params = blobs

    def _add_ops(self, net: core.Net, params: Sequence[Any]) -> None:
        raise NotImplementedError(f"{type(self).__name__} does not define _add_ops")

    def add_ops(self, net: core.Net) -> None:
        self._add_ops(net, self.param_blobs)

    def add_train_ops(self, net: core.Net) -> None:
        self._add_ops(net, self.train_param_blobs)


class SamplingTrain(ModelLayer):
    """Runs the layer named `prediction_layer` on `input`. Training computes only the classes `indices`, and with
    `subtract_log_odd` corrects their scores by the logarithm of `sampling_prob`."""

    def __init__(
        self,
        model: Any,
        input_record: Any,
        prediction_layer: str,
        output_dims: int,
        subtract_log_odd: bool = True,
        name: str = "sampling_train",
        **kwargs: Any,
    ) -> None:
        super().__init__(model, name, input_record, **kwargs)
        self._require_fields("input", "indices", *(["sampling_prob"] if subtract_log_odd else []))
        layer_class = get_layer_class(prediction_layer)
        self._require(issubclass(layer_class, SamplingTrainableMixin), f"{prediction_layer} cannot be sampled")
        self._require(not kwargs.get("transposed"), "transposed weights have no row for each class")
        self.subtract_log_odd = subtract_log_odd
        layer = self._prediction_layer = layer_class(model, input_record.input, output_dims=output_dims, **kwargs)
        layer.train_param_blobs = [model.net.NextBlob(f"{blob}_sampled") for blob in layer.param_blobs]
        self.params = layer.params
        self.output_schema = layer.output_schema

    def add_ops(self, net: core.Net) -> None:
        self._prediction_layer.add_ops(net)

    def add_train_ops(self, net: core.Net) -> None:
        layer, scores = self._prediction_layer, self.output_schema()
        for whole, sampled in zip(layer.param_blobs, layer.train_param_blobs, strict=True):
            net.Gather([whole, self.input_record.indices()], sampled)
        layer.add_train_ops(net)
        if self.subtract_log_odd:
            net.Sub([scores, net.Log(self.input_record.sampling_prob())], scores, broadcast=1)


class UniformSampling(ModelLayer):
    """Adds other classes below `num_elements` to the given ones, until there are `num_samples` different ones."""

    def __init__(
        self,
        model: Any,
        input_record: Any,
        num_samples: int,
        num_elements: int,
        name: str = "uniform_sampling",
        **kwargs: Any,
    ) -> None:
        super().__init__(model, name, input_record, **kwargs)
        self._row_shape(input_record)
        self._require(0 < num_samples < num_elements, f"it cannot draw {num_samples} of {num_elements} classes")
        self.num_samples, self.num_elements = num_samples, num_elements
        chances = self._state("prob", [num_samples], constant(num_samples / num_elements))
        self.output_schema = schema.Struct(
            ("samples", schema.Scalar(np.int32, self.get_next_blob_reference("samples"))),
            ("sampling_prob", schema.Scalar(np.float32, chances)),
        )

    def add_ops(self, net: core.Net) -> None:
        given = self.input_record()
        missing = net.Sub([net.Const([self.num_samples], dtype=np.int64), net.Shape(given)])
        drawn = net.UniqueUniformFill([missing, given], min=0, max=self.num_elements - 1, input_as_shape=True)
        net.Concat([given, drawn], [self.output_schema.samples(), net.NextScopedBlob("sizes")], axis=0)
        for blob in self.output_schema.field_blobs():
            net.StopGradient(blob, blob)


class _Collector(ModelLayer):
    """Keeps up to `num_to_collect` rows from all runs. It gives them, `num_visited`, and their `mutex`."""

    def _create_buffer(self, name: str, data: Any, num_to_collect: int) -> None:
        self._row_shape(data)
        self._require(num_to_collect > 0, f"num_to_collect is {num_to_collect}, but must be positive")
        self.num_to_collect = num_to_collect
        self._buffer = self._state(name, [0], ("ConstantFill", {}))
        self.num_visited_blob = self._state("num_visited", [], constant(0, dtype=core.DataType.INT64))
        self.mutex = self._state("mutex", None, ("CreateMutex", {}))
        rows = schema.from_blob_list(data, [self._buffer])
        self.output_schema = schema.Struct((name, rows), ("num_visited", self.num_visited_blob), ("mutex", self.mutex))


class LastNWindowCollector(_Collector):
    """Keeps the latest rows, as `last_n`."""

    def __init__(
        self, model: Any, input_record: Any, num_to_collect: int, name: str = "last_n_window_collector", **kwargs: Any
    ) -> None:
        super().__init__(model, name, input_record, **kwargs)
        self._create_buffer("last_n", input_record, num_to_collect)
        self.next_blob = self._state("next", [], constant(0, dtype=core.DataType.INT32))

    def add_ops(self, net: core.Net) -> None:
        rows, count = [self._buffer, self.next_blob], self.num_visited_blob
        inputs = [*rows, self.input_record(), self.mutex, count]
        net.LastNWindowCollector(inputs, [*rows, count], num_to_collect=self.num_to_collect)


class ReservoirSampling(_Collector):
    """Keeps a fair sample of the field `data`, as `reservoir`. With the field `object_id`, each id is kept once."""

    def __init__(
        self, model: Any, input_record: Any, num_to_collect: int, name: str = "reservoir_sampling", **kwargs: Any
    ) -> None:
        super().__init__(model, name, input_record, **kwargs)
        self._require_fields("data")
        self._create_buffer("reservoir", input_record.data, num_to_collect)
        self._ids, self._index = [], []
        if "object_id" in input_record:
            types = {"key_dtype": core.DataType.INT64, "value_dtype": core.DataType.INT32}
            self._ids = [input_record.object_id()]
            self._index = [
                self._state("object_to_pos", None, ("CreateMap", types)),
                self._state("pos_to_object", [0], constant(0, dtype=core.DataType.INT64)),
            ]

    def add_ops(self, net: core.Net) -> None:
        state = [self._buffer, self.num_visited_blob]
        inputs = [*state, self.input_record.data(), self.mutex, *self._ids, *self._index]
        net.ReservoirSampling(inputs, [*state, *self._index], num_to_collect=self.num_to_collect)
