"""Runs ONNX models and nodes, as an `onnx.backend`."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import Backend

from caffe2.proto import caffe2_pb2
from caffe2.python._ignored import warn_ignored
from caffe2.python.onnx import backend_rep
from caffe2.python.onnx.workspace import Workspace
from demitasse import Model, _native


class Caffe2Rep(backend_rep.Caffe2Rep):
    """Runs the compiled model. Its nets and its workspace are made when they are first asked for."""

    def __init__(self, compiled: _native.Model, device: str = "CPU") -> None:
        self._compiled = compiled
        self._device = device
        self._model = Model(compiled)
        self.uninitialized = [port.name for port in self._model.inputs]
        self._has_run = False

    @cached_property
    def _nets(self) -> tuple[Any, Any]:
        return _nets_of(self._compiled, self._device)

    @cached_property
    def init_net(self) -> Any:
        return self._nets[0]

    @cached_property
    def predict_net(self) -> Any:
        return self._nets[1]

    @cached_property
    def workspace(self) -> Workspace:
        """Holds the weights, and zeros for each input. Once a program has it, the model runs there."""
        workspace = Workspace()
        workspace.RunNetOnce(self.init_net)
        for port in self._model.inputs:
            shape = [1 if size is None else size for size in port.shape or ()]
            workspace.FeedBlob(port.name, np.zeros(shape, str(port.dtype)), self.predict_net.device_option)
        workspace.CreateNet(self.predict_net)
        self._has_run = True
        return workspace

    def _outputs(self, inputs: Mapping[str, Any]) -> tuple[list[str], list[Any]]:
        arrays = {name: np.asarray(value) for name, value in inputs.items()}
        if "workspace" in vars(self):
            return super()._outputs(arrays)
        results = self._model.run(arrays)
        names = [port.name for port in self._model.outputs]
        return names, [results[name].cpu().numpy() for name in names]


def _nets_of(compiled: _native.Model, device: str) -> tuple[Any, Any]:
    """The init net, whose outputs are the weights, and the predict net."""
    init_net, predict_net = (caffe2_pb2.NetDef.FromString(net) for net in compiled.nets())
    inputs = {name for name, _, _ in compiled.inputs()}
    init_net.external_output.extend(name for name in predict_net.external_input if name not in inputs)
    kind, _, index = device.partition(":")
    for net in (init_net, predict_net) if kind == "CUDA" else ():
        net.device_option.CopyFrom(caffe2_pb2.DeviceOption(device_type=caffe2_pb2.CUDA, cuda_gpu_id=int(index or 0)))
    return init_net, predict_net


class Caffe2Backend(Backend):
    @classmethod
    def prepare(
        cls,
        model: onnx.ModelProto,
        device: str = "CPU",
        raw_values_dict: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> Caffe2Rep:
        """`raw_values_dict` gives the bytes of weights, by the names of the graph's inputs."""
        # Models are always checked as they are imported.
        kwargs.pop("no_check_UNSAFE", None)
        warn_ignored("prepare", kwargs, "demitasse.load has options such as threads and outputs")
        if raw_values_dict:
            model = onnx.ModelProto.FromString(model.SerializeToString())
            for value in (value for value in model.graph.input if value.name in raw_values_dict):
                kind, data = value.type.tensor_type, bytes(raw_values_dict[value.name])
                dims = [size.dim_value for size in kind.shape.dim]
                model.graph.initializer.add(name=value.name, data_type=kind.elem_type, dims=dims, raw_data=data)
        return Caffe2Rep(_native.Model.from_onnx(model.SerializeToString(), device.lower()), device)

    @classmethod
    def run_node(  # type: ignore[override]
        cls,
        node: onnx.NodeProto,
        inputs: Mapping[str, Any] | Sequence[Any],
        device: str = "CPU",
        opset_version: int = 9,
        outputs_info: Any = None,
    ) -> tuple[Any, ...]:
        given = inputs if isinstance(inputs, Mapping) else dict(zip(filter(None, node.input), inputs, strict=True))
        arrays = {name: np.asarray(value) for name, value in given.items()}
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        graph = helper.make_graph(
            [node], "node", ports, [onnx.ValueInfoProto(name=name) for name in node.output if name]
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset_version)])
        return cls.prepare(model, device).run(arrays)

    @classmethod
    def onnx_graph_to_caffe2_net(
        cls, model: onnx.ModelProto, device: str = "CPU", opset_version: int = 9
    ) -> tuple[Any, Any]:
        """The init net and the predict net. They may hold `onnx::` operators, which only Demitasse runs."""
        if not model.opset_import:
            model = helper.make_model(model.graph, opset_imports=[helper.make_opsetid("", opset_version)])
        return _nets_of(_native.Model.from_onnx(model.SerializeToString(), "cpu"), device)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        from caffe2.python import workspace

        return device == "CPU" or (device.startswith("CUDA") and workspace.has_gpu_support)

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device, **kwargs)
        except RuntimeError:
            return False
        return True


is_compatible = Caffe2Backend.is_compatible
prepare = Caffe2Backend.prepare
run_model = Caffe2Backend.run_model
run_node = Caffe2Backend.run_node
supports_device = Caffe2Backend.supports_device
