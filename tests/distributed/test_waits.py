"""Waits for a rank that does not come, and meetings in a store that earlier jobs have used."""

import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch.distributed
from test_ranks import ENVIRONMENT, torchrun

from caffe2.python import core, workspace
from demitasse import _waiting

STALLED_PAIR = """
import signal, sys, time, numpy
from caffe2.python import core, workspace
signal.signal(signal.SIGINT, signal.default_int_handler)
run = lambda *operator, **arguments: workspace.RunOperatorOnce(core.CreateOperator(*operator, **arguments))
rank = int(sys.argv[1])
run("FileStoreHandlerCreate", [], "store", path=".")
for world in "abc":
    run("CreateCommonWorld", "store", world, rank=rank, size=2)
if rank:
    time.sleep(200)
workspace.FeedBlob("x", numpy.ones(3))
run("AllreduceStart", ["b", "x"], "awaited")
run("AllreduceStart", ["c", "x"], "never awaited")
for wait in [("Barrier", "a", []), ("AllreduceFinish", ["awaited", "x"], "x")]:
    try:
        print("waiting", flush=True)
        run(*wait)
    except KeyboardInterrupt:
        print("interrupted", flush=True)
run("Barrier", "a", [])
"""


def test_ctrl_c_ends_collectives_and_the_process_can_exit(tmp_path):
    options = {"cwd": tmp_path, "env": ENVIRONMENT | {"DEMITASSE_TIMEOUT": "200"}, "text": True}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    ranks = [subprocess.Popen([sys.executable, "-c", STALLED_PAIR, rank], **options, **pipes) for rank in "01"]
    try:
        for _ in range(2):
            assert ranks[0].stdout.readline() == "waiting\n"
            time.sleep(0.3)
            ranks[0].send_signal(signal.SIGINT)
            assert ranks[0].stdout.readline() == "interrupted\n"
        assert "an earlier collective was interrupted" in ranks[0].communicate(timeout=60)[1]
        assert ranks[0].returncode == 1
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()


@pytest.fixture
def net(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    workspace.ResetWorkspace()
    net = core.Net("waiting")
    net.FileStoreHandlerCreate([], "store", path=str(tmp_path))
    return net


@pytest.mark.parametrize(("rank", "cause"), [(0, r"the ranks \[1, 2\] are missing"), (1, "rank 0 is missing")])
def test_the_time_limit_ends_a_wait_to_connect(net, rank, cause):
    net.CreateCommonWorld("store", "world", rank=rank, size=3, timeout_ms=200)
    with pytest.raises(RuntimeError, match=rf"has not come within 0\.2 seconds\s+cause: {cause}"):
        workspace.RunNetOnce(net)


def test_the_time_limit_ends_a_wait_for_the_master():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        environment = ENVIRONMENT | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(deaf.getsockname()[1])}
        program = """from caffe2.python import core, workspace
workspace.RunOperatorOnce(core.CreateOperator("CreateCommonWorld", [], "world", rank=1, size=2, timeout_ms=200))"""
        done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, timeout=120)
    assert b"has not come within 0.2 seconds" in done.stderr


@pytest.mark.parametrize("operator", ["CreateCommonWorld", "StoreGet"])
def test_cancelling_a_net_ends_its_wait(net, operator):
    getattr(net, operator)("store", "result", **{"rank": 0, "size": 2} if operator == "CreateCommonWorld" else {})
    created = workspace.C.Workspace.current.create_net(net)
    threading.Timer(0.2, created.cancel).start()
    with pytest.raises(RuntimeError, match="the net was cancelled") as raised:
        created.run()
    assert "another rank" not in str(raised.value)


def test_an_error_that_is_no_other_ranks_fault_says_so(net):
    workspace.FeedBlob("x", np.ones(2, np.uint16))
    net.Allreduce([net.CreateCommonWorld("store", "world", rank=0, size=1), "x"], "x")
    other = core.Net("other")
    other.CreateCommonWorld("store", "elsewhere", rank=0, size=1, interface="no such interface")
    for failing, cause in ((net, "type"), (other, "no such interface")):
        with pytest.raises(RuntimeError, match=cause) as raised:
            workspace.RunNetOnce(failing)
        assert "another rank" not in str(raised.value)


@pytest.mark.parametrize("late", range(3))
def test_restarted_ranks_agree_on_a_new_name_whichever_died_halfway(late):
    store = torch.distributed.HashStore()

    def meet_all():
        def meet(rank):
            time.sleep(0.1 * (rank == late))
            return _waiting.meet(store, rank, 3, 60)

        with ThreadPoolExecutor(3) as pool:
            (name,) = set(pool.map(meet, range(3)))
        return name

    names = {meet_all()}
    for lonely in range(2):
        with pytest.raises(TimeoutError):
            _waiting.meet(store, lonely, 3, 0.02)
        names.add(meet_all())
    assert len(names) == 3


RESTARTED = """
import os, sys, time
import demitasse
attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), demitasse.env.get_rank()
time.sleep(attempt * rank)
total = demitasse.ones(1).to_global(demitasse.env.all_device_placement("cpu"), demitasse.sbp.partial_sum).numpy()
assert total == 2
os._exit(attempt == 0 and rank == 1)
"""


def test_torchrun_restarts_the_ranks(tmp_path):
    (tmp_path / "job.py").write_text(RESTARTED)
    done = torchrun("--max-restarts=1", tmp_path / "job.py")
    assert done.returncode == 0, done.stderr
