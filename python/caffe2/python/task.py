"""Tasks: steps with their setup, their outputs and the node that they run on.

These classes only describe the work. `_tasks.lowering` turns it into execution steps.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self

from caffe2.python import context, core
from caffe2.python._core.names import UniqueNames
from caffe2.python._tasks import hooks, lowering
from caffe2.python._tasks.outputs import TaskOutput, TaskOutputList

__all__ = [
    "Cluster",
    "Node",
    "SetupNets",
    "Task",
    "TaskGroup",
    "TaskOutput",
    "TaskOutputList",
    "WorkspaceType",
    "add_setup_steps",
    "final_output",
    "get_setup_nets",
]


class Cluster(context.DefaultManaged):
    """The nodes that have been named inside its `with` block."""

    def __init__(self) -> None:
        self._settings: dict[str, dict[str, Any]] = {}

    def add_node(self, node: "Node") -> None:
        self._settings.setdefault(str(node), {}).update(node.kwargs())

    def nodes(self) -> list[str]:
        return list(self._settings)

    def node_kwargs(self) -> dict[str, dict[str, Any]]:
        return self._settings

    def __repr__(self) -> str:
        return f"Cluster(nodes={self.nodes()}, node_kwargs={self.node_kwargs()})"


class Node(context.DefaultManaged):
    """The machine or process on which the tasks made in its `with` block run. A session decides what it means."""

    def __init__(self, node: Any = "local", **kwargs: Any) -> None:
        self._name = str(node)
        self._kwargs = kwargs
        Cluster.current().add_node(self)

    def kwargs(self) -> dict[str, Any]:
        return self._kwargs

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f"Node(name={self}, kwargs={self._kwargs})"


def _node_name(node: Any) -> str:
    return str(Node.current() if node is None else Node(node))


class WorkspaceType:
    """Whether a task's new blobs go when it ends, or stay in the session's workspace."""

    PRIVATE = lowering.PRIVATE
    GLOBAL = lowering.GLOBAL


class SetupNets:
    """Nets to run before and after a task. Attach it with `net.add_attribute(Task.TASK_SETUP, ...)`."""

    def __init__(self, init_nets: Any = None, exit_nets: Any = None) -> None:
        self.init_nets = init_nets
        self.exit_nets = exit_nets

    def setup(self, init_net: core.Net) -> Any:
        return self.init_nets

    def exit(self, exit_net: core.Net) -> Any:
        return self.exit_nets

    def __repr__(self) -> str:
        return f"SetupNets(init_nets={self.init_nets}, exit_nets={self.exit_nets})"


def get_setup_nets(key: str, steps_or_nets: Iterable[Any], target: Any) -> tuple[list[Any], list[Any]]:
    """What to run before and after, by the `setup` and `exit` methods of the objects attached under `key`."""
    return hooks.claim(key, steps_or_nets, target)


def add_setup_steps(
    step: core.ExecutionStep, init_nets: Sequence[Any], exit_nets: Sequence[Any], name: str
) -> core.ExecutionStep:
    """A step that runs `step` between the given nets."""
    return hooks.Bracket(list(init_nets), list(exit_nets)).around(step, name)


def final_output(blob_or_record: Any) -> TaskOutput | None:
    """Makes it an output of the current task, if there is one."""
    task = Task.current(required=False)
    return task.add_output(blob_or_record) if task else None


def _common_workspace_type(first: str | None, second: str | None, subject: str) -> str | None:
    """The type that satisfies two wishes, of which either may be absent."""
    assert not (first and second) or first == second, f"{subject} cannot have a {first} workspace and a {second} one"
    return first or second


class Task(context.Managed):
    """A step to run on one node, in `num_instances` threads. Give the step, or write it in a `with` block.

    A task can be edited until its step is asked for.
    """

    TASK_SETUP = hooks.TASK
    TASK_INSTANCE_SETUP = hooks.INSTANCE
    REPORT_STEP = lowering.REPORTER

    _global_names_used: ClassVar[UniqueNames] = UniqueNames()

    def __init__(
        self,
        step: Any = None,
        outputs: Any = None,
        workspace_type: str | None = None,
        group: "TaskGroup | None" = None,
        node: Any = None,
        name: str | None = None,
        num_instances: int | None = None,
    ) -> None:
        self.node = _node_name(node)
        self.group = TaskGroup.current(group, required=False)
        if not name and isinstance(step, core.ExecutionStep):
            name = step.Name()
        names = self.group._task_names if self.group else Task._global_names_used
        self.name = names.claim(f"{self.node}/{name or 'task'}")

        self._workspace_type = workspace_type
        self._instances = num_instances or 1
        self._body = None if step is None else core.to_execution_step(step)
        self._outputs: list[TaskOutput] = []
        self._lowered: core.ExecutionStep | None = None
        self.add_outputs([] if outputs is None else outputs)
        if self.group:
            self.group.add(self)

    def __enter__(self) -> Self:
        from caffe2.python.net_builder import NetBuilder

        self._check_editable()
        assert self._body is None, f'the task "{self.name}" has its step already'
        self._builder = NetBuilder(_fullname=self.name).__enter__()
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._builder.__exit__(*exception)
        if exception[0] is None:
            self.set_step(self._builder)

    def _check_editable(self) -> None:
        assert self._lowered is None, f'the task "{self.name}" cannot be changed, since its step has been built'

    def _want_workspace_type(self, wanted: str | None) -> None:
        self._workspace_type = _common_workspace_type(self._workspace_type, wanted, f'the task "{self.name}"')

    def workspace_type(self) -> str | None:
        return self._workspace_type

    def set_step(self, step: Any) -> None:
        self._check_editable()
        self._body = core.to_execution_step(step)

    def add_output(self, output: Any) -> TaskOutput:
        self._check_editable()
        added = output if isinstance(output, TaskOutput) else TaskOutput(output)
        self._outputs.append(added)
        return added

    def add_outputs(self, outputs: Any) -> Any:
        """Adds each of a list as an output of its own."""
        if isinstance(outputs, list | tuple):
            return [self.add_output(output) for output in outputs]
        return self.add_output(outputs)

    def outputs(self) -> list[TaskOutput]:
        return self._outputs

    def output_list(self) -> TaskOutputList:
        return TaskOutputList(self._outputs)

    def get_step(self) -> core.ExecutionStep:
        """The step with all its setup and reporting."""
        if self._lowered is not None:
            return self._lowered
        if self._body is None:
            self._lowered = core.execution_step(self.name, [])
        else:
            self._lowered = lowering.lower_task(self, self._body, self._instances)
        return self._lowered

    def __repr__(self) -> str:
        return f"Task(name={self.name}, node={self.node}, outputs={self._outputs})"


class TaskGroup(context.Managed):
    """Tasks that run at the same time. Those made inside its `with` block join it, until its tasks are asked for."""

    LOCAL_SETUP = hooks.NODE

    def __init__(self, workspace_type: str | None = None) -> None:
        self._workspace_type = workspace_type
        # An ordered set.
        self._members: dict[Task, None] = {}
        self._task_names = UniqueNames()
        self._already_used = False
        self._reporters: list[tuple[str, core.ExecutionStep]] = []
        self._report_nets: dict[str, core.Net] = {}
        self._remote_nets: list[core.Net] = []
        # Lowering claims the hooks, so it can be done for only one assignment of nodes.
        self._assignment: dict[str, str] = {}
        self._lowered: TaskGroup | None = None

    def add(self, task: Task) -> None:
        assert not self._already_used, "no task can join a group whose tasks have been asked for"
        task._want_workspace_type(self._workspace_type)
        self._workspace_type = task.workspace_type()
        self._members[task] = None

    def _offer_workspace_type(self, offered: str | None) -> None:
        """Gives a session's choice to the tasks that have made none."""
        _common_workspace_type(self._workspace_type, offered, "the group")
        for task in self.tasks():
            task._want_workspace_type(offered)

    def tasks(self) -> list[Task]:
        self._already_used = True
        return list(self._members)

    def num_registered_tasks(self) -> int:
        return len(self._members)

    def used_nodes(self) -> list[str]:
        return list(dict.fromkeys(task.node for task in self._members))

    def workspace_type(self) -> str | None:
        return self._workspace_type

    def add_remote_net(self, net: core.Net) -> None:
        self._remote_nets.append(net)

    def remote_nets(self) -> list[core.Net]:
        return self._remote_nets

    def report_step(self, step: Any = None, node: Any = None, interval_ms: int = 1000) -> None:
        """Runs a step periodically while the node's tasks run, and once at their end."""
        reporter = core.to_execution_step(step)
        reporter.RunEveryMillis(interval_ms)
        self._reporters.append((_node_name(node), reporter))

    def report_net(self, net: core.Net | None = None, node: Any = None, report_interval: int = 5) -> core.Net:
        """The node's one report net, which runs every `report_interval` seconds."""
        name = _node_name(node)
        if name in self._report_nets:
            assert net is None, f'the node "{name}" has a report net already'
        else:
            self._report_nets[name] = net or core.Net(f"{name}/reporter")
            self.report_step(self._report_nets[name], name, report_interval * 1000)
        return self._report_nets[name]

    def _workloads(self, assignment: dict[str, str]) -> list[lowering.Workload]:
        """Deals the tasks and reporters out to the nodes. A reporter on a node without tasks does not run."""
        workloads = {node: lowering.Workload(node) for node in assignment.values()}
        for task in self._members:
            workloads[assignment[task.node]].tasks.append(task)
        for node, reporter in self._reporters:
            if node in assignment:
                workloads[assignment[node]].reporters.append(reporter)
        return list(workloads.values())

    def tasks_by_node(self, node_remap: Callable[[str], str] | None = None) -> "TaskGroup":
        """A group with one task for each node, after renaming the nodes with `node_remap`."""
        assignment = {node: node_remap(node) if node_remap else node for node in self.used_nodes()}
        if self._lowered is not None:
            assert assignment == self._assignment, "the group was merged already, with other names for its nodes"
            return self._lowered
        self._already_used = True
        merged = TaskGroup()
        for workload in self._workloads(assignment):
            step = workload.lower(self)
            Task(step, workload.outputs(), workload.workspace_type(), merged, workload.node, "grouped_by_node")
        self._assignment = assignment
        self._lowered = merged
        return merged

    def to_task(self, node: Any = None) -> Task:
        """All tasks as one, on one node."""
        name = _node_name(node)
        merged = self.tasks_by_node(lambda _: name).tasks()
        return merged[0] if merged else Task(group=TaskGroup())

    def __repr__(self) -> str:
        tasks = list(self._members)
        return f"TaskGroup(tasks={tasks}, workspace_type={self._workspace_type}, remote_nets={self._remote_nets})"
