import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from nets import WEIGHTS, assert_close, classifier, classify_in_torch, fill, op, random, write_model

import demitasse
from caffe2.proto import caffe2_pb2
from caffe2.python import core, workspace

DATA = random(2, 3, 13, 11)


def read(path):
    return caffe2_pb2.NetDef.FromString(path.read_bytes())


def test_inputs_and_outputs_come_from_the_graph(folder):
    model = demitasse.load(folder)
    assert model.inputs == (demitasse.Port("data", "float32", (None, 3, None, None)),)
    assert model.outputs == (demitasse.Port("scores", "float32", (None, 7)),)
    assert_close(model.run({"data": DATA})["scores"], classify_in_torch(DATA))
    assert model(DATA[:0]).shape == (0, 7)


@pytest.mark.parametrize("placeholder", [op("ConstantFill", [], "data", shape=[1]), fill("data", DATA * 0)])
def test_a_placeholder_is_an_input_wherever_it_is_declared(tmp_path, placeholder):
    folder = write_model(tmp_path, classifier(), WEIGHTS, [placeholder], external_input=[*WEIGHTS, "data"])
    assert_close(demitasse.load(folder)(DATA), classify_in_torch(DATA))
    predictor = workspace.Predictor(read(folder / "init_net.pb"), (folder / "predict_net.pb").read_bytes())
    for inputs in ([DATA], {"data": DATA}):
        (scores,) = predictor.run(inputs)
        assert type(scores) is np.ndarray
        assert_close(scores, classify_in_torch(DATA))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_are_told_by_content_and_not_by_name_or_order(folder, tmp_path, encoding):
    text = f"# café\n{read(folder / 'predict_net.pb')}".replace("\n", "\r\n")
    (tmp_path / "init.pb").write_bytes(text.encode(encoding))
    weights = (folder / "init_net.pb").rename(tmp_path / "predict.pbtxt")
    for paths in ([weights, tmp_path / "init.pb"], [tmp_path / "init.pb", weights], [tmp_path]):
        assert_close(demitasse.load(*paths)(DATA), classify_in_torch(DATA))


def test_the_cpu_overrides_cuda_marks(tmp_path):
    with core.DeviceScope(core.DeviceOption(caffe2_pb2.CUDA, 1)):
        folder = write_model(tmp_path, classifier(), WEIGHTS, device_option=core.DeviceOption(caffe2_pb2.CUDA))
    assert_close(demitasse.load(folder, device="cpu")(DATA), classify_in_torch(DATA))


def test_any_blob_can_be_an_output(folder):
    conv, mean, weights, data = demitasse.load(folder, outputs=["conv", "mean", "fc_w", "data"])(DATA)
    assert (conv.shape, mean.shape) == ((2, 5, 6, 5), (2, 5, 1, 1))
    assert np.asarray(conv).min() == 0
    assert_close(weights, WEIGHTS["fc_w"])
    assert_close(data, DATA)


def test_results_belong_to_the_caller(folder):
    model = demitasse.load(folder, outputs=["scores", "fc_b"])
    scores, bias = (tensor.numpy() for tensor in model(DATA))
    bias[:] = 0
    model(-DATA)
    assert_close(scores, classify_in_torch(DATA))
    assert_close(model(DATA)[0], scores)


def test_a_fed_weight_takes_effect_and_stays(folder):
    model, changed = demitasse.load(folder), {"conv_w": random(5, 3, 3, 3, seed=1), "fc_w": random(7, 5, seed=1)}
    model(DATA)
    assert_close(model.run({"data": DATA, **changed})["scores"], classify_in_torch(DATA, **changed))
    assert_close(model(DATA), classify_in_torch(DATA, **changed))


@pytest.mark.parametrize("passing", ["Copy", "Alias"])
def test_state_lasts_between_runs_even_across_threads(tmp_path, passing):
    operators = [op(passing, "x", "step"), op("Add", ["total", "step"], "total"), op("Copy", "total", "y")]
    model = demitasse.load(write_model(tmp_path, operators, {"total": np.zeros(2, "f")}))
    with ThreadPoolExecutor(4) as pool:
        totals = pool.map(lambda _: np.asarray(model(np.ones(2, "f")))[0], range(100))
    assert sorted(totals) == list(range(1, 101))
    assert_close(model.run({"x": np.ones(2, "f"), "total": np.full(2, 5, "f")})["y"], np.full(2, 6, "f"))


def test_threads_share_a_model_with_changing_sizes(folder):
    model, images = demitasse.load(folder, threads=2), [random(1 + size % 2, 3, size, 40) for size in range(5, 45)] * 3
    with ThreadPoolExecutor(4) as pool:
        for image, scores in zip(images, pool.map(model, images), strict=True):
            assert_close(scores, classify_in_torch(image))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_a_model_that_has_used_threads(folder):
    model, image = demitasse.load(folder, threads=2), random(4, 3, 200, 200)
    wanted = np.asarray(model(image))
    if not (child := os.fork()):
        os._exit(0 if np.array_equal(model(image), wanted) else 1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({}, ['"data" was not fed']),
        ({"dtaa": DATA}, ['did you mean "data"']),
        ({"data": DATA, "pooled": DATA}, ['"pooled" is written by the net']),
        ({"data": DATA.astype("B")}, ['operator 0 (Conv, writes "conv")', '"data" is uint8 [2, 3, 13, 11]', "float32"]),
        ({"data": DATA.transpose(0, 2, 3, 1)}, ['"conv_w" float32 [5, 3, 3, 3]', "channels seem to come last"]),
    ],
)
def test_wrong_inputs_are_explained(folder, inputs, words):
    model = demitasse.load(folder)
    with pytest.raises(RuntimeError) as caught:
        model.run(inputs)
    assert all(word in str(caught.value) for word in words), caught.value
    assert_close(model(DATA), classify_in_torch(DATA))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda _: b"", "is empty"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (lambda _: b"\n<!DOCTYPE html><html></html>", "web page"),
        (lambda whole: whole[:-20], "cut off"),
    ],
)
def test_damaged_files_are_explained(folder, damage, cause):
    init = folder / "init_net.pb"
    init.write_bytes(damage(init.read_bytes()))
    for paths in ([folder], [init, folder / "predict_net.pb"]):
        with pytest.raises(RuntimeError, match=f"(?s)init_net.pb.*{cause}"):
            demitasse.load(*paths)


def test_wrong_names_get_the_nearest(folder, tmp_path):
    with pytest.raises(RuntimeError, match='did you mean "scores"'):
        demitasse.load(folder, outputs="score")
    with pytest.raises(RuntimeError, match='did you mean "Relu"'):
        demitasse.load(write_model(tmp_path / "other", [op("ReLU", "x", "y")]))
    with pytest.raises(OSError, match="absent"):
        demitasse.load(tmp_path / "absent")


def test_python_operators_need_trust(tmp_path):
    net = core.Net("doubling")
    net.Python(lambda inputs, outputs: outputs[0].feed(2 * inputs[0].data))("x", "y")
    folder = write_model(tmp_path, net.Proto().op)
    with pytest.raises(RuntimeError, match="can run code"):
        demitasse.load(folder)
    assert_close(demitasse.load(folder, trusted=True)(DATA), 2 * DATA)
