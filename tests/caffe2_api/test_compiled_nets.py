"""`RunNet` compiles a net's convolutions, and no reader of its blobs can tell."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from caffe2.python import core, workspace

SHAPES = {"x": (2, 3, 12, 12), "w": (8, 3, 3, 3), "b": (8,), "v": (8, 8, 1, 1)}


def by_torch(values):
    x, w, b, v = (torch.as_tensor(values[name]) for name in SHAPES)
    first = functional.conv2d(x, w, b, padding=1)
    active = first.relu()
    second = functional.conv2d(active, v)
    return {"first": first, "active": active, "second": second, "y": second + active}


class Session:
    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.values = {}
        for name in SHAPES:
            self.feed(name)
        self.net = core.Net("block")
        self.net.Conv(["x", "w", "b"], "first", kernel=3, pad=1).Relu([], "active")
        self.net.Conv(["active", "v"], "second", kernel=1)
        self.net.Sum(["second", "active"], "y")
        workspace.CreateNet(self.net)

    def feed(self, name):
        self.values[name] = self.rng.standard_normal(SHAPES[name]).astype("f")
        workspace.FeedBlob(name, self.values[name])

    def run(self):
        workspace.RunNet(self.net)
        self.wanted = by_torch(self.values)

    def check(self, *names):
        for name in names:
            np.testing.assert_allclose(workspace.FetchBlob(name), self.wanted[name], rtol=1e-4, atol=1e-4)


@pytest.fixture
def session():
    return Session()


def test_blobs_keep_their_values_when_inputs_and_weights_change_afterwards(session):
    for _ in range(60):
        session.run()
        for name in session.rng.choice(list(SHAPES), session.rng.integers(3)):
            session.feed(str(name))
        session.check(*session.rng.choice(list(session.wanted), session.rng.integers(3)))


def test_an_update_in_place_is_seen_by_the_next_run_only(session):
    for _ in range(3):
        session.run()
        workspace.RunOperatorOnce(core.CreateOperator("Scale", "w", "w", scale=0.5))
        session.check("first", "y")
        session.values["w"] = session.values["w"] * 0.5


def test_writes_through_an_alias_and_through_torch_are_seen(session):
    session.run()
    workspace.RunOperatorOnce(core.CreateOperator("Alias", "v", "other"))
    for _ in range(2):
        workspace.RunOperatorOnce(core.CreateOperator("Scale", "other", "other", scale=2.0))
        session.values["v"] = session.values["v"] * 2
        session.run()
        session.check("second", "y")

    shared = workspace.FetchTorch("w")
    for _ in range(2):
        shared += 1
        session.values["w"] = shared.clone()
        session.run()
        shared += 1
        session.check("first", "y")


def test_another_net_reads_a_fused_blob(session):
    session.run()
    workspace.RunOperatorOnce(core.CreateOperator("Negative", "second", "negated"))
    session.wanted["negated"] = -session.wanted["second"]
    session.check("negated")


def test_a_failed_run_names_its_operator_and_leaves_the_earlier_blobs_written(session):
    session.run()
    workspace.FeedBlob("v", np.zeros((8, 5, 1, 1), "f"))
    session.feed("x")
    with pytest.raises(RuntimeError, match=r"(?s)Conv.*8 channels"):
        workspace.RunNet(session.net)
    session.wanted = by_torch(session.values)
    session.check("first", "active")
