"""Free sizes and operator sets in the ONNX files that are written."""

import numpy as np
import onnx
import pytest
from forms import WITH_FORMS, check_forms
from graphs import assert_same, load, one_node, parse, run, run_in_onnx_runtime
from nets import op, random, write_model
from test_command import command

import demitasse

# ONNX Runtime has no kernel for the versions of these that came with operator set 22.
NOT_IN_ONNX_RUNTIME = {"MaxRoiPool", "Multinomial", "RandomNormalLike", "RandomUniformLike", "RoiAlign"}


def export(model, feeds, folder, **options):
    model.to_onnx(folder / "out.onnx", feeds, **options)
    onnx.checker.check_model(folder / "out.onnx", full_check=True)
    return onnx.load(folder / "out.onnx")


def input_sizes(proto):
    shapes = [port.type.tensor_type.shape.dim for port in proto.graph.input]
    return [[size.dim_param or size.dim_value for size in shape] for shape in shapes]


def test_sizes_without_names_stay_free(tmp_path):
    body = "e = Gather(w, ids) m = Unsqueeze(mask, last) y = Mul(e, m)"
    weights = "float[3,2] w = {1,2,3,4,5,6}, int64[1] last = {2}"
    source = parse(f"g (int64[?,?] ids, float[?,?] mask) => (float[?,?,2] y) <{weights}> {{ {body} }}")
    proto = export(load(source, tmp_path), {"ids": np.ones((2, 13), np.int64), "mask": random(2, 13)}, tmp_path)
    assert input_sizes(proto) == [["N", "D1"], ["N_2", "D1_2"]]
    feeds = {"ids": np.arange(15).reshape(3, 5) % 3, "mask": random(1, 5)}
    assert_same(run_in_onnx_runtime(proto, feeds), run_in_onnx_runtime(source, feeds))


def test_a_free_size_stays_free_even_if_twice_the_example_s_fails(tmp_path):
    source = parse("g (float[a] x, float[b] z) => (float[?] y) { y = Add(x, z) }")
    proto = export(load(source, tmp_path), {"x": random(3), "z": random(3)}, tmp_path)
    assert input_sizes(proto) == [["a"], ["b"]]


def test_a_size_that_the_file_fixed_stays_fixed(tmp_path):
    body = "s = ReduceSum(x, first) y = Div(s, two)"
    source = parse(f"g (float[2,n] x) => (float[1,n] y) <int64[1] first = {{0}}, float two = {{2}}> {{ {body} }}")
    assert input_sizes(export(load(source, tmp_path), {"x": random(2, 3)}, tmp_path)) == [[2, "n"]]


def test_sizes_of_a_caffe2_net_that_only_grow_together_stay_free(tmp_path):
    model = demitasse.load(write_model(tmp_path, [op("Add", ["a", "b"], "y")]))
    proto = export(model, {"a": random(2, 5), "b": random(2, 5)}, tmp_path)
    assert input_sizes(proto) == [["N", "D1"], ["N", "D1"]]


def test_a_form_that_needs_one_size_fixes_no_other(tmp_path):
    model = demitasse.load(write_model(tmp_path, [op("ChannelShuffle", "x", "y", group=2)]))
    assert input_sizes(export(model, {"x": random(1, 6, 5, 4)}, tmp_path)) == [["N", 6, "D2", "D3"]]


def test_the_check_tries_a_second_shape(tmp_path):
    onnx.save(parse("g (float[n,3,?] x) => (float[n,3,?] y) { y = Relu(x) }"), tmp_path / "m.onnx")
    for name in ("out.onnx", "out.py", "pair"):
        flags = ["-o", tmp_path / name, "--shape", "2x3x5", "--check", "--json"]
        assert command("convert", tmp_path / "m.onnx", *flags)["second_shape"] == {"x": [4, 3, 10]}


def test_the_second_shape_is_smaller_if_it_cannot_be_larger(tmp_path):
    body = "n = Shape(x) p = Slice(w, zero, n) y = Add(x, p)"
    weights = "float[4] w = {1,2,3,4}, int64[1] zero = {0}"
    onnx.save(parse(f"g (float[n] x) => (float[n] y) <{weights}> {{ {body} }}"), tmp_path / "m.onnx")
    flags = ["-o", tmp_path / "out.onnx", "--shape", "4", "--check", "--json"]
    assert command("convert", tmp_path / "m.onnx", *flags)["second_shape"] == {"x": [2]}


