"""The private nodes, for what ONNX has no word for. Only the CUDA device meets these. The writer knows `Rounds` too."""

from .batching import OWN_INPUTS
from .call import Call, Rule, invoke, literal


def _update(helper: str) -> Rule:
    """A step for as many parameters as `batch_updates` has joined."""

    def rule(c: Call) -> str:
        count, own, inputs = c.get("count"), OWN_INPUTS[c.kind], c.all()
        lists = (f"[{', '.join(inputs[role * count : (role + 1) * count])}]" for role in range(own))
        options = {name: value for name, value in c.attributes.items() if name != "count"}
        results = invoke(helper, *lists, *inputs[own * count :], **options)
        return f"{results}[0]" if c.output_count == 1 else results

    return rule


def _call(function: str) -> Rule:
    """A function that takes the inputs in order, and the attributes by name."""
    return lambda c: invoke(function, *c.all(), **c.attributes)


DEVICE_RULES: dict[str, Rule] = {
    "AdagradStep": _update("adagrad_steps"),
    "AdamStep": _update("adam_steps"),
    "AddRows": lambda c: f"{c[0]}.index_add_(0, {c[1]}, {c[2]})",
    "AveragePoolGradient": _call("average_pool_gradient"),
    "BatchNormGradient": lambda c: invoke(
        "batch_norm_gradients", *c.all(), training=bool(c.get("training")), eps=c.get("epsilon")
    ),
    "BatchNormTraining": lambda c: invoke(
        "batch_norm_training", *c.all(), momentum=c.get("momentum"), eps=c.get("epsilon")
    ),
    "BiasCorrection": _call("bias_correction"),
    "ConvGradient": _call("conv_gradients"),
    "CrossEntropy": _call("cross_entropy"),
    "CrossEntropyGradient": _call("cross_entropy_gradient"),
    "FusedAttention": _call("attention"),
    "FusedGelu": _call("F.gelu"),
    "FusedGroupNorm": _call("group_norm"),
    "FusedHardSwish": _call("F.hardswish"),
    "FusedLayerNorm": _call("layer_norm_with_statistics"),
    "FusedRmsNorm": lambda c: invoke("F.rms_norm", c[0], f"{c[1]}.shape", c[1], literal(c.get("eps"))),
    "FusedSwish": _call("F.silu"),
    "Gradient": lambda c: c.first(invoke("gradients", *c.all())),
    "GruUnit": _call("gru_unit"),
    "GroupNormGradient": _call("group_norm_gradients"),
    "LastOccurrences": _call("last_occurrences"),
    "LayerNormGradient": _call("layer_norm_gradients"),
    "Linear": _call("F.linear"),
    "LstmStack": _call("lstm_stack"),
    "LstmUnit": _call("lstm_unit"),
    "LstmUnitGradient": _call("lstm_unit_gradients"),
    "MaxPoolGradient": _call("max_pool_gradient"),
    "MomentumStep": _update("momentum_steps"),
    "MultiplyAdd": lambda c: f"torch.addcmul({c[2]}, {c[0]}, {c[1]})",
    "Occurrences": _call("occurrences"),
    "PutRows": lambda c: f"{c[0]}.index_copy_(0, {c[1]}, {c[2]})",
    "ReluGradient": lambda c: f"torch.ops.aten.threshold_backward.default({c[1]}, {c[0]}, 0)",
    "RepeatRows": lambda c: f"{c[0]}.repeat_interleave({c[1]}, 0, output_size={c.get('rows')})",
    "RmsPropStep": _update("rms_prop_steps"),
    "RunningRows": _call("running_rows"),
    "SelectSmoothL1Loss": _call("select_smooth_l1_loss"),
    "SigmoidCrossEntropyLoss": _call("sigmoid_cross_entropy_loss"),
    "SigmoidFocalLoss": _call("sigmoid_focal_loss"),
    "SigmoidGradient": lambda c: f"torch.ops.aten.sigmoid_backward.default({c[1]}, {c[0]})",
    "SmoothL1Loss": _call("smooth_l1_loss"),
    "SoftmaxFocalLoss": _call("softmax_focal_loss"),
    "SoftmaxGradient": lambda c: f"torch._softmax_backward_data({c[1]}, {c[0]}, {c.get('axis')}, {c[0]}.dtype)",
    "SumBags": lambda c: f"F.embedding_bag({c[1]}.long(), {c[0]}, {c[2]}.cumsum(0) - {c[2]}, mode='sum')",
    "TanhGradient": lambda c: f"torch.ops.aten.tanh_backward.default({c[1]}, {c[0]})",
    "Track": lambda c: f"{c[0]}.detach().requires_grad_()",
    "WeightedPair": _update("weighted_pairs"),
}
