"""Queues, and the threads that feed them."""

import itertools
import os
import signal
import threading

import numpy as np
import pytest

from caffe2.python import core, data_workers, timeout_guard, workspace


@pytest.fixture
def waiting():
    """A net that waits for an empty queue."""
    net = core.Net("waiting")
    net.DequeueBlobs(net.CreateBlobsQueue([], "queue"), "x")
    return workspace.Workspace.current.create_net(net)


def test_ctrl_c_ends_a_wait(waiting):
    threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        waiting.run()


def test_a_wait_can_be_cancelled(waiting):
    threading.Timer(0.05, waiting.cancel).start()
    with pytest.raises(RuntimeError, match="cancelled"):
        waiting.run()


def test_the_guard_interrupts_a_call_that_is_stuck(waiting):
    with pytest.raises(KeyboardInterrupt), timeout_guard.CompleteInTimeOrDie(0.05):
        waiting.run()


def test_a_closed_queue_gives_up_its_records_as_they_were():
    net = core.Net("queueing")
    queue, x = net.CreateBlobsQueue([], capacity=3), net.ConstantFill([], "x", shape=[1], value=1.0)
    for _ in range(3):
        net.EnqueueBlobs([queue, x], x)
        net.Scale(x, x, scale=2.0)
    net.CloseBlobsQueue(queue, [])
    results = [net.SafeDequeueBlobs(queue, 2, num_records=2) for _ in range(3)]
    workspace.RunNetOnce(net)
    assert [workspace.FetchBlob(values).tolist() for values, _ in results[:2]] == [[1, 2], [4]]
    assert [workspace.FetchBlob(has_ended) for _, has_ended in results] == [False, False, True]


def test_data_workers_lose_no_example_and_a_failure_reaches_the_net():
    numbers, sizes = itertools.count(), iter([3, 11, 1, 0, 5])
    all_read = threading.Event()

    def fetch(worker_id, batch_size):
        if (size := next(sizes, None)) is None:
            all_read.wait()
            raise OSError("the disk is gone")
        values = np.fromiter(numbers, np.int64, size)
        return [values, -values]

    net = core.Net("fed")
    coordinator = data_workers.init_data_input_workers(net, ["x", "y"], fetch, 4, num_worker_threads=1)
    coordinator.start()
    workspace.CreateNet(net)
    for start in range(0, 20, 4):
        workspace.RunNet(net)
        assert workspace.FetchBlob("x").tolist() == (-workspace.FetchBlob("y")).tolist() == [*range(start, start + 4)]
    all_read.set()
    with pytest.raises(RuntimeError, match="closed"):
        workspace.RunNet(net)
    assert coordinator.stop()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["a\t1.5\nb\t-2", "a\t1.5\n\n \nb\t-2\n\n", "a\t1.5\r\nb\t-2\r\n\r\n"])
def test_a_text_file_is_read_in_batches(tmp_path, text, encoding):
    (tmp_path / "rows").write_bytes(text.encode(encoding))
    types = [core.DataType.STRING, core.DataType.FLOAT]
    net = core.Net("text")
    reader = net.CreateTextFileReader([], filename=str(tmp_path / "rows"), field_types=types, num_passes=2)
    batches = [net.TextFileReaderRead(reader, 2, batch_size=3) for _ in range(3)]
    workspace.RunNetOnce(net)
    found = [[column.tolist() for column in workspace.FetchBlobs(batch)] for batch in batches]
    assert found == [[[b"a", b"b", b"a"], [1.5, -2, 1.5]], [[b"b"], [-2]], [[], []]]


def test_lines_of_strings_keep_their_bytes_and_their_places(tmp_path):
    (tmp_path / "rows").write_bytes(b"a\r\n\r\n\xe9\r\n\r\n")
    net = core.Net("text")
    reader = net.CreateTextFileReader([], filename=str(tmp_path / "rows"), field_types=[core.DataType.STRING])
    net.TextFileReaderRead(reader, "lines", batch_size=9)
    workspace.RunNetOnce(net)
    assert workspace.FetchBlob("lines").tolist() == [b"a", b"", b"\xe9"]
