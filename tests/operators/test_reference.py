import runpy
from pathlib import Path


def test_the_reference_is_current():
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "operator_reference.py"))
    assert tool["PAGE"].read_text() == tool["page"](), "run `python tools/operator_reference.py`"
