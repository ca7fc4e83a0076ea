"""Prints the manual's table from files that `inference.py --save` wrote, and draws a chart. It needs matplotlib."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

ENGINES = {"original": "Caffe2", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "product": "Demitasse"}
COLOURS = ["#c9c9c9", "#8fa9c4", "#4f7396", "#b5541c"]

Run = dict[str, dict[str, Any]]


def print_table(runs: list[Run]) -> None:
    """A cell has a figure for each run."""
    print(f"| Model | {' | '.join(ENGINES.values())} | Share of peak |\n|---|{'--:|' * (len(ENGINES) + 1)}")
    for model in runs[0]:
        results = [run[model] for run in runs]
        times = [[result["seconds"][engine] * 1e3 for result in results] for engine in ENGINES]
        peaks = [max(result["peak"] for result in run.values()) for run in runs]
        shares = [
            result["flops"] / result["seconds"]["product"] / peak for result, peak in zip(results, peaks, strict=True)
        ]
        cells = [[f"{time:.{int(time < 100)}f}" for time in row] for row in times] + [
            [f"{share:.0%}" for share in shares]
        ]
        print(f"| {model} | {' | '.join(' / '.join(cell) for cell in cells)} |")


def draw(run: Run, title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    for index, ((engine, name), colour) in enumerate(zip(ENGINES.items(), COLOURS, strict=True)):
        speeds = [result["seconds"]["original"] / result["seconds"][engine] for result in run.values()]
        places = [place + (index - 1.5) / 5 for place in range(len(run))]
        axes.bar_label(axes.bar(places, speeds, 0.19, label=name, color=colour), fmt="%.1f", fontsize=7)
    axes.set_xticks(range(len(run)), list(run), fontsize=8)
    axes.set(title=title, ylabel="times as fast as Caffe2")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(ENGINES), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--chart", type=Path, help="where to draw the last file's results")
    parser.add_argument("--title", default="")
    options = parser.parse_args()
    runs = [json.loads(file.read_text()) for file in options.files]
    print_table(runs)
    if options.chart:
        draw(runs[-1], options.title, options.chart)


if __name__ == "__main__":
    main()
