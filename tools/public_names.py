"""Lists the modules of the original Caffe2, and their public names, that Demitasse lacks for no stated reason.

    python tools/public_names.py ORIGINAL_PYTHON

A public name is a function or a class that a module defines, a method of such a class, or anything in `workspace.C`.
"""

# The original runs this file too, on Python 3.9.
from __future__ import annotations

import argparse
import contextlib
import fnmatch
import importlib.util
import inspect
import json
import subprocess
import sys
from pathlib import Path

from google.protobuf.message import Message

EXTENSION = "caffe2.python._import_c_extension"
REASONS = Path(__file__).with_name("public_names.toml")


def names_in(module_name: str) -> list[str]:
    names = []
    for name, value in vars(importlib.import_module(module_name)).items():
        is_defined_here = getattr(value, "__module__", None) == module_name or module_name == EXTENSION
        if name.startswith("_") or inspect.ismodule(value) or not is_defined_here:
            continue
        names.append(name)
        if inspect.isclass(value):
            names += [f"{name}.{member}" for member in vars(value) if not member.startswith("_")]
    return names


def modules_of_package() -> list[str]:
    root = Path(importlib.import_module("caffe2").__file__).parent
    files = [file.relative_to(root.parent).with_suffix("") for file in sorted(root.rglob("*.py"))]
    names = [".".join(file.parts).removesuffix(".__init__") for file in files]
    patterns = ["*_test", "*_test.*", "*.test_*", "*.test", "*.test.*", "*_test_utils", "*._*", "*.serialized_test*"]
    return [name for name in names if not any(fnmatch.fnmatch(name, pattern) for pattern in patterns)] + [EXTENSION]


def ask(python: str, *modules: str) -> dict[str, list[str]]:
    output = subprocess.run([python, "-I", __file__, "--list", *modules], capture_output=True, text=True, check=True)
    return json.loads(output.stdout.splitlines()[-1])


def exists(module: str) -> bool:
    parent = module.rpartition(".")[0]
    if parent and not exists(parent):
        return False
    # A package can register further names for its modules when it is imported.
    importlib.import_module(parent or module)
    return importlib.util.find_spec(module) is not None


def has(module: str, name: str) -> bool:
    value = importlib.import_module(module)
    try:
        for part in name.split("."):
            # The fields of a message are attributes of its instances.
            value = getattr(value() if isinstance(value, type) and issubclass(value, Message) else value, part)
    except AttributeError:
        return False
    return True


def main() -> int:
    if sys.argv[1:2] == ["--list"]:
        listed = {module: [] for module in sys.argv[2:] or modules_of_package()}
        for module in sys.argv[2:]:
            # Some modules need packages that the original's environment lacks.
            with contextlib.suppress(ImportError):
                listed[module] = names_in(module)
        print("\n" + json.dumps(listed))
        return 0

    import tomllib

    from caffe2._left_out import reason_for

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("python", help="an interpreter that has the original")
    python = parser.parse_args().python
    wanted = [module for module in ask(python) if not reason_for(module)]
    missing = [module for module in wanted if not exists(module)]
    theirs = ask(python, *(module for module in wanted if module not in missing))
    for module, names in theirs.items():
        short = "C" if module == EXTENSION else module.removeprefix("caffe2.python.")
        lacking = [name for name in names if not has(module, name)]
        missing += [f"{short}.{name}" for name in lacking if name.partition(".")[0] not in set(lacking) - {name}]
    patterns = " ".join(entry["names"] for entry in tomllib.loads(REASONS.read_text())["left_out"]).split()
    unlisted = [name for name in missing if not any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]
    print(*unlisted, sep="\n")
    total = sum(map(len, theirs.values()))
    listed = len(missing) - len(unlisted)
    print(f"of {total} public names, {listed} are left out for a reason, and {len(unlisted)} otherwise")
    return int(bool(unlisted))


if __name__ == "__main__":
    sys.exit(main())
