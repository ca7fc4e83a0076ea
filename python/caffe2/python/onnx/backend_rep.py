"""A model that is ready to run, as `onnx.backend` wants it."""

from collections.abc import Mapping, Sequence
from typing import Any

from onnx.backend.base import BackendRep, namedtupledict

from caffe2.python._ignored import warn_ignored


class Caffe2Rep(BackendRep):
    """Runs a pair of nets in a workspace. `uninitialized` names the inputs."""

    def __init__(self, init_net: Any, predict_net: Any, workspace: Any, uninitialized: Sequence[str]) -> None:
        self.init_net = init_net
        self.predict_net = predict_net
        self.workspace = workspace
        self.uninitialized = list(uninitialized)
        self._has_run = False

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a dict, a list or one array. The outputs can be had by position and by name."""
        warn_ignored("Caffe2Rep.run", kwargs, "it takes only the inputs, and returns every output")
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(arrays) != len(self.uninitialized):
                raise RuntimeError(f"the model takes the inputs {self.uninitialized}, but {len(arrays)} were given")
            inputs = dict(zip(self.uninitialized, arrays, strict=True))
        names, values = self._outputs(inputs)
        return namedtupledict("Outputs", names)(*values)

    def _outputs(self, inputs: Mapping[str, Any]) -> tuple[list[str], list[Any]]:
        """The names and the values of the outputs."""
        if not self._has_run and self.init_net is not None:
            self.workspace.RunNetOnce(self.init_net)
        for name, value in inputs.items():
            self.workspace.FeedBlob(name, value, self.predict_net.device_option)
        if not self._has_run:
            self.workspace.CreateNet(self.predict_net, overwrite=True)
            self._has_run = True
        self.workspace.RunNet(self.predict_net.name)
        names = list(self.predict_net.external_output)
        return names, [self.workspace.FetchBlob(name) for name in names]
