"""Tensors that cross to other processes."""

import copy
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import pytest

import demitasse as flow

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and /dev/shm")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def echo(inbox, outbox):
    parameter, column = inbox.get()
    column.fill_(7)
    outbox.put((type(parameter).__name__, parameter.requires_grad, flow.arange(3)))
    inbox.get()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_queue_shares_memory(method):
    context = multiprocessing.get_context(method)
    inbox, outbox, parameter = context.Queue(), context.Queue(), flow.nn.Parameter(flow.zeros(2, 2))
    child = context.Process(target=echo, args=(inbox, outbox), daemon=True)
    child.start()
    inbox.put((parameter, parameter.detach()[:, 1]))
    kind, requires_grad, made = outbox.get(timeout=60)
    inbox.put(None)
    child.join()
    assert (kind, requires_grad, made.tolist()) == ("Parameter", True, [0, 1, 2])
    assert parameter.is_shared() and parameter.tolist() == [[0, 7], [0, 7]]


def test_views_follow_into_shared_memory():
    tensor = flow.arange(4)
    view = tensor[2:]
    assert tensor.share_memory_() is tensor and view.is_shared()
    view.zero_()
    assert tensor.tolist() == [0, 1, 0, 0]


def test_data_loader_workers():
    from torch.utils.data import DataLoader

    samples = [flow.full([2], index) for index in range(8)]
    batches = list(DataLoader(samples, batch_size=2, num_workers=2, collate_fn=flow.stack, timeout=60))
    assert all(batch.is_shared() for batch in batches) and flow.cat(batches)[:, 0].tolist() == list(range(8))


@on_linux
def test_ten_thousand_in_flight_take_few_descriptors():
    before = len(os.listdir("/proc/self/fd"))
    messages = [bytes(ForkingPickler.dumps(flow.full([4], index))) for index in range(10_000)]
    assert len(os.listdir("/proc/self/fd")) < before + 10
    received = list(map(pickle.loads, messages))
    assert len(os.listdir("/proc/self/fd")) < before + 10
    assert [tensor[3].item() for tensor in received] == list(range(10_000))
    with pytest.raises(OSError, match="received before"):
        pickle.loads(messages[0])


def test_history_does_not_cross():
    with pytest.raises(RuntimeError, match="detach"):
        ForkingPickler.dumps(flow.ones(1, requires_grad=True) * 2)


@on_linux
def test_nothing_is_left_after_the_group_is_killed():
    program = """if True:
        import multiprocessing, os, time, demitasse
        here, there = multiprocessing.Pipe()
        if os.fork() == 0:
            there.send(demitasse.ones(1 << 20))
        else:
            held = here.recv()
            print(open("/proc/self/maps").read().count("memfd:demitasse"), flush=True)
        time.sleep(60)
    """
    before = set(os.listdir("/dev/shm"))
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, start_new_session=True) as leader:
        mappings = leader.stdout.readline()
        os.killpg(leader.pid, signal.SIGKILL)
    assert int(mappings) == 1 and set(os.listdir("/dev/shm")) <= before


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_ordinary_pickles_copy(duplicate):
    texts = flow.ops.GivenTensorStringFill(shape=[2], values=["a", "bc"])
    others = [flow.ones(2, 3, dtype=flow.bfloat16).T, flow.tensor(True), flow.ones(2).share_memory_(), texts]
    for original in flow.nn.Parameter(flow.randn(3)), *others:
        twin = duplicate(original)
        assert (type(twin), twin.dtype, twin.requires_grad) == (type(original), original.dtype, original.requires_grad)
        assert twin.tolist() == original.tolist() and twin.data_ptr() != original.data_ptr()
