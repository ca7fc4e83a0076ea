"""`workspace.Predictor`."""

from collections.abc import Mapping, Sequence
from typing import Any

from caffe2.python._workspace_object import StringifyProto
from demitasse import _native


class Predictor:
    """A compiled init net and predict net."""

    def __init__(self, init_net: Any, predict_net: Any) -> None:
        predict = StringifyProto(predict_net)
        self._declared_inputs, outputs = _native.external_blobs(predict)
        self._model = _native.Model.from_bytes(StringifyProto(init_net), predict, outputs or None)
        self._inputs = [name for name, _, _ in self._model.inputs()]

    def run(self, inputs: Mapping[Any, Any] | Sequence[Any]) -> list[Any]:
        """Feeds arrays by name, or in the order of the net's `external_input`, and returns its `external_output`."""
        if isinstance(inputs, Mapping):
            feeds = [(str(name), value) for name, value in inputs.items()]
        else:
            feeds = list(zip(self._names_for(len(inputs)), inputs, strict=True))
        return [tensor.numpy() for tensor in self._model.run(feeds)]

    def _names_for(self, count: int) -> list[str]:
        declared = self._declared_inputs[:count]
        # Many published nets list their weights first, and then the data can only be meant for the real inputs.
        if count == len(self._inputs) and set(declared) != set(self._inputs):
            return self._inputs
        if count > len(declared):
            raise RuntimeError(f"{count} inputs are given, but the net takes {self._inputs}")
        return declared
