"""Arithmetic on every type of number, against NumPy. Narrow types are computed in wider ones."""

import numpy as np
import pytest

import demitasse

TYPES = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]
BINARY = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mod": np.mod,
    "Fmod": np.fmod,
    "Less": np.less,
    "Equal": np.equal,
}


def run(name, *inputs, **arguments):
    return getattr(demitasse.ops, f"onnx::{name}")(*map(demitasse.tensor, inputs), **arguments).numpy()


def numbers(dtype, *shape):
    """No zeros. Integers cover their whole type, so that sums and products wrap."""
    generator = np.random.default_rng(shape)
    if dtype.startswith("f"):
        return generator.uniform(-9, 9, shape).astype(dtype)
    return generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype) | 1


def assert_same(found, wanted):
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    if wanted.dtype.kind == "f":
        np.testing.assert_allclose(found, wanted, rtol=8 * np.finfo(wanted.dtype).eps)
    else:
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", BINARY)
def test_functions_of_two_numbers(name, dtype):
    a, b = numbers(dtype, 3, 1, 5), numbers(dtype, 4, 1)
    assert_same(run(name, a, b), BINARY[name](a, b))


@pytest.mark.parametrize("dtype", TYPES)
def test_reductions(dtype):
    x, axes = abs(numbers(dtype, 2, 3)), np.int64([1])
    assert_same(run("ReduceSum", x, axes, keepdims=0), x.sum(1, dtype))
    assert_same(run("ReduceProd", x, axes, keepdims=0), x.prod(1, dtype))
    assert_same(run("ReduceMax", x, axes, keepdims=0), x.max(1))
    assert_same(run("CumSum", x, axes), x.cumsum(1, dtype))


@pytest.mark.parametrize("dtype", TYPES)
def test_the_extremes_of_nothing_are_the_limits_of_the_type(dtype):
    limits = (-np.inf, np.inf) if dtype.startswith("f") else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    found = [run(name, np.zeros(0, dtype), np.int64([0])).item() for name in ("ReduceMax", "ReduceMin")]
    assert tuple(found) == limits


def test_a_mean_does_not_overflow():
    assert run("ReduceMean", np.int32([2**31 - 1, 2**31 - 3]), np.int64([0])).item() == 2**31 - 2


def test_negative_powers_of_integers_round_toward_zero():
    assert run("Pow", np.int32([1, -1, -1, 5]), np.int32([-2, -3, -2, -1])).tolist() == [1, -1, 1, 0]
    with pytest.raises(RuntimeError, match="negative power"):
        run("Pow", np.int32([0]), np.int32([-1]))
