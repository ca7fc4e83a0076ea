"""`ModelHelper`: a net, the net that initializes it, and its parameters."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from caffe2.proto import caffe2_pb2
from caffe2.python import core
from caffe2.python._core.registry import REGISTERED_OPERATORS, require_operator
from caffe2.python._parameters import ParameterTable, TableField, in_scope, tag_list
from caffe2.python.helpers.db_input import db_input
from caffe2.python.modeling.parameter_info import ParameterInfo
from caffe2.python.modeling.parameter_sharing import parameter_sharing_context
from caffe2.python.optimizer_context import OptimizerContext
from demitasse import _native

# Called directly on a model, these get no parameters made for them, which is easily overlooked.
_OPERATORS_WITH_PARAMETERS = {"Conv", "ConvTranspose", "FC", "GroupNorm", "InstanceNorm", "SpatialBN"}
_DEFAULT_ARG_SCOPE = {"order": "NCHW", "use_cudnn": True, "cudnn_exhaustive_search": False}
# In a complete net, this ends the `debug_info` of each operator that came from the init net.
_INIT_MARK = "/param_init_net"


class ModelHelper:
    """Holds `net` and `param_init_net`, and keeps track of the parameters that `brew` creates in them.

    With `param_model`, it shares that model's parameters and init net. Operators called on it go to `net`.
    """

    params = TableField("trained")
    weights = TableField("weights")
    biases = TableField("biases")
    param_to_grad = TableField("gradients")
    _computed_params = TableField("computed")
    _parameters_info = TableField("infos")

    def __init__(
        self,
        name: str | None = None,
        init_params: bool = True,
        allow_not_known_ops: bool = True,
        skip_sparse_optim: bool = False,
        param_model: "ModelHelper | None" = None,
        arg_scope: Mapping[str, Any] | None = None,
    ) -> None:
        self.name = name or "model"
        self.init_params = init_params
        self.allow_not_known_ops = allow_not_known_ops
        self.skip_sparse_optim = skip_sparse_optim
        self._arg_scope = {**_DEFAULT_ARG_SCOPE, **(arg_scope or {})}

        self.net = core.Net(self.name)
        self.param_init_net: core.Net = param_model.param_init_net if param_model else core.Net(f"{self.name}_init")
        self._table: ParameterTable = param_model._table.shared() if param_model else ParameterTable()

        self.gradient_ops_added = False
        # `data_parallel_model` fills this in.
        self._devices: list[int] = []

    @property
    def arg_scope(self) -> dict[str, Any]:
        """The keywords that `brew` gives to every helper that can take them."""
        return self._arg_scope

    def get_name(self) -> str:
        return self.name

    def Proto(self) -> caffe2_pb2.NetDef:
        return self.net.Proto()

    def InitProto(self) -> caffe2_pb2.NetDef:
        return self.param_init_net.Proto()

    def GetDevices(self) -> list[int]:
        assert self._devices, "only a model that was parallelized has devices"
        return self._devices

    def RunAllOnGPU(self, *args: Any, **kwargs: Any) -> None:
        for net in self.param_init_net, self.net:
            net.RunAllOnGPU(*args, **kwargs)

    def __getattr__(self, op_type: str) -> Any:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        require_operator(op_type)
        if op_type in _OPERATORS_WITH_PARAMETERS:
            problem = f"model.{op_type} creates no parameters; use brew, or model.net.{op_type} if they exist"
            if not self.allow_not_known_ops:
                raise AttributeError(problem)
            logging.getLogger(__name__).warning(problem)
        return getattr(self.net, op_type)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *REGISTERED_OPERATORS})

    # Parameters

    def create_param(self, param_name: Any, shape: Sequence[int], initializer: Any, tags: Any = None) -> Any:
        """Creates a parameter, or returns the one of that name. A string is subject to scopes and to sharing."""
        if isinstance(param_name, core.BlobReference):
            name = str(param_name)
        else:
            name = parameter_sharing_context.get_parameter_name(param_name)
        info = self._table.reuse(name, shape) or self._initialize(name, shape, initializer, tag_list(tags))
        return info.blob

    def _initialize(self, name: str, shape: Sequence[int], initializer: Any, tags: list[str]) -> ParameterInfo:
        info: ParameterInfo = initializer.create_param(core.BlobReference(name), self.param_init_net, shape)
        info.optimizer = OptimizerContext.current()._choose(tags)
        self._table.infos[name] = info
        self.AddParameter(info.blob, tags)
        return info

    def AddParameter(self, param: core.BlobReference, tags: Any = None) -> None:
        """Registers a blob that exists. `tags` is one or several of `ParameterTags`."""
        self._table.add(param, tag_list(tags))

    def get_param_info(self, param: Any) -> ParameterInfo | None:
        return self._table.infos.get(param)

    def GetParams(self, namescope: str | None = None, top_scope: bool = False) -> list[Any]:
        """The trained parameters within a name scope, by default the current one."""
        return in_scope(self._table.trained, namescope)

    def GetComputedParams(self, namescope: str | None = None) -> list[Any]:
        """The parameters that operators update themselves, such as running means."""
        return in_scope(self._table.computed, namescope)

    def GetAllParams(self, namescope: str | None = None) -> list[Any]:
        return [*self.GetParams(namescope), *self.GetComputedParams(namescope)]

    def _Validate(self) -> list[str]:
        return self._table.repeated()

    def Validate(self) -> None:
        assert not self._Validate(), f"these parameters were added more than once: {self._Validate()}"

    # Gradients

    def AddGradientOperators(self, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        """As for `Net`. It also fills `param_to_grad`."""
        self._expect_gradients(added=False)
        self.Validate()
        self.grad_map = self.net.AddGradientOperators(*args, **kwargs)
        self.gradient_ops_added = True
        self.param_to_grad = self.get_param_to_grad(self.params)
        self._table.copy_gradients_to_infos()
        return self.grad_map

    def _expect_gradients(self, *, added: bool) -> None:
        if self.gradient_ops_added and not added:
            raise RuntimeError(f'the model "{self.name}" has its gradient operators already')
        if added and not self.gradient_ops_added:
            raise RuntimeError(f'call AddGradientOperators on the model "{self.name}" first')

    def get_param_to_grad(self, params: Iterable[Any]) -> dict[Any, Any]:
        """The gradients of those parameters that have one."""
        self._expect_gradients(added=True)
        return {param: self.grad_map[param] for param in params if param in self.grad_map}

    def GetOptimizationParamInfo(self, params: Iterable[Any] | None = None) -> list[ParameterInfo]:
        """The parameters that an optimizer should update."""
        self._expect_gradients(added=True)
        gradients = self.get_param_to_grad(params) if params else self.param_to_grad
        if self.skip_sparse_optim:
            gradients = {param: grad for param, grad in gradients.items() if not isinstance(grad, core.GradientSlice)}
        return [self._table.infos[param] for param in gradients]

    # Input

    def CreateDB(self, blob_out: Any, db: str, db_type: str, **kwargs: Any) -> Any:
        return self.param_init_net.CreateDB([], blob_out, db=db, db_type=db_type, **kwargs)

    def TensorProtosDBInput(
        self, unused_blob_in: Any, blob_out: Any, batch_size: int, db: str, db_type: str, **kwargs: Any
    ) -> Any:
        assert not unused_blob_in, "the reader is created here; to use another, call model.net.TensorProtosDBInput"
        return db_input(self, blob_out, batch_size, db, db_type, **kwargs)

    # Both nets as one

    def GetCompleteNet(self) -> core.Net:
        """The init net followed by the main net, marked so that `ConstructInitTrainNetfromNet` can part them."""
        return _join(self.param_init_net, self.net, f"{self.name}_complete_net")

    def ConstructInitTrainNetfromNet(self, net: core.Net) -> None:
        """Replaces both nets by the parts of a complete net."""
        self.param_init_net = _part(net, "generated_param_init_net", is_init=True)
        self.net = _part(net, "generated_net", is_init=False)


def _join(init_net: core.Net, main_net: core.Net, name: str) -> core.Net:
    whole = init_net.Clone(name).AppendNet(main_net)
    definition = whole.Proto()
    for position in range(len(init_net.Proto().op)):
        definition.op[position].debug_info += _INIT_MARK
    # The main net is the one that runs again and again, so the whole gets its executor.
    if main_net.Proto().HasField("type"):
        definition.type = main_net.Proto().type
    return whole


def _part(whole: core.Net, name: str, *, is_init: bool) -> core.Net:
    operators = enumerate(whole.Proto().op)
    positions = [position for position, operator in operators if operator.debug_info.endswith(_INIT_MARK) == is_init]
    return whole.Clone(f"{whole}/{name}", op_id_mask=positions, update_external_list=True)


def ExtractPredictorNet(
    net_proto: caffe2_pb2.NetDef,
    input_blobs: Iterable[Any],
    output_blobs: Iterable[Any],
    device: caffe2_pb2.DeviceOption | None = None,
    renames: Mapping[Any, Any] | None = None,
    disabled_inputs: Iterable[Any] | None = None,
) -> tuple[core.Net, list[str]]:
    """The forward operators that compute the outputs from the inputs, and the parameters to save with them.

    Operators that read one of `disabled_inputs` are left out, and `device` replaces every operator's device.
    """
    inputs = list(map(str, input_blobs))
    outputs = list(map(str, output_blobs))
    names = {str(old): str(new) for old, new in (renames or {}).items()}
    disabled = list(map(str, disabled_inputs or []))
    predictor = caffe2_pb2.NetDef.FromString(
        _native.extract_predictor(net_proto.SerializeToString(), inputs, outputs, disabled, names)
    )
    predictor.name = f"{net_proto.name}_predict"
    if device is not None:
        nets = [predictor]
        for operator in (operator for net in nets for operator in net.op):
            operator.device_option.MergeFrom(core.DeviceOption(device.device_type, device.device_id))
            nets.extend(argument.n for argument in operator.arg if argument.HasField("n"))
    return core.Net(predictor, inplace=True), predictor.external_input[len(set(inputs)) :]
