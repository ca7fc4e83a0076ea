"""What `workspace.Predictor` takes from the workspace that it was made in."""

import pytest
from nets import assert_close, fill, op, random

from caffe2.proto import caffe2_pb2
from caffe2.python import workspace

X, W, B = random(2, 3), random(4, 3, seed=1), random(4, seed=2)


@pytest.fixture(autouse=True)
def own_workspace():
    with workspace.WorkspaceGuard("predictor"):
        yield
        workspace.ResetWorkspace()


def predictor(init, declared="xwb"):
    net = caffe2_pb2.NetDef(op=[op("FC", ["x", "w", "b"], "y")], external_input=declared, external_output="y")
    return workspace.Predictor(caffe2_pb2.NetDef(op=init), net)


@pytest.mark.parametrize("declared", ["xwb", "wbx"])
@pytest.mark.parametrize("has_stale_input", [False, True])
def test_weights_come_from_the_workspace_and_follow_it(declared, has_stale_input):
    workspace.FeedBlob("w", W)
    workspace.FeedBlob("b", B)
    if has_stale_input:
        workspace.FeedBlob("x", X[:1] * 7)
    model = predictor([], declared)
    assert_close(model.run([X])[0], X @ W.T + B)
    workspace.RunOperatorOnce(op("Scale", "w", "w", scale=2.0))
    for _ in range(2):
        assert_close(model.run([X])[0], 2 * X @ W.T + B)
    assert not workspace.HasBlob("y")


def test_an_input_that_is_not_given_is_the_workspaces():
    workspace.FeedBlob("x", X)
    model = predictor([fill("w", W), fill("b", B)])
    assert_close(model.run([])[0], X @ W.T + B)
    assert_close(model.run([-X])[0], -X @ W.T + B)
    workspace.FeedBlob("x", X[:1])
    for _ in range(2):
        assert_close(model.run([])[0], X[:1] @ W.T + B)


def test_the_init_net_wins_over_older_blobs_and_can_read_them():
    workspace.FeedBlob("w", W * 0)
    workspace.FeedBlob("half", B / 2)
    model = predictor([fill("w", W), op("Add", ["half", "half"], "b")])
    assert_close(model.run([X])[0], X @ W.T + B)
