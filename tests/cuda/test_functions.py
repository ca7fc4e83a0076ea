import pytest
from function_cases import CASES, check

from demitasse import _native


@pytest.mark.parametrize("case", CASES)
def test_values_types_and_gradients_are_pytorch_s(case):
    before = _native.fallback_count()
    check(case, "float32", "cuda")
    assert _native.fallback_count() == before
