"""Caffe2's nets as ONNX models."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from caffe2.python import workspace
from demitasse import _native

_ValueInfo = Mapping[str, tuple[int, Sequence[int]]]


class Caffe2Frontend:
    target_opset_version = 17

    @classmethod
    def caffe2_net_to_onnx_model(
        cls, predict_net: Any, init_net: Any = None, value_info: _ValueInfo | None = None
    ) -> onnx.ModelProto:
        """`value_info` gives each input's ONNX element type and shape."""
        if not isinstance(value_info or {}, Mapping):
            raise ValueError(f"value_info is a {type(value_info).__name__}, but a dict of types and shapes is wanted")
        init = b"" if init_net is None else init_net.SerializeToString()
        model = _native.Model.from_bytes(init, predict_net.SerializeToString(), None)
        given = dict(value_info or {})
        ports: dict[str, Any] = {name: (dtype, shape) for name, dtype, shape in model.inputs()}
        examples = [
            (name, np.zeros(shape, helper.tensor_dtype_to_np_dtype(kind)))
            for name, (kind, shape) in given.items()
            if name in ports
        ]
        # A placeholder of the full size tells as much.
        examples += [
            (name, np.zeros(shape, dtype))
            for name, (dtype, shape) in ports.items()
            if name not in given and shape and None not in shape
        ]
        exported = onnx.ModelProto.FromString(model.onnx_bytes(examples))
        exported.graph.name = predict_net.name or exported.graph.name
        return exported

    @classmethod
    def caffe2_net_to_onnx_graph(
        cls, predict_net: Any, init_net: Any = None, value_info: _ValueInfo | None = None
    ) -> onnx.GraphProto:
        return cls.caffe2_net_to_onnx_model(predict_net, init_net, value_info).graph

    @classmethod
    def caffe2_init_net_to_initializer(cls, init_net: Any) -> list[onnx.TensorProto]:
        blobs = workspace.C.Workspace()
        blobs.run(init_net)
        names = dict.fromkeys(name for operator in init_net.op for name in operator.output)
        return [numpy_helper.from_array(blobs.fetch_blob(name), name) for name in names]


caffe2_init_net_to_initializer = Caffe2Frontend.caffe2_init_net_to_initializer
caffe2_net_to_onnx_graph = Caffe2Frontend.caffe2_net_to_onnx_graph
caffe2_net_to_onnx_model = Caffe2Frontend.caffe2_net_to_onnx_model
