"""Writes docs/operators.md from the operators' declarations.

python tools/operator_reference.py
"""

import re
from collections import defaultdict
from pathlib import Path

from caffe2.python import workspace
from demitasse import _native

PAGE = Path(__file__).resolve().parents[1] / "docs" / "operators.md"

INTRODUCTION = """\
# Operators

`python tools/operator_reference.py` writes this page from the declarations in `crates/ops`.

The ports are an operator's inputs and outputs. A port that ends in `?` is optional, and one that ends in `...` may
repeat. Arguments in bold are required. An argument that is not listed is accepted and ignored, because real files carry
many that only tuned Caffe2's engines. `demitasse.ops` and the Rust training API warn about such arguments.

In the last column, "Gradient" says that the operator has one, and "ONNX" that it can be exported.
"GPU" says that it runs on [a GPU](devices.md), though perhaps not with every argument.
"""

_MARKS = {"required": "", "optional": "?", "one or more": "...", "any number": "?..."}
# The declarations give each default as Rust source.
_PYTHON_SPELLINGS = {
    "true": "True",
    "false": "False",
    "DType::F32": "core.DataType.FLOAT",
    "DType::I32": "core.DataType.INT32",
    "LegacyPad::Explicit": "0",
    "Mode::Constant": '"constant"',
    "Order::Nchw": '"NCHW"',
    "String::new()": '""',
    "f32::MAX": "3.4028235e38",
    "f32::MIN": "-3.4028235e38",
    "f32::NEG_INFINITY": "-math.inf",
    "i32::MAXasusize": "2**31-1",
    "i64::MAX": "2**63-1",
    "vec![0]": "[0]",
    "vec![1.0;4]": "[1.0]*4",
}


def ports(listed: list[tuple[str, str]]) -> str:
    return ", ".join(name + _MARKS[remark] for name, remark in listed) or "nothing"


def argument(declared: _native.OpSchemaArgument) -> str:
    default = declared.description.partition(", by default ")[2]
    default = _PYTHON_SPELLINGS.get(default, default)
    assert not re.search(r"::|!|[a-z]asusize", default), f"add Python's spelling of {default}"
    text = f"`{declared.name}={default}`" if default else f"`{declared.name}`"
    return f"**{text}**" if declared.required else text


def row(name: str) -> tuple[str, ...]:
    schema = _native.OpSchema.get(name)
    assert schema is not None
    abilities = {"Gradient": _native.operator_traits(name)[1], "ONNX": _native.operator_examples(name)[0]}
    abilities["GPU"] = _native.has_lowering(name)
    return (
        schema.doc.replace("|", "\\|"),
        f"{ports(schema.input_desc)} → {ports(schema.output_desc)}",
        " ".join(map(argument, schema.args)),
        ", ".join(ability for ability, is_there in abilities.items() if is_there),
    )


def table(titles: list[str], rows: dict[str, tuple[str, ...]]) -> str:
    """Operators that would have the same row share it."""
    names = defaultdict(list)
    for name, cells in rows.items():
        names[cells].append(f"`{name}`")
    lines = [titles, ["---"] * len(titles), *([" ".join(group), *cells] for cells, group in names.items())]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def page() -> str:
    rows = {name: row(name) for name in workspace.RegisteredOperators()}
    backward = {
        name: rows.pop(name)[1::2]
        for name in list(rows)
        if name.endswith("Gradient") and rows[name][3] in ("", "GPU") and name != "StopGradient"
    }
    sections = {
        "Catalogue": table(["Operator", "What it does", "Ports", "Arguments", "Has"], rows),
        "Gradient operators": table(["Operator", "Ports", "Has"], backward),
        "Left out": table(
            ["Operator", "Why, and what to use"], {name: (why,) for name, why in _native.operators_left_out()}
        ),
    }
    return INTRODUCTION + "".join(f"\n## {title}\n\n{text}" for title, text in sections.items())


if __name__ == "__main__":
    PAGE.write_text(page())
