"""A child that is forked while other threads run nets can run them too."""

import contextlib
import threading
import time

import numpy as np
import pytest
from test_commits import start_child, succeeded

from caffe2.python import core, workspace

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
    pytest.mark.filterwarnings("error:forking"),
]


@contextlib.contextmanager
def repeating(work):
    stop = threading.Event()

    def repeat():
        while not stop.is_set():
            work()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def assert_children_can(work):
    for _ in range(5):
        time.sleep(0.01)
        assert succeeded(start_child(work))


def squaring_net():
    workspace.FeedBlob("x", np.ones((200, 200), np.float32))
    net = core.Net("squaring")
    net.MatMul(["x", "x"], "y")
    workspace.CreateNet(net)
    return net


def check_square(net):
    workspace.RunNet(net)
    assert workspace.FetchBlob("y")[0, 0] == 200


def test_beside_a_net():
    net = squaring_net()
    with repeating(lambda: workspace.RunNet(net, 20)):
        assert_children_can(lambda: check_square(net))


def test_beside_a_net_on_a_torch_tensor():
    torch = pytest.importorskip("torch")
    net = squaring_net()
    workspace.FeedBlob("x", torch.ones(200, 200))
    with repeating(lambda: workspace.RunNet(net)):
        assert_children_can(lambda: check_square(net))


def test_beside_concurrent_steps_of_a_plan():
    net, plan = squaring_net(), core.Plan("both")
    steps = [core.execution_step(name, net, num_iter=10) for name in "ab"]
    plan.AddStep(core.execution_step("both", steps, concurrent_substeps=True))
    with repeating(lambda: workspace.RunPlan(plan)):
        assert_children_can(lambda: check_square(net))


def test_beside_a_predictor_with_state():
    init, net = core.Net("init"), core.Net("summing")
    init.ConstantFill([], "total", shape=[200, 200], value=1.0)
    net.Add([net.MatMul(["x", "x"], "y"), "total"], "total")
    net.Proto().external_output.append("y")
    predictor = workspace.Predictor(init.Proto(), net.Proto())

    def predict():
        assert predictor.run({"x": np.ones((200, 200), np.float32)})[0][0, 0] == 200

    with repeating(predict):
        assert_children_can(predict)


def test_beside_threads_that_wait_for_a_queue_and_in_python():
    def operate(*operator):
        workspace.RunOperatorOnce(core.CreateOperator(*operator))

    def pass_through_queue():
        operate("EnqueueBlobs", ["queue", "x"], ["x"])
        operate("DequeueBlobs", ["queue"], ["y"])

    released, net = threading.Event(), core.Net("waiting")
    net.Python(lambda inputs, outputs: released.wait())([], [])
    workspace.FeedBlob("x", np.ones(2))
    operate("CreateBlobsQueue", [], ["queue"])
    threads = [
        threading.Thread(target=workspace.RunNetOnce, args=[net]),
        threading.Thread(target=operate, args=["SafeDequeueBlobs", ["queue"], ["y", "ended"]]),
    ]
    for thread in threads:
        thread.start()
    try:
        assert_children_can(pass_through_queue)
    finally:
        released.set()
        operate("CloseBlobsQueue", ["queue"], [])
        for thread in threads:
            thread.join()
