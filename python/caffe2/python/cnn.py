"""`CNNModelHelper`, the predecessor of `brew`."""

import functools
from typing import Any

from caffe2.proto import caffe2_pb2
from caffe2.python import brew, workspace
from caffe2.python.model_helper import ModelHelper
from caffe2.python.modeling.initializers import Fill

_HELPERS = {
    "Accuracy": "accuracy",
    "AddWeightDecay": "add_weight_decay",
    "AveragePool": "average_pool",
    "Concat": "concat",
    "Conv": "conv",
    "ConvNd": "conv_nd",
    "ConvTranspose": "conv_transpose",
    "DepthConcat": "depth_concat",
    "Dropout": "dropout",
    "FC": "fc",
    "GroupConv": "group_conv",
    "GroupConv_Deprecated": "group_conv_deprecated",
    "ImageInput": "image_input",
    "InstanceNorm": "instance_norm",
    "Iter": "iter",
    "LRN": "lrn",
    "MaxPool": "max_pool",
    "MaxPoolWithIndex": "max_pool_with_index",
    "PackedFC": "packed_fc",
    "PRelu": "prelu",
    "Relu": "relu",
    "Softmax": "softmax",
    "SpatialBN": "spatial_bn",
    "SpatialGN": "spatial_gn",
    "Sum": "sum",
    "Transpose": "transpose",
    "VideoInput": "video_input",
}


class CNNModelHelper(ModelHelper):
    """A model that has the helpers of `brew` as methods: `model.FC(...)` is `brew.fc(model, ...)`."""

    def __init__(
        self,
        order: str = "NCHW",
        name: str | None = None,
        use_cudnn: bool = True,
        cudnn_exhaustive_search: bool = False,
        ws_nbytes_limit: int | None = None,
        init_params: bool = True,
        skip_sparse_optim: bool = False,
        param_model: ModelHelper | None = None,
    ) -> None:
        if order not in ("NCHW", "NHWC"):
            raise ValueError(f'the order must be "NCHW" or "NHWC", not "{order}"')
        self.order, self.use_cudnn = order, use_cudnn
        self.cudnn_exhaustive_search, self.ws_nbytes_limit = cudnn_exhaustive_search, ws_nbytes_limit
        defaults = {key: value for key, value in vars(self).items() if value is not None}
        super().__init__(name or "CNN", init_params, True, skip_sparse_optim, param_model, defaults)

    def PadImage(self, blob_in: Any, blob_out: Any, **kwargs: Any) -> Any:
        return self.net.PadImage(blob_in, blob_out, **kwargs)

    def ConstantInit(self, value: float) -> Fill:
        return "ConstantFill", {"value": value}

    @property
    def XavierInit(self) -> Fill:
        return "XavierFill", {}

    @property
    def MSRAInit(self) -> Fill:
        return "MSRAFill", {}

    @property
    def ZeroInit(self) -> Fill:
        return "ConstantFill", {}

    @property
    def CPU(self) -> caffe2_pb2.DeviceOption:
        return caffe2_pb2.DeviceOption(device_type=caffe2_pb2.CPU)

    @property
    def GPU(self) -> caffe2_pb2.DeviceOption:
        return caffe2_pb2.DeviceOption(device_type=workspace.GpuDeviceType, device_id=0)


# They are real methods, so that subclasses can override them and call `super()`.
for _method, _helper in _HELPERS.items():
    setattr(CNNModelHelper, _method, functools.partialmethod(getattr(brew, _helper)))
