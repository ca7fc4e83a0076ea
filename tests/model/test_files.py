"""Models, images and names as people have them."""

import gzip
import io
import lzma
import os
import shutil
import struct
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pydot
import pytest
from google.protobuf import text_format
from nets import WEIGHTS, assert_close, classify_in_torch, op, random, write_model
from PIL import Image, ImageOps
from test_command import command

import demitasse
from caffe2.proto import caffe2_pb2
from caffe2.python import net_drawer, workspace

DATA = random(2, 3, 13, 11)
ARCHIVES = pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])


def pack(folder, kind):
    """An archive of a folder, under a name that tells nothing."""
    return Path(shutil.make_archive(folder, kind, folder.parent, folder.name)).rename(folder.parent / "x")


def assert_classifies(*paths):
    assert_close(demitasse.load(*paths)(DATA), classify_in_torch(DATA))


@ARCHIVES
def test_an_archive_opens_with_all_that_is_packed_beside_the_nets(folder, kind):
    predict = caffe2_pb2.NetDef.FromString((folder / "predict_net.pb").read_bytes())
    (folder / "predict_net.pbtxt").write_text(text_format.MessageToString(predict))
    (folder / "README.md").write_text("# A model\n")
    (folder / "._init_net.pb").write_bytes(b"\0\x05\x16\x07\0\x02\0\0Mac OS X        ")
    np.save(folder / "a_mean.npy", DATA)
    assert_classifies(archive := pack(folder, kind))
    assert sorted(folder.parent.iterdir()) == [folder, archive]


@pytest.mark.parametrize("weights", ["npz", "minidb", "onnx"])
def test_an_archive_may_hold_other_forms_of_a_model(folder, weights):
    if weights == "onnx":
        demitasse.load(folder).to_onnx(path := folder / "model.onnx", {"data": DATA})
        onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights", size_threshold=64)
        (folder / "predict_net.pb").unlink()
    elif weights == "npz":
        np.savez(folder / "weights", **WEIGHTS)
    else:
        workspace.RunNetOnce((folder / "init_net.pb").read_bytes())
        workspace.RunOperatorOnce(op("Save", list(WEIGHTS), [], db=str(folder / "weights"), db_type="minidb"))
    (folder / "init_net.pb").unlink()
    assert_classifies(pack(folder, "gztar"))


def test_a_single_net_may_be_compressed(folder):
    init = folder / "init_net.pb"
    whole = init.read_bytes()
    init.write_bytes(gzip.compress(whole))
    assert_classifies(init, folder / "predict_net.pb")
    init.write_bytes(lzma.compress(whole))
    with pytest.raises(RuntimeError, match=r"(?s)xz.*unpack it first"):
        demitasse.load(folder)


def test_the_command_tells_a_zipped_model_from_zipped_arrays(folder, tmp_path):
    np.savez(tmp_path / "in.npz", data=DATA)
    command("run", tmp_path / "in.npz", archive := pack(folder, "zip"), "-o", tmp_path / "out.npy")
    assert_close(np.load(tmp_path / "out.npy"), classify_in_torch(DATA))
    before = archive.read_bytes()
    command("convert", archive, "--to", "onnx", "-o", archive, code=1)
    assert archive.read_bytes() == before


@ARCHIVES
def test_a_cut_off_archive_is_named(folder, kind):
    (folder / "padding").write_bytes(random(5000).tobytes())
    archive = pack(folder, kind)
    archive.write_bytes(archive.read_bytes()[:10_000])
    with pytest.raises(RuntimeError, match="cut off"):
        demitasse.load(archive)


@pytest.mark.parametrize("name", ["../init_net.pb", "a/../../init_net.pb", "{}/init_net.pb"])
def test_entries_cannot_leave_their_folder(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "zip", "w") as zipped, tarfile.open(tmp_path / "tar", "w") as tar:
        zipped.writestr(zipfile.ZipInfo(name.format(tmp_path)), b"")
        tar.addfile(tarfile.TarInfo(name.format(tmp_path)), io.BytesIO())
    for archive in ("zip", "tar"):
        with pytest.raises(RuntimeError, match="outside its folder"):
            demitasse.load(tmp_path / archive)


def test_a_link_in_an_archive_is_not_followed(folder, tmp_path):
    (folder / "init_net.pb").symlink_to((folder / "init_net.pb").rename(tmp_path / "private"))
    with pytest.raises(RuntimeError, match="no init net"):
        demitasse.load(pack(folder, "tar"))


@pytest.mark.parametrize(("size", "cause"), [(1 << 31, "over 100 times"), (1 << 27, "declares 134217728 bytes")])
def test_a_declared_size_is_not_believed(tmp_path, size, cause):
    entry = tarfile.TarInfo("init_net.pb")
    entry.size = size
    (tmp_path / "tar").write_bytes(entry.tobuf() + bytes(1024))
    np.savez_compressed(npz := tmp_path / "weights.npz", **WEIGHTS)
    content = bytearray(npz.read_bytes())
    struct.pack_into("<I", content, content.index(b"PK\x01\x02") + 24, size)
    npz.write_bytes(content)
    write_model(tmp_path / "model", [op("Relu", "conv_w", "y")])
    for paths in ([tmp_path / "tar"], [npz, tmp_path / "model" / "predict_net.pb"]):
        with pytest.raises(RuntimeError, match=cause):
            demitasse.load(*paths)


def test_too_many_or_too_few_nets_are_named(folder, tmp_path):
    other = write_model(tmp_path / "other", [op("Relu", "x", "y")]) / "predict_net.pb"
    with pytest.raises(RuntimeError, match="there are 2 predict nets"):
        demitasse.load(folder, other)
    with pytest.raises(RuntimeError, match="there is no predict net"):
        demitasse.load(folder / "init_net.pb")
    (folder / "init_net.pb").unlink()
    with pytest.raises(RuntimeError, match="there is no init net"):
        demitasse.load(folder)


