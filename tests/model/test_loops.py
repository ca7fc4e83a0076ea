"""ONNX's Loop, Scan and SequenceMap, and the sequences and optionals that they use."""

import numpy as np
import onnx
import pytest
from graphs import assert_same, load, run, run_in_onnx_runtime
from nets import random
from onnx import parser

import demitasse


def parse(text, opset=17):
    return parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> {text}')


def count(number):
    return np.array(number, np.int64)


def check(text, all_feeds, folder):
    """Holds a model against ONNX Runtime, and then its export in both runtimes."""
    source = parse(text)
    model = load(source, folder)
    model.to_onnx(folder / "again.onnx", all_feeds[0])
    onnx.checker.check_model(folder / "again.onnx", full_check=True)
    again = demitasse.load(folder / "again.onnx")
    for feeds in all_feeds:
        wanted = run_in_onnx_runtime(source, feeds)
        assert_same(run(model, feeds), wanted)
        assert_same(run(again, feeds), wanted)
        assert_same(run_in_onnx_runtime(folder / "again.onnx", feeds), wanted)


RECURRENCE = """
g (int64 n, float[2, 3] x) => (float[2, 3] last, float[?, 2, 3] all)
<float[3, 3] w = {0.1, 0.2, -0.3, 0.4, 0.5, -0.6, 0.7, 0.1, 0.9}, float[3] b = {1, -2, 3}> {
    last, all = Loop(n, , x) <body = body (int64 i, bool go, float[2, 3] h) => (bool on, next, seen) {
        on = Identity(go)
        product = MatMul(h, w)
        sum = Add(product, b)
        next = Relu(sum)
        seen = Add(next, x)
    }>
}"""


def test_a_loop_carries_scans_and_reads_the_values_around_it(tmp_path):
    check(RECURRENCE, [{"n": count(n), "x": random(2, 3)} for n in (4, 1, 30)], tmp_path)


def test_a_loop_that_never_runs_has_empty_scans(tmp_path):
    x = random(2, 3)
    for n in (0, -3):
        assert_same(run(load(parse(RECURRENCE), tmp_path), {"n": count(n), "x": x}), [x, np.zeros((0, 2, 3), "f")])


def test_a_body_is_compiled(tmp_path, capfd):
    onnx.save(parse(RECURRENCE), tmp_path / "model.onnx")
    assert demitasse._native.command(["demitasse", "inspect", "--plan", str(tmp_path / "model.onnx")]) == 0
    plan = " ".join(capfd.readouterr().out.split())
    assert "body region 1: cpu matrix product FCTransposed+Relu" in plan


def test_the_data_ends_a_loop_whose_value_grows(tmp_path):
    text = """
    g (float[k] x, float limit) => (float[?] y, int64[?] sizes) <bool yes = {1}> {
        y, sizes = Loop(, yes, x) <body = body (int64 i, bool go, float[?] seen) => (bool on, more, size) {
            total = ReduceSum<keepdims = 1>(seen)
            more = Concat<axis = 0>(seen, total)
            size = Size(seen)
            largest = ReduceMax<keepdims = 0>(more)
            on = Less(largest, limit)
        }>
    }"""
    feeds = [{"x": np.ones(k, "f"), "limit": np.array(limit, "f")} for k, limit in [(2, 100), (3, 1), (1, 5000)]]
    check(text, feeds, tmp_path)


def test_a_carried_value_may_change_its_rank(tmp_path):
    text = """
    g (int64 n, float[2, 3] x) => (float y) <int64[1] first = {0}> {
        y = Loop(n, , x) <body = body (int64 i, bool go, float[] v) => (bool on, next) {
            on = Identity(go)
            normal = Softmax(v)
            next = Unsqueeze(normal, first)
        }>
    }"""
    model, wanted = load(parse(text), tmp_path), random(2, 3)
    x = wanted
    for n in range(4):
        assert_same(run(model, {"n": count(n), "x": x}), [wanted])
        wanted = (np.exp(wanted) / np.exp(wanted).sum(-1, keepdims=True))[None]


