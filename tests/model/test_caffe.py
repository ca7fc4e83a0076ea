"""Caffe 1 models, against OpenCV's importer."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from caffe_nets import Net, caffemodel
from nets import assert_close, random
from test_command import command

import demitasse
from caffe2.python import caffe_translator, utils, workspace
from demitasse import _native


def alexnet():
    net = Net(2, 3, 35, 35)
    net.conv(3, 8, 5, "stride: 2")
    net.in_place("ReLU")
    net.add("LRN", "lrn_param { local_size: 5 alpha: 0.1 beta: 0.75 }")
    net.pool("pool: MAX kernel_size: 3 stride: 2")
    net.conv(8, 6, 3, "pad: 1", group=2)
    net.fc(6 * 8 * 8, 10)
    net.in_place("Dropout", "dropout_param { dropout_ratio: 0.4 }")
    net.fc(10, 5)
    net.add("Softmax")
    return net


def googlenet():
    net = Net(2, 3, 14, 17)
    stem = net.conv(3, 4, 1)
    branches = [
        net.conv(4, 3, 3, "pad: 1"),
        net.pool("pool: MAX kernel_size: 3 stride: 1 pad: 1", stem),
        net.pool("pool: AVE kernel_size: 3 stride: 1 pad: 1", stem),
    ]
    net.add("Concat", bottoms=branches)
    net.pool("pool: AVE kernel_size: 3 stride: 2 pad: 1")
    net.pool("pool: MAX kernel_size: 2 stride: 2 pad: 1")
    net.pool("pool: AVE kernel_h: 2 kernel_w: 3 stride: 2")
    net.add("LRN", "lrn_param { local_size: 3 alpha: 0.5 norm_region: WITHIN_CHANNEL }")
    return net


def resnet():
    net = Net(2, 3, 12, 12)
    net.conv(3, 8, 3, "pad: 1 stride: 2", bias=False)
    skip = net.batch_norm(8)
    net.conv(8, 8, 3, "pad: 2 dilation: 2", group=8, bias=False)
    net.add("Eltwise", bottoms=[skip, net.batch_norm(8)])
    features = net.in_place("ReLU", "relu_param { negative_slope: 0.1 }")
    net.pool("pool: AVE global_pooling: true")
    net.fc(8, 8)
    net.add("Scale", "scale_param { axis: 0 }", [features, net.add("Sigmoid")])
    net.pool("pool: AVE global_pooling: true")
    net.add("Softmax")
    return net


def fcn():
    net = Net(1, 3, 21, 26)
    net.conv(3, 4, 3, "pad: 6")
    net.pool("pool: MAX kernel_size: 2 stride: 2")
    settings = "convolution_param { num_output: 4 kernel_size: 4 stride: 2 bias_term: false }"
    large = net.add("Deconvolution", settings, weights=[(4, 4, 4, 4)])
    net.add("Crop", "crop_param { axis: 2 offset: 3 offset: 5 }", [large, "data"])
    net.add("Softmax")
    return net


def mtcnn():
    net = Net(1, 3, 12, 15)
    net.conv(3, 6, 3)
    net.in_place("PReLU", weights=[(6,)])
    net.pool("pool: MAX kernel_size: 2 stride: 2")
    net.conv(6, 2, 1)
    net.add("Softmax")
    return net


def others():
    net = Net(2, 6, 4, 5)
    net.add("Slice", "slice_param { slice_point: 2 slice_point: 4 }", tops=["a", "b", "c"])
    terms = [net.add(kind, bottoms=[part]) for kind, part in zip(("TanH", "ELU", "AbsVal"), "abc", strict=True)]
    total = net.add("Eltwise", "eltwise_param { coeff: 1 coeff: -2 coeff: 0.5 }", terms)
    product = net.add("Eltwise", "eltwise_param { operation: PROD }", terms)
    net.add("Eltwise", "eltwise_param { operation: MAX }", [total, product])
    net.add("Power", "power_param { power: 2 scale: 0.5 shift: 1 }")
    net.add("Reshape", "reshape_param { shape { dim: 0 dim: 4 dim: -1 dim: 2 } }")
    net.add("Flatten")
    net.fc(40, 3)
    return net


def by_opencv(files, x):
    net = cv2.dnn.readNetFromCaffe(*map(str, files))
    net.setInput(x)
    return net.forward()


@pytest.mark.parametrize(
    ("build", "is_old"),
    [
        *((build, False) for build in (alexnet, googlenet, resnet, fcn, mtcnn, others)),
        (alexnet, True),
        (googlenet, True),
    ],
)
def test_a_model_gives_what_opencv_gives(tmp_path, build, is_old):
    net = build()
    files, x = net.write(tmp_path, is_old), random(*net.shape)
    wanted = by_opencv(files, x)
    assert_close(demitasse.load(*reversed(files))(x), wanted)
    for remove_legacy_pad in (False, True):
        predict, weights = caffe_translator.TranslateModel(*files, is_test=True, remove_legacy_pad=remove_legacy_pad)
        init = caffe_translator.ConvertTensorProtosToInitNet(weights, "data")
        assert_close(workspace.Predictor(init, predict).run([x])[0], wanted)
        assert not remove_legacy_pad or "legacy_pad" not in str(predict)


@pytest.mark.parametrize("build", [fcn, mtcnn])
def test_a_convolutional_model_takes_other_sizes_and_converts(tmp_path, build):
    files, x = build().write(tmp_path), random(2, 3, 31, 18)
    assert_close(demitasse.load(tmp_path)(x), by_opencv(files, x))
    command("convert", *files, "-o", tmp_path / "model.onnx", "--check")
    assert_close(demitasse.load(tmp_path / "model.onnx")(x), by_opencv(files, x))


def test_the_layers_that_opencv_lacks_follow_their_definitions(tmp_path):
    net, bias, weights, x = Net(2, 3, 4, 5), random(3, 4), random(20, 6), random(2, 3, 4, 5)
    net.add("Bias", "bias_param { axis: 1 num_axes: 2 }", weights=[bias])
    net.add("Split", tops=["kept", "dropped"])
    net.add(
        "InnerProduct",
        "inner_product_param { num_output: 6 axis: -2 transpose: true bias_term: false }",
        weights=[weights],
    )
    net.layers.append(("silence", "Silence", 'bottom: "dropped"'))
    assert_close(demitasse.load(*net.write(tmp_path))(x), (x + bias[..., None]).reshape(2, 3, 20) @ weights)


def test_the_translator_is_a_program(tmp_path):
    files, x = alexnet().write(tmp_path), random(1, 3, 35, 35)
    nets = [tmp_path / "init.pb", tmp_path / "predict.pb"]
    flags = ["--init_net", nets[0], "--predict_net", nets[1]]
    subprocess.run([sys.executable, "-m", "caffe2.python.caffe_translator", *files, *flags], check=True)
    assert_close(demitasse.load(*nets)(x), by_opencv(files, x))


def test_a_folder_gives_its_net_for_deployment_and_a_training_net_its_test_phase(tmp_path):
    net = alexnet()
    deploy, weights = net.write(tmp_path)
    data = 'layer {{ name: "d" type: "Data" top: "data" top: "label" include {{ phase: {} }} }}'
    only_training = 'layer { name: "p" type: "Python" bottom: "data" top: "data" include { phase: TRAIN } }'
    loss = 'layer { name: "loss" type: "SoftmaxWithLoss" bottom: "layer7" bottom: "label" top: "loss" }'
    layers = [line for line in deploy.read_text().splitlines() if line.startswith("layer")]
    lines = [data.format("TRAIN"), data.format("TEST"), only_training, *layers[:-1], loss]
    (tmp_path / "train_val.prototxt").write_text("\r\n".join(lines), encoding="utf-8-sig")
    (tmp_path / "solver.prototxt").write_text('net: "train_val.prototxt"')
    x, labels = random(*net.shape), np.float32([1, 4])
    assert command("inspect", tmp_path, "--json")["inputs"][0]["shape"] == [1, 3, 35, 35]
    shares = demitasse.load(tmp_path)(x).numpy()
    wanted = -np.log(shares[[0, 1], [1, 4]]).mean()
    assert demitasse.load(tmp_path / "train_val.prototxt", weights)(x, labels).item() == pytest.approx(wanted, 1e-4)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"LRN"', '"Normalize" norm_param { across_spatial: false }', r'not supported: \{"Normalize"\}'),
        ("pool: MAX", "pool: MAX torch_pooling: true", r'Pooling layer "layer3".*"torch_pooling"'),
        ("num_output: 10", "num_output: 11", r'InnerProduct layer "layer5".*\[10, 384\], but num_output is 11'),
        ('name: "layer4"', 'name: "renamed"', r'"renamed".*the weights hold 0 blobs'),
        ('bottom: "layer3"', 'bottom: "layr3"', r'(?s)"layr3".*did you mean "layer3"'),
        ("local_size: 5 alpha: 0.1 beta: 0.75 }", "local_size: 5", r"deploy.prototxt.*line 9.*never closed"),
    ],
)
def test_what_cannot_be_translated_is_named(tmp_path, old, new, message):
    deploy, weights = alexnet().write(tmp_path)
    deploy.write_text(deploy.read_text().replace(old, new))
    with pytest.raises(RuntimeError, match=message):
        demitasse.load(deploy, weights)


class Message(SimpleNamespace):
    """Stands in for Caffe's `NetParameter`."""

    def __str__(self):
        return self.text

    def SerializeToString(self):
        return caffemodel({})


