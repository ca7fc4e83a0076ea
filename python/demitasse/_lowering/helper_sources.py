"""The source of the functions that generated code may call. Reading it needs no torch."""

import ast
import re
from pathlib import Path


def _functions(file: str) -> dict[str, str]:
    source = Path(__file__).with_name(file).read_text(encoding="utf-8")
    lines, definitions = source.splitlines(), ast.parse(source).body
    functions = (node for node in definitions if isinstance(node, ast.FunctionDef))
    return {node.name: "\n".join(lines[node.lineno - 1 : node.end_lineno]) for node in functions}


HELPERS = _functions("helpers.py") | _functions("image_helpers.py")


def needed_by(source: str) -> list[str]:
    """The helpers that some source calls, and those that they call."""
    found: dict[str, str] = {}
    waiting = [source]
    while waiting:
        for name in re.findall(r"(?<![\w.])(\w+)\(", waiting.pop()):
            if name in HELPERS and name not in found:
                found[name] = HELPERS[name]
                waiting.append(HELPERS[name])
    return [found[name] for name in sorted(found)]
