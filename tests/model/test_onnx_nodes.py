"""ONNX's own node tests, for each operator that can be imported."""

import copy
import re
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests

import demitasse
from demitasse import _native

TYPES = {TensorProto.BOOL, TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16}
TYPES |= {getattr(TensorProto, f"{sign}INT{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)}
# Quantisation also takes these, and holds each integer in a byte.
SMALL_INTEGERS = {getattr(TensorProto, f"{sign}INT{bits}") for sign in ("", "U") for bits in (2, 4)}

# The operators of the preview domains that can be imported.
PREVIEWS = {"Adagrad", "Adam", "FlexAttention", "Momentum"}

LEFT_OUT = [
    # Only inference can be imported.
    "test_training_dropout.*",
    # They expect the draws of NumPy's generator.
    "test_bernoulli.*",
    # They expect 1.9e-7, a rounding error of float32, where the result is 0.
    "test_dft_inverse(_opset19)?",
    # It expects the roundings of float16 in every step. Two results are one unit in the last place away.
    "test_attention_4d_causal_fp16_expanded",
]


def nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes(attribute.g)


def element_type(declared):
    kind = declared.WhichOneof("value")
    return declared.tensor_type.elem_type if kind == "tensor_type" else element_type(getattr(declared, kind).elem_type)


def cases_by_operator():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    found, importable = defaultdict(list), {*_native.importable_operators(), *PREVIEWS}
    for case in cases:
        graph = case.model.graph
        types = TYPES | SMALL_INTEGERS if graph.node[0].op_type.endswith("uantizeLinear") else TYPES
        is_plain = all(element_type(port.type) in types for port in [*graph.input, *graph.output])
        is_left_out = re.fullmatch("|".join(LEFT_OUT), case.name)
        if is_plain and {node.op_type for node in nodes(graph)} <= importable and not is_left_out:
            found[graph.node[0].op_type if len(graph.node) == 1 else "compositions"].append(case)
    return found


CASES = cases_by_operator()


def as_array(value):
    if value is None or isinstance(value, list):
        return value and [as_array(each) for each in value]
    array = numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)
    return array.astype(array.dtype.name[:-1] + "8") if re.fullmatch("u?int[24]", array.dtype.name) else array


def as_tensor(array):
    is_bfloat = isinstance(array, np.ndarray) and array.dtype.name == "bfloat16"
    return demitasse.tensor(array.astype(np.float32)).to(demitasse.bfloat16) if is_bfloat else array


def compare(found, wanted, case):
    if wanted is None:
        assert found is None
    elif isinstance(wanted, list):
        for pair in zip(found, wanted, strict=True):
            compare(*pair, case)
    else:
        assert (str(found.dtype).rpartition(".")[2], found.shape) == (wanted.dtype.name, wanted.shape)
        if wanted.dtype.kind in "iub":
            np.testing.assert_array_equal(found.numpy(), wanted)
        else:
            # ONNX's runner allows bfloat16 as much.
            rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol
            np.testing.assert_allclose(found.double().numpy(), wanted.astype(float), rtol=rtol, atol=case.atol)


def check(case, path, threads):
    onnx.save(case.model, path)
    model = demitasse.load(path, threads=threads)
    for inputs, outputs in case.data_sets:
        results = model.run({port.name: as_tensor(as_array(x)) for port, x in zip(model.inputs, inputs, strict=True)})
        compare(list(results.values()), as_array(list(outputs)), case)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("operator", sorted(CASES))
def test_onnx_s_own_cases_pass(operator, threads, tmp_path):
    failures = []
    for case in CASES[operator]:
        try:
            _native.call_on_smallest_tasks(threads, partial(check, case, tmp_path / "model.onnx", threads))
        except (AssertionError, RuntimeError) as error:
            failures.append(f"{case.name}: {' '.join(str(error).split())[:400]}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("operator", sorted(CASES))
def test_ranks_need_not_be_declared(operator, tmp_path):
    for case in map(copy.deepcopy, [CASES[operator][0], CASES[operator][-1]]):
        for port in case.model.graph.input:
            if port.type.HasField("tensor_type"):
                port.type.tensor_type.ClearField("shape")
        check(case, tmp_path / "model.onnx", 1)


def test_every_operator_has_cases():
    reached = {node.op_type for cases in CASES.values() for case in cases for node in nodes(case.model.graph)}
    # ONNX has no case for these that can pass, so other files test them.
    others = {"Bernoulli", "ConcatFromSequence", "MaxRoiPool", "Multinomial", "SequenceErase"}
    others |= {f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")}
    assert set(_native.importable_operators()) - reached == others


def test_the_manual_lists_them():
    page, names = (Path(__file__).parents[2] / "docs/converting.md").read_text(), _native.importable_operators()
    assert f"These {len(names)} operators can be imported: {', '.join(names)}." in " ".join(page.split())
