"""Writes timm's ResNet-18 as a Caffe2 net pair, and labels a photo with the `demitasse` command.

Without a network, it builds a small model that names the photo's colour instead.
"""

import argparse
import http.client
import os
import shlex
import shutil
import subprocess
import sys
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import skimage
from tqdm import tqdm

from caffe2.python import core

Weights = Mapping[str, Any]

HUB = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
IMAGENET = ["--scale", "1/255", "--mean", "0.485,0.456,0.406", "--std", "0.229,0.224,0.225"]
COLOURS = {
    "black": (0, 0, 0),
    "white": (255, 255, 255),
    "grey": (128, 128, 128),
    "brown": (150, 85, 50),
    "red": (220, 30, 30),
    "green": (50, 150, 50),
    "blue": (50, 80, 200),
}


def download(repository: str, file: str, folder: Path) -> Path:
    target = folder / file
    if not target.exists():
        partial = target.with_suffix(".partial")
        with urllib.request.urlopen(f"{HUB}/{repository}/resolve/main/{file}", timeout=30) as reply:
            size = reply.length
            with partial.open("wb") as out, tqdm.wrapattr(reply, "read", size, desc=file, disable=None) as source:
                shutil.copyfileobj(source, out)
        if size is not None and partial.stat().st_size != size:
            raise OSError(f"{file} was cut off")
        partial.rename(target)
    return target


def resnet18(weights: Weights) -> core.Net:
    """The predict net for weights that are named as in torchvision and timm."""
    net = core.Net("resnet18")

    def conv(x: Any, name: str, norm: str, stride: int = 1) -> Any:
        kernel = weights[f"{name}.weight"].shape[-1]
        x = net.Conv([x, f"{name}.weight"], name, kernel=kernel, stride=stride, pad=kernel // 2)
        parts = [f"{norm}.{part}" for part in ("weight", "bias", "running_mean", "running_var")]
        return net.SpatialBN([x, *parts], norm, is_test=True)

    x = conv("data", "conv1", "bn1", stride=2).Relu([], "relu1").MaxPool([], "pool1", kernel=3, stride=2, pad=1)
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = conv(x, f"{block}.conv1", f"{block}.bn1", 2 if shrinks else 1).Relu([], f"{block}.relu1")
        y = conv(y, f"{block}.conv2", f"{block}.bn2")
        shortcut = conv(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x
        x = net.Sum([y, shortcut], f"{block}.sum").Relu([], block)
    x = x.AveragePool([], "pool", global_pooling=True).FC(["fc.weight", "fc.bias"], "logits")
    net.AddExternalOutput(x.Softmax([], "prob"))
    return net


def colour_namer() -> tuple[core.Net, Weights]:
    """Scores each colour by its squared distance from the photo's mean, less the term that all share."""
    centres = np.array(list(COLOURS.values()), np.float32) / 16
    net = core.Net("colours")
    mean = net.AveragePool("data", "mean", global_pooling=True)
    net.AddExternalOutput(mean.FC(["w", "b"], "scores").Softmax([], "prob"))
    return net, {"w": centres / 16, "b": -(centres**2).sum(1) / 2}


def save(net: core.Net, weights: Weights, folder: Path) -> Path:
    init = core.Net(f"{net.Name()}_init")
    for name, value in weights.items():
        if value.dtype == np.float32:
            init.GivenTensorFill([], name, shape=value.shape, values=value)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "init_net.pb").write_bytes(init.Proto().SerializeToString())
    (folder / "predict_net.pb").write_bytes(net.Proto().SerializeToString())
    return folder


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", type=Path, help="scikit-image's coffee by default")
    parser.add_argument("--folder", type=Path, default=Path("build/demo"), help="where the files go")
    options = parser.parse_args()
    folder = options.folder
    folder.mkdir(parents=True, exist_ok=True)
    photo = options.photo or shutil.copy(Path(skimage.data_dir) / "coffee.png", folder)

    try:
        weights = safetensors.numpy.load_file(download("timm/resnet18.a1_in1k", "model.safetensors", folder))
        labels = download("microsoft/resnet-50", "config.json", folder)
    except (OSError, http.client.HTTPException) as error:
        print(f"The download failed ({error}), so a small model that names the photo's colour runs instead.")
        labels = folder / "colours.txt"
        labels.write_text("\n".join(COLOURS))
        model, flags = save(*colour_namer(), folder / "colours"), []
    else:
        model, flags = save(resnet18(weights), weights, folder / "resnet18"), ["--size", "235", *IMAGENET]

    arguments = ["run", str(model), str(photo), "--labels", str(labels), *flags]
    print(f"$ demitasse {shlex.join(arguments)}", flush=True)
    return subprocess.call([sys.executable, "-m", "demitasse", *arguments])


if __name__ == "__main__":
    sys.exit(main())