def test_a_size_that_is_lost_fails_the_check(tmp_path):
    source, _ = one_node("ChannelShuffle", [random(1, 2, 5, 4)], domain="org.pytorch._caffe2", group=2)
    source.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "channels"
    onnx.save(source, tmp_path / "m.onnx")
    arguments = ["convert", tmp_path / "m.onnx", "-o", tmp_path / "out.onnx", "--shape", "1x2x5x4"]
    assert 'no longer free: axis 1 of "x0"' in command(*arguments)
    assert 'no longer free: axis 1 of "x0"' in command(*arguments, "--check", code=1)


@pytest.mark.parametrize("opset", [13, 24])
@pytest.mark.parametrize("name", WITH_FORMS)
def test_each_form_holds_in_other_operator_sets(name, opset, tmp_path):
    def convert_and_run(model, inputs):
        try:
            proto = export(model, inputs, tmp_path, opset=opset)
        except RuntimeError as error:
            if opset > 17 or "operator set" not in str(error):
                raise
            proto = export(model, inputs, tmp_path)
        again = demitasse.load(tmp_path / "out.onnx")
        if opset > 21 and {node.op_type for node in proto.graph.node} & NOT_IN_ONNX_RUNTIME:
            return run(again, inputs)[0]
        return run_in_onnx_runtime(proto, inputs)[0]

    check_forms(name, tmp_path, convert_and_run)


BLOCK = """g (float[b,t,8] x, float[8] gain, float[9,2] cos, float[9,2] sin, int64[b,t] positions, bool[b,1,1,t] mask)
        => (float[b,t,8] y, float[b,8,t] z) {
    n = RMSNormalization(x, gain)
    q = RotaryEmbedding<num_heads=2>(n, cos, sin, positions)
    t = Shape<start=1>(positions)
    square = Concat<axis=0>(t, t)
    m = Expand(mask, square)
    a = Attention<q_num_heads=2, kv_num_heads=2, is_causal=1>(q, q, n, m)
    l = LayerNormalization(a, gain, gain)
    y = Gelu(l)
    c = Transpose<perm=[0,2,1]>(y)
    z = GroupNormalization<num_groups=2>(c, gain, gain)
}"""


def block_feeds(batch, tokens):
    tables = {"gain": random(8), "cos": random(9, 2), "sin": random(9, 2) + 1}
    positions = np.tile(np.arange(tokens), (batch, 1))
    return {"x": random(batch, tokens, 8), **tables, "positions": positions, "mask": (positions != 1)[:, None, None]}


@pytest.mark.parametrize("opset", [13, 17, 20, 21, 23, 25])
def test_new_operator_sets_keep_attention_and_the_norms_whole(opset, tmp_path):
    source = parse(BLOCK, 23)
    proto = export(load(source, tmp_path), block_feeds(2, 3), tmp_path, opset=opset)
    assert proto.opset_import[0].version == opset
    first = {"LayerNormalization": 17, "Gelu": 20, "GroupNormalization": 21}
    first |= dict.fromkeys(["Attention", "RMSNormalization", "RotaryEmbedding"], 23)
    assert {node.op_type for node in proto.graph.node} & set(first) == {kind for kind in first if first[kind] <= opset}
    feeds = block_feeds(3, 5)
    wanted = run_in_onnx_runtime(source, feeds)
    assert_same(run_in_onnx_runtime(proto, feeds), wanted, 1e-4)
    assert_same(run(demitasse.load(tmp_path / "out.onnx"), feeds), wanted, 1e-4)


def test_the_command_takes_an_operator_set(folder, tmp_path):
    command("convert", folder, "-o", tmp_path / "m.onnx", "--opset", 21, "--check")
    assert onnx.load(tmp_path / "m.onnx").opset_import[0].version == 21
    assert "13..=29" in command("convert", folder, "-o", tmp_path / "m.onnx", "--opset", 9, code=1)
    assert "only to an ONNX file" in command("convert", folder, "-o", tmp_path / "m.py", "--opset", 21, code=1)


def test_a_file_that_onnx_runtime_has_no_kernel_for_is_checked_here(tmp_path):
    onnx.save(parse("g (double[n,2,2] x) => (double[n] y) { y = Det(x) }"), tmp_path / "m.onnx")
    report = command("convert", tmp_path / "m.onnx", "-o", tmp_path / "out.onnx", "--check", "--json")
    assert report["checked_by"] == "Demitasse"


def test_a_node_that_needs_a_later_set_names_it(tmp_path):
    source, feeds = one_node("BitwiseAnd", [np.int32([6]), np.int32([3])], domain="")
    model = load(source, tmp_path)
    with pytest.raises(RuntimeError, match="operator set 18 or later"):
        export(model, feeds, tmp_path)
    assert run_in_onnx_runtime(export(model, feeds, tmp_path, opset=18), feeds)[0] == 2
