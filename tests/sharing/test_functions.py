import re
from pathlib import Path

import numpy as np
import pytest
import torch
from function_cases import CASES, check

import demitasse
from demitasse import _functions


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("case", CASES)
def test_values_types_and_gradients_are_pytorch_s(case, dtype):
    check(case, dtype)


@pytest.mark.parametrize("dtype", ["float16", "int32", "int64"])
@pytest.mark.parametrize(
    "case",
    [
        "a.exp(), a.sigmoid(), a.relu(), a.floor(), a.sign(), a.trunc(), a.clamp(-1, 2), a.clamp(0.5), a.maximum(b)",
        "a % 3, a % -3, a.fmod(2), a.detach() // 2, a.detach() // -2, a.detach() // 1.5",
        "a.div(2, rounding_mode='trunc')",
        "a.cumsum(1), a.cumprod(0), a.prod(1), a.amax(1)",
        "a.sort(dim=1, stable=True), a.gather(0, i), a.tril(), a.flip(1)",
        "lib.where(a > 0, a, 2), lib.where(a > 0, a, 2.5), a.masked_fill(b > 0, 1), a.isnan(), a.logsumexp(1)",
    ],
)
def test_other_types(case, dtype):
    check(case, dtype)


@pytest.mark.parametrize(
    "case",
    [
        "x.relu(), x.clamp(-1, 1), x.maximum(y), x.sigmoid(), x.tanh(), x.sign(), x.isclose(x), x.isfinite()",
        "x // y, y // x, x % y, y % x, x // 0, x.sort(), x.topk(2), x.amax(0), x[1:].logsumexp(0), x[2:].softmax(0)",
        "e.sort(), e.softmax(1), e.cumsum(1), e.prod(1), e.exp(), e.flip(1), e.split(2, 1), e.logsumexp(1)",
        "s.sort(), s.cumsum(0), s.prod(), s.amax(), s.exp(), s.flip(0), s.norm(), s.clamp(0, 1), s.repeat(2)",
    ],
)
def test_special_values_empty_tensors_and_scalars(case):
    given = {"x": [np.nan, np.inf, -np.inf, -1.0, 0.0], "y": [1.0, 2, -2, np.inf, 3], "e": [[], []], "s": 3.0}
    ours, theirs = (eval(case, {name: lib.tensor(x) for name, x in given.items()}) for lib in (demitasse, torch))
    for position, (found, wanted) in enumerate(zip(ours, theirs, strict=True)):
        for pair in zip(found, wanted, strict=True) if isinstance(wanted, tuple) else [(found, wanted)]:
            np.testing.assert_allclose(
                *(each.numpy() for each in pair), 1e-6, err_msg=f"result {position}", strict=True
            )


def test_every_function_and_method_has_a_case():
    called = set(re.findall(r"\.(\w+)", " ".join(CASES)))
    assert {name for name in _functions.FUNCTIONS | _functions.METHODS if not name.startswith("__")} <= called


def test_a_later_write_does_not_change_a_gradient():
    leaf = demitasse.tensor([1.0, 2.0], requires_grad=True)
    x, mask, index = leaf * 1, demitasse.tensor([True, False]), demitasse.tensor([1, 1])
    total = x.sin().sum() + demitasse.where(mask, x, 0).sum() + x.gather(0, index).sum()
    for each in (x, mask, index):
        each.detach().zero_()
    total.backward()
    np.testing.assert_allclose(leaf.grad, np.cos([1, 2]) + np.array([1, 2]), 1e-6)


def test_numpy_s_functions_take_tensors():
    array = np.float32([[1, 5, 3], [4, 2, 6]])
    calls = """mean(x,axis=1) sum(x,0) max(x) std(x) argmax(x,axis=-1) clip(x,2,4) exp(x) reshape(x,-1) transpose(x)
        squeeze(x) concatenate([x,x]) round(x) sort(x) any(x) cumsum(x) repeat(x,2) where(x>2,x,0) linalg.norm(x)"""
    for text in calls.split():
        found, wanted = (eval(f"np.{text}", {"np": np, "x": x}) for x in (demitasse.tensor(array), array))
        np.testing.assert_array_equal(found, wanted, text, strict=True)


def test_the_division_signs_work_in_place():
    array = np.int64([7, -7])
    x = demitasse.from_numpy(array)
    x //= 2
    x %= 3
    assert array.tolist() == [0, 2]
    with pytest.raises(RuntimeError, match=r"float32 .* does not fit in"):
        x //= 0.5


def test_new_tensors():
    assert demitasse.Tensor([1, 2]).tolist() == [1.0, 2.0] and demitasse.Tensor([1]).dtype is demitasse.float32
    assert demitasse.Tensor(2, 3).shape == (2, 3) and demitasse.Tensor().shape == (0,)
    for text in ["eye(2, 3)", "linspace(0, 1, 5)"]:
        np.testing.assert_array_equal(eval(f"demitasse.{text}").numpy(), eval(f"torch.{text}").numpy(), strict=True)
    demitasse.manual_seed(0)
    assert set(demitasse.randint(3, (200,)).tolist()) == {0, 1, 2}
    assert set(demitasse.randint(-1, 1, size=(200,), dtype=demitasse.int8).tolist()) == {-1, 0}
    order = demitasse.randperm(50).tolist()
    assert order != sorted(order) == list(range(50))
    assert demitasse.randn_like(demitasse.zeros(2, 3).double()).dtype is demitasse.float64
    with pytest.raises(RuntimeError, match="outside the range"):
        demitasse.randint(300, (2,), dtype=demitasse.uint8)


@pytest.mark.parametrize("path", ["nn.Module", "nn.Linear", "nn.functional.conv2d", "optim.SGD"])
def test_layers_and_optimizers_say_what_to_use(path):
    with pytest.raises(AttributeError, match=r"brew.*PyTorch"):
        eval(f"demitasse.{path}")


def test_a_pytorch_that_cannot_use_this_numpy_is_refused(monkeypatch):
    from demitasse import _torch

    def unavailable(self):
        raise RuntimeError("Numpy is not available")

    monkeypatch.setattr(torch.Tensor, "numpy", unavailable)
    with pytest.raises(ImportError, match=r"cannot use NumPy[\s\S]*numpy<2"):
        _torch._require_numpy_support()


def test_the_manual_lists_every_function():
    listed = set(re.findall(r"`(\w+)`", (Path(__file__).parents[2] / "docs/tensors.md").read_text()))
    assert _functions.FUNCTIONS.keys() - {"numel"} <= listed
