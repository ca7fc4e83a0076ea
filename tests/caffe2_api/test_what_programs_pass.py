"""Inputs and arguments that published programs pass, and that the original accepts."""

import sys
from pathlib import Path

import numpy as np
import pytest

import demitasse
from caffe2.proto import caffe2_pb2
from caffe2.python import core, utils, workspace


def run(kind, inputs, outputs, **arguments):
    for name, value in inputs.items():
        workspace.FeedBlob(name, value)
    workspace.RunOperatorOnce(core.CreateOperator(kind, list(inputs), outputs, **arguments))
    return workspace.FetchBlobs(outputs)


@pytest.mark.parametrize(
    ("kind", "states"),
    [
        ("SparseAdagrad", [(3, 2)]),
        ("RowWiseSparseAdagrad", [(3,)]),
        ("SparseAdam", [(3, 2), (3, 2)]),
        ("RowWiseSparseAdam", [(3, 2), (3,)]),
    ],
)
def test_a_state_of_zeros_may_have_any_type(kind, states):
    def step(start):
        tables = {"w": np.ones((3, 2), "f")} | {f"m{n}": np.full(shape, start) for n, shape in enumerate(states)}
        rest = {"i": np.int32([1]), "g": np.float32([[1, 2]]), "lr": np.float32([-0.1])}
        if "Adam" in kind:
            rest["iteration"] = np.int64([0])
        return run(kind, tables | rest, list(tables))

    for start in (0, 0.0):
        for found, wanted in zip(step(start), step(np.float32(0)), strict=True):
            assert found.dtype == np.float32 and np.array_equal(found, wanted)
    with pytest.raises(RuntimeError, match=r"int64.*float32 is wanted"):
        step(1)


def test_boxes_without_an_image_index_belong_to_the_first_image():
    boxes = np.float32([[0, 0, 500, 500], [0, 0, 20, 20]])
    small, _, _, large, order = run("DistributeFpnProposals", {"boxes": boxes}, ["p2", "p3", "p4", "p5", "order"])
    assert (small.tolist(), large.tolist(), order.tolist()) == ([[0, 0, 0, 20, 20]], [[0, 0, 0, 500, 500]], [1, 0])


@pytest.mark.parametrize("dtype", ["i4", "i8", "f2", "f4"])
def test_any_type_is_narrowed(dtype):
    labels = np.arange(48).reshape(1, 3, 4, 4).astype(dtype)
    (narrowed,) = run("SpatialNarrowAs", {"labels": labels, "like": np.ones((1, 3, 2, 3), "f")}, ["y"])
    assert narrowed.dtype == dtype and np.array_equal(narrowed, labels[..., :2, :3])


def test_zero_even():
    assert run("ZeroEven", {"x": np.float32([1, 2, 3])}, ["y"])[0].tolist() == [0, 2, 0]
    with pytest.raises(RuntimeError, match="a vector is wanted"):
        run("ZeroEven", {"x": np.ones((2, 2), "f")}, ["y"])


@pytest.mark.parametrize("scalar", [np.int32(3), np.int64(3), np.float32(0.5), np.float64(0.1)])
def test_a_numpy_scalar_is_a_tensor_without_dimensions(scalar):
    array = utils.Caffe2TensorToNumpyArray(utils.NumpyArrayToCaffe2Tensor(scalar))
    assert (array.shape, array.dtype, array) == ((), scalar.dtype, scalar)


def test_a_numpy_scalar_is_an_argument():
    assert utils.MakeArgument("a", np.float16(2)).f == 2
    assert utils.MakeArgument("a", np.str_("b")).s == b"b"
    assert utils.MakeArgument("a", np.array(2)).ints == [2]


def test_logs_go_to_the_root_folder(tmp_path):
    (tmp_path / "x.log").write_text("an earlier run")
    net = core.Net("logs")
    net.Print("x", [], to_file=1)
    net.Summarize("x", [], to_file=1)
    with workspace.WorkspaceGuard("logs"):
        workspace.ResetWorkspace(str(tmp_path))
        workspace.FeedBlob("x", np.float32([[0.5, 1.5, 2.5]]))
        workspace.CreateNet(net)
        workspace.RunNet(net, 2)
    assert (tmp_path / "x.log").read_text() == "Tensor x of type float. Dims: (1,3,): 0.5,1.5,2.5\n" * 2
    assert (tmp_path / "x.summary").read_text() == "0.5 2.5 1.5 1\n" * 2


