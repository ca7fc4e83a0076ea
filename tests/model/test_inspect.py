"""`demitasse inspect` on ONNX files and files of weights, its drawing, and `--shape`."""

from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
import safetensors.numpy
from graphs import parse
from nets import WEIGHTS
from PIL import Image
from test_command import PIXELS, command

TOKENS = """g (float[batch, length] ids, float[batch, length] mask, float[batch, 2] extra) => (float[batch, 2] y) {
    two = Constant<value = float[1, 2] {1, 2}>()
    masked = Mul(ids, mask)
    mean = ReduceMean<axes = [1]>(masked)
    y = Gemm(mean, two, extra)
}"""


def saved(text, folder):
    onnx.save(parse(text), folder / "m.onnx")
    return folder / "m.onnx"


def drawn_lines(path):
    return [span.text for span in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}tspan")]


def test_an_onnx_file_s_own_nodes_are_counted(tmp_path):
    report = command("inspect", saved(TOKENS, tmp_path), "--json")
    assert report["operators"] == {"Constant": 1, "Mul": 1, "ReduceMean": 1, "Gemm": 1}


@pytest.mark.parametrize(("node", "unsupported"), [("my.Teleport(x)", {"my.Teleport": 1}), ("Relu<odd = 1>(x)", {})])
def test_a_file_that_cannot_run_is_still_described(tmp_path, node, unsupported):
    path = saved(f"g (float[N, 3] x) => (float[N, 3] y) {{ z = {node} y = Abs(z) }}", tmp_path)
    report = command("inspect", path, "--graph", tmp_path / "m.svg", "--json")
    assert [port["shape"] for port in report["inputs"] + report["outputs"]] == [[None, 3]] * 2
    assert report["unsupported"] == unsupported and report["operators"]["Abs"] == 1 and report["cannot_run"]
    assert "Abs" in drawn_lines(tmp_path / "m.svg")


@pytest.mark.parametrize("shapes", [["4x7"], ["batch=4", "length=7"], ["mask=4x7"]])
def test_one_shape_sets_the_inputs_that_share_its_sizes(tmp_path, shapes):
    flags = [f"--shape={shape}" for shape in shapes]
    report = command("bench", saved(TOKENS, tmp_path), *flags, "--seconds", 0, "--json")
    assert {port["name"]: port["shape"] for port in report["inputs"]} == {
        "ids": [4, 7],
        "mask": [4, 7],
        "extra": [4, 2],
    }


def test_a_long_list_of_inputs_is_folded(tmp_path):
    names = [f"past_{layer}" for layer in range(12)]
    text = f"g ({', '.join(f'float[2] {name}' for name in names)}) => (float[2] y) {{ y = Sum({', '.join(names)}) }}"
    shown = command("inspect", saved(text, tmp_path))
    assert '"past_*" float32 [2] (12 of them)' in shown and "past_3" not in shown


def test_the_drawing_has_each_operator_with_its_shape(folder, tmp_path):
    command("inspect", folder, "--shape", "2x3x9x9", "--graph", tmp_path / "m.svg")
    lines = drawn_lines(tmp_path / "m.svg")
    assert {"data", "float32 [2, 3, 9, 9]", "Conv", "Relu", "FC", "float32 [2, 7]", "scores"} <= set(lines)
    assert "must end in .svg" in command("inspect", folder, "--graph", tmp_path / "m.png", code=1)


def test_weights_alone_are_listed_and_converted(folder, tmp_path):
    weights = WEIGHTS | {"wide": np.float64([1 / 3])}
    np.savez(tmp_path / "w.npz", **weights)
    for path, wanted in [(tmp_path / "w.npz", weights), (next(folder.glob("*init*")), WEIGHTS)]:
        listed = command("inspect", path, "--json")["weights"]
        assert {each["name"]: tuple(each["shape"]) for each in listed} == {k: v.shape for k, v in wanted.items()}
        command("convert", path, "-o", tmp_path / "w.safetensors", "--check")
        np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "w.safetensors"), wanted)
    assert "no net" in command("convert", tmp_path / "w.npz", "-o", tmp_path / "w.onnx", code=1)


@pytest.mark.parametrize("name", ["photo.tiff", "photo.ppm"])
def test_tiff_and_ppm_open(folder, tmp_path, name):
    Image.fromarray(PIXELS).save(tmp_path / name)
    command("run", folder, tmp_path / name, "--blob", "data", "-o", tmp_path / "out.npy")
    assert np.array_equal(np.load(tmp_path / "out.npy")[0].transpose(1, 2, 0), PIXELS)
