"""Einsum, the Fourier transforms, Unique and the random nodes, against NumPy."""

import numpy as np
import pytest
from graphs import assert_same, load, one_node, run, run_in_onnx_runtime
from nets import random


def prepare(kind, inputs, folder, outputs=1, **attributes):
    """A function that runs a model of one node."""
    source, feeds = one_node(kind, inputs, outputs, domain="", **attributes)
    model = load(source, folder)
    return lambda: run(model, feeds)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("bqhd, hdo -> obq", [(2, 4, 3, 5), (3, 5, 6)]),
        ("ij,jk,kl,l", [(2, 3), (3, 4), (4, 5), (5,)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("i...,...i->...", [(3, 2, 4), (4, 3)]),
        ("aB,Ab", [(2, 3), (4, 5)]),
        ("iji,jjk->ki", [(3, 2, 3), (2, 2, 4)]),
        ("iii", [(3, 3, 3)]),
        ("ij,ij->", [(1, 3), (3, 1)]),
        ("ab,cb,b->ca", [(2, 3), (4, 3), (3,)]),
        (",i->i", [(), (3,)]),
        ("abc,cd->d", [(2, 3, 4), (4, 5)]),
        ("ij,jk->ik", [(2, 0), (0, 3)]),
    ],
)
@pytest.mark.parametrize("dtype", ["f", "d", "i"])
def test_einsum(equation, shapes, dtype, tmp_path):
    inputs = [np.array(3 * random(*shape), dtype) for shape in shapes]
    wanted = np.asarray(np.einsum(equation, *inputs))
    for weights in [(), range(1, len(inputs))]:
        assert_same(prepare("Einsum", inputs, tmp_path, equation=equation, weights=weights)(), [wanted], 2e-4)


@pytest.mark.parametrize("equation", ["ij,jk", "ijk->i", "ij->ii", "ij->k", "i1->i", "......"])
def test_a_wrong_equation_is_refused(equation, tmp_path):
    with pytest.raises(RuntimeError, match=r"Einsum.*(term|equation|result)"):
        prepare("Einsum", [random(2, 2)], tmp_path, equation=equation)


def as_pairs(values):
    return np.stack([values.real, values.imag], -1)


@pytest.mark.parametrize("length", [None, 1, 6, 17, 400])
@pytest.mark.parametrize("axis", [0, -2])
def test_fourier_transforms(length, axis, tmp_path):
    x = random(9, 3, 12, 2).astype("d")
    signal = x[..., 0] + 1j * x[..., 1]
    along = (length, 0 if axis == 0 else 2)
    for inverse, onesided, given, wanted in [
        (0, 0, x, as_pairs(np.fft.fft(signal, *along))),
        (1, 0, x, as_pairs(np.fft.ifft(signal, *along))),
        (0, 1, x[..., :1], as_pairs(np.fft.rfft(signal.real, *along))),
        (1, 1, x, np.fft.irfft(signal, *along)[..., None]),
    ]:
        inputs = [given, None if length is None else np.array(length), np.array(axis)]
        assert_same(prepare("DFT", inputs, tmp_path, inverse=inverse, onesided=onesided)(), [wanted], 1e-12)


def test_short_time_transform(tmp_path):
    signal, window = random(2, 1000, 1), np.hanning(100).astype("f")
    frames = np.lib.stride_tricks.sliding_window_view(signal[..., 0], 100, axis=1)[:, ::33]
    wanted = as_pairs(np.fft.rfft(frames * window.astype("d"))).astype("f")
    assert_same(prepare("STFT", [signal, np.array(33), window], tmp_path)(), [wanted], 1e-6)


@pytest.mark.parametrize("sizes", [(80, 400, 16000, 0, 8000), (40, 2048, 44100, 20, 11025)])
def test_mel_weights(sizes, tmp_path):
    inputs = [np.array(size, "f" if position > 2 else "q") for position, size in enumerate(sizes)]
    wanted = run_in_onnx_runtime(*one_node("MelWeightMatrix", inputs, domain=""))
    assert_same(prepare("MelWeightMatrix", inputs, tmp_path)(), wanted)


@pytest.mark.parametrize("dtype", ["u1", "f", "q"])
@pytest.mark.parametrize("axis", [None, 0, -2])
def test_unique(axis, dtype, tmp_path):
    x = np.random.default_rng(0).integers(0, 2, (2, 40, 2)).astype(dtype)
    values, *lists = np.unique(x, True, True, True, axis)
    wanted = [values, *(indices.ravel() for indices in lists)]
    assert_same(prepare("Unique", [x], tmp_path, 4, axis=axis)(), wanted)


LIKE = np.zeros((200, 100), "d")


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes", "dtype", "mean", "deviation"),
    [
        ("RandomNormal", [], {"shape": [200, 100], "mean": 3.0, "scale": 2.0}, "f", 3, 2),
        ("RandomNormalLike", [LIKE], {"weights": [0]}, "d", 0, 1),
        ("RandomUniform", [], {"shape": [200, 100], "low": 2.0, "high": 5.0, "dtype": 10}, "e", 3.5, 0.866),
        ("RandomUniformLike", [LIKE], {"dtype": 1}, "f", 0.5, 0.289),
        ("Bernoulli", [LIKE + 0.2], {}, "d", 0.2, 0.4),
        ("Multinomial", [np.log(np.full((200, 3), [1, 2, 7], "f"))], {"sample_size": 100}, "i", 1.6, 0.663),
    ],
)
def test_random_nodes(kind, inputs, attributes, dtype, mean, deviation, tmp_path):
    draw = prepare(kind, inputs, tmp_path, seed=5.0, **attributes)
    (first,), (second,) = draw(), draw()
    assert (first.dtype, first.shape) == (np.dtype(dtype), (200, 100))
    np.testing.assert_allclose([first.mean(dtype="d"), first.std(dtype="d")], [mean, deviation], atol=deviation / 25)
    assert not np.array_equal(first, second)
    assert np.array_equal(prepare(kind, inputs, tmp_path, seed=5.0, **attributes)()[0], first)
    assert not np.array_equal(prepare(kind, inputs, tmp_path, **attributes)()[0], first)
