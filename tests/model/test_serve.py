import runpy
import sys
from pathlib import Path


def test_the_serving_example_prints_a_row_for_each_pool(folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["serve", str(folder), "--shape=1x3x9x9", "--requests=8", "--workers", "1", "3"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/serve.py"), run_name="__main__")
    rows = [list(map(float, line.split())) for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[0] for row in rows] == [1, 3]
    assert all(rate > 0 and median <= slow for _, _, rate, median, slow in rows)
