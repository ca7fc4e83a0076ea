"""What all optimizers share: blob names, the learning rate, and the state kept for each parameter."""

import copy
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from caffe2.proto import caffe2_pb2
from caffe2.python import core, scope, utils, workspace
from caffe2.python.modeling.parameter_info import ParameterInfo

instance_count: Counter[str] = Counter()


class AuxOptimizerParams(NamedTuple):
    """An optimizer's state: the blobs that belong to one parameter, and those that serve all."""

    local: list[Any]
    shared: list[Any]


def current_device() -> Any:
    return scope.CurrentDeviceScope() or core.DeviceOption(caffe2_pb2.CPU)


class Optimizer:
    """Adds the update of one parameter to a net each time it is called. A subclass defines `_run`."""

    def __init__(self) -> None:
        self._aux_params = AuxOptimizerParams([], [])
        self._instance_num = instance_count[type(self).__name__]
        instance_count[type(self).__name__] += 1
        self._lr_multiplier: Any = None
        self._local_lr_multiplier: Any = None

    def __call__(self, net: core.Net, param_init_net: core.Net, param: Any, grad: Any = None) -> None:
        if grad is not None:
            blob = core.BlobReference(param) if isinstance(param, str) else param
            param = ParameterInfo(None, blob, grad=core.BlobReference(grad) if isinstance(grad, str) else grad)
        assert isinstance(param, ParameterInfo) and param.grad is not None, f'"{param}" is given without a gradient'
        self._run(net, param_init_net, param)

    def _run(self, net: core.Net, param_init_net: core.Net, param_info: ParameterInfo) -> None:
        raise NotImplementedError(f"{type(self).__name__} does not define _run")

    @property
    def attributes(self) -> dict[str, Any]:
        """A copy of the settings, without what tells one instance from another."""
        return copy.deepcopy({name: value for name, value in vars(self).items() if name != "_instance_num"})

    def _blob_stem(self, base_str: str, node_name: str) -> str:
        return f"{type(self).__name__}_{self._instance_num}_{base_str}{node_name}"

    def get_cpu_blob_name(self, base_str: str, node_name: str = "") -> str:
        return f"{self._blob_stem(base_str, node_name)}_cpu"

    def get_gpu_blob_name(self, base_str: str, gpu_id: int, node_name: str) -> str:
        return f"{self._blob_stem(base_str, node_name)}_gpu{gpu_id}"

    def make_unique_blob_name(self, base_str: str) -> str:
        """A name that no other optimizer and no other device uses."""
        device = current_device()
        if core.IsGPUDeviceType(device.device_type):
            return self.get_gpu_blob_name(base_str, device.device_id, device.node_name)
        return self.get_cpu_blob_name(base_str, device.node_name)

    def build_lr(
        self,
        net: core.Net,
        param_init_net: core.Net,
        base_learning_rate: float,
        learning_rate_blob: Any = None,
        policy: str = "fixed",
        iter_val: int = 0,
        **kwargs: Any,
    ) -> tuple[Any, Any]:
        """The blobs of the rate, which is negated, and of the iteration. `kwargs` go to `LearningRate`."""
        iteration = utils.BuildUniqueMutexIter(param_init_net, net, iter_val=iter_val)
        name = learning_rate_blob or self.make_unique_blob_name("lr")
        if net.BlobIsDefined(name):
            rate = net.GetBlobRef(name)
        else:
            rate = net.LearningRate([iteration], name, base_lr=-base_learning_rate, policy=policy, **kwargs)
        if self._lr_multiplier is not None:
            factor = net.CopyFromCPUInput(self._lr_multiplier, self.make_unique_blob_name("lr_multiplier"))
            rate = net.Mul([rate, factor], self.make_unique_blob_name("scaled_lr"), broadcast=1)
        if self._local_lr_multiplier is not None:
            rate = net.Mul(
                [rate, self._local_lr_multiplier], self.make_unique_blob_name("local_scaled_lr"), broadcast=1
            )
        return rate, iteration

    def add_lr_multiplier(self, lr_multiplier: Any) -> None:
        """Multiplies the rate by a blob on the CPU, in the updates that are added from now on."""
        self._lr_multiplier = lr_multiplier

    @staticmethod
    def dedup(net: core.Net, sparse_dedup_aggregator: str | None, grad: core.GradientSlice) -> core.GradientSlice:
        """Merges the rows of a sparse gradient that have the same index, if an aggregator is named."""
        assert isinstance(grad, core.GradientSlice), f"only a sparse gradient has rows to merge, and {grad} is dense"
        return net.DeduplicateGradientSlices(grad, sparse_dedup_aggregator) if sparse_dedup_aggregator else grad

    def get_auxiliary_parameters(self) -> AuxOptimizerParams:
        """The blobs to save beside the parameters, in order to resume training."""
        return self._aux_params

    def scale_learning_rate(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} has no learning rate to scale")

    def create_lars_inputs(
        self, param_init_net: core.Net, weight_decay: float, trust: float, lr_max: float
    ) -> tuple[Any, ...]:
        values = {"weight_decay": weight_decay, "trust": trust, "lr_max": lr_max}
        return tuple(param_init_net.ConstantFill([], name, shape=[1], value=value) for name, value in values.items())


