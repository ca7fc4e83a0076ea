"""For each type of node, the PyTorch expression that computes it."""

from typing import Any

import numpy as np

from .call import Call, Rule, invoke, literal

# By ONNX's numbers.
_DTYPES = {1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool"}
_DTYPES |= {10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 16: "bfloat16"}

_METHODS = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor IsNaN Log Reciprocal Round Sigmoid Sign"
_METHODS += " Sin Sinh Sqrt Tan Tanh"
_SIGNS = {"Add": "+", "Sub": "-", "Mul": "*", "Pow": "**", "MatMul": "@", "And": "&", "Or": "|", "Xor": "^"}
_SIGNS |= {"Equal": "==", "Less": "<", "LessOrEqual": "<=", "Greater": ">", "GreaterOrEqual": ">="}
_REDUCERS = {"ReduceSum": "sum", "ReduceMean": "mean", "ReduceMax": "amax", "ReduceMin": "amin"}


def _dtype(code: int) -> str:
    if code not in _DTYPES:
        raise NotImplementedError("PyTorch has no strings")
    return f"torch.{_DTYPES[code]}"


def _unusual(values: Any, usual: int) -> Any:
    """A list for an option: `None` if it holds only the default, and one number if all are the same."""
    distinct = set(values or [usual])
    return values if len(distinct) > 1 else None if usual in distinct else distinct.pop()


def _pads(c: Call) -> tuple[list[int], list[int]]:
    rank = len(c.get("kernel_shape"))
    pads = c.get("pads", [0] * 2 * rank)
    return pads[:rank], pads[rank:]


def _last_axis_first(before: list[int], after: list[int]) -> list[int]:
    return [pad for pair in reversed(list(zip(before, after, strict=True))) for pad in pair]


def _own_padding(c: Call, is_pooling: bool) -> tuple[str | None, Any]:
    """An expression for the pads that must be added first, or else the `padding` that PyTorch takes."""
    (before, after), kernel = _pads(c), c.get("kernel_shape")
    if c.get("auto_pad", "NOTSET").startswith("SAME"):
        lists = (literal(c.get(name, [1] * len(kernel))) for name in ("kernel_shape", "strides", "dilations"))
        return invoke("same_pads", c[0], *lists, literal(c.get("auto_pad") == "SAME_UPPER")), None
    if before == after and not (is_pooling and any(2 * pad > size for pad, size in zip(before, kernel, strict=True))):
        return None, _unusual(before, 0)
    if c.get("ceil_mode"):
        raise NotImplementedError("it rounds up, and has uneven pads")
    return literal(_last_axis_first(before, after)), None


def conv_options(c: Call) -> dict[str, Any]:
    stride, dilation = (_unusual(c.get(name), 1) for name in ("strides", "dilations"))
    return {"stride": stride, "dilation": dilation, "groups": _unusual([c.get("group", 1)], 1)}


def _conv(c: Call) -> str:
    pads, padding = _own_padding(c, is_pooling=False)
    x = f"F.pad({c[0]}, {pads})" if pads else c[0]
    return invoke(f"F.conv{len(c.get('kernel_shape'))}d", x, *c.all()[1:], padding=padding, **conv_options(c))


def _conv_integer(c: Call) -> str:
    pads, padding = _own_padding(c, is_pooling=False)
    rank = len(c.get("kernel_shape"))
    x, weights = (f"centered({c[position]}, {c[position + 2]}, {rank + 1})" for position in (0, 1))
    sums = invoke(f"F.conv{rank}d", f"F.pad({x}, {pads})" if pads else x, weights, padding=padding, **conv_options(c))
    return f"{sums}.round().long().int()"


def _dequantize(c: Call) -> str:
    if c.get("axis") is not None:
        return invoke("dequantize", c[0], c[1], c[2], axis=c.get("axis"))
    return f"({c[0]}.float() - {c.operand(2) if c.has(2) else 0}) * {c.operand(1)}"


def _conv_transpose(c: Call) -> str:
    (before, after), extra = _pads(c), _unusual(c.get("output_padding"), 0)
    padding = _unusual(before, 0) if before == after else None
    result = invoke(
        f"F.conv_transpose{len(before)}d", *c.all(), padding=padding, output_padding=extra, **conv_options(c)
    )
    crop = [-pad for pad in _last_axis_first(before, after)]
    return result if before == after else f"F.pad({result}, {crop})"


def _pool(c: Call) -> str:
    (pads, padding), kernel = _own_padding(c, is_pooling=True), c.get("kernel_shape")
    sizes = literal(kernel), literal(c.get("strides", [1] * len(kernel)))
    options = {"padding": padding, "ceil_mode": bool(c.get("ceil_mode")) or None}
    if c.kind == "MaxPool":
        x = f"F.pad({c[0]}, {pads}, value=-torch.inf)" if pads else c[0]
        return invoke(f"F.max_pool{len(kernel)}d", x, *sizes, dilation=_unusual(c.get("dilations"), 1), **options)
    counts = bool(c.get("count_include_pad"))
    if pads:
        return invoke("average_pool", c[0], *sizes, pads, count_include_pad=counts)
    return invoke(f"F.avg_pool{len(kernel)}d", c[0], *sizes, **options, count_include_pad=counts if padding else None)


def _gemm(c: Call) -> str:
    alpha, beta = c.get("alpha", 1.0), c.get("beta", 1.0)
    a = c[0] + (".T" if c.get("transA") else "")
    if alpha == 1 and not c.has(2) and not c.get("transB"):
        return f"{a} @ {c[1]}"
    if alpha == beta == 1:
        return invoke("F.linear", a, c[1] + ("" if c.get("transB") else ".T"), *c.all()[2:])
    product = f"{literal(alpha)} * ({a} @ {c[1]}{'.T' if c.get('transB') else ''})"
    return f"{product} + {literal(beta)} * {c[2]}" if c.has(2) else product


def _reduce(c: Call) -> str:
    axes, keeps = c.value(1) if c.has(1) else c.get("axes", []), bool(c.get("keepdims", 1))
    if axes == [] and c.get("noop_with_empty_axes"):
        return c[0]
    listed = c.plain(1) if axes is None else literal(axes) if axes else f"list(range({c[0]}.dim()))"
    if c.kind in ("ReduceL1", "ReduceL2"):
        return invoke("torch.linalg.vector_norm", c[0], c.kind[-1], listed, keepdim=keeps)
    if c.kind == "ReduceProd":
        return invoke("product", c[0], listed, keepdim=keeps)
    x = f"{c[0]}.square()" if c.kind == "ReduceSumSquare" else c[0]
    reducer = "logsumexp" if c.kind == "ReduceLogSumExp" else _REDUCERS.get(c.kind, "sum")
    result = invoke(f"{x}.{reducer}", listed, keepdim=keeps)
    return f"{result}.type_as({c[0]})" if reducer == "sum" else result


def _extreme(c: Call) -> str:
    result, function = c[0], f"torch.{c.kind.lower()}imum"
    for other in c.all()[1:]:
        result = invoke(function, result, other)
    return result


def _argument_of_extreme(c: Call) -> str:
    if c.get("select_last_index"):
        raise NotImplementedError("it selects the last index")
    return invoke(f"{c[0]}.{c.kind.lower()}", str(c.get("axis", 0)), keepdim=bool(c.get("keepdims", 1)))


def _subscript(axis: int, index: str) -> str:
    return "[" + ", ".join([":"] * axis + [index] if axis >= 0 else ["...", index] + [":"] * (-1 - axis)) + "]"


def _slice(c: Call) -> str:
    starts, ends, axes, steps = (c.value(position) for position in range(1, 5))
    if starts and ends and axes and (not c.has(4) or steps == [1] * len(axes)):
        bounds = (f"{start or ''}:{'' if end >= 2**31 - 1 else end}" for start, end in zip(starts, ends, strict=True))
        return c[0] + "".join(map(_subscript, axes, bounds))
    return invoke("sliced", c[0], *(c.plain(position) for position in range(1, 5)))


def _compress(c: Call) -> str:
    x = c[0] + (".flatten()" if c.get("axis") is None else "")
    return x + _subscript(c.get("axis", 0), f"{c[1]}.nonzero()[:, 0]")


def _filled(c: Call) -> str:
    value = np.asarray(c.get("value", np.float32(0)))
    return f"torch.full({c.plain(0)}, {literal(value.item())}, dtype=torch.{value.dtype}, device=device)"


def _shape(c: Call) -> str:
    axes = f"[{c.get('start') or ''}:{c.get('end', '')}]".replace("[:]", "")
    return f"torch.tensor({c[0]}.shape{axes}, dtype=torch.int64)"


def _reshape(c: Call) -> str:
    keeps_sizes = not c.get("allowzero") and 0 in (c.value(1) if c.value(1) is not None else [0])
    return f"reshaped({c[0]}, {c.plain(1)})" if keeps_sizes else f"{c[0]}.reshape({c.plain(1)})"


def _split(c: Call) -> str:
    axis = c.get("axis", 0)
    parts = f"{c[0]}.split({c.plain(1)}, {axis})" if c.has(1) else f"{c[0]}.chunk({c.output_count}, {axis})"
    return parts if c.output_count > 1 else f"{parts}[0]"


def _unsqueeze(c: Call) -> str:
    axes = c.value(1)
    if axes is not None and (len(axes) == 1 or all(axis >= 0 for axis in axes)):
        return c[0] + "".join(f".unsqueeze({axis})" for axis in sorted(axes))
    return f"unsqueezed({c[0]}, {c.plain(1)})"


def _resize(c: Call) -> str:
    coordinates = c.get("coordinate_transformation_mode", "half_pixel")
    if c.get("exclude_outside") or coordinates == "tf_crop_and_resize":
        raise NotImplementedError("it crops, or excludes what is outside")
    mode = c.get("mode", "nearest")
    mode = c.get("nearest_mode", "round_prefer_floor") if mode == "nearest" else mode
    cubic = c.get("cubic_coeff_a") if mode == "cubic" else None
    return invoke("resize", c[0], c.plain(2), c.plain(3), mode=mode, coordinates=coordinates, cubic=cubic)


def _roi_align(c: Call) -> str:
    if c.get("mode", "avg") != "avg":
        raise NotImplementedError("it takes maxima")
    size, aligned = [c.get("output_height", 1), c.get("output_width", 1)], c.get("coordinate_transformation_mode")
    options = {"scale": c.get("spatial_scale", 1.0), "samples": c.get("sampling_ratio", 0)}
    return invoke("roi_align", *c.all(), size=size, **options, aligned=aligned != "output_half_pixel")


def _scatter(c: Call) -> str:
    options = {"reduction": c.get("reduction", "none")}
    if c.kind == "ScatterND":
        return invoke("scatter_rows", *c.all(), **options)
    return invoke("scatter_elements", *c.all(), axis=c.get("axis", 0), **options)


def _layer_norm(c: Call) -> str:
    options = {"axis": c.get("axis", -1), "eps": c.get("epsilon", 1e-5)}
    if c.output_count == 1:
        return invoke("F.layer_norm", c[0], f"{c[0]}.shape[{options['axis']}:]", c[1], c[2], eps=options["eps"])
    return c.first(invoke("layer_norm", c[0], c[1], c[2], **options))


def _recurrent(c: Call) -> str:
    if c.get("activations") or c.get("clip") is not None or c.get("input_forget") or c.has(7):
        raise NotImplementedError("only a layer with the usual gates can be")
    extra = {"linear_before_reset": bool(c.get("linear_before_reset"))} if c.kind == "GRU" else {}
    if (direction := c.get("direction", "forward")) != "forward":
        reversals = [True] if direction == "reverse" else [False, True]
        layer = f"lambda *inputs: {invoke(c.kind.lower(), '*inputs', **extra)}"
        return c.first(invoke("in_directions", layer, literal(reversals), *c.all()))
    return c.first(invoke(c.kind.lower(), *c.all(), **extra))


def _suppression(c: Call) -> str:
    if c.get("center_point_box"):
        raise NotImplementedError("its boxes are given by their centres")
    return invoke("suppress", c[0], c[1], *(c.number(position) for position in (2, 3, 4)))


def _unique(c: Call) -> str:
    if c.get("axis") is not None:
        raise NotImplementedError("it compares slices")
    return c.first(invoke("unique", c[0], in_order=bool(c.get("sorted", 1))))


def _random(c: Call) -> str:
    if c.get("seed") is not None:
        raise NotImplementedError("it has a seed of its own")
    if c.get("dtype") is None:
        return f"torch.rand_like({c[0]})"
    empty = f"torch.empty_like({c[0]}, dtype={_dtype(c.get('dtype'))})"
    if c.kind == "RandomNormalLike":
        return invoke(f"{empty}.normal_", literal(c.get("mean")), literal(c.get("scale")))
    return invoke(f"{empty}.uniform_", literal(c.get("low")), literal(c.get("high")))


RULES: dict[str, Rule] = {
    **{kind: lambda c: f"{c[0]}.{c.kind.lower()}()" for kind in _METHODS.split()},
    **{kind: lambda c: f"{c[0]} {_SIGNS[c.kind]} {c.operand(1)}" for kind in _SIGNS},
    **dict.fromkeys([*_REDUCERS, "ReduceL1", "ReduceL2", "ReduceProd", "ReduceSumSquare", "ReduceLogSumExp"], _reduce),
    **dict.fromkeys(["ArgMax", "ArgMin"], _argument_of_extreme),
    **dict.fromkeys(["AveragePool", "MaxPool"], _pool),
    **dict.fromkeys(["GRU", "LSTM", "RNN"], _recurrent),
    **dict.fromkeys(["Max", "Min"], _extreme),
    **dict.fromkeys(["ScatterElements", "ScatterND"], _scatter),
    "BatchNormalization": lambda c: invoke(
        "F.batch_norm", c[0], c.statistic(3), c.statistic(4), c[1], c[2], c.training, eps=c.get("epsilon", 1e-5)
    ),
    "BitShift": lambda c: (
        f"({c[0]}.long() {'<<' if c.get('direction') == 'LEFT' else '>>'} {c[1]}.long()).type_as({c[0]})"
    ),
    "Cast": lambda c: f"{c[0]}.to({_dtype(c.get('to'))})",
    "Clip": lambda c: invoke(f"{c[0]}.clamp", c.number(1), c.number(2)) if c.has(1) or c.has(2) else c[0],
    "Compress": _compress,
    "Concat": lambda c: f"torch.cat([{', '.join(c.all())}], {c.get('axis')})",
    "ConstantOfShape": _filled,
    "Conv": _conv,
    "ConvInteger": _conv_integer,
    "GridSample": lambda c: invoke(
        "F.grid_sample",
        *c.all(),
        mode=c.get("mode"),
        padding_mode=c.get("padding_mode"),
        align_corners=bool(c.get("align_corners")),
    ),
    "ConvTranspose": _conv_transpose,
    "CumSum": lambda c: invoke(
        "running_sum", c[0], c.number(1), exclusive=bool(c.get("exclusive")), reverse=bool(c.get("reverse"))
    ),
    "DepthToSpace": lambda c: invoke(
        "F.pixel_shuffle" if c.get("mode") == "CRD" else "depth_to_space", c[0], str(c.get("blocksize"))
    ),
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": lambda c: c.first(invoke("quantize_dynamically", c[0])),
    "Det": lambda c: f"torch.linalg.det({c[0]})",
    "Div": lambda c: f"{c[0]} / {c.operand(1)}" if isinstance(c.value(1), float) else f"divide({c[0]}, {c.operand(1)})",
    "Elu": lambda c: invoke("F.elu", c[0], literal(c.get("alpha", 1.0))),
    "Expand": lambda c: f"{c[0]}.expand(torch.broadcast_shapes({c[0]}.shape, {c.plain(1)}))",
    "Flatten": lambda c: (
        f"{c[0]}.reshape({c[0]}.shape[:{c.get('axis', 1)}].numel(), {c[0]}.shape[{c.get('axis', 1)}:].numel())"
    ),
    "Gather": lambda c: c[0] + _subscript(c.get("axis", 0), c.operand(1)),
    "GatherElements": lambda c: invoke("gather_elements", *c.all(), axis=c.get("axis", 0)),
    "GatherND": lambda c: invoke("gather_rows", *c.all(), batch_dims=c.get("batch_dims", 0)),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda c: f"{c[0]}.mean(list(range(2, {c[0]}.dim())), keepdim=True)",
    "GlobalMaxPool": lambda c: f"{c[0]}.amax(list(range(2, {c[0]}.dim())), keepdim=True)",
    "HardSigmoid": lambda c: f"({c[0]} * {literal(c.get('alpha', 0.2))} + {literal(c.get('beta', 0.5))}).clamp(0, 1)",
    "Identity": lambda c: c[0] if c.value(0) is None else f"{c[0]}.clone()",
    "InstanceNormalization": lambda c: invoke(
        "F.group_norm", c[0], f"{c[0]}.shape[1]", c[1], c[2], eps=c.get("epsilon", 1e-5)
    ),
    "IsInf": lambda c: f"{c[0]}.isinf()",
    "LRN": lambda c: invoke(
        "F.local_response_norm", c[0], str(c.get("size")), alpha=c.get("alpha"), beta=c.get("beta"), k=c.get("bias")
    ),
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda c: invoke("F.leaky_relu", c[0], literal(c.get("alpha", 0.01))),
    "LogSoftmax": lambda c: f"{c[0]}.log_softmax({c.get('axis', -1)})",
    "LpNormalization": lambda c: invoke("F.normalize", c[0], p=c.get("p", 2), dim=c.get("axis", -1), eps=1e-38),
    "LpPool": lambda c: invoke(
        "power_pool",
        c[0],
        literal(c.get("kernel_shape")),
        literal(c.get("strides")),
        _own_padding(c, is_pooling=True)[0] or literal(_last_axis_first(*_pads(c))),
        p=c.get("p", 2),
    ),
    "MaxRoiPool": lambda c: invoke("roi_pool", *c.all(), size=c.get("pooled_shape"), scale=c.get("spatial_scale", 1.0)),
    "Mean": lambda c: f"({' + '.join(c.all())}) / {len(c.all())}",
    "Mod": lambda c: f"{c[0]}.{'fmod' if c.get('fmod') else 'remainder'}({c.operand(1)})",
    "Neg": lambda c: f"-{c[0]}",
    "NonMaxSuppression": _suppression,
    "NonZero": lambda c: f"{c[0]}.nonzero().T",
    "Not": lambda c: f"~{c[0]}",
    "PRelu": lambda c: f"torch.where({c[0]} > 0, {c[0]}, {c[0]} * {c[1]})",
    "Pad": lambda c: invoke("padded", c[0], c.plain(1), c.number(2) if c.has(2) else "0", mode=c.get("mode")),
    "MatMulInteger": lambda c: f"(centered({c[0]}, {c[2]}, 1) @ centered({c[1]}, {c[3]}, 0)).long().int()",
    "QuantizeLinear": lambda c: invoke("quantize", c[0], c.operand(1), c[2]),
    "RandomNormalLike": _random,
    "RandomUniformLike": _random,
    "Range": lambda c: f"count_up({c.number(0)}, {c.number(1)}, {c.number(2)}, device).type_as({c[2]})",
    "Relu": lambda c: f"F.relu({c[0]})",
    "Reshape": _reshape,
    "Resize": _resize,
    "ReverseSequence": lambda c: invoke("reversed_steps", *c.all()),
    "RoiAlign": _roi_align,
    "Selu": lambda c: f"{literal(c.get('gamma', 1.050701))} * F.elu({c[0]}, {literal(c.get('alpha', 1.6732632))})",
    "Shape": _shape,
    "Size": lambda c: f"torch.tensor({c[0]}.numel())",
    "Slice": _slice,
    "Softmax": lambda c: f"{c[0]}.softmax({c.get('axis', -1)})",
    "Softplus": lambda c: f"F.softplus({c[0]})",
    "Softsign": lambda c: f"F.softsign({c[0]})",
    "SpaceToDepth": lambda c: f"space_to_depth({c[0]}, {c.get('blocksize')})",
    "Split": _split,
    "Squeeze": lambda c: f"{c[0]}.squeeze({c.plain(1) if c.has(1) else ''})",
    "Sum": lambda c: " + ".join(c.all()),
    "ThresholdedRelu": lambda c: f"F.threshold({c[0]}, {literal(c.get('alpha', 1.0))}, 0)",
    "Tile": lambda c: f"{c[0]}.repeat({c.plain(1)})",
    "TopK": lambda c: c.first(
        invoke("top", c[0], c.number(1), axis=c.get("axis", -1), largest=bool(c.get("largest", 1)))
    ),
    "Transpose": lambda c: f"{c[0]}.permute({c.get('perm') or f'list(range({c[0]}.dim()))[::-1]'})",
    "Unique": _unique,
    "Unsqueeze": _unsqueeze,
    "Where": lambda c: invoke("torch.where", c[0], c[1], c.operand(2)),
}
