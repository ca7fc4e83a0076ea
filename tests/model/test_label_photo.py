"""The README's first command, with a hub on loopback."""

import functools
import http.server
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torchvision
from PIL import Image
from torchvision import transforms

ROOT = Path(__file__).parents[2]


@pytest.fixture
def hub(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "hub")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def label_photo(hub, folder):
    command = [sys.executable, ROOT / "examples/label_photo.py", "--folder", folder]
    lines = subprocess.check_output(command, env=os.environ | {"HF_ENDPOINT": hub, "no_proxy": "*"}, text=True)
    return lines, lines.splitlines()[-5].split()[-1]


def test_the_photo_gets_the_label_that_pytorch_gives(hub, tmp_path):
    torch.manual_seed(0)
    model = torchvision.models.resnet18(num_classes=20).eval()
    for repository in ("timm/resnet18.a1_in1k", "microsoft/resnet-50"):
        (files := tmp_path / "hub" / repository / "resolve/main").mkdir(parents=True)
        safetensors.torch.save_file(model.state_dict(), files / "model.safetensors")
        (files / "config.json").write_text(json.dumps({"id2label": {index: f"kind{index}" for index in range(20)}}))
    _, label = label_photo(hub, tmp_path)
    normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    prepare = transforms.Compose([transforms.Resize(235), transforms.CenterCrop(224), transforms.ToTensor(), normalize])
    assert label == f"kind{model(prepare(Image.open(tmp_path / 'coffee.png'))[None]).argmax()}"


def test_a_failed_download_is_told_and_a_small_model_runs(hub, tmp_path):
    lines, label = label_photo(hub, tmp_path)
    assert "The download failed" in lines
    assert label == "brown"
