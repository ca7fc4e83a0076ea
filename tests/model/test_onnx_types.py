"""ONNX's own node cases again: in each element type that an operator's schema allows, and exported."""

import copy

import numpy as np
import onnx
import pytest
from graphs import assert_same, load, one_node, parse, run, run_in_onnx_runtime
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from test_onnx_nodes import CASES, PREVIEWS, SMALL_INTEGERS, TYPES, as_array, as_tensor

import demitasse

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# The reference computes the statistics of float64 in float32, and the error function too.
TOLERANCES = {TensorProto.DOUBLE: 2e-5, TensorProto.FLOAT16: 1e-2, TensorProto.BFLOAT16: 6e-2}

# The previews have no schema here. The other cases hold values that other types cannot:
# huge products, negative numbers to cast, or the bits of one type.
NOT_RETYPED = {*PREVIEWS, "compositions", "BitCast", "Cast", "CastLike", "ReduceProd"}


def tensor_cases(operator):
    """The first case for each combination of inputs, outputs and attributes, up to three."""
    found = {}
    for case in CASES[operator]:
        graph = case.model.graph
        node = graph.node[0]
        has_graphs = any(attribute.HasField("g") for attribute in node.attribute)
        if not has_graphs and all(port.type.HasField("tensor_type") for port in [*graph.input, *graph.output]):
            found.setdefault((len(node.input), len(node.output), *(each.name for each in node.attribute)), case)
    return list(found.values())[:3]


def retyped(case):
    """The model and its feeds, for each type that each of its type parameters can have."""
    node = case.model.graph.node[0]
    schema = onnx.defs.get_schema(node.op_type, case.model.opset_import[0].version)
    arrays = {port.name: as_array(x) for port, x in zip(case.model.graph.input, case.data_sets[0][0], strict=True)}
    parameters = [schema.inputs[min(position, len(schema.inputs) - 1)].type_str for position in range(len(node.input))]
    for constraint in schema.type_constraints:
        names = {name for name, bound in zip(node.input, parameters, strict=True) if bound == constraint.type_param_str}
        for code in sorted(TYPES) if names - {""} else ():
            if f"tensor({TensorProto.DataType.Name(code).lower()})" not in constraint.allowed_type_strs:
                continue
            dtype, model, feeds = helper.tensor_dtype_to_np_dtype(code), copy.deepcopy(case.model), dict(arrays)
            for port in (port for port in model.graph.input if port.name in names):
                values = arrays[port.name]
                is_truncated = values.dtype.kind == "f" and dtype.kind in "iu"
                feeds[port.name] = np.asarray(np.abs(3 * values) if is_truncated else values).astype(dtype)
                port.type.tensor_type.elem_type = code
            for port in model.graph.output:
                port.ClearField("type")
            # ONNX has no mean of bools for a scatter, and these cases' negative terms overflow a sum of uint64.
            has_no_mean = dtype.kind == "b" or code == TensorProto.UINT64
            if not (has_no_mean and "mean" in case.name):
                yield code, model, feeds


def reference(model, feeds):
    """The types of the outputs, and their values if ONNX's reference can compute them."""
    outputs = onnx.shape_inference.infer_shapes(model).graph.output
    types = [port.type.tensor_type.elem_type for port in outputs]
    wide = {name: x.astype(np.float32) if "float16" in x.dtype.name else x for name, x in feeds.items()}
    # The reference would truncate the weights of an interpolation too.
    if model.graph.node[0].op_type == "GridSample" and wide["X"].dtype.kind != "f":
        return types, None
    try:
        return types, ReferenceEvaluator(model).run(None, wide)
    except Exception:
        return types, None


def assert_close(found, wanted, tolerance, subject):
    for ours, theirs in zip(found, wanted, strict=True):
        theirs = theirs.double().numpy() if isinstance(theirs, demitasse.Tensor) else np.asarray(theirs, float)
        np.testing.assert_allclose(ours.double().numpy(), theirs, rtol=tolerance, atol=tolerance, err_msg=subject)


