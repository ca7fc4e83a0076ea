"""A `ModelHelper` that also keeps parameters which are saved but not trained."""

from collections.abc import Mapping
from typing import Any

from caffe2.python import core
from caffe2.python._parameters import in_scope
from caffe2.python.model_helper import ModelHelper
from caffe2.python.modeling.initializers import ExternalInitializer, Initializer


class Seq2SeqModelHelper(ModelHelper):
    def __init__(self, init_params: bool = True, **kwargs: Any) -> None:
        cudnn_keys = [key for key in ("use_cudnn", "cudnn_exhaustive_search", "ws_nbytes_limit") if key in kwargs]
        arg_scope = {"order": "NHWC"} | {key: kwargs.pop(key) for key in cudnn_keys}
        super().__init__(init_params=init_params, arg_scope=arg_scope, **kwargs)
        self.non_trainable_params: list[core.BlobReference] = []

    def AddParam(
        self,
        name: str,
        init: tuple[str, Mapping[str, Any]] | None = None,
        init_value: float | str | None = None,
        trainable: bool = True,
    ) -> core.BlobReference:
        """Adds a parameter. `init` is a fill operator and its arguments, and `init_value` is a single constant."""
        if init is None and init_value is not None:
            init = "ConstantFill", {"shape": [1], "value": init_value}
        elif init is None or init_value is not None:
            raise ValueError(f'the parameter "{name}" needs exactly one of init and init_value')
        fill, arguments = init[0], dict(init[1])
        shape = arguments.pop("shape", [])
        initializer = Initializer(fill, **arguments) if self.init_params else ExternalInitializer()
        if trainable:
            param: core.BlobReference = self.create_param(name, shape, initializer)
        else:
            param = initializer.create_param(core.ScopedBlobReference(name), self.param_init_net, shape).blob
            self.non_trainable_params.append(param)
        return param

    def GetNonTrainableParams(self, namescope: str | None = None) -> list[Any]:
        """The parameters added with `trainable=False` within a name scope, by default the current one."""
        return in_scope(self.non_trainable_params, namescope)

    def GetAllParams(self, namescope: str | None = None) -> list[Any]:
        return [*super().GetAllParams(namescope), *self.GetNonTrainableParams(namescope)]
