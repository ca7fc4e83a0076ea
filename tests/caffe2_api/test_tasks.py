"""Tasks, sessions, readers and writers."""

import numpy as np
import pytest

from caffe2.python import core, dataio, schema, workspace
from caffe2.python.net_builder import ops
from caffe2.python.session import LocalSession, Session
from caffe2.python.task import Node, SetupNets, Task, TaskGroup, WorkspaceType, final_output


def logging_net(log, word):
    net = core.Net(word)
    net.Python(lambda inputs, outputs: log.append(word))([], [])
    return net


def test_hooks_nest_from_the_node_down_to_the_instance_and_run_again():
    log = []
    body = logging_net(log, "body")
    for key, word in [
        (Task.TASK_INSTANCE_SETUP, "instance"),
        (TaskGroup.LOCAL_SETUP, "node"),
        (Task.TASK_SETUP, "task"),
    ]:
        body.add_attribute(key, SetupNets([logging_net(log, f"+{word}")], logging_net(log, f"-{word}")))
    for _ in range(2):
        LocalSession().run(body)
    assert log == ["+node", "+task", "+instance", "body", "-instance", "-task", "-node"] * 2


def test_the_hook_of_a_net_that_two_tasks_share_runs_once():
    log = []
    shared = logging_net(log, "body")
    shared.add_attribute(Task.TASK_SETUP, SetupNets([logging_net(log, "setup")]))
    with TaskGroup() as group:
        Task(shared)
        Task(shared)
        group.report_net(logging_net(log, "report"), report_interval=1000)
    LocalSession().run(group)
    assert (log.count("setup"), log.count("body")) == (1, 2)
    assert "report" in log


def test_outputs_come_back_in_the_form_in_which_they_were_given():
    with Task() as task:
        one, two = ops.Const([1]), ops.Const([2])
        single, pair = final_output(one), final_output([two, one])
        record = final_output(schema.Struct(("a", one), ("b", two)))
    with pytest.raises(AssertionError, match="has not run"):
        single.fetch()
    LocalSession().run(task)
    assert (single.get(), single.fetch(), pair.fetch(), record.fetch().b.get()) == (one, 1, [2, 1], 2)
    with pytest.raises(AssertionError, match="cannot be changed"):
        task.add_output(one)


@pytest.mark.parametrize(
    ("wanted", "stays"), [(None, True), (WorkspaceType.GLOBAL, True), (WorkspaceType.PRIVATE, False)]
)
def test_the_workspace_type_decides_whether_blobs_stay(wanted, stays):
    net = core.Net("making")
    net.Const(1, "made")
    LocalSession().run(net, wanted)
    assert workspace.HasBlob("made") == stays


def test_a_group_is_merged_by_node_once():
    with TaskGroup() as group:
        for node in ["a", "b", "c", "a"]:
            with Node(node), Task():
                final_output(ops.Const(1))
    merged = group.tasks_by_node({"a": "x", "b": "y", "c": "x"}.get)
    assert [(task.node, len(task.outputs())) for task in merged.tasks()] == [("x", 3), ("y", 1)]
    with pytest.raises(AssertionError, match="merged already"):
        group.tasks_by_node()
    with pytest.raises(AssertionError, match="no task can join"):
        Task(group=group)


def test_a_session_of_ones_own_gets_the_group_and_is_closed_once():
    seen = []

    class Recording(Session):
        def _run_compiled(self, compiled):
            seen.append(compiled.used_nodes())

        def _do_close(self):
            seen.append("closed")

    with Recording() as session:
        session.run(Task(node="far"))
        with pytest.raises(AssertionError, match="compiled for a LocalSession"):
            session.run(LocalSession.compile(Task()))
    session.close()
    assert seen == [["far"], "closed"]
    with pytest.raises(AssertionError, match="closed"):
        session.run(Task())


def test_the_record_forms_follow_from_read_and_write():
    class Countdown(dataio.Reader):
        def read(self, read_net):
            return read_net.CountDown("counter"), [read_net.RetrieveCount("counter")]

    class Collector(dataio.Writer):
        def write(self, writer_net, fields):
            writer_net.Python(lambda inputs, _: written.append(int(inputs[0].data)))(fields, [])

    written, init, writer = [], core.Net("init"), Collector()
    init.CreateCounter([], "counter", init_count=3)
    reading, record = Countdown(schema.Struct(("left", np.int64))).execution_step()
    nets, _ = writer.write_record_ex(record, init, core.Net("finish"))
    workspace.RunNetOnce(init)
    stop = core.BlobReference(reading.Proto().should_stop_blob)
    workspace.RunPlan(core.execution_step("copy", [*reading.Nets(), *nets], should_stop_blob=stop))
    assert written == [2, 1, 0]
    assert writer.schema().field_names() == ["left"]
