"""Whatever the CPU runs, a GPU runs too: each example and its gradient, with other types and with an empty batch."""

import re

import numpy as np
import pytest
from sweep import GPU, NAMES, assert_same, cases, run

# Their examples have lengths and indices of different sizes, so emptying one makes them invalid.
NO_EMPTY_BATCH = re.compile("(Sparse)?Lengths.*(Sum|Mean)Gradient")


def as_type(dtype):
    """Distinct whole numbers above zero are valid for most operators, have no ties, and are exact in every type."""

    def vary(arrays):
        varied, start = dict(arrays), 1
        for name, array in arrays.items():
            if array.dtype == np.float32:
                ranks = array.ravel().argsort().argsort().reshape(array.shape)
                varied[name] = np.asarray((start + ranks) % 128, dtype)
                start += array.size
        return varied

    return vary


def empty_batch(arrays):
    batch = next(iter(arrays.values()), np.zeros(())).shape[:1]
    return {name: array[:0] if batch and array.shape[:1] == batch else array for name, array in arrays.items()}


def assert_all_run(name, vary):
    for _, operator, arrays, wanted in cases(name, vary):
        assert_same(operator, run(operator, arrays, GPU).outputs, wanted)


# Resize would take the whole numbers for its scales, and rounds a tie between two integers either way.
@pytest.mark.parametrize("name", [name for name in NAMES if name != "onnx::Resize"])
def test_other_types(name):
    for dtype in (np.float64, np.float16, np.int32, np.int64, np.uint8, np.uint16, np.bool_):
        assert_all_run(name, as_type(dtype))


@pytest.mark.parametrize("name", [name for name in NAMES if not NO_EMPTY_BATCH.fullmatch(name)])
def test_an_empty_batch(name):
    assert_all_run(name, empty_batch)
