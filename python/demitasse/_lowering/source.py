"""Completes generated code with the helpers that it calls, and runs it."""

import ast
import hashlib
import linecache
import re
from pathlib import Path
from typing import Any

_IMPORTS = """import json
import math
from collections.abc import Callable
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch import nn"""


def _functions(file: str) -> dict[str, str]:
    source = Path(__file__).with_name(file).read_text(encoding="utf-8")
    lines, definitions = source.splitlines(), ast.parse(source).body
    functions = (node for node in definitions if isinstance(node, ast.FunctionDef))
    return {node.name: "\n".join(lines[node.lineno - 1 : node.end_lineno]) for node in functions}


_FILES = sorted(path.name for path in Path(__file__).parent.glob("*helpers.py"))
HELPERS = {name: source for file in _FILES for name, source in _functions(file).items()}


def _needed_by(source: str) -> list[str]:
    """The helpers that some source calls, and those that they call."""
    found: dict[str, str] = {}
    waiting = [source]
    while waiting:
        for name in re.findall(r"(?<![\w.])(\w+)\(", waiting.pop()):
            if name in HELPERS and name not in found:
                found[name] = HELPERS[name]
                waiting.append(HELPERS[name])
    return [found[name] for name in sorted(found)]


def with_helpers(*parts: str) -> str:
    """A file of these definitions, with the helpers and the imports that they need."""
    body = "\n\n\n".join([*parts, *_needed_by("\n".join(parts))])
    imports = [line for line in _IMPORTS.split("\n") if not line or re.search(rf"\b{line.split()[-1]}\b", body)]
    return "\n".join(imports).strip() + f"\n\n\n{body}\n"


def executed(source: str) -> dict[str, Any]:
    """What some source defines. Tracebacks and debuggers can show its lines."""
    name = f"<demitasse {hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()[:12]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    definitions: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, name, "exec"), definitions)
    return definitions