def test_a_registered_function_translates_its_type_of_layer(monkeypatch):
    monkeypatch.setattr(caffe_translator.TranslatorRegistry, "registry_", {})

    @caffe_translator.TranslatorRegistry.Register("Gain")
    def gain(layer, blobs, is_test, **_):
        operator = caffe_translator.BaseTranslate(layer, "Mul")
        operator.input.append("gain")
        caffe_translator.AddArgument(operator, "broadcast", 1)
        return operator, [utils.NumpyArrayToCaffe2Tensor(blobs[0].ravel(), "gain")]

    three = SimpleNamespace(num=1, channels=1, height=1, width=1, data=[3.0])
    layer = SimpleNamespace(name="g", type="Gain", bottom=["x"], top=["h"], blobs=[three])
    text = (
        'input: "x" layer { name: "g" type: "Gain" bottom: "x" top: "h" } layer { type: "ReLU" bottom: "h" top: "y" }'
    )
    message = Message(text=text, layers=[], layer=[layer])
    net, weights = caffe_translator.TranslateModel(message, message)
    init = caffe_translator.ConvertTensorProtosToInitNet(weights, "x")
    assert workspace.Predictor(init, net).run([np.float32([-1, 2])])[0].tolist() == [0, 6]


def test_the_manual_lists_the_layers():
    page = (Path(__file__).parents[2] / "docs" / "converting.md").read_text()
    listed = re.search(r"These types of layer are read:\n\n(.*?)\.\n", page, re.DOTALL)[1]
    assert listed.replace("\n", " ").split(", ") == _native.caffe_layer_types()
