"""The description of a model in TorchScript's archives from before PyTorch 1.3."""

from caffe2.proto._schema import define

_MESSAGES = {
    "RecordRef": {1: "optional string key"},
    "TensorDef": {
        1: "repeated int64 dims",
        2: "optional int64 offset",
        3: "repeated int64 strides",
        4: "optional bool requires_grad",
        5: "optional caffe2.TensorProto.DataType data_type",
        6: "optional torch.RecordRef data",
        7: "optional string device",
        8: "optional bool is_quantized",
        9: "optional double scale",
        10: "optional int64 zero_point",
    },
    "AttributeDef": {1: "required string type", 2: "required string name", 3: "required int64 id"},
    "ParameterDef": {1: "optional bool is_buffer", 2: "optional int64 tensor_id", 3: "optional string name"},
    "ModuleDef": {
        1: "repeated torch.ModuleDef submodules",
        2: "optional torch.RecordRef torchscript_arena",
        3: "repeated caffe2.NetDef caffe2_nets",
        4: "optional torch.RecordRef pickle_arena",
        5: "optional torch.RecordRef cpp_arena",
        6: "repeated torch.ParameterDef parameters",
        7: "optional string name",
        8: "optional bool optimize",
        9: "repeated torch.AttributeDef attributes",
        10: "optional int64 get_state_attribute_id",
        11: "optional torch.RecordRef torchscript_debug_arena",
    },
    "LibDef": {1: "optional torch.RecordRef torchscript_arena"},
    "ModelDef": {
        1: "optional int64 proto_version",
        2: "optional torch.ModuleDef main_module",
        3: "optional string producer_name",
        4: "optional string producer_version",
        5: "repeated torch.TensorDef tensors",
    },
}

define(globals(), "torch", _MESSAGES, {"ProtoVersion": {"PROTO_VERSION_NEWEST": 6}})
