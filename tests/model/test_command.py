import json
import subprocess
import sys

import numpy as np
import pytest
from nets import WEIGHTS, assert_close, classifier, classify_in_torch, op, random, write_model
from PIL import Image

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)


def command(*arguments, code=0):
    done = subprocess.run([sys.executable, "-m", "demitasse", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout) if "--json" in arguments else done.stdout + done.stderr


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def test_run_labels_an_image(folder, photo, tmp_path):
    (tmp_path / "labels.txt").write_text("\n".join(f"n0000000{index} class {index}" for index in range(7)))
    flags = ["--crop", 20, "--bgr", "--scale", "1/255", "--mean", "0.1,0.2,0.3", "--std", 0.5, "--top", 2]
    arguments = ["run", photo, folder, "--labels", tmp_path / "labels.txt", *flags]
    data = (PIXELS[:, 5:25, ::-1] / 255 - [0.1, 0.2, 0.3]) / 0.5
    (scores,) = classify_in_torch(data.transpose(2, 0, 1)[None].astype("f"))
    (top,) = command(*arguments, "--json")["runs"][0]["outputs"][0]["top"]
    assert [entry["label"] for entry in top] == [f"class {index}" for index in np.argsort(-scores)[:2]]
    assert top[0]["score"] == pytest.approx(scores.max(), rel=1e-4)
    assert top[0]["label"] in command(*arguments)


def test_run_resizes_as_pillow_does(folder, photo, tmp_path):
    command("run", folder, photo, "--size", "15x9", "--blob", "data", "--blob", "scores", "-o", tmp_path / "out.npz")
    wanted = np.asarray(Image.fromarray(PIXELS).resize((15, 9), Image.BILINEAR))
    assert np.abs(np.load(tmp_path / "out.npz")["data"][0].transpose(1, 2, 0) - wanted).max() <= 1


@pytest.mark.parametrize("change", [np.asarray, np.asfortranarray, lambda x: x.astype(">f4"), lambda x: x.astype("d")])
def test_run_reads_and_writes_arrays(folder, tmp_path, change):
    data = random(2, 3, 9, 8)
    np.save(tmp_path / "in.npy", change(data))
    np.savez_compressed(tmp_path / "in.npz", data=change(data))
    for file in ("in.npy", "in.npz"):
        command("run", folder, tmp_path / file, "--output", tmp_path / "out.npy")
        assert_close(np.load(tmp_path / "out.npy"), classify_in_torch(data))


def test_run_refuses_what_would_lose_or_ignore_something(folder, tmp_path):
    np.save(array := tmp_path / "in.npy", random(1, 3, 9, 8))
    assert "cannot be the output" in command("run", folder, array, "-o", array, code=1)
    assert "would not apply" in command("run", folder, array, "--mean", 3, code=1)
    assert "nothing is given" in command("run", folder, "--json", code=1)["error"]
    array.write_bytes(array.read_bytes()[:-1])
    assert "needs 864 bytes, but there are 863" in command("run", folder, array, code=1)


def test_inspect_counts_parameters_and_flops(folder):
    report = command("inspect", folder, "--shape", "1x3x9x9", "--json")
    assert report["inputs"] == [{"name": "data", "dtype": "float32", "shape": [None, 3, None, None]}]
    assert report["outputs"] == [{"name": "scores", "dtype": "float32", "shape": [1, 7]}]
    assert report["parameters"] == sum(value.size for value in WEIGHTS.values())
    assert report["flops"] == pytest.approx(2 * 16 * 5 * 27, rel=0.1)
    assert "MaxPool" in command("inspect", folder)


def test_inspect_lists_every_unsupported_operator(tmp_path):
    operators = [*classifier(), op("Teleport", "scores", "a"), op("Levitate\x1b[2J", "a", "b")]
    folder = write_model(tmp_path, operators, WEIGHTS, [op("ConjureFill", [], "c")])
    assert set(command("inspect", folder, "--json")["unsupported"]) == {"Teleport", "Levitate\x1b[2J", "ConjureFill"}
    assert "\x1b" not in command("inspect", folder)


def test_bench_times_each_step_and_writes_a_trace(folder, tmp_path):
    report = command("bench", folder, "--seconds", 0, "--threads", 1, "--trace", tmp_path / "trace.json", "--json")
    assert (report["threads"], report["inputs"][0]["shape"]) == (1, [1, 3, 224, 224])
    steps = [step["operators"] for step in report["steps"]]
    assert steps == ["Conv+Relu", "MaxPool", "AveragePool", "FC"]
    assert [event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]] == steps
    assert "GFLOP/s" in command("bench", folder, "--seconds", 0)


def test_run_writes_an_image_output_with_the_options_undone(photo, tmp_path):
    folder = write_model(tmp_path / "filter", [op("Negative", "data", "out")])
    command("run", folder, photo, "--bgr", "--mean", 127.5, "--std", 2, "--output", tmp_path / "out.png")
    assert np.array_equal(Image.open(tmp_path / "out.png"), 255 - PIXELS)


def test_run_works_out_im_info_and_draws_the_detections(tmp_path):
    operators = [
        op("BBoxTransform", ["rois", "deltas", "im_info"], "moved"),
        op("BoxWithNMSLimit", ["chances", "moved"], ["scores", "boxes", "classes"], cls_agnostic_bbox_reg=True),
        op("RoIAlign", ["data", "boxes"], "masks", pooled_h=2, pooled_w=2),
    ]
    rois, chances = np.float32([[10, 20, 500, 500], [0, 0, 5, 5]]), np.float32([[0, 0.9], [0, 0.2]])
    weights = {"rois": rois, "deltas": np.zeros((2, 4), "f"), "chances": chances}
    folder = write_model(tmp_path, operators, weights, external_output=["scores", "boxes", "classes", "masks"])
    Image.new("RGB", (90, 60), "white").save(tmp_path / "white.png")
    (run,) = command("run", folder, tmp_path / "white.png", "-o", tmp_path / "out.png", "--json")["runs"]
    assert [(each["class"], each["box"]) for each in run["detections"]] == [(1, [10, 20, 89, 59])]
    outside, edge, inside = np.asarray(Image.open(tmp_path / "out.png"))[45, [5, 10, 50]].sum(1)
    assert edge < inside < outside == 3 * 255