def test_loops_and_branches_nest(tmp_path):
    text = """
    g (int64 n, float[2] x) => (float[2] y) <int64 two = {2}> {
        y = Loop(n, , x) <body = outer (int64 i, bool go, float[2] a) => (bool on, next) {
            on = Identity(go)
            next = Loop(i, , a) <body = inner (int64 j, bool still, float[2] b) => (bool further, c) {
                further = Identity(still)
                is_early = Less(j, two)
                c = If(is_early) <
                    then_branch = early () => (float[2] sum) { sum = Add(b, x) },
                    else_branch = late () => (float[2] turned) { turned = Sin(b) }
                >
            }>
        }>
    }"""
    check(text, [{"n": count(n), "x": random(2)} for n in (5, 1, 2)], tmp_path)


def test_a_body_that_computes_sizes_is_exported(tmp_path):
    text = """
    g (int64[k] sides, float[1, 1, 4, 4] x) => (float[?] y) {
        y = Scan(sides) <num_scan_inputs = 1, body = body (int64 side) => (float largest)
            <int64[1] zero = {0}, int64[1] two = {2}> {
            shape = Shape(x)
            scaled = Mul(shape, side)
            planes = Slice(shape, zero, two)
            pixels = Slice(scaled, zero, two)
            sizes = Concat<axis = 0>(planes, pixels)
            resized = Resize<mode = "linear">(x, , , sizes)
            largest = ReduceMax<keepdims = 0>(resized)
        }>
    }"""
    check(text, [{"sides": count(sides), "x": random(1, 1, 4, 4)} for sides in ([3, 9], [5, 2, 7])], tmp_path)


def test_a_rank_that_a_branch_decides_is_exported(tmp_path):
    text = """
    g (float[n, 2, k] x) => (float[n, ?, ?] y)
    <int64 one = {1}, int64[1] last = {2}, float[3, 2, 1] w = {1, 2, 3, 4, 5, 6}> {
        shape = Shape(x)
        length = Gather(shape, last)
        is_single = Equal(length, one)
        either = If(is_single) <
            then_branch = drop () => (float[n, 2] a) { a = Squeeze(x, last) },
            else_branch = keep () => (float[n, 2, k] b) { b = Identity(x) }
        >
        image = If(is_single) <
            then_branch = restore () => (float[n, 2, 1] c) { c = Unsqueeze(either, last) },
            else_branch = same () => (float[n, 2, k] d) { d = Identity(either) }
        >
        features = Conv(image, w)
        turned = Transpose<perm = [0, 2, 1]>(features)
        twice = Concat<axis = 1>(turned, turned)
        y = ReduceMean<axes = [2]>(twice)
    }"""
    check(text, [{"x": random(n, 2, k)} for n, k in [(1, 1), (2, 5), (3, 1)]], tmp_path)


def test_a_scanned_value_must_keep_its_shape(tmp_path):
    text = """
    g (int64 n) => (int64[?, ?] y) <int64 zero = {0}, int64 one = {1}> {
        y = Loop(n, ) <body = body (int64 i, bool go) => (bool on, counted) {
            on = Identity(go)
            counted = Range(zero, i, one)
        }>
    }"""
    with pytest.raises(RuntimeError, match=r"is int64 \[1\], but had the shape \[0\] in earlier passes"):
        load(parse(text), tmp_path)(count(3))


SCAN = """
g (float[2, 4] start, float[2, t, 4] a, float[u, 4] b) => (float[2, 4] last, float[2, 4, ?] y, float[?, 2, 4] z) {
    last, y, z = Scan(start, a, b) <
        num_scan_inputs = 2, scan_input_axes = [1, -2], scan_input_directions = [1, 0],
        scan_output_axes = [-1, 0], scan_output_directions = [0, 1],
        body = body (float[2, 4] state, float[2, 4] p, float[4] q) => (float[2, 4] next, float[2, 4] r, float[2, 4] s) {
            scaled = Mul(state, q)
            next = Add(scaled, p)
            r = Tanh(next)
            s = Neg(state)
        }
    >
}"""


def test_a_scan_follows_its_axes_and_directions(tmp_path):
    check(SCAN, [{"start": random(2, 4), "a": random(2, t, 4), "b": random(t, 4)} for t in (3, 1, 7)], tmp_path)


def test_a_scan_refuses_unequal_lengths(tmp_path):
    model = load(parse(SCAN), tmp_path)
    for t, u in [(3, 4), (4, 3)]:
        with pytest.raises(RuntimeError, match="index"):
            model(random(2, 4), random(2, t, 4), random(u, 4))


