import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["chainer_trains_torch", "torch_trains_chainer"])
def test_the_example_learns_the_digits(name, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))
    assert float(capsys.readouterr().out.split()[-1].rstrip("%")) > 88
