"""The small modules that programs import: logs, pictures, printing, downloads, messages, and those left out."""

import argparse
import csv
import functools
import http.server
import importlib
import runpy
import subprocess
import sys
import threading
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
import torchvision
from torch.utils import dlpack

from caffe2.proto import caffe2_legacy_pb2, caffe2_pb2, predictor_consts_pb2, prof_dag_pb2, torch_pb2
from caffe2.python import core, experiment_util, lazy_dyndep, model_helper, net_printer, visualize, workspace
from caffe2.python.models import download, shufflenet
from caffe2.python.net_builder import ops
from caffe2.python.task import Task, TaskGroup, WorkspaceType

matplotlib.use("Agg")


def test_a_training_log_is_a_table(tmp_path, monkeypatch):
    class Heard(experiment_util.ExternalLogger, list):
        set_runtime_args = log = list.append

    monkeypatch.chdir(tmp_path)
    log = experiment_util.ModelTrainerLog("run", argparse.Namespace(rate=1), [heard := Heard()])
    log.log(10, 1, {"note": "a, b", "loss": np.float32(2.5)})
    log.log(25, 2, {"note": "", "loss": 2.0})
    comment, *table = Path(log.filename).read_text().splitlines()
    assert comment == "# Namespace(rate=1)"
    rows = [(row["input_count"], row["loss"], row["note"]) for row in csv.DictReader(table)]
    assert rows == [("10", "2.5", "a, b"), ("15", "2.0", "")]
    assert (heard[0]["rate"], heard[2]["cumulative_input_count"]) == (1, 25)


def test_patches_are_laid_out_in_a_grid():
    sheet = visualize.NCHW.ShowMultiple(np.arange(6.0).reshape(3, 1, 1, 2))
    assert sheet.tolist() == [[0, 1, 2.5, 2, 3], [2.5] * 5, [4, 5, 2.5, 2.5, 2.5]]
    np.testing.assert_array_equal(matplotlib.pyplot.gca().images[-1].get_array(), sheet)
    assert visualize.PatchVisualizer(gap=0).ShowChannels(np.arange(4.0).reshape(1, 2, 2)).tolist() == [[0, 1], [2, 3]]
    assert visualize.NHWC.ShowImages(np.arange(24.0).reshape(2, 12), ncols=1).shape == (5, 2, 3)
    with pytest.raises(ValueError, match="5 values"):
        visualize.NHWC.ShowSingle(np.zeros(5))


def test_a_printed_net_is_a_program_that_builds_it():
    net = core.Net("printed")
    net.Scale(net.Concat(["a/x", "a/y"], ["a/z", "sizes"], order="NCHW")[0], "w", scale=0.5)
    built = {"core": core}
    exec(net_printer.to_string(net), built)
    assert built["printed"].Proto().op == net.Proto().op
    short = net_printer.to_string(core.execution_step("s", net, num_iter=2), c2_syntax=False, factor_prefixes=True)
    assert short.splitlines()[:3:2] == ["with loop(2):", "    a/z, sizes = Concat(a/[x, y], order='NCHW')"]
    assert [operator.type for operator in net_printer.debug_net(net).Proto().op[1:3]] == ["Print", "Concat"]


@pytest.mark.parametrize(("second", "message"), [("two", None), ("one", "several concurrent"), (None, "undefined: x")])
def test_tasks_are_analysed(second, message):
    with TaskGroup(WorkspaceType.GLOBAL) as group:
        with Task(), ops.loop(2):
            ops.Copy(ops.Const(1), "one")
        with Task():
            ops.Copy(ops.Const(1) if second else "x", second or "y")
    assert "yield stop_if" in net_printer.to_string(group)
    if message is None:
        net_printer.analyze(group)
    else:
        with pytest.raises(AssertionError, match=message):
            net_printer.analyze(group)


def test_shufflenet_has_the_layers_of_the_paper():
    model = model_helper.ModelHelper("shufflenet")
    shufflenet.create_shufflenet(model, "data", 3, 1000, "label", is_test=True)
    workspace.RunNetOnce(model.param_init_net)
    theirs = [tuple(weight.shape) for weight in torchvision.models.shufflenet_v2_x1_0().parameters() if weight.ndim > 1]
    assert [workspace.FetchBlob(weight).shape for weight in model.params if str(weight).endswith("_w")] == theirs
    shapes, _ = workspace.InferShapesAndTypes(
        [model.param_init_net, model.net], {"data": [2, 3, 224, 224], "label": [2]}
    )
    assert shapes["last_out_L1000"] == [2, 1000]


@pytest.fixture
def models(tmp_path, monkeypatch):
    folder = tmp_path / "source" / "tiny"
    folder.mkdir(parents=True)
    for kind in ("init", "predict"):
        (folder / f"{kind}_net.pb").write_bytes(caffe2_pb2.NetDef(external_output=[kind]).SerializeToString())
    (folder / "value_info.json").write_text('{"data": [1, [1, 3]]}')
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CAFFE2_MODELS_SOURCE", raising=False)
    return folder.parent


