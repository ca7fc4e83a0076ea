import os
import signal
import threading

import numpy as np
import pytest

from caffe2.proto import caffe2_pb2
from caffe2.python import core, workspace
from caffe2.python.functional import Functional

BLOCK = np.arange(24).reshape(2, 3, 4)
ARRAYS = {
    **{code: BLOCK.astype(code) for code in ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "?", ">f4", ">i8"]},
    "transposed": BLOCK.T,
    "backwards": BLOCK[:, ::-1, ::2],
    "repeated": np.broadcast_to(np.float32(7), (2, 3)),
    "unaligned": np.frombuffer(bytes(1) + np.float64([1, 2]).tobytes(), np.float64, offset=1),
    "scalar": np.array(5, ">i4"),
    "empty": np.zeros((2, 0, 3), np.float32),
}


@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
def test_any_array_comes_back_as_a_copy(array):
    workspace.FeedBlob("x", np.ones(100))
    workspace.FeedBlob("x", array)
    workspace.FetchBlob("x")[...] = 0
    fetched = workspace.FetchBlob("x")
    assert (fetched.shape, fetched.dtype.name) == (array.shape, array.dtype.name)
    np.testing.assert_array_equal(fetched, array)


def test_strings_come_back_as_bytes():
    workspace.FeedBlob("many", np.array([["é", ""], ["a", "b"]]).T)
    workspace.FeedBlob("one", b"\0\xff")
    assert workspace.FetchBlob("many").tolist() == [["é".encode(), b"a"], [b"", b"b"]]
    assert workspace.FetchBlob("one") == b"\0\xff"


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ([1, 2], "list"),
        (np.ones(2, complex), "complex128"),
        (np.array([1, None]), "bytes or str"),
        (np.ma.masked_array([1, 2], [0, 1]), "masked"),
    ],
)
def test_a_refused_value_leaves_no_blob(value, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        workspace.FeedBlob("x", value)
    assert not workspace.HasBlob("x")


def test_feeding_a_missing_gpu_is_refused():
    with core.DeviceScope(core.DeviceOption(caffe2_pb2.CUDA, 99)), pytest.raises(RuntimeError, match="cuda:99"):
        workspace.FeedBlob("x", np.ones(1))


@pytest.mark.parametrize("value", [BLOCK.astype("f2"), BLOCK.astype("u2"), np.array([b"a"], object), b"text"])
def test_blobs_survive_serialization(value):
    workspace.FeedBlob("x", value)
    workspace.DeserializeBlob("y", workspace.SerializeBlob("x"))
    assert np.array_equal(workspace.FetchBlob("y"), value)


def test_a_view_writes_the_blob_and_outlives_it():
    space = workspace.C.Workspace()
    space.feed_blob("x", np.zeros(3, np.float32))
    view = space.blobs["x"].tensor().data
    view[1] = 5
    assert space.fetch_blob("x").tolist() == [0, 5, 0]
    space.feed_blob("x", np.ones(1000, np.float32))
    del space
    assert view.tolist() == [0, 5, 0]


def test_a_child_workspace_shares_old_blobs_and_keeps_new_ones():
    workspace.FeedBlob("shared", np.ones(1))
    workspace.C.create_child_workspace("default", "child")
    with workspace.WorkspaceGuard("child"):
        workspace.FeedBlob("shared", np.zeros(1))
        workspace.FeedBlob("own", np.zeros(1))
    assert {name: workspace.blobs[name].tolist() for name in workspace.blobs} == {"shared": [0]}


def test_an_error_names_the_operator_and_the_line_that_added_it():
    net = core.Net("failing")
    net.Add([net.Const([1.0, 2.0]), net.Const([1.0, 2.0, 3.0])], "sum")
    with pytest.raises(RuntimeError, match=r'enforce fail in operator 2 \(Add, writes "sum"\)') as failure:
        workspace.RunNetOnce(net)
    assert "test_an_error_names_the_operator" in failure.value.__notes__[0]


def test_allow_fail_covers_reported_failure_but_not_errors():
    reports, raises = core.Net("reports"), core.Net("raises")
    reports.Fail([], [])
    raises.ThrowException([], [], message="on purpose")
    workspace.CreateNet(reports)
    workspace.CreateNet(raises)
    assert workspace.RunNet(reports, allow_fail=True) is False
    with pytest.raises(RuntimeError, match="on purpose"):
        workspace.RunNet(raises, allow_fail=True)


def test_ctrl_c_stops_a_run_during_which_python_threads_work():
    net = core.Net("endless")
    net.Const(1)
    workspace.CreateNet(net)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        workspace.RunNet(net, 10**15)


def test_threads_never_see_half_a_write():
    workspace.FeedBlob("x", np.zeros(10_000, np.float32))
    net = core.Net("negate")
    net.Negative("x", "x")
    net.Python(lambda inputs, outputs: workspace.FetchBlob("x"))([], [])
    workspace.CreateNet(net)
    runner = threading.Thread(target=workspace.RunNet, args=(net, 200))
    runner.start()
    for value in range(200):
        workspace.FeedBlob("x", np.full(10_000, value, np.float32))
        assert np.ptp(workspace.FetchBlob("x")) == 0
    runner.join()


def test_observers_count_while_they_are_attached():
    net = core.Net("observed")
    net.Relu(net.Const([1.0]))
    workspace.CreateNet(net)
    observer = net.AddObserver("RunCountObserver")
    workspace.RunNet(net, 3)
    net.RemoveObserver(observer)
    workspace.RunNet(net)
    assert " 6 " in observer.debug_info()
    assert (net.NumObservers(), len(workspace.BenchmarkNet(net.Name(), 0, 1, True))) == (0, 3)


def test_a_flag_makes_new_infinities_an_error():
    flag = "--caffe2_operator_throw_if_fp_exceptions"
    one, zero = np.float32([1]), np.float32([0])
    try:
        workspace.GlobalInit(["caffe2", f"{flag}=1"])
        with pytest.raises(RuntimeError, match="infinity"):
            Functional.Div(one, zero)
    finally:
        workspace.GlobalInit(["caffe2", f"{flag}=0"])
    assert Functional.Div(one, zero)["output_0"] == np.inf


def test_shapes_and_costs_need_no_run():
    net = core.Net("layer")
    net.FC(["x", "w", "b"], "y").Cast([], "z", to=core.DataType.INT32)
    net.Relu("never_given", "unknown")
    shapes, types = workspace.InferShapesAndTypes([net], {"x": [5, 3], "w": [2, 3], "b": [2]})
    assert (shapes["z"], types["z"], "unknown" in shapes) == ([5, 2], core.DataType.INT32, False)
    for name in "xwb":
        workspace.FeedBlob(name, np.zeros(shapes[name], np.float32))
    flops, written, read = workspace.GetOperatorCost(net.Proto().op[0], ["x", "w", "b"])
    assert (flops >= 2 * 5 * 3 * 2, written, read) == (True, 40, 92)


def test_immediate_mode_runs_operators_as_they_are_added():
    workspace.StartImmediate(i_know=True)
    try:
        workspace.FeedImmediate("x", np.float32([-1, 2]))
        core.Net("eager").Relu("x", "y")
        assert workspace.FetchImmediate("y").tolist() == [0, 2]
    finally:
        workspace.StopImmediate()
    assert workspace.Blobs() == []
