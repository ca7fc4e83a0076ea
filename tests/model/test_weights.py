import collections
import datetime
import os
import pickle
import struct
from functools import partial

import numpy as np
import pytest
import safetensors.numpy
from nets import WEIGHTS, assert_close, classifier, classify_in_torch, op, random, write_model

import demitasse
from caffe2.python import core

DATA = random(1, 3, 9, 9)
ODD = WEIGHTS | {
    "conv_w": np.asfortranarray(WEIGHTS["conv_w"]),
    "conv_b": WEIGHTS["conv_b"].astype(">f4"),
    "fc_w": WEIGHTS["fc_w"].astype("d"),
    "unused_momentum": np.zeros((0, 2), "i"),
}


def python2_pickle(weights):
    """What cPickle wrote with protocol 2, in which names and data are byte strings."""

    def string(value):
        return b"T" + struct.pack("<I", len(value)) + value

    def array(value):
        shape = b"(" + b"".join(b"\x8a\x01" + bytes([size]) for size in value.shape) + b"t"
        dtype = b"cnumpy\ndtype\nU\x02f4K\x00K\x01\x87R(K\x03U\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        empty = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        return empty + b"(K\x01" + shape + dtype + b"\x89" + string(value.tobytes()) + b"tb"

    entries = b"".join(string(name.encode()) + array(value) for name, value in weights.items())
    return b"\x80\x02}q\x01(U\x03cfgS'MODEL:\\n  \\x41'\nU\x05blobs}(" + entries + b"uu."


@pytest.fixture
def folder(tmp_path):
    (write_model(tmp_path, classifier()) / "init_net.pb").unlink()
    return tmp_path


@pytest.mark.parametrize("protocol", range(6))
def test_a_pickle_of_any_protocol_stands_in_for_the_init_net(folder, protocol):
    contents = {"cfg": "café\n", "step": np.int64(3), "rate": 0.5, "blobs": collections.OrderedDict(ODD)}
    (folder / "model.pkl").write_bytes(pickle.dumps(contents, protocol))
    assert_close(demitasse.load(folder)(DATA), classify_in_torch(DATA))


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("container", [dict, collections.OrderedDict, partial(collections.defaultdict, list)])
def test_any_dictionary_of_arrays_opens(tmp_path, protocol, container):
    cube = random(2, 3, 4)
    frozen = cube.copy()
    frozen.flags.writeable = False
    arrays = {
        "rotated": cube.transpose(1, 2, 0),
        "reversed": cube.T,
        "strided": cube[:, ::-1, ::2],
        "frozen": frozen,
        "shared": frozen,
        "swapped": cube.astype(">f4").transpose(2, 0, 1),
        "no axes": np.array(2.5, "f"),
        "scalar": np.float32(1.5),
        "blobs": np.arange(256, dtype="u1"),
        "matrix": cube[0].view(np.matrix),
        np.str_("näme"): cube > 0,
    }
    others = [np.array(["cat"]), np.array([None, {}]), np.zeros(2, "f,i").view(np.recarray), np.ones(2, "F")]
    others += [np.datetime64("2020"), np.array(["cat"], "T"), np.dtype("f"), datetime.datetime(2020, 1, 1)]
    others += [{1}, frozenset("a"), 1j, 1 << 3000, bytearray(b"a"), b"", range(3), list(range(100))]
    (tmp_path / "weights").write_bytes(pickle.dumps(container(arrays | dict(enumerate(others))), protocol))
    operators = [op("Copy", str(name), f"{name} copy") for name in arrays]
    net = write_model(tmp_path, [*operators, op("Copy", "x", "y")]) / "predict_net.pb"
    found = demitasse.load(tmp_path / "weights", net).run({"x": cube})
    for name, array in arrays.items():
        copy = found[f"{name} copy"].numpy()
        assert copy.shape == array.shape
        np.testing.assert_array_equal(copy, array)


def test_python_2_weights_fit_a_net_with_a_name_scope(tmp_path):
    with core.NameScope("gpu_0"):
        write_model(tmp_path, classifier())
    (tmp_path / "model.pkl").write_bytes(python2_pickle(WEIGHTS))
    assert_close(pickle.loads(python2_pickle(WEIGHTS), encoding="latin1")["blobs"]["fc_w"], WEIGHTS["fc_w"])
    assert_close(demitasse.load(tmp_path / "model.pkl", tmp_path / "predict_net.pb")(DATA), classify_in_torch(DATA))


def test_npz_and_safetensors_stand_in_too(folder):
    np.savez(folder / "weights.npz", classes=np.array(["cat"]), **ODD)
    safetensors.numpy.save_file(WEIGHTS, folder / "weights.safetensors")
    for name in ("weights.npz", "weights.safetensors"):
        assert_close(demitasse.load(folder / name, folder / "predict_net.pb")(DATA), classify_in_torch(DATA))
    with pytest.raises(RuntimeError, match="2 files of weights"):
        demitasse.load(folder)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_pickle_never_runs_code(folder, protocol):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "made"),)

    (folder / "model.pkl").write_bytes(pickle.dumps({"blobs": MakesFolder()}, protocol))
    with pytest.raises(RuntimeError, match=r"would call .*mkdir"):
        demitasse.load(folder)
    assert not (folder / "made").exists()


def test_a_damaged_pickle_is_an_error_and_no_crash(folder):
    whole, generator = python2_pickle({"fc_b": WEIGHTS["fc_b"]}), np.random.default_rng(0)
    for position in range(2, len(whole)):
        (folder / "model.pkl").write_bytes(whole[:position])
        with pytest.raises(RuntimeError, match=r"model\.pkl"):
            demitasse.load(folder)
        (folder / "model.pkl").write_bytes(whole[:position] + generator.bytes(1) + whole[position + 1 :])
        try:
            demitasse.load(folder)
        except RuntimeError as error:
            assert "internal error" not in str(error)
