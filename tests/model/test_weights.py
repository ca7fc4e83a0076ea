import collections
import os
import pickle
import struct

import numpy as np
import pytest
import safetensors.numpy
from nets import WEIGHTS, assert_close, classifier, classify_in_torch, random, write_model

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


def test_python_2_weights_fit_a_net_with_a_name_scope(tmp_path):
    with core.NameScope("gpu_0"):
        write_model(tmp_path, classifier())
    (tmp_path / "model.pkl").write_bytes(python2_pickle(WEIGHTS))
    assert_close(pickle.loads(python2_pickle(WEIGHTS), encoding="latin1")["blobs"]["fc_w"], WEIGHTS["fc_w"])
    assert_close(demitasse.load(tmp_path / "model.pkl", tmp_path / "predict_net.pb")(DATA), classify_in_torch(DATA))


def test_npz_and_safetensors_stand_in_too(folder):
    np.savez(folder / "weights.npz", **ODD)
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