@pytest.mark.parametrize("operator", sorted(set(CASES) - NOT_RETYPED))
def test_each_type_that_the_schema_allows_runs_and_is_exported(operator, tmp_path):
    for case in tensor_cases(operator):
        # These are fed as bytes, and the reference would then saturate them as bytes.
        if any(port.type.tensor_type.elem_type in SMALL_INTEGERS for port in case.model.graph.output):
            continue
        for code, proto, arrays in retyped(case):
            subject, tolerance = f"{case.name} in {TensorProto.DataType.Name(code)}", TOLERANCES.get(code, 2e-3)
            types, wanted = reference(proto, arrays)
            model, feeds = load(proto, tmp_path), {name: as_tensor(array) for name, array in arrays.items()}
            found = list(model.run(feeds).values())
            for result, dtype in zip(found, types, strict=True):
                assert not dtype or str(result.dtype).endswith(f".{helper.tensor_dtype_to_np_dtype(dtype)}"), subject
            assert_close(found, found if wanted is None else wanted, tolerance, subject)

            for opset in (14, 29):
                try:
                    model.to_onnx(tmp_path / "again.onnx", feeds, opset=opset)
                except RuntimeError:
                    continue
                onnx.checker.check_model(tmp_path / "again.onnx", full_check=True)
                assert_close(demitasse.load(tmp_path / "again.onnx").run(feeds).values(), found, tolerance, subject)


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(
    "attributes",
    [
        {"group": 2, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 2, 1]},
        {"group": 2, "auto_pad": "SAME_LOWER"},
    ],
)
def test_convolution_keeps_the_digits_of_float64(kind, attributes, tmp_path):
    generator = np.random.default_rng(0)
    x, bias = generator.integers(-9, 9, (2, 4, 6, 5)), generator.integers(-9, 9, 6)
    weights = generator.integers(-9, 9, (6, 2, 3, 2) if kind == "Conv" else (4, 3, 3, 2))
    narrow = [array.astype(np.float32) for array in (x, weights, bias)]
    (whole,) = run_in_onnx_runtime(*one_node(kind, narrow, domain="", **attributes))
    factor = 1 + 2.0**-40
    proto, feeds = one_node(kind, [x * factor, weights * 1.0, bias * factor], domain="", **attributes)
    np.testing.assert_allclose(
        run(load(proto, tmp_path), feeds)[0], whole.astype(float) * factor, rtol=1e-14, atol=1e-13
    )


def test_float16_is_rounded_only_where_the_file_casts_or_ends(tmp_path):
    body = "s = Add(x, one) y = Sub(s, one)"
    model = load(parse(f"g (float16[1] x, float16[1] one) => (float16[1] y, float16[1] s) {{ {body} }}"), tmp_path)
    small = np.float16([2.0**-13])
    assert_same(run(model, {"x": small, "one": np.float16([1])}), [small, np.float16([1])], 0)
    body = "h = Cast<to=10>(x) y = Neg(h)"
    model = load(parse(f"g (float[1] x) => (float16[1] y) {{ {body} }}"), tmp_path)
    assert_same(run(model, {"x": np.float32([1e6])}), [np.float16([-np.inf])], 0)


@pytest.mark.parametrize(
    ("inputs", "node", "message"),
    [
        ("int32[2] x", "Sigmoid(x)", "input 0 is int32, but a float"),
        ("float[2] x, int64[2] z", "Add(x, z)", "float32 and int64, but one type"),
        ("float[2] x, float[2] z", "Gather(x, z)", "input 1 is float32, but int32 or int64"),
        ("string[2] x", "Equal(x, x)", "strings"),
        ("float8e4m3fn[2] x", "Identity(x)", "float8e4m3fn"),
        ("complex64[2] x", "Identity(x)", "complex64"),
        ("float[2] x", "Cast<to=22>(x)", "int4"),
        ("float[2] x", "ai.onnx.ml.Binarizer(x)", "ai.onnx.ml.Binarizer"),
    ],
)
def test_what_is_not_supported_is_refused_by_name_when_loading(inputs, node, message, tmp_path):
    with pytest.raises(RuntimeError, match=message):
        load(parse(f"g ({inputs}) => (float[2] y) {{ y = {node} }}"), tmp_path)


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (7, 'Upsample<scales=[1.0,1.0,2.0,1.5], mode="linear">(x)'),
        (7, "BatchNormalization<spatial=0>(x, w, w, w, w)"),
        (7, "ImageScaler<scale=0.5, bias=[1.0,2.0]>(x)"),
        (7, "Affine<alpha=0.5, beta=2.0>(x)"),
        (7, "Slice<starts=[1], ends=[-1], axes=[3]>(x)"),
        (8, 'Pad<pads=[0,0,1,0,0,0,0,2], mode="edge">(x)'),
        (9, "LogSoftmax<axis=2>(x)"),
        (9, "Clip<min=0.2>(x)"),
        (10, "Resize(x, scales)"),
    ],
)
def test_the_nodes_of_early_operator_sets(opset, node, tmp_path):
    weights = "<float[4] scales = {1, 1, 1.5, 0.6}>"
    proto = parse(f"g (float[1,2,3,7] x, float[2,3,7] w) => (float[?,?,?,?] y) {weights} {{ y = {node} }}", opset)
    generator = np.random.default_rng(0)
    feeds = {"x": generator.random((1, 2, 3, 7), np.float32), "w": generator.random((2, 3, 7), np.float32)}
    assert_same(run(load(proto, tmp_path), feeds), run_in_onnx_runtime(proto, feeds))
