"""`workspace.Predictor`."""

from collections.abc import Mapping, Sequence
from typing import Any

from caffe2.proto import caffe2_pb2
from caffe2.python._workspace_object import StringifyProto, named
from demitasse import _native


class Predictor:
    """A compiled init net and predict net. It reads, but never writes, the workspace that it was made in.

    It runs on `device`, which is a name such as "cuda:1" or a `DeviceOption`, whichever devices the nets name.
    """

    def __init__(self, init_net: Any, predict_net: Any, device: Any = "cpu") -> None:
        if isinstance(device, caffe2_pb2.DeviceOption):
            device = f"cuda:{device.device_id}" if device.device_type == caffe2_pb2.CUDA else "cpu"
        predict = StringifyProto(predict_net)
        workspace = named.current._handle
        self._declared_inputs, outputs = _native.external_blobs(predict)
        self._model = _native.Model.from_bytes(StringifyProto(init_net), predict, outputs or None, workspace, device)
        self._inputs = [name for name, _, _ in self._model.inputs()]
        self._shared = {name: workspace.blob(name) for name in self._model.feedable_blobs() if workspace.has_blob(name)}
        self._known_versions = {name: blob.version() for name, blob in self._shared.items()}
        self._unshared_inputs = [name for name in self._inputs if name not in self._shared]

    def run(self, inputs: Mapping[Any, Any] | Sequence[Any]) -> list[Any]:
        """Feeds arrays by name, or in the order of the net's `external_input`, and returns its `external_output`."""
        if isinstance(inputs, Mapping):
            feeds = {str(name): value for name, value in inputs.items()}
        else:
            feeds = dict(zip(self._names_for(len(inputs)), inputs, strict=True))
        changed = self._changed_versions(feeds)
        feeds.update((name, self._shared[name].fetch()) for name in changed)
        outputs = self._model.run(list(feeds.items()))
        # The model keeps a weight that it was fed, but not an input.
        self._known_versions.update((name, version) for name, version in changed.items() if name not in self._inputs)
        return [tensor.cpu().numpy() for tensor in outputs]

    def _changed_versions(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The versions of the workspace's tensors that are not fed, and that may differ from the model's."""
        changed = {}
        for name, blob in self._shared.items():
            version = blob.version()
            may_differ = version is None or version != self._known_versions[name]
            if may_differ and name not in feeds and blob.is_tensor():
                changed[name] = version
        return changed

    def _names_for(self, count: int) -> list[str]:
        declared = self._declared_inputs[:count]
        # Many published nets list their weights first, and then the data can only be meant for the real inputs.
        if count == len(self._inputs) and set(declared) != set(self._inputs):
            return self._inputs
        if count == len(self._unshared_inputs) and not set(declared) <= set(self._inputs):
            return self._unshared_inputs
        if count > len(declared):
            raise RuntimeError(f"{count} inputs are given, but the net takes {self._inputs}")
        return declared
