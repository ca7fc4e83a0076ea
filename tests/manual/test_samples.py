"""Runs the Python samples of each page in order, in a folder and with the names that the page takes for granted."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
GIVEN = """
from pathlib import Path
import numpy as np
import demitasse
from caffe2.proto import caffe2_pb2
from caffe2.python import brew, core, model_helper, workspace

model = model_helper.ModelHelper("given")
brew.conv(model, "data", "scores", 3, 4, kernel=3)
for folder in map(Path, ["my_model", "squeezenet"]):
    folder.mkdir()
    (folder / "init_net.pb").write_bytes(model.param_init_net.Proto().SerializeToString())
    (folder / "predict_net.pb").write_bytes(model.net.Proto().SerializeToString())
batch = np.ones((1, 3, 8, 8), np.float32)
"""
AS_ONNX = "demitasse.load('my_model').to_onnx('model.onnx', {'data': batch})"
ALSO_GIVEN = {
    "README.md": AS_ONNX,
    "onnxruntime.md": AS_ONNX,
    "converting.md": "import torch",
    "int8.md": "workspace.FeedBlob('x', batch)",
    "data.md": """
record, iteration, blobs = caffe2_pb2.TensorProtos(), "iteration", []
workspace.FeedBlob(iteration, np.int64([3000]))
workspace.RunOperatorOnce(core.CreateOperator("Save", [iteration], [], db="step_03000.minidb", db_type="minidb"))
""",
}


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


PAGES = [page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))] if samples(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_samples_run_and_print_what_they_say(page, tmp_path):
    shown = "\n".join(samples(page))
    program = "\n".join([GIVEN, ALSO_GIVEN.get(page.name, ""), shown])
    environment = os.environ | ({"DEMITASSE_PRETEND_GPUS": "1"} if page.name == "devices.md" else {})
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    for promised in re.findall(r"^print\(.*\)  # (.*)$", shown, re.MULTILINE):
        assert promised in done.stdout.splitlines()
