"""What every rank checks of Caffe2's collectives and of data-parallel training."""

import os
import signal
import sys
import time

import numpy as np
import old_style
import pytest

from caffe2.python import core, data_parallel_model, workspace
from demitasse import env

WIDTH = 520
"""Enough for the gradients to need two buffers."""


def run(kind, inputs, outputs, **arguments):
    workspace.RunOperatorOnce(core.CreateOperator(kind, inputs, outputs, **arguments))


def rendezvous(prefix, **settings):
    workspace.ResetWorkspace()
    run("FileStoreHandlerCreate", [], "store", path=sys.argv[1], prefix=prefix)
    rank, size = env.get_rank(), env.get_world_size()
    return {"kv_handler": "store", "shard_id": rank, "num_shards": size, "engine": "GLOO", **settings}


def connect(prefix, **arguments):
    rendezvous(prefix)
    run("CreateCommonWorld", "store", "world", rank=env.get_rank(), size=env.get_world_size(), **arguments)


def alone(steps, **options):
    """The weights of one process on the whole batch."""
    workspace.ResetWorkspace()
    return old_style.train(old_style.build([0], rendezvous={"shard_id": 0, "num_shards": 1}, **options), range(steps))


def stores():
    rendezvous("stores")
    workspace.FeedBlob("mine", np.full(3, env.get_rank()))
    run("StoreAdd", "store", "count", blob_name="count", add_value=2)
    run("StoreSet", ["store", "mine"], [], blob_name=f"of {env.get_rank()}")
    run("StoreWait", "store", [], blob_names=[f"of {rank}" for rank in range(env.get_world_size())])
    run("StoreGet", "store", "theirs", blob_name="of 1")
    run("StoreAdd", "store", "count", blob_name="count", add_value=0)
    assert workspace.FetchBlob("theirs").tolist() == [1, 1, 1]
    assert workspace.FetchBlob("count").tolist() == [2 * env.get_world_size()]


def collectives():
    connect("collectives")
    rank, size = env.get_rank(), env.get_world_size()
    values = np.random.default_rng(0).normal(size=(size, 2, 6)).astype(np.float32)
    total, counts = values.sum((0, 1)), np.array([4, 2] if size == 2 else [1, 0, 5], np.int32)
    workspace.FeedBlob("counts", counts)
    run("CloneCommonWorld", "world", "clone")
    for kind, inputs, outputs, arguments, expected in [
        ("Allreduce", ["world", "a", "b"], ["a", "b"], {}, total),
        ("Allreduce", ["clone", "a"], ["c"], {}, values[:, 0].sum(0)),
        ("Broadcast", ["world", "a", "b"], ["a", "b"], {"root": 1}, values[1, 0]),
        ("Allgather", ["world", "a", "b"], ["c"], {}, values.ravel()),
        ("ReduceScatter", ["world", "a", "b", "counts"], ["a", "b"], {}, np.split(total, counts.cumsum())[rank]),
    ]:
        workspace.FeedBlob("a", values[rank, 0])
        workspace.FeedBlob("b", values[rank, 1])
        run(kind, inputs, outputs, engine="GLOO", **arguments)
        for output in outputs:
            np.testing.assert_allclose(workspace.FetchBlob(output)[: len(expected)], expected, atol=1e-5)
        assert "a" in outputs or np.array_equal(workspace.FetchBlob("a"), values[rank, 0])

    workspace.FeedBlob("a", np.zeros(3 + rank, np.float32))
    with pytest.raises(RuntimeError, match=r"rank 0 is at Allreduce of float32 \[3\], but rank 1 at .* \[4\]"):
        run("Allreduce", ["world", "a"], "a")
    run("Barrier", "world", [])
    run("DestroyCommonWorld", "clone", "clone")
    with pytest.raises(RuntimeError, match='"clone" holds no open common world'):
        run("Barrier", "clone", [])


def patient_threads():
    if sys.platform == "linux":
        policy, earlier = os.sched_getscheduler(0), set(os.listdir("/proc/self/task"))
        connect("patient")
        started = set(os.listdir("/proc/self/task")) - earlier
        assert os.sched_getscheduler(0) == policy
        assert policy != os.SCHED_OTHER or os.SCHED_BATCH in {os.sched_getscheduler(int(task)) for task in started}


def late_rank():
    connect("late")
    run("Barrier", "world", [])
    run("CreateCommonWorld", "store", "hasty", rank=env.get_rank(), size=env.get_world_size(), timeout_ms=1500)
    if env.get_rank() == 0:
        with pytest.raises(RuntimeError, match=r"has not come within 1\.5 seconds"):
            run("Barrier", "hasty", [])
    run("Barrier", "world", [])


def training():
    expected = alone(3, width=WIDTH)
    model = old_style.build([0, 1], width=WIDTH, rendezvous=rendezvous("training"), optimize_gradient_memory=True)
    np.testing.assert_allclose(old_style.train(model, range(3)), expected, atol=1e-5)
    kinds = [operator.type for operator in model.Proto().op]
    assert kinds.count("AllreduceStart") == 2
    assert "ConvGradient" in kinds[kinds.index("AllreduceStart") : kinds.index("AllreduceFinish")]


def training_without_rendezvous():
    expected = alone(3)
    workspace.ResetWorkspace()
    np.testing.assert_allclose(old_style.train(old_style.build(None), range(3)), expected, atol=1e-5)


def checkpoint():
    return {"db": f"{sys.argv[1]}/checkpoint", "db_type": "minidb", "absolute_path": True}


def killed_rank():
    """The last rank dies between its forward and backward passes."""
    fatal = []

    def pass_on(inputs, outputs):
        if fatal and len(inputs) > 1:
            os.kill(os.getpid(), signal.SIGKILL)
        outputs[0].feed(inputs[-1].fetch())

    model = old_style.build([0], pass_on, rendezvous=rendezvous("job", timeout_sec=10))
    old_style.train(model, range(3))
    if env.get_rank() == 0:
        run("Save", sorted(data_parallel_model.GetCheckpointParams(model), key=str), [], **checkpoint())
    if env.get_rank() == env.get_world_size() - 1:
        fatal.append(True)
    start = time.monotonic()
    with pytest.raises(RuntimeError, match=r"(?s)AllreduceFinish.*another rank has died.*last checkpoint"):
        old_style.train(model, [3])
    assert time.monotonic() - start < 30


def resumed():
    """Follows `killed_rank` in new processes, through the same store."""
    expected = alone(6)
    model = old_style.build([0, 1], rendezvous=rendezvous("job"))
    if env.get_rank() == 0:
        run("Load", [], [], load_all=True, **checkpoint())
    data_parallel_model.FinalizeAfterCheckpoint(model)
    np.testing.assert_allclose(old_style.train(model, range(3, 6)), expected, atol=1e-5)


CHECKS = [stores, collectives, patient_threads, late_rank, training, training_without_rendezvous, killed_rank]