def test_sequences_are_split_changed_and_joined(tmp_path):
    text = """
    g (float[2, k] x, int64 at) => (float[2, ?] joined, float[2, ?] one, int64 length, float[?, 2] stacked)
    <int64 two = {2}> {
        parts = SplitToSequence<axis = 1>(x, two)
        one = SequenceAt(parts, at)
        doubled = Add(one, one)
        longer = SequenceInsert(parts, doubled)
        other = SequenceInsert(parts, x)
        inserted = SequenceInsert(longer, x, at)
        shorter = SequenceErase(inserted, two)
        joined = ConcatFromSequence<axis = -1>(shorter)
        length = SequenceLength(other)
        columns = SplitToSequence<axis = 1, keepdims = 0>(x)
        negated = SequenceMap(columns) <body = body (float[2] column) => (float[2] r) { r = Neg(column) }>
        stacked = ConcatFromSequence<axis = 0, new_axis = 1>(negated)
    }"""
    check(text, [{"x": random(2, k), "at": count(at)} for k, at in [(5, 1), (8, -1), (3, 0)]], tmp_path)
    with pytest.raises(RuntimeError, match="the position 3 is outside a sequence of 3 tensors"):
        load(parse(text), tmp_path)(random(2, 5), count(3))


def test_a_loop_fills_a_sequence(tmp_path):
    text = """
    g (int64 n, float[3] x) => (float[?] y) {
        none = SequenceEmpty()
        list, last = Loop(n, , none, x) <body = body (int64 i, bool go, seq(float[3]) s, float[3] v) => (on, t, w) {
            on = Identity(go)
            w = Cos(v)
            t = SequenceInsert(s, w)
        }>
        y = ConcatFromSequence<axis = 0>(list)
    }"""
    check(text, [{"n": count(n), "x": random(3)} for n in (3, 1, 200)], tmp_path)


def test_a_sequence_is_a_list_and_an_empty_optional_is_none(tmp_path):
    text = """
    g (seq(float[?]) xs, optional(float[?]) extra) => (seq(float[?]) ys, optional(float[?]) same) {
        is_there = OptionalHasElement(extra)
        same = Identity(extra)
        ys = If(is_there) <
            then_branch = add () => (seq(float[?]) more) {
                value = OptionalGetElement(extra)
                more = SequenceInsert(xs, value)
            },
            else_branch = keep () => (seq(float[?]) kept) { kept = Identity(xs) }
        >
    }"""
    model = load(parse(text), tmp_path)
    assert [(port.is_sequence, port.is_optional) for port in model.inputs] == [(True, False), (False, True)]
    xs, extra = [random(2), random(5)], random(1)
    ys, same = model(xs, extra)
    assert_same([y.numpy() for y in [*ys, same]], [*xs, extra, extra])
    assert not np.shares_memory(ys[0].numpy(), xs[0])
    model.to_onnx(tmp_path / "again.onnx", {})
    onnx.checker.check_model(tmp_path / "again.onnx", full_check=True)
    assert_same(run_in_onnx_runtime(tmp_path / "again.onnx", {"xs": xs, "extra": extra})[0], [*xs, extra])
    assert model([], None) == ([], None)
    assert model.run({"xs": []}) == {"ys": [], "same": None}
    with pytest.raises(TypeError, match="a list of tensors is wanted"):
        model(random(2), None)
    with pytest.raises(RuntimeError, match=r'float32 \[2, 2\], but the model declares "xs" sequence of float32 \[\?\]'):
        model([random(2, 2)], None)


def test_loops_that_nest_too_deeply_are_refused(tmp_path):
    nodes = "v9 = Neg(v8)"
    for depth in range(8, 0, -1):
        body = f"(int64 i{depth}, bool c{depth}, float v{depth}) => (bool c{depth}, float v{depth + 1})"
        nodes = f"{'y' if depth == 1 else f'w{depth}'} = Loop(n, , v{depth - 1}) <body = b {body} {{ {nodes} }}>"
    with pytest.raises(RuntimeError, match="more than 6 loops lie inside one another"):
        load(parse(f"g (int64 n, float v0) => (float y) {{ {nodes} }}"), tmp_path)
