"""What is left after a crash, a full disk or an error, and nets of great length."""

import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

from caffe2.python import core, workspace

SAVE_WITH_LITTLE_ROOM = """
import resource, signal, sys, numpy
from caffe2.python import core, workspace
path, kind, action = sys.argv[1:]
workspace.FeedBlob("x", numpy.zeros(100_000))
signal.signal(signal.SIGXFSZ, getattr(signal, action))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
workspace.RunOperatorOnce(core.CreateOperator("Save", ["x"], [], db=path, db_type=kind))
"""


@pytest.mark.parametrize("kind", ["minidb", "lmdb"])
@pytest.mark.parametrize(("action", "code"), [("SIG_DFL", -signal.SIGXFSZ), ("SIG_IGN", 1)], ids=["killed", "full"])
def test_a_save_that_stops_halfway_leaves_the_old_checkpoint(tmp_path, kind, action, code):
    """At the limit on a file's size, the system kills the process in mid-write, or else fails the write."""
    place = {"db": str(tmp_path / "db"), "db_type": kind}
    workspace.FeedBlob("x", np.ones(3))
    workspace.RunOperatorOnce(core.CreateOperator("Save", ["x"], [], **place))
    files = set(tmp_path.rglob("*"))
    done = subprocess.run([sys.executable, "-c", SAVE_WITH_LITTLE_ROOM, *place.values(), action], capture_output=True)
    # LMDB gives up after a short write, before the system would kill it.
    assert done.returncode == (1 if kind == "lmdb" else code), done.stderr
    if done.returncode == 1:
        assert b"File too large" in done.stderr or b"the disk may be full" in done.stderr
        assert set(tmp_path.rglob("*")) == files
    workspace.ResetWorkspace()
    workspace.RunOperatorOnce(core.CreateOperator("Load", [], ["x"], **place))
    np.testing.assert_array_equal(workspace.FetchBlob("x"), np.ones(3))


def test_a_net_runs_again_after_its_operator_failed_in_place():
    net = core.Net("picking")
    net.Gather(["x", "index"], "x")
    workspace.FeedBlob("x", np.arange(3.0))
    workspace.FeedBlob("index", np.int32([0, 7]))
    workspace.CreateNet(net)
    with pytest.raises(RuntimeError, match="7"):
        workspace.RunNet(net)
    workspace.FeedBlob("index", np.int32([2, 1]))
    workspace.RunNet(net)
    assert workspace.FetchBlob("x").tolist() == [2, 1]


@pytest.mark.parametrize("length", [0, 1])
def test_ctrl_c_ends_an_endless_loop(length):
    workspace.FeedBlob("go", np.array(True))
    body = core.Net("body")
    for _ in range(length):
        body.Copy("go", "y")
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        workspace.RunOperatorOnce(core.CreateOperator("While", ["go"], [], loop_net=body.Proto()))


def test_a_long_net_needs_no_stack():
    """A stack of 256 KB would not hold even a small frame for each operator."""
    length = int(os.environ.get("DEMITASSE_NET_LENGTH", 10_000))

    def work():
        net, blob = core.Net("long"), "x"
        for _ in range(length):
            blob = net.Negative(blob)
        gradients = net.AddGradientOperators([blob])
        workspace.FeedBlob("x", np.float32([3]))
        workspace.RunNetOnce(net.Clone("copy"))
        found.extend(workspace.FetchBlob(name).item() for name in (blob, gradients["x"]))

    found, usual = [], threading.stack_size(256 << 10)
    (thread := threading.Thread(target=work)).start()
    threading.stack_size(usual)
    thread.join()
    assert found == [3 * (-1) ** length, (-1) ** length]
