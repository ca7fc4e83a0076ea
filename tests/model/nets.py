"""Small nets for the tests of models and of the command."""

import numpy as np
import torch
from torch.nn import functional

from caffe2.proto import caffe2_pb2
from caffe2.python import core

op = core.CreateOperator


def fill(name, value):
    kind = {"float32": "", "float64": "Double", "int32": "Int", "int64": "Int64", "bool": "Bool"}[value.dtype.name]
    return op(f"GivenTensor{kind}Fill", [], name, shape=value.shape, values=value.ravel())


def write_model(folder, operators, weights=None, init=(), **fields):
    fills = [fill(name, value) for name, value in (weights or {}).items()]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "init_net.pb").write_bytes(caffe2_pb2.NetDef(name="init", op=[*fills, *init]).SerializeToString())
    (folder / "predict_net.pb").write_bytes(caffe2_pb2.NetDef(op=operators, **fields).SerializeToString())
    return folder


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


WEIGHTS = {"conv_w": random(5, 3, 3, 3), "conv_b": random(5), "fc_w": random(7, 5), "fc_b": random(7)}


def classifier():
    return [
        op("Conv", ["data", "conv_w", "conv_b"], "conv", kernel=3, stride=2),
        op("Relu", "conv", "conv"),
        op("MaxPool", "conv", "pooled", kernel=2, stride=2, legacy_pad=3),
        op("AveragePool", "pooled", "mean", global_pooling=True),
        op("Dropout", "mean", ["mean", "mask"], is_test=True),
        op("FC", ["mean", "fc_w", "fc_b"], "scores"),
    ]


def classify_in_torch(data, **changed):
    w = {name: torch.tensor(value) for name, value in (WEIGHTS | changed).items()}
    x = functional.conv2d(torch.tensor(data), w["conv_w"], w["conv_b"], stride=2).relu()
    return functional.linear(functional.max_pool2d(x, 2, ceil_mode=True).mean((2, 3)), w["fc_w"], w["fc_b"]).numpy()


def assert_close(found, wanted, tolerance=1e-4):
    found, wanted = np.asarray(found), np.asarray(wanted)
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance)