class Update:
    """The update of one parameter while it is being built."""

    def __init__(self, optimizer: "Method", net: core.Net, init_net: core.Net, info: ParameterInfo) -> None:
        self.optimizer, self.net, self.init_net = optimizer, net, init_net
        self.info, self.param, self.is_sparse = info, info.blob, isinstance(info.grad, core.GradientSlice)
        merged = optimizer.dedup(net, optimizer.sparse_dedup_aggregator, info.grad) if self.is_sparse else None
        self.indices, self.values = ([merged.indices], merged.values) if merged else ([], info.grad)
        self.iteration: Any = None

    @property
    def gradient(self) -> list[Any]:
        """The indices, if it is sparse, and the values."""
        return [*self.indices, self.values]

    def require(self, sparse: bool, method: str) -> None:
        wanted = "sparse" if sparse else "dense"
        assert self.is_sparse == sparse, f'{method} needs a {wanted} gradient, which "{self.param}" does not have'

    def rate(self, base: float) -> Any:
        """The blob that holds `-base`, as the policy and the multipliers change it."""
        optimizer = self.optimizer
        optimizer._local_lr_multiplier = None
        if optimizer.lars is not None and not self.is_sparse:
            assert optimizer.lars >= 0, f"lars is {optimizer.lars}, but must not be negative"
            limits = optimizer.create_lars_inputs(self.init_net, 0.0, 1.0, float(np.finfo(np.float32).max))
            name = optimizer.make_unique_blob_name(f"{self.param}_lars")
            factor = self.net.Lars([self.param, self.values, *limits], name, offset=optimizer.lars, lr_min=0.0)
            optimizer._local_lr_multiplier = factor
        rate, self.iteration = optimizer.build_lr(
            self.net, self.init_net, base, policy=optimizer.policy, **optimizer.init_kwargs
        )
        return rate

    def share(self, blob: Any) -> Any:
        self.optimizer.get_auxiliary_parameters().shared.append(blob)
        return blob

    def constant(self, stem: str, value: float) -> Any:
        """A constant of which each device has one."""
        device = current_device()
        name = f"{stem}_{device.device_type}_{device.device_id}{device.node_name}"
        return self.init_net.ConstantFill([], name, shape=[1], value=float(value))

    def state(self, suffix: str, value: float = 0.0, source: Any = None, **arguments: Any) -> Any:
        """A blob of state, of the parameter's shape unless `arguments` give another."""
        inputs = [] if "shape" in arguments else [source or self.param]
        blob = self.init_net.ConstantFill(inputs, f"{self.param}_{suffix}", value=value, **arguments)
        self.optimizer.get_auxiliary_parameters().local.append(blob)
        return blob

    def shape(self) -> list[int] | None:
        """The parameter's shape, if it is known before the init net runs."""
        shape = self.info.shape or workspace.InferShapesAndTypes([self.init_net], {})[0].get(str(self.param))
        return None if shape is None else list(shape)

    def row_state(self, suffix: str, value: float = 0.0, **arguments: Any) -> Any:
        """A blob of state with one element for each row of the parameter."""
        if shape := self.shape():
            return self.state(suffix, value, shape=shape[:1], **arguments)
        sizes = self.init_net.Shape(self.param, f"{self.param}_shape")
        rows = self.init_net.Slice(sizes, f"{self.param}_numrows", starts=[0], ends=[1])
        return self.state(suffix, value, rows, input_as_shape=1, **arguments)

    def apply(self, kind: str, state: list[Any], inputs: list[Any], *reports: str, **arguments: Any) -> Any:
        """Adds an operator that updates the parameter and its state in place, and may write further blobs."""
        outputs = [self.param, *state, *(f"{self.param}_{suffix}" for suffix in reports)]
        if self.optimizer.engine:
            arguments["engine"] = self.optimizer.engine
        return getattr(self.net, kind)([self.param, *state, *inputs], outputs, **arguments)

    def named(self, kind: str) -> str:
        """The operator for this kind of gradient."""
        return f"Sparse{kind}" if self.is_sparse else kind


class Method(Optimizer):
    """A built-in optimizer. A rate of zero adds no update at all."""

    _rate_attribute = "alpha"

    def __init__(
        self,
        rate: float,
        policy: str = "fixed",
        sparse_dedup_aggregator: str | None = None,
        engine: str = "",
        lars: float | None = None,
        /,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        setattr(self, self._rate_attribute, rate)
        self.policy, self.init_kwargs = policy, kwargs
        self.sparse_dedup_aggregator, self.engine, self.lars = sparse_dedup_aggregator, engine, lars

    def scale_learning_rate(self, scale: float) -> None:
        """Scales the rate of the updates that are added from now on."""
        setattr(self, self._rate_attribute, getattr(self, self._rate_attribute) * scale)

    def _run(self, net: core.Net, param_init_net: core.Net, param_info: ParameterInfo) -> None:
        rate = getattr(self, self._rate_attribute)
        assert rate >= 0, f"{self._rate_attribute} is {rate}, but must not be negative"
        if rate > 0:
            self._add(Update(self, net, param_init_net, param_info), float(rate))

    def _add(self, update: Update, rate: float) -> None:
        raise NotImplementedError
