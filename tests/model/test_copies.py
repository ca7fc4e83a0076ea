"""Models by name, from bytes, and through pickles."""

import copy
import pickle
import shutil

import numpy as np
import onnx
import pytest
import torch
from graphs import load, parse
from nets import assert_close, classify_in_torch, op, random, write_model

import demitasse

X = np.float32([1, 2])
COPIES = [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]


def affine():
    model = parse("g (float[2] x, float[2] b, float[2] w = {3, 4}) => (float[2] y) { p = Mul(x, w) y = Sub(p, b) }")
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32([3, 4]), "w"))
    onnx.helper.set_model_props(model, {"classes": "cat\ndog"})
    return model


def test_inputs_go_by_position_or_by_name(tmp_path):
    model = load(affine(), tmp_path)
    assert model(b=2 * X, x=X).tolist() == model(X, b=2 * X).tolist() == [1, 4]
    with pytest.raises(TypeError, match="both by position and by name"):
        model(X, x=X)
    with pytest.raises(RuntimeError, match='"b" was not fed'):
        model(x=X)


def test_files_load_from_their_bytes(folder, tmp_path):
    model = demitasse.load(affine().SerializeToString())
    assert model(X, X).tolist() == [2, 6] and model.metadata == {"classes": "cat\ndog"}
    data = random(1, 3, 9, 8)
    archive = tmp_path / shutil.make_archive(tmp_path / "model", "zip", folder)
    for files in (sorted(folder.iterdir()), sorted(folder.iterdir())[::-1], [archive]):
        assert_close(demitasse.load(*(file.read_bytes() for file in files))(data).numpy(), classify_in_torch(data))
    with pytest.raises(RuntimeError, match=r"<bytes 1>.*empty"):
        demitasse.load(b"")


@pytest.mark.parametrize("duplicate", COPIES)
def test_a_copy_has_the_fed_weights_and_needs_no_file(duplicate, tmp_path):
    onnx.save(affine(), tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    model = demitasse.load(tmp_path / "m.onnx", outputs="p")
    untouched = duplicate(model)
    model(x=X, w=5 * X)
    twin = duplicate(model)
    model(x=X, w=0 * X)
    (tmp_path / "m.data").unlink()
    assert untouched(x=X).tolist() == [3, 8] and duplicate(twin)(x=X).tolist() == [5, 20]
    assert twin.metadata == model.metadata
    with pytest.raises(pickle.PicklingError, match=r"m\.data has changed or gone"):
        duplicate(model)


def test_a_copy_of_a_caffe2_model_has_its_random_weights_and_its_state(tmp_path):
    fills = [op("GaussianFill", [], "w", shape=[2, 2]), op("ConstantFill", [], "b", shape=[2])]
    fills.append(op("ConstantFill", [], "total", shape=[1, 2], value=1.0))
    operators = [op("FC", ["x", "w", "b"], "y"), op("Add", ["total", "y"], "total")]
    model = demitasse.load(write_model(tmp_path, operators, {}, fills), outputs="total")
    model(X[None])
    twin = copy.deepcopy(model)
    assert twin.inputs == model.inputs and twin(X[None]).tolist() == model(X[None]).tolist()


def test_a_converted_module_can_be_pickled():
    module, x = torch.nn.Linear(2, 3), torch.ones(4, 2)
    assert_close(copy.deepcopy(demitasse.from_torch(module, x))(x).numpy(), module(x).detach().numpy())
