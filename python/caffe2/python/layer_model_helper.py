"""`LayerModelHelper`: a model as a list of layers on records, from which `layer_model_instantiator` makes nets."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from caffe2.proto import caffe2_pb2
from caffe2.python import core, schema
from caffe2.python._core.registry import require_operator
from caffe2.python.layers import functional, layers
from caffe2.python.model_helper import ModelHelper
from caffe2.python.modeling.net_modifier import NetModifier
from caffe2.python.modeling.parameter_sharing import parameter_sharing_context
from caffe2.python.optimizer import Optimizer, get_param_device
from caffe2.python.regularizer import RegularizationBy

_Devices = Mapping[str, caffe2_pb2.DeviceOption] | None


def _first_free(name: str, taken: Any) -> str:
    candidates = itertools.chain([name], (f"{name}_auto_{number}" for number in itertools.count()))
    return next(candidate for candidate in candidates if candidate not in taken)


def _trains_alike(first: Any, second: Any) -> bool:
    are_built_in = isinstance(first, Optimizer) and type(first) is type(second)
    return bool(first == second or (are_built_in and first.attributes == second.attributes))


class LayerModelHelper(ModelHelper):
    """Each layer is a method that takes a record and returns one: `model.FC(record, 64)`. So is each operator, which
    takes the number or the names of its outputs: `model.Relu(record, 1)`.

    `input_feature_schema` is what prediction reads, and `trainer_extra_schema` what training adds, such as labels.
    Both get new blobs, unless `keep_blobs`.
    """

    def __init__(
        self,
        name: str,
        input_feature_schema: schema.Field,
        trainer_extra_schema: schema.Field,
        keep_blobs: bool = False,
        use_attribution: bool = True,
    ) -> None:
        super().__init__(name=name)
        self.input_feature_schema, self.trainer_extra_schema = (
            record.clone() if keep_blobs else schema.NewRecord(self.net, record)
            for record in (input_feature_schema, trainer_extra_schema)
        )
        self.metrics_schema = schema.Struct()
        self.layers: list[Any] = []
        self.prediction: list[tuple[Any, float]] = []
        self.default_optimizer: Any = None
        self.param_to_optim: dict[str, Any] = {}
        self.param_to_reg: dict[Any, Any] = {}
        self.ad_hoc_plot_blobs: list[Any] = []
        self.seed: int | None = None
        self.sequence_seed = True
        # A program's own trainer may keep these here. Nothing else reads them.
        self.use_attribution = use_attribution
        self.preproc_output_schema: Any = None
        self.breakdown_map: Any = None
        self.transfer_learning_blob_name_mappings: Any = None

        self._layer_names: set[str] = set()
        self._shapes: dict[str, list[int] | None] = {}
        self._initialize_params = True
        self._loss: Any = None
        self._output_schema: Any = None
        self._post_grad_net_modifiers: list[NetModifier] = []
        self._final_net_modifiers: list[NetModifier] = []
        self.global_constants: dict[str, core.BlobReference] = {}
        self.global_constant_initializers: dict[Any, caffe2_pb2.OperatorDef] = {}
        for constant, value in {"ONE": 1.0, "NAN": np.nan, "ZERO": 0.0, "ZERO_RANGE": np.zeros(2, np.int32)}.items():
            self.add_global_constant(constant, value)

    # Layers

    def __getattr__(self, layer: str) -> Any:
        if layer.startswith("_"):
            raise AttributeError(layer)
        if layers.layer_exists(layer):
            return self._adder(layers.get_layer_class(layer))
        kind = layer.removeprefix("FunctionalLayer")
        require_operator(kind)

        def add_operator(net: core.Net, inputs: Any, outputs: Any, **arguments: Any) -> None:
            getattr(net, kind)(inputs.field_blobs(), outputs.field_blobs(), **arguments)

        return self._adder(functional.Functional, function=add_operator, name=kind)

    def _adder(self, layer_class: Any, **defaults: Any) -> Callable[..., Any]:
        def add(*args: Any, output_to_metrics: bool = False, params_to_metrics: bool = False, **kwargs: Any) -> Any:
            layer = layer_class(self, *args, **defaults | kwargs)
            if output_to_metrics:
                layer.export_output_for_metrics()
            if params_to_metrics:
                layer.export_params_for_metrics()
            return self.add_layer(layer)

        return add

    def next_layer_name(self, prefix: str) -> str:
        name = _first_free(core.ScopedName(prefix), self._layer_names)
        self._layer_names.add(name)
        return name

    def add_layer(self, layer: layers.ModelLayer) -> Any:
        """Returns the layer's output."""
        self.layers.append(layer)
        for param in layer.get_parameters():
            if str(param) not in self.param_to_optim:
                self.params.append(param.parameter)
            self.param_to_optim[str(param)] = param.optimizer or self.default_optimizer
            if param.regularizer is not None:
                self.param_to_reg[param.parameter] = param.regularizer
        if layer.request_only:
            layers.set_request_only(layer.output_schema)
        return layer.output_schema

    # Parameters and constants

    def NoOptim(self, *args: Any, **kwargs: Any) -> None:
        """The optimizer of a parameter that is not trained."""

    def set_initialize_params(self, initialize_params: bool) -> None:
        """Whether the parameters that are created from now on get an initializer."""
        self._initialize_params = initialize_params

    def create_param(
        self,
        param_name: Any,
        shape: Sequence[int] | None,
        initializer: Any,
        optimizer: Any = None,
        ps_param: layers.LayerPsParam | None = None,
        regularizer: Any = None,
    ) -> layers.LayerParameter:
        """`initializer` is an operator's name and its arguments. Layers that share a parameter must agree on it."""
        is_blob = isinstance(param_name, core.BlobReference)
        name = str(param_name) if is_blob else parameter_sharing_context.get_parameter_name(param_name)
        sizes = None if shape is None else list(map(int, shape))
        if self._shapes.setdefault(name, sizes) != sizes:
            raise ValueError(f'Got inconsistent shapes for the shared "{name}": {self._shapes[name]} and {sizes}')
        wanted = optimizer or self.default_optimizer
        if not _trains_alike(self.param_to_optim.get(name, wanted), wanted):
            raise ValueError(f'the shared "{name}" has the optimizers {self.param_to_optim[name]} and {wanted}')

        blob, fill = core.BlobReference(name), None
        if self._initialize_params and initializer is not None:
            kind, *rest = initializer
            arguments = {"shape": sizes, **(rest[0] if rest else {})}
            fill = core.CreateOperator(kind, [], blob, **arguments)
        return layers.LayerParameter(blob, optimizer, fill, ps_param, regularizer)

    def get_parameter_blobs(self) -> list[Any]:
        return list(self.params)

    @staticmethod
    def _constant_fill(blob: Any, array: Any = None, dtype: Any = None, initializer: Any = None) -> Any:
        assert (array is None) != (initializer is None), f'the constant "{blob}" needs an array or an initializer'
        if initializer is not None:
            return initializer(blob)
        net = core.Net("constant")
        net.Const(array, blob, dtype)
        return net.Proto().op[0]

    def add_global_constant(self, name: str, array: Any = None, dtype: Any = None, initializer: Any = None) -> Any:
        """A blob that every init net fills: with an array, or by the operator `initializer(blob)`."""
        assert name not in self.global_constants, f'the constant "{name}" exists already'
        blob = self.global_constants[name] = self.net.NextBlob(name)
        self.global_constant_initializers[blob] = self._constant_fill(blob, array, dtype, initializer)
        return blob

    def maybe_add_global_constant(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """`add_global_constant`, or the constant of that name if it has the same value."""
        if (blob := self.global_constants.get(name)) is None:
            return self.add_global_constant(name, *args, **kwargs)
        old, new = self.global_constant_initializers[blob], self._constant_fill(blob, *args, **kwargs)
        is_same = old.type == new.type and list(map(str, old.arg)) == list(map(str, new.arg))
        assert is_same, f'the constant "{name}" exists already, with another value'
        return blob

    def create_init_net(self, name: str) -> core.Net:
        """A net that fills the constants."""
        net = core.Net(name)
        net.extend_ops(self.global_constant_initializers.values())
        return net

    def store_seed(self, seed: int, sequence_seed: bool = True) -> None:
        self.seed, self.sequence_seed = seed, sequence_seed

    def apply_seed(self, net: core.Net) -> None:
        if self.seed is not None:
            net.set_rand_seed(self.seed, self.sequence_seed)

    # What the nets give

    @property
    def output_schema(self) -> Any:
        assert self._output_schema is not None, f'the model "{self.name}" has no output_schema'
        return self._output_schema

    @output_schema.setter
    def output_schema(self, record: schema.Field) -> None:
        self._output_schema = record

    def clear_output_schema(self) -> None:
        self._output_schema = None

    def add_output_schema(self, name: str, value: schema.Field) -> None:
        outputs = self._output_schema or schema.Struct()
        assert name not in outputs, f'the model "{self.name}" has an output "{name}" already'
        self._output_schema = outputs + schema.Struct((name, value))

    def add_trainer_extra_schema(self, trainer_extra_schema: schema.Field) -> None:
        self.trainer_extra_schema += schema.NewRecord(self.net, trainer_extra_schema)

    @property
    def loss(self) -> Any:
        assert self._loss is not None, f'the model "{self.name}" has no loss'
        return self._loss

    @loss.setter
    def loss(self, record: schema.Field) -> None:
        self._loss = record

    def has_loss(self) -> bool:
        return self._loss is not None

    def add_loss(self, loss: schema.Field, name: str = "unnamed") -> None:
        """Training lowers the sum of all losses. A name that is taken gets a suffix."""
        assert isinstance(loss, schema.Field), f"a loss is a record, not {type(loss).__name__}"
        losses = schema.Struct(("unnamed", self._loss)) if isinstance(self._loss, schema.Scalar) else self._loss
        losses = losses or schema.Struct()
        self._loss = losses + schema.Struct((_first_free(name, losses), loss))

    def add_prediction(self, prediction: Any, weight: float = 1.0) -> None:
        self.prediction.append((prediction, weight))

    def add_metric_field(self, name: str, value: Any) -> None:
        assert name not in self.metrics_schema, f'the model "{self.name}" has a metric "{name}" already'
        self.metrics_schema += schema.Struct((name, value))

    def filter_metrics_schema(self, white_set: Iterable[str]) -> None:
        """Keeps only the metrics whose columns have these names."""
        kept = set(white_set)
        for name in self.metrics_schema.field_names():
            if name not in kept:
                self.metrics_schema -= schema.Struct((name, schema.Scalar()))

    def add_ad_hoc_plot_blob(self, blob: Any, dtype: Any = None) -> None:
        self.add_metric_field(str(blob), schema.Scalar(dtype or (np.float64, (1,)), core.BlobReference(blob)))
        self.ad_hoc_plot_blobs.append(blob)

    # The rest of a training net

    def _on_devices(
        self, by_param: Mapping[Any, Any], grad_map: Mapping[Any, Any], devices: _Devices
    ) -> Iterator[tuple[core.BlobReference, Any, Any]]:
        """Yields each parameter with its gradient and its entry, within the scope of its device."""
        for name, entry in by_param.items():
            param, grad = core.BlobReference(name), grad_map.get(str(name))
            device = devices and get_param_device(str(param), grad, devices, core.DeviceOption(caffe2_pb2.CPU))
            with core.DeviceScope(device) if device else nullcontext():
                yield param, grad, entry

    def apply_regularizers_on_loss(
        self, train_net: core.Net, train_init_net: core.Net, blob_to_device: _Devices = None
    ) -> None:
        for param, _, regularizer in self._on_devices(self.param_to_reg, {}, blob_to_device):
            penalty = regularizer(train_net, train_init_net, param, by=RegularizationBy.ON_LOSS)
            if penalty is not None:
                self.add_loss(schema.Scalar(blob=penalty), f"{param}_regularization")

    def apply_regularizers_after_optimizer(
        self, train_net: core.Net, train_init_net: core.Net, grad_map: Any, blob_to_device: _Devices = None
    ) -> None:
        for param, grad, regularizer in self._on_devices(self.param_to_reg, grad_map, blob_to_device):
            regularizer(train_net, train_init_net, param, grad=grad, by=RegularizationBy.AFTER_OPTIMIZER)

    def apply_optimizers(
        self, train_net: core.Net, train_init_net: core.Net, grad_map: Any, blob_to_device: _Devices = None
    ) -> None:
        """Updates each parameter that has a gradient."""
        for param, grad, own in self._on_devices(self.param_to_optim, grad_map, blob_to_device):
            optimizer = own or self.default_optimizer
            if grad is not None:
                assert optimizer, f'"{param}" has no optimizer; give its layer one, or set default_optimizer'
                optimizer(train_net, train_init_net, param, grad)

    def add_post_grad_net_modifiers(self, modifier: NetModifier) -> None:
        """The modifier changes the training net between its backward pass and its updates."""
        self._post_grad_net_modifiers.append(modifier)

    def add_final_net_modifiers(self, modifier: NetModifier) -> None:
        self._final_net_modifiers.append(modifier)

    def apply_post_grad_net_modifiers(
        self,
        trainer_net: core.Net,
        trainer_init_net: core.Net,
        grad_map: Any,
        blob_to_device: _Devices = None,
        modify_output_record: bool = False,
    ) -> None:
        of_params = {blob: grad for blob, grad in grad_map.items() if str(blob) in self.param_to_optim}
        for modifier in self._post_grad_net_modifiers:
            modifier(trainer_net, trainer_init_net, of_params, blob_to_device, modify_output_record)

    def apply_final_net_modifiers(
        self,
        trainer_net: core.Net,
        trainer_init_net: core.Net,
        grad_map: Any,
        blob_to_device: _Devices = None,
        modify_output_record: bool = False,
    ) -> None:
        for modifier in self._final_net_modifiers:
            modifier(trainer_net, trainer_init_net, grad_map, blob_to_device, modify_output_record)
