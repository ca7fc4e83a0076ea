import os
import signal
import threading
import time

import numpy as np
import pytest

from caffe2.python import control, core, workspace
from caffe2.python.net_builder import NetBuilder, ops
from caffe2.python.session import LocalSession
from caffe2.python.task import Task, TaskGroup, final_output


def counting_net(name="count"):
    workspace.FeedBlob(name, np.int64([0]))
    net = core.Net(name)
    net.Iter(name, name)
    return net


def endless(net):
    return core.execution_step("endless", net, num_iter=10**15)


def test_concurrent_instances_lose_no_update():
    loop = core.execution_step("loop", counting_net(), num_iter=100)
    workspace.RunPlan(core.execution_step("many", loop, num_concurrent_instances=4))
    assert workspace.FetchBlob("count") == 400


def test_a_failing_step_stops_those_beside_it():
    failing = core.Net("failing")
    failing.ThrowException([], [], message="on purpose")
    with pytest.raises(RuntimeError, match="on purpose"):
        workspace.RunPlan(control.DoParallel("both", endless(counting_net()), failing))


def test_ctrl_c_reaches_concurrent_steps():
    step = control.DoParallel("both", endless(counting_net("a")), endless(counting_net("b")))
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        workspace.RunPlan(step)


def test_a_background_plan_sees_what_python_feeds():
    workspace.FeedBlob("stop", np.array(False))
    step = core.execution_step("until", counting_net(), should_stop_blob=core.BlobReference("stop"))
    plan = workspace.RunPlanInBackground(step)
    while workspace.FetchBlob("count") < 10:
        assert not plan.is_done()
    workspace.FeedBlob("stop", np.array(True))
    while not plan.is_done():
        time.sleep(0.001)
    assert plan.is_succeeded()


def test_a_reporter_runs_at_the_end_however_long_its_interval():
    report = core.Net("report")
    report.Copy("count", "reported")
    workspace.RunPlan(core.execution_step("work", counting_net(), 5, report_net=report, report_interval=1000))
    assert workspace.FetchBlob("reported") == 5


def test_control_steps_can_be_entered_again():
    reset, below_three, total = counting_net("i"), core.Net("below"), counting_net("total")
    advance = reset.Clone("advance")
    reset.Const([0], "i")
    below_three.AddExternalOutput(below_three.LT(["i", below_three.Const([3])]))
    inner = control.While("inner", below_three, [advance, total])
    choice = control.If("choice", below_three, counting_net("then"), counting_net("else"))
    workspace.RunPlan(control.For("outer", [reset, inner, choice], 2))
    assert [workspace.FetchBlob(name) for name in ("total", "then", "else")] == [6, 0, 2]


def test_builder_blocks_behave_like_the_python_they_resemble():
    with NetBuilder() as builder:
        total = ops.Const(0)
        with ops.loop(6) as outer, ops.loop(outer.iter()) as inner:
            with ops.If(ops.LT([inner.iter(), ops.Const(1)])) as branch:
                ops.Add([total, ops.Const(1)], total)
            with branch.Elif(ops.LT([inner.iter(), ops.Const(3)])) as branch:
                ops.Add([total, ops.Const(100)], total)
            with branch.Else():
                ops.Add([total, ops.Const(10_000)], total)
    workspace.RunPlan(core.to_execution_step(builder))
    assert workspace.FetchBlob(total) == sum(
        1 if j < 1 else 100 if j < 3 else 10_000 for i in range(6) for j in range(i)
    )


def test_task_instances_share_only_what_the_task_set_up():
    with TaskGroup() as group, Task(num_instances=3):
        with ops.task_init():
            shared = ops.CreateCounter([])
        with ops.task_instance_init():
            own = ops.CreateCounter([], init_count=2)
        with ops.loop():
            ops.stop_if(ops.CountDown(own))
            ops.CountUp(shared)
        with ops.task_exit():
            total = final_output(ops.RetrieveCount(shared))
    LocalSession().run(group)
    assert (total.fetch(), workspace.Blobs()) == (6, total.names)


def test_private_tasks_may_use_the_same_names():
    outputs = []
    with TaskGroup() as group:
        for value in range(2):
            with Task():
                scratch = ops.Const(value, "scratch")
                with ops.loop(200):
                    ops.Copy(scratch, "other")
                outputs.append(final_output(ops.Copy(scratch)))
    LocalSession().run(group)
    assert [output.fetch() for output in outputs] == [0, 1]
