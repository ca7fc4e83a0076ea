"""Runs published Caffe2 programs on small made-up data, and says which of them get through.

    python tools/programs/run.py FOLDER [PROGRAM[:CASE] ...]

FOLDER holds the checkouts that docs/programs.md lists, each set up as its own instructions say. Each other file here
drives one program: `CHECKOUT` names its folder, and `CASES` maps names to functions that take that folder. A case runs
in a process and a working directory of its own, and fails by raising. It may return a line of figures, such as losses.
The operators that fell back from a GPU are listed after it.
"""

# The original Caffe2 can run the cases too, on Python 3.9, so that the figures can be compared.
from __future__ import annotations

import argparse
import importlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
FIGURES = "figures: "


def run_here(folder: Path, program: str, case: str) -> None:
    driver = importlib.import_module(program)
    figures = driver.CASES[case](folder / driver.CHECKOUT)
    print(f"\n{FIGURES}{figures or ''}", flush=True)


def run_apart(python: str, folder: Path, program: str, case: str, is_verbose: bool) -> bool:
    environment = {"DEMITASSE_PRETEND_GPUS": "2", "MPLBACKEND": "Agg", **os.environ}
    command = [python, __file__, "--here", str(folder), f"{program}:{case}"]
    with tempfile.TemporaryDirectory() as scratch:
        done = subprocess.run(command, cwd=scratch, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    lines = done.stdout.decode(errors="replace").splitlines()
    figures = [line[len(FIGURES) :] for line in lines if line.startswith(FIGURES)]
    passed = done.returncode == 0 and bool(figures)
    if is_verbose or not passed:
        print(*(lines if is_verbose else lines[-30:]), sep="\n")
    fallbacks = sorted(set(re.findall(r"(\S+) has no lowering", "\n".join(lines))))
    notes = [*figures[-1:], f"(on the CPU: {', '.join(fallbacks)})"] if fallbacks else figures[-1:]
    print("runs " if passed else "FAILS", f"{program}:{case}", *notes, flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("chosen", nargs="*", metavar="PROGRAM[:CASE]", help="all by default")
    parser.add_argument("--python", default=sys.executable, help="the interpreter that runs the cases")
    parser.add_argument("--verbose", action="store_true", help="show all that the programs print")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    folder = options.folder.resolve()
    if options.here:
        run_here(folder, *options.chosen[0].split(":", 1))
        return 0

    programs = sorted(path.stem for path in HERE.glob("[a-z]*.py") if path.stem != "run")
    results = []
    for choice in options.chosen or programs:
        program, _, case = choice.partition(":")
        if program not in programs:
            parser.error(f'there is no program "{program}"; there are {programs}')
        for name in [case] if case else importlib.import_module(program).CASES:
            results.append(run_apart(options.python, folder, program, name, options.verbose))
    print(f"{sum(results)} of {len(results)} cases run")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
