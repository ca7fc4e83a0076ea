"""Runs commands, and draws them with their output as the terminal that the README shows."""

import argparse
import subprocess
from html import escape
from pathlib import Path

MARGIN, LINE, LETTER = 16, 18, 7.9


def transcript(commands: list[str]) -> list[str]:
    lines = []
    for command in commands:
        output = subprocess.check_output(command, shell=True, text=True)
        lines += [*f"$ {command}".splitlines(), *output.splitlines(), ""]
    return lines[:-1]


def drawing(lines: list[str]) -> str:
    width, height = round(max(map(len, lines)) * LETTER) + 2 * MARGIN, len(lines) * LINE + 2 * MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" xml:space="preserve"',
        ' font-family="Menlo, Consolas, DejaVu Sans Mono, monospace" font-size="13">',
        '<rect width="100%" height="100%" rx="8" fill="#26201c"/>',
    ]
    for number, line in enumerate(lines):
        is_typed = line.startswith("$ ") or lines[number - 1].endswith("\\")
        place = f'x="{MARGIN}" y="{MARGIN + number * LINE + 13}"'
        parts.append(f'<text {place} fill="{"#f0b37e" if is_typed else "#ece5de"}">{escape(line)}</text>')
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("commands", nargs="+")
    options = parser.parse_args()
    options.picture.write_text(drawing(transcript(options.commands)))