@pytest.mark.parametrize("kind", ["Print", "Summarize"])
def test_only_a_trusted_model_writes_a_log(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = core.Net("logs")
    getattr(net, kind)(net.AddExternalInput("x"), [], to_file=1)
    net.AddExternalOutput(net.Relu("x", "y"))
    Path("net.pb").write_bytes(net.Proto().SerializeToString())
    with pytest.raises(Exception, match="touch files"):
        demitasse.load("net.pb")
    demitasse.load("net.pb", trusted=True)(np.ones(2, "f"))
    assert len(list(tmp_path.glob("x.*"))) == 1


def test_detectron_finds_its_library():
    assert any(Path(entry, "lib/libcaffe2_detectron_ops_gpu.so").is_file() for entry in sys.path)


def test_an_axis_counts_only_with_broadcast():
    inputs = {"a": np.zeros((2, 2), "f"), "b": np.float32([1, 2])}
    assert run("Add", inputs, ["y"], axis=0)[0].tolist() == [[1, 2], [1, 2]]
    assert run("Add", inputs, ["y"], axis=0, broadcast=1)[0].tolist() == [[1, 1], [2, 2]]


def test_a_text_to_look_for_is_empty_by_default():
    strings = {"x": np.array([b"", b"a"], object)}
    found = [run(kind, strings, ["y"])[0].tolist() for kind in ("StringStartsWith", "StringEndsWith", "StringEquals")]
    assert found == [[True, True], [True, True], [True, False]]


def test_mish_of_float64():
    x = np.float64([-800, -1, 0.5, 800])
    np.testing.assert_allclose(run("Mish", {"x": x}, ["y"])[0], x * np.tanh(np.logaddexp(0, x)), rtol=1e-14)


def test_lengths_are_split_by_any_integer():
    assert run("LengthsSplit", {"x": np.int32([5]), "parts": np.int64([2])}, ["y"])[0].tolist() == [3, 2]


@pytest.mark.parametrize("shape", [(1, 3), (3, 1)])
def test_segment_ids_may_be_a_row_or_a_column(shape):
    assert run("SegmentIdsToLengths", {"x": np.int32([0, 0, 2]).reshape(shape)}, ["y"])[0].tolist() == [2, 0, 1]


def test_weights_of_pixels_may_have_a_channel():
    scores = np.log(np.float32([[0.5, 0.25], [0.5, 0.75]])).reshape(1, 2, 1, 2)
    inputs = {"x": scores, "labels": np.int32([[[0, 1]]]), "weights": np.float32([[[[1, 3]]]])}
    _, loss = run("SpatialSoftmaxWithLoss", inputs, ["p", "loss"])
    assert loss == pytest.approx(-(np.log(0.5) + 3 * np.log(0.75)) / 4)


@pytest.mark.parametrize("kind", ["RoIAlign", "RoIAlignRotated"])
def test_an_empty_list_of_boxes_needs_no_columns(kind):
    inputs = {"x": np.ones((1, 2, 4, 4), "f"), "boxes": np.float32([])}
    assert run(kind, inputs, ["y"], pooled_h=3, pooled_w=3)[0].shape == (0, 2, 3, 3)


def test_a_space_follows_each_field_of_a_saved_cursor():
    workspace.RunOperatorOnce(core.CreateOperator("CreateTreeCursor", [], "cursor", fields=["a", "b"]))
    assert caffe2_pb2.BlobProto.FromString(workspace.SerializeBlob("cursor")).content == b"a b "


def test_empty_running_statistics_start_from_zeros():
    inputs = {"x": np.float32([1, 3]).reshape(2, 1, 1, 1), "scale": np.float32([1]), "bias": np.float32([0])}
    inputs |= {"mean": np.float32([]), "var": np.float32([])}
    _, mean, variance, _, _ = run("SpatialBN", inputs, ["y", "mean", "var", "m", "v"], is_test=0, momentum=0.5)
    assert (mean.tolist(), variance.tolist()) == ([1], [1])


def test_a_level_without_proposals_needs_no_columns():
    inputs = {"r2": np.float32([]), "r3": np.float32([[0, 1, 2, 3, 4]]), "s2": np.float32([]), "s3": np.float32([1])}
    assert run("CollectRpnProposals", inputs, ["y"], rpn_max_level=3)[0].tolist() == [[0, 1, 2, 3, 4]]
