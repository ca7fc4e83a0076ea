"""Models that ask for too much, and work that goes on for long."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from nets import assert_close, op, random, write_model
from onnx import helper

import demitasse


def nested_net(depth):
    text = leaf = 'op { input: "x" output: "y" type: "Negative" }'
    for _ in range(depth):
        branches = f'arg {{ name: "then_net" n {{ {text} }} }} arg {{ name: "else_net" n {{ {leaf} }} }}'
        text = f'op {{ input: ["c", "x"] output: "y" type: "If" {branches} }}'
    return text.encode()


def field(number, content):
    """Protobuf's own writers refuse deep nesting. Two bytes hold any length here."""
    return bytes([number << 3 | 2, len(content) & 0x7F | 0x80, len(content) >> 7]) + content


def nested_onnx(depth):
    x, y, c = (helper.make_tensor_value_info(name, kind, [1]) for name, kind in zip("xyc", (1, 1, 9), strict=True))
    leaf = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "", [], [y])
    branch = onnx.AttributeProto(name="then_branch", type=onnx.AttributeProto.GRAPH).SerializeToString()
    node, graph = helper.make_node("If", ["c"], ["y"], else_branch=leaf).SerializeToString(), leaf.SerializeToString()
    for _ in range(depth):
        graph = field(1, node + field(5, branch + field(6, graph))) + onnx.GraphProto(output=[y]).SerializeToString()
    header = onnx.ModelProto(ir_version=8, opset_import=[helper.make_opsetid("", 17)], graph={"input": [x, c]})
    return header.SerializeToString() + field(7, graph)


@pytest.mark.parametrize("nested", [nested_net, nested_onnx])
def test_nets_nest_30_deep_and_deeper_ones_are_refused(tmp_path, nested):
    (tmp_path / "net").write_bytes(nested(30))
    assert_close(demitasse.load(tmp_path / "net").run({"x": random(1), "c": np.array([True])})["y"], -random(1))
    (tmp_path / "net").write_bytes(nested(40))
    with pytest.raises(RuntimeError, match="nested more than 100 deep"):
        demitasse.load(tmp_path / "net")


@pytest.mark.parametrize(
    ("shape", "cause"),
    [([1] * 65, "at most 64"), ([1 << 55], "no memory"), ([1 << 40, 1 << 40], "no memory"), ([0, 1 << 40], "is empty")],
)
def test_rank_and_size_have_limits(tmp_path, shape, cause):
    with pytest.raises(RuntimeError, match=cause):
        demitasse.load(
            write_model(tmp_path, [op("Add", ["x", "w"], "y")], {}, [op("XavierFill", [], "w", shape=shape)])
        )


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_eight_threads_with_changing_sizes_agree_and_memory_stays_flat(folder):
    def resident_megabytes():
        with open("/proc/self/statm") as counts:
            return int(counts.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20

    model, alone, sizes = demitasse.load(folder, threads=2), demitasse.load(folder, threads=1), np.random.default_rng(0)

    def run_a_round():
        images = [random(1, 3, *size) for size in sizes.integers(5, 80, (100, 2))]
        for image, scores in zip(images, pool.map(model, images), strict=True):
            assert_close(scores, alone(image), 1e-6)
        return resident_megabytes()

    with ThreadPoolExecutor(8) as pool:
        settled, end = run_a_round(), time.monotonic() + float(os.environ.get("DEMITASSE_SOAK_SECONDS", 0))
        while True:
            assert run_a_round() < settled + 32
            if time.monotonic() > end:
                break


def test_it_works_beside_the_empty_caffe2_folder_that_torch_leaves(tmp_path):
    (tmp_path / "caffe2" / "python" / "serialized_test").mkdir(parents=True)
    program = "from caffe2.python import core, workspace; workspace.FeedBlob('x', 'text')"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