def test_a_model_is_fetched_from_a_folder_whole_or_not_at_all(models):
    def command(*arguments):
        return subprocess.run([sys.executable, "-m", download.__name__, *arguments], capture_output=True, text=True)

    assert "host is gone" in command("tiny").stderr
    assert command("tiny", "--source", models).returncode == 0
    assert "--force" in command("tiny", "--source", models).stderr
    (models / "tiny" / "predict_net.pb").write_bytes(b"")
    (models / "tiny" / "init_net.pb").write_text("<html>Not found</html>")
    assert "init_net.pb is no Caffe2 net" in command("tiny", "--force", "--source", models).stderr
    assert b"predict" in Path("tiny/predict_net.pb").read_bytes()


def test_a_model_is_installed_or_kept_from_an_address(models, tmp_path, monkeypatch):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=models)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setenv("CAFFE2_MODELS_SOURCE", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("CAFFE2_MODELS", str(tmp_path / "kept"))
        monkeypatch.setattr(download, "__file__", str(tmp_path / "package" / "download.py"))
        download.downloadModel("tiny", argparse.Namespace(install=True, force=False))
        download.ModelDownloader().get_c2_model("tiny")
        server.shutdown()
    assert runpy.run_path("package/tiny/__init__.py")["init_net"].external_output == ["init"]
    _, predict, inputs = download.ModelDownloader().get_c2_model("tiny")
    assert (predict.external_output, inputs) == (["predict"], {"data": [1, [1, 3]]})


def test_a_dlpack_operator_and_its_gradient_work_on_capsules():
    def square(inputs, outputs):
        outputs[0].feed(dlpack.to_dlpack(torch.from_dlpack(inputs[0].data) ** 2))

    def gradient(inputs, outputs):
        outputs[0].feed(dlpack.to_dlpack(2 * torch.from_dlpack(inputs[0].data) * torch.from_dlpack(inputs[2].data)))

    net = core.Net("dlpack")
    y = net.Python(square, gradient)(["x"], ["y"])
    net.Proto().op[0].type = "PythonDLPack"
    net.AddGradientOperators([y])
    workspace.FeedBlob("x", np.float32([1, 3]))
    workspace.RunNetOnce(net)
    assert [value.tolist() for value in workspace.FetchBlobs(["y", "x_grad"])] == [[1, 9], [2, 6]]


def test_the_other_messages_have_their_field_numbers():
    assert caffe2_legacy_pb2.CaffeDatum(label=caffe2_legacy_pb2.SAME).SerializeToString() == b"\x28\x02"
    assert torch_pb2.ModuleDef(caffe2_nets=[{"name": "n"}]).SerializeToString() == b"\x1a\x03\x0a\x01n"
    assert prof_dag_pb2.ProfDAGProtos(ops_stats=[{"type": "t"}]).SerializeToString() == b"\x1a\x03\x1a\x01t"
    constants = predictor_consts_pb2.PredictorConsts(SHAPE_INFO_BLOB="s")
    assert (constants.META_NET_DEF, constants.SerializeToString()) == ("!!META_NET_DEF", b"\x6a\x01s")


def test_a_library_is_only_noted():
    lazy_dyndep.RegisterOpsLibrary("libmine.so")
    assert "libmine.so" in lazy_dyndep.GetImportedOpsLibraries()


def test_a_module_that_is_left_out_says_why():
    with pytest.raises(ImportError, match="vendor"):
        importlib.import_module("caffe2.python.trt.transform")
    with pytest.raises(ImportError, match=r"no caffe2\.python\.mint: it was a dashboard"):
        from caffe2.python import mint  # noqa: F401
    with pytest.raises(ImportError, match="No module named"):
        importlib.import_module("caffe2.python.minty")


def test_the_drawer_runs_as_a_command(tmp_path):
    net = core.Net("drawn")
    net.Relu("x", "y")
    (tmp_path / "net.pbtxt").write_text(str(net.Proto()))
    command = [sys.executable, "-m", "caffe2.python.net_drawer", "--input=net.pbtxt", "--output_prefix=a_"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert "Relu" in (tmp_path / f"a_{net}.dot").read_text()


def test_the_low_level_functions_take_bytes():
    net = core.Net("low")
    net.Add(["x", "x"], "x")
    workspace.C.feed_blob("x", np.float32([1]))
    workspace.C.create_net(net.Proto().SerializeToString())
    workspace.C.run_net(str(net), 2, False)
    workspace.C.run_operator_once(net.Proto().op[0].SerializeToString())
    assert workspace.C.fetch_blob("x") == 8


def test_an_operator_that_is_left_out_says_why_wherever_it_is_touched():
    net = core.Net("n")
    for owner in net, core.BlobReference("x", net), model_helper.ModelHelper("m"):
        with pytest.raises(AttributeError, match="AVInput is left out of Demitasse: VideoInput gives the frames"):
            owner.AVInput([], ["y"])
    with pytest.raises(RuntimeError, match="VideoInput gives the frames"):
        workspace.RunOperatorOnce(core.CreateOperator("AVInput", [], ["y"]))
