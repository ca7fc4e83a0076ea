"""Fetches pretrained models, from an address or a folder that holds a folder for each: NAME/predict_net.pb, and so on.

Caffe2's own host is gone, so there is no default. Give --source, or set CAFFE2_MODELS_SOURCE.
"""

import argparse
import json
import os
import re
import shutil
import sys
import tempfile
import urllib.request
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from caffe2.proto import caffe2_pb2

_NETS = ("predict_net.pb", "init_net.pb")
_TIMEOUT_SECONDS = 60

_PACKAGE = '''"""A pretrained model."""

from pathlib import Path

from caffe2.proto.caffe2_pb2 import NetDef

init_net = NetDef.FromString(Path(__file__).with_name("init_net.pb").read_bytes())
predict_net = NetDef.FromString(Path(__file__).with_name("predict_net.pb").read_bytes())
'''


def validModelName(name: str) -> bool:
    return re.fullmatch(r"[\w-]+(/[\w-]+)*", name, re.ASCII) is not None


def getURLFromName(name: str, filename: str, source: str | None = None) -> str:
    source = source or os.environ.get("CAFFE2_MODELS_SOURCE")
    if not source:
        raise RuntimeError(
            f'there is no place to get the model "{name}" from, since Caffe2\'s host is gone\n'
            "help: give an address or a folder as --source, or in CAFFE2_MODELS_SOURCE"
        )
    base = source if "://" in source else Path(source).resolve().as_uri()
    return f"{base.rstrip('/')}/{name}/{filename}"


def downloadFromURLToFile(url: str, filename: str | Path, show_progress: bool = True) -> None:
    if show_progress:
        print(f"fetching {url}", file=sys.stderr)
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            content = response.read()
    except (OSError, HTTPException) as error:
        raise RuntimeError(f"{url} cannot be fetched: {error}") from error
    Path(filename).write_bytes(content)


def _read_net(path: Path) -> caffe2_pb2.NetDef:
    try:
        return caffe2_pb2.NetDef.FromString(path.read_bytes())
    except DecodeError as error:
        raise RuntimeError(f"{path.name} is no Caffe2 net; an error page, or a pointer of Git LFS?") from error


def _fetch(name: str, files: Sequence[str], folder: Path, source: str | None) -> None:
    """Adds a model's files to a folder, but only once all of them have arrived."""
    if not validModelName(name):
        raise ValueError(f"{name!r} is no name of a model, which has only letters, digits, _, - and /")
    urls = {file: getURLFromName(name, file, source) for file in files}
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as draft:
        for file, url in urls.items():
            downloadFromURLToFile(url, Path(draft, file))
            if file in _NETS:
                _read_net(Path(draft, file))
        folder.mkdir(exist_ok=True)
        for file in files:
            shutil.move(Path(draft, file), folder / file)


def downloadModel(model: str, args: argparse.Namespace) -> None:
    """Puts a model's folder here or, with `args.install`, where `from caffe2.python.models import NAME` finds it."""
    folder = (Path(__file__).parent if args.install else Path()) / model
    if args.install and (folder.with_suffix(".py").exists() or (folder.exists() and not (folder / _NETS[0]).exists())):
        raise ValueError(f'a model cannot be installed as "{model}", which is a module of caffe2.python.models')
    if folder.exists() and not args.force:
        raise FileExistsError(f"{folder} exists; --force replaces the nets in it")
    _fetch(model, _NETS, folder, getattr(args, "source", None))
    if args.install:
        (folder / "__init__.py").write_text(_PACKAGE, encoding="utf-8")


class ModelDownloader:
    """Keeps models in the folder that an environment variable names, or else in `~/.caffe2/models`."""

    def __init__(self, model_env_name: str = "CAFFE2_MODELS") -> None:
        self.model_env_name = model_env_name

    def _model_dir(self, model: str) -> str:
        home = Path(os.environ.get("CAFFE2_HOME", "~/.caffe2")).expanduser()
        return str(Path(os.environ.get(self.model_env_name, home / "models"), model))

    def _folder(self, model: str, files: Sequence[str]) -> Path:
        folder = Path(self._model_dir(model))
        if missing := [file for file in files if not (folder / file).exists()]:
            _fetch(model, missing, folder, None)
        return folder

    def get_c2_model(self, model_name: str) -> tuple[caffe2_pb2.NetDef, caffe2_pb2.NetDef, Any]:
        """The init net, the predict net, and the types and shapes of the inputs."""
        folder = self._folder(model_name, [*_NETS, "value_info.json"])
        return self._named(model_name, folder, _read_net(folder / "predict_net.pb"))

    def get_c2_model_dbg(self, model_name: str) -> tuple[caffe2_pb2.NetDef, caffe2_pb2.NetDef, Any]:
        """`get_c2_model`, with the predict net from `predict_net.pbtxt`."""
        folder = self._folder(model_name, ["predict_net.pbtxt", "init_net.pb", "value_info.json"])
        text = (folder / "predict_net.pbtxt").read_text(encoding="utf-8-sig")
        return self._named(model_name, folder, text_format.Parse(text, caffe2_pb2.NetDef()))

    @staticmethod
    def _named(name: str, folder: Path, predict_net: Any) -> tuple[caffe2_pb2.NetDef, caffe2_pb2.NetDef, Any]:
        init_net = _read_net(folder / "init_net.pb")
        init_net.name = f"{name}_init"
        predict_net.name = name
        return init_net, predict_net, json.loads((folder / "value_info.json").read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m caffe2.python.models.download", description=__doc__)
    parser.add_argument("model", nargs="+", help="the name of a model's folder")
    parser.add_argument("-s", "--source", help="the address or the folder that holds the models")
    parser.add_argument("-i", "--install", action="store_true", help="make it a module of caffe2.python.models")
    parser.add_argument("-f", "--force", action="store_true", help="replace the nets that are there")
    args = parser.parse_args()
    try:
        for model in args.model:
            downloadModel(model, args)
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
