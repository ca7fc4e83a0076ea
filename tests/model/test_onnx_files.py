"""What an ONNX file can hold beside nodes: functions, sparse weights, and weights that a caller may replace."""

import numpy as np
import pytest
from graphs import assert_same, load, parse, run, run_in_onnx_runtime
from nets import random
from onnx import helper, numpy_helper


def function(text):
    return f'<domain: "my", opset_import: ["" : 17, "my" : 1]> {text} '


def test_functions_nest_and_take_attributes(tmp_path):
    proto = parse(
        """g (float[N,4] x, bool c) => (float[N,4] y, float[N,4] z) {
            t = my.Leak<slope=0.5>(x)
            u = my.Leak(t)
            y, z = my.Choose<slope=0.25>(u, c)
        }"""
        + function("Leak <slope: float = 0.1> (x) => (y) { t = LeakyRelu<alpha: float = @slope>(x) y = Add(t, x) }")
        + function("""Choose <slope> (a, c) => (b, t) {
            t = Neg(a)
            b = If(c) <
                then_branch = one () => (float[N,4] u) { u = my.Leak<slope: float = @slope>(t) },
                else_branch = other () => (float[N,4] u) { u = Abs(a) }
            >
        }""")
    )
    model = load(proto, tmp_path)
    for condition in (True, False):
        feeds = {"x": random(3, 4) - 0.5, "c": np.array(condition)}
        assert_same(run(model, feeds), run_in_onnx_runtime(proto, feeds))


def test_a_call_may_leave_out_inputs_and_outputs(tmp_path):
    proto = parse(
        "g (float[4] x, float high) => (float[4] y, float[4] z) { y = my.Limit(x, , high) t, z = my.Limit(x) }"
        + function("Limit (x, low, high) => (y, x) { y = Clip(x, low, high) }")
    )
    x = np.float32([-1, 0, 1, 2])
    assert_same(run(load(proto, tmp_path), {"x": x, "high": np.float32(0.5)}), [x.clip(max=0.5), x])


def test_overloads_are_told_apart(tmp_path):
    proto = parse(
        "g (float[4] x) => (float[4] y) { t = my.F(x) y = my.F(t) }"
        + function("F (x) => (y) { y = Neg(x) }")
        + function("F (x) => (y) { y = Exp(x) }")
    )
    proto.functions[1].overload = proto.graph.node[1].overload = "second"
    x = random(4)
    assert_same(run(load(proto, tmp_path), {"x": x}), [np.exp(-x)])


def test_functions_that_never_end_are_refused(tmp_path):
    main = "g (float[4] x) => (float[4] y) { y = my.F0(x) }"
    with pytest.raises(RuntimeError, match='"F0" calls itself'):
        load(parse(main + function("F0 (x) => (y) { y = my.F0(x) }")), tmp_path)
    doubling = [function(f"F{n} (x) => (y) {{ t = my.F{n + 1}(x) y = my.F{n + 1}(t) }}") for n in range(50)]
    with pytest.raises(RuntimeError, match="expand to more than"):
        load(parse(main + "".join(doubling)), tmp_path)


def sparse(indices):
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 3])


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
@pytest.mark.parametrize("place", ["initializer", "constant"])
def test_a_sparse_weight_is_made_dense(indices, place, tmp_path):
    proto = parse("g (float[2,3] x) => (float[2,3] y) { y = Add(x, w) }")
    if place == "initializer":
        proto.graph.sparse_initializer.append(sparse(indices))
    else:
        proto.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=sparse(indices)))
    x = random(2, 3)
    assert_same(run(load(proto, tmp_path), {"x": x}), [x + np.float32([[0, 5, 0], [0, 0, 7]])])


@pytest.mark.parametrize("indices", [[1, 6], [[0, 1], [0, 3]], [-1, 0], [1]])
def test_a_sparse_weight_with_wrong_indices_is_refused(indices, tmp_path):
    proto = parse("g (float[2,3] x) => (float[2,3] y) { y = Add(x, w) }")
    proto.graph.sparse_initializer.append(sparse(indices))
    with pytest.raises(RuntimeError, match='the weight "w": its ind'):
        load(proto, tmp_path)


@pytest.mark.parametrize(
    ("weight", "body", "other"),
    [
        ("float w = {2}", "p = Pow(x, w) y = Mul(p, w)", np.float32(3)),
        ("float w = {2}", "n = Neg(w) p = Add(x, n) y = Mul(p, w)", np.float32(3)),
        ("float w = {0.5}", "y = Clip(x, w)", np.float32(0.7)),
        ("float[2,2] w = {1,2,3,4}", "t = Transpose(w) y = MatMul(x, t)", random(2, 2)),
        ("int64[2] w = {1,4}", "y = Reshape(x, w)", np.array([4, 1])),
        (
            "bool w = {1}",
            "y = If<then_branch = a () => (float[?,?] t) { t = Neg(x) }, "
            "else_branch = b () => (float[?,?] t) { t = Exp(x) }>(w)",
            np.array(False),
        ),
    ],
)
def test_an_initializer_that_is_an_input_can_be_replaced(weight, body, other, tmp_path):
    proto = parse(f"g (float[2,2] x, {weight.split(' = ')[0]}) => (float[?,?] y) <{weight}> {{ {body} }}")
    model = load(proto, tmp_path)
    for feeds in ({"x": np.abs(random(2, 2))}, {"x": np.abs(random(2, 2)), "w": np.asarray(other)}):
        assert_same(run(model, feeds), run_in_onnx_runtime(proto, feeds))


@pytest.mark.parametrize(("ir_version", "inputs"), [(3, "float[2] x, float w"), (10, "float[2] x")])
def test_any_other_that_was_built_in_is_refused(ir_version, inputs, tmp_path):
    text = f"g ({inputs}) => (float[2] y) <float w = {{2}}> {{ p = Pow(x, w) y = Mul(p, w) }}"
    with pytest.raises(RuntimeError, match='"w" cannot be fed'):
        load(parse(text, 8, ir_version), tmp_path).run({"x": random(2), "w": np.float32(3)})
