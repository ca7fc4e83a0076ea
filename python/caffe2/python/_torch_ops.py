"""`torch.ops._caffe2`: the operators that Detectron2 calls on PyTorch's tensors while it traces a model.

PyTorch's tracing exporter still knows this namespace. It writes each call as a node of the ONNX domain
`org.pytorch._caffe2`, with the arguments that are no tensors as attributes, under the names in these schemas.
"""

from collections.abc import Callable
from typing import Any

import torch

from caffe2.proto import caffe2_pb2
from caffe2.python._workspace_object import Workspace
from caffe2.python.utils import MakeArgument
from demitasse import asarray

_ROI_ALIGN = (
    "Tensor features, Tensor rois, str order, float spatial_scale, int pooled_h, int pooled_w, int sampling_ratio, "
    "bool aligned"
)
_ANGLES = "bool angle_bound_on, int angle_bound_lo, int angle_bound_hi, float clip_angle_thresh"

# The parameters of each operator, and its number of outputs.
_SIGNATURES = {
    "AliasWithName": ("Tensor input, str name, bool is_backward=False", 1),
    "BatchPermutation": ("Tensor X, Tensor indices", 1),
    # The exporter fails on a list of floats that has been folded into a constant. Marking it as written prevents that.
    "BBoxTransform": (
        "Tensor rois, Tensor deltas, Tensor im_info, float[](a!) weights, bool apply_scale, bool rotated, "
        f"{_ANGLES}, bool legacy_plus_one",
        2,
    ),
    "BoxWithNMSLimit": (
        "Tensor scores, Tensor boxes, Tensor batch_splits, float score_thresh, float nms, int detections_per_im, "
        "bool soft_nms_enabled, str soft_nms_method, float soft_nms_sigma, float soft_nms_min_score_thres, "
        "bool rotated, bool cls_agnostic_bbox_reg, bool input_boxes_include_bg_cls, "
        "bool output_classes_include_bg_cls, bool legacy_plus_one",
        6,
    ),
    "CollectRpnProposals": ("Tensor[] input_list, int rpn_max_level, int rpn_min_level, int rpn_post_nms_topN", 1),
    "CopyCPUToGPU": ("Tensor input", 1),
    "CopyGPUToCPU": ("Tensor input", 1),
    "DistributeFpnProposals": (
        "Tensor rois, int roi_canonical_scale, int roi_canonical_level, int roi_max_level, int roi_min_level, "
        "bool legacy_plus_one",
        5,
    ),
    "GenerateProposals": (
        "Tensor scores, Tensor bbox_deltas, Tensor im_info, Tensor anchors, float spatial_scale, int pre_nms_topN, "
        f"int post_nms_topN, float nms_thresh, float min_size, {_ANGLES}, bool legacy_plus_one",
        2,
    ),
    "HeatmapMaxKeypoint": ("Tensor heatmaps, Tensor bboxes_in, bool should_output_softmax=True", 1),
    "ResizeNearest": ("Tensor X, str order, float width_scale, float height_scale", 1),
    "RoIAlign": (_ROI_ALIGN, 1),
    "RoIAlignRotated": (_ROI_ALIGN, 1),
}

# The operators that only copy, which PyTorch does itself for every element type.
_COPIES: dict[str, Callable[..., torch.Tensor]] = {
    "AliasWithName": lambda tensor, *_: tensor.clone(),
    "CopyCPUToGPU": lambda tensor: tensor.to("cuda", copy=True),
    "CopyGPUToCPU": lambda tensor: tensor.to("cpu", copy=True),
}


def _run(kind: str, inputs: list[torch.Tensor], arguments: dict[str, Any], output_count: int) -> list[torch.Tensor]:
    """Runs an operator on the CPU, and returns its outputs on the device of its first input."""
    scratch = Workspace()
    names = [f"input_{position}" for position in range(len(inputs))]
    outputs = [f"output_{position}" for position in range(output_count)]
    for name, tensor in zip(names, inputs, strict=True):
        scratch.feed_blob(name, asarray(tensor.detach().cpu()))
    operator = caffe2_pb2.OperatorDef(type=kind, input=names, output=outputs)
    operator.arg.extend(MakeArgument(name, value) for name, value in arguments.items())
    scratch.run(operator)
    return [torch.from_numpy(scratch.fetch_blob(name)).to(inputs[0].device) for name in outputs]


def _kernel(kind: str, output_count: int) -> Callable[..., Any]:
    parameters = getattr(torch.ops._caffe2, kind).default._schema.arguments[:-1]

    def kernel(*values: Any) -> Any:
        if len(values) > len(parameters):
            raise RuntimeError(f"{kind} cannot write to preallocated outputs; use the tensors that it returns")
        if kind in _COPIES:
            return _COPIES[kind](*values)
        # PyTorch leaves out the last arguments where they have their default values.
        defaults = [parameter.default_value for parameter in parameters[len(values) :]]
        inputs, arguments = [], {}
        for parameter, value in zip(parameters, [*values, *defaults], strict=True):
            if isinstance(parameter.type, torch.TensorType):
                inputs.append(value)
            elif parameter.type == torch.ListType.ofTensors():
                inputs.extend(value)
            else:
                arguments[parameter.name] = value
        outputs = _run(kind, inputs, arguments, output_count)
        return outputs[0] if output_count == 1 else tuple(outputs)

    return kernel


def _define() -> Any:
    library = torch.library.Library("_caffe2", "FRAGMENT")
    for kind, (parameters, output_count) in _SIGNATURES.items():
        # A PyTorch that was built with Caffe2 has its own.
        if hasattr(torch.ops._caffe2, kind):
            continue
        outputs = ", ".join(["Tensor"] * output_count)
        library.define(f"{kind}({parameters}, Tensor[]? _caffe2_preallocated_outputs=None) -> ({outputs})")
        library.impl(kind, _kernel(kind, output_count), "CompositeExplicitAutograd")
    return library


# The operators exist for as long as their library does.
_LIBRARY = _define()
