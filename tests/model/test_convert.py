import subprocess
import sys

import numpy as np
import onnx
import pytest
import safetensors.numpy
from nets import WEIGHTS, assert_close, classify_in_torch, op, random, write_model
from test_command import command

import demitasse
from caffe2.python import workspace

DATA = random(2, 3, 16, 16)

FINE_TUNING = """
import sys
sys.modules["demitasse"] = sys.modules["caffe2"] = sys.modules["safetensors"] = None
import torch, converted
model = converted.load().train()
model(torch.ones(2, 3, 9, 9)).sum().backward()
assert all(weight.grad.abs().sum() > 0 for weight in model.parameters())
"""


@pytest.mark.parametrize(
    ("name", "flags", "engine"),
    [
        ("m.onnx", [], "ONNX Runtime"),
        ("m.py", [], "PyTorch"),
        ("m.safetensors", [], "Demitasse"),
        ("pair", [], "Demitasse"),
        ("pair", ["--to", "caffe2-text"], "Demitasse"),
    ],
)
def test_each_format_passes_its_check(folder, tmp_path, name, flags, engine):
    report = command("convert", folder, "-o", tmp_path / name, *flags, "--check", "--json")
    assert report["checked_by"] == engine
    assert 0 <= report["differences"]["scores"] < 1e-5


def test_a_model_comes_back_from_onnx_as_a_pair(folder, tmp_path):
    command("convert", folder, "-o", tmp_path / "m.onnx", "--shape", "2x3x16x16")
    command("convert", tmp_path / "m.onnx", "-o", tmp_path / "pair")
    predictor = workspace.Predictor(*((tmp_path / "pair" / f"{n}_net.pb").read_bytes() for n in ("init", "predict")))
    assert_close(predictor.run([DATA])[0], classify_in_torch(DATA))


def test_safetensors_stand_in_for_the_init_net(folder, tmp_path):
    command("convert", folder, "-o", tmp_path / "m.safetensors")
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "m.safetensors"), WEIGHTS)
    assert_close(demitasse.load(folder / "predict_net.pb", tmp_path / "m.safetensors")(DATA), classify_in_torch(DATA))


def test_the_source_needs_only_torch(folder, tmp_path):
    command("convert", folder, "-o", tmp_path / "converted.py")
    assert "conv = F.conv2d(data, self.conv_w, self.conv_b, stride=2)" in (tmp_path / "converted.py").read_text()
    subprocess.run([sys.executable, "-c", FINE_TUNING], cwd=tmp_path, check=True)


@pytest.mark.parametrize("name", ["m.onnx", "m.py"])
def test_the_first_layer_that_differs_is_named(tmp_path, name):
    operators = [op("Relu", "x", "a"), op("Softmax", "a", "a"), op("Scale", "a", "y", scale=2.0)]
    flags = ["--shape", "9x999", "--check", "--tolerance", 0]
    text = command("convert", write_model(tmp_path / "m", operators), "-o", tmp_path / name, *flags, code=1)
    assert 'the first layer that differs is the Softmax that writes "a"' in text


def test_all_that_cannot_be_converted_is_listed(tmp_path):
    operators = [
        op("Dropout", "x", ["a", "m"], is_test=False),
        op("GaussianFill", "a", "b"),
        op("GaussianFill", "b", "y"),
    ]
    text = command(
        "convert", write_model(tmp_path, operators), "--blob", "y", "-o", tmp_path / "m.onnx", "--shape", "2x2", code=1
    )
    assert "1 × Dropout" in text and "2 × GaussianFill" in text  # noqa: RUF001
    assert not (tmp_path / "m.onnx").exists()


def test_an_input_is_never_overwritten(folder):
    assert "it is an input" in command("convert", folder, "-o", folder, code=1)


def test_external_data_is_read_only_from_the_model_s_folder(folder, tmp_path):
    demitasse.load(folder).to_onnx(tmp_path / "whole.onnx", {"data": DATA})
    model, path = onnx.load(tmp_path / "whole.onnx"), tmp_path / "inner" / "m.onnx"
    path.parent.mkdir()
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    assert_close(demitasse.load(path.parent)(DATA), classify_in_torch(DATA))
    (path.parent / "weights").rename(tmp_path / "weights")
    (path.parent / "weights").symlink_to(tmp_path / "weights")
    with pytest.raises(RuntimeError, match="outside its folder"):
        demitasse.load(path)
    for weight in model.graph.initializer:
        weight.external_data[0].value = "../weights"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(RuntimeError, match="outside its folder"):
        demitasse.load(path)