def test_a_draft_that_a_kill_has_left_behind_is_passed_over(folder):
    shutil.copy(folder / "init_net.pb", folder / ".demitasse-a1B2c3.partial")
    assert_classifies(folder)
    assert_classifies(pack(folder, "zip"))


def test_a_conversion_that_fails_on_its_second_file_changes_neither(tmp_path):
    def model(name, value):
        return write_model(tmp_path / name, [op("Mul", ["x", "w"], "y"), *[op("Relu", "y", "y")] * 400], {"w": value})

    command("convert", model("old", np.float32([2])), "-o", out := tmp_path / "out")
    before = {path: path.read_bytes() for path in out.iterdir()}
    limited = ["sh", "-c", 'ulimit -f 2 && exec "$@"', "sh", sys.executable, "-m", "demitasse"]
    done = subprocess.run([*limited, "convert", model("new", np.float32([3])), "-o", out], capture_output=True)
    assert b"predict_net.pb: File too large" in done.stderr
    assert {path: path.read_bytes() for path in out.iterdir()} == before


def test_a_text_net_in_another_encoding_says_how_to_save_it(tmp_path):
    for encoding in ("latin-1", "utf-16-le", "utf-32"):
        (tmp_path / "net").write_bytes('op { input: "x" output: "café" type: "Relu" }'.encode(encoding))
        with pytest.raises(RuntimeError, match="as UTF-8"):
            demitasse.load(tmp_path / "net")


def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(RuntimeError, match="not an ordinary file"):
        demitasse.load(tmp_path / "pipe")


@pytest.mark.parametrize(
    "device", ["device_type: CUDA cuda_gpu_id: 0", "device_type: 6 hip_gpu_id: 0", "device_type: 1 device_id: 0"]
)
def test_text_nets_of_each_edition_open(tmp_path, device):
    (tmp_path / "net").write_text(f'op {{ input: "x" output: "y" type: "Negative" device_option {{ {device} }} }}')
    assert_close(demitasse.load(tmp_path / "net")(DATA), -DATA)


def test_every_kind_of_image_gives_the_pixels_that_pillow_does(folder, tmp_path):
    rows, columns = np.mgrid[:16, :24]
    image = Image.fromarray(np.uint8(np.dstack([10 * columns, 15 * rows, 200 - 5 * rows])))
    turned = Image.Exif()
    turned[0x0112] = 6
    files = {f"{mode}.png": image.convert(mode) for mode in ("1", "L", "LA", "RGBA", "P")}
    files |= {"palette.gif": image.convert("P"), "grey.jpg": image.convert("L"), "cmyk.jpg": image.convert("CMYK")}
    files |= {"turned.jpg": image, "turned.png": image, "deep.png": Image.fromarray(np.uint16(rows * 15 * 257))}
    for name, each in files.items():
        each.save(tmp_path / name, quality=100, subsampling=0, **{"exif": turned} if "turned" in name else {})
    filtering = write_model(tmp_path / "filter", [op("Conv", ["data", "w"], "y", kernel=3)], {"w": WEIGHTS["conv_w"]})
    command("run", filtering, *(tmp_path / name for name in files), "--blob", "data", "-o", tmp_path / "out.npz")
    for name, found in zip(files, np.load(tmp_path / "out.npz").values(), strict=True):
        wanted = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / name)).convert("RGB"))
        wanted = np.dstack([rows * 15] * 3) if name == "deep.png" else wanted
        np.testing.assert_allclose(found[0].transpose(1, 2, 0), wanted, atol=3, err_msg=name)


@pytest.mark.parametrize("name", ["photo.jpg", "photo.png"])
def test_a_cut_off_image_is_an_error(folder, tmp_path, name):
    Image.fromarray(np.uint8(np.abs(random(64, 64, 3)) * 50)).save(photo := tmp_path / name)
    photo.write_bytes(photo.read_bytes()[:-600])
    assert name in command("run", folder, photo, code=1)


NAME = '../\x1b[2J\u202e"]; a -> b <svg> &lt; \\'


def test_names_cannot_drive_the_terminal_or_choose_a_path(tmp_path):
    folder = write_model(tmp_path / "model", [op("Relu", f"{NAME}x", NAME)])
    np.save(array := tmp_path / "in.npy", DATA)
    (broken := tmp_path / "broken").mkdir()
    (broken / "predict\x1b[2J.pb").touch()
    shown = [
        command("run", folder, array, "-o", tmp_path / "out.npz"),
        command("run", folder, code=1),
        command("inspect", folder),
        command("inspect", broken, code=1),
        command("bench", folder, array, "--steps", "--seconds", 0),
    ]
    assert not {"\x1b", "\u202e"} & set("".join(shown))
    assert command("inspect", folder, "--json")["outputs"][0]["name"] == NAME
    assert list(np.load(tmp_path / "out.npz")) == [NAME]
    assert {path.name for path in tmp_path.iterdir()} == {"model", "broken", "in.npy", "out.npz"}


@pytest.mark.filterwarnings("ignore:.*deprecated - use")
def test_names_stay_text_in_a_drawing():
    (graph,) = pydot.graph_from_dot_data(net_drawer.GetPydotGraph([op("Relu", "x", NAME)], NAME).to_string())
    assert (len(graph.get_nodes()), len(graph.get_edges())) == (3, 2)
    assert "&amp;lt;" in graph.get_nodes()[-1].get_label()
