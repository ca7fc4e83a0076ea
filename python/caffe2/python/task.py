"""Tasks: steps with their setup, their outputs and the node that they run on."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self

from caffe2.python import context, core, schema
from caffe2.python._core.names import UniqueNames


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
    """The place where the tasks made inside its `with` block run. A session decides what the name means."""

    def __init__(self, node: Any = "local", **kwargs: Any) -> None:
        self._name, self._kwargs = str(node), kwargs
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

    PRIVATE = "private"
    GLOBAL = "global"


class SetupNets:
    """Nets to run before and after a task. Attach it with `net.add_attribute(Task.TASK_SETUP, ...)`."""

    def __init__(self, init_nets: Any = None, exit_nets: Any = None) -> None:
        self.init_nets, self.exit_nets = init_nets, exit_nets

    def setup(self, init_net: core.Net) -> Any:
        return self.init_nets

    def exit(self, exit_net: core.Net) -> Any:
        return self.exit_nets

    def __repr__(self) -> str:
        return f"SetupNets(init_nets={self.init_nets}, exit_nets={self.exit_nets})"


def _attributes(key: str, steps_or_nets: Iterable[Any]) -> list[Any]:
    return [found for part in steps_or_nets for found in core.to_execution_step(part).get_all_attributes(key)]


def get_setup_nets(key: str, steps_or_nets: Iterable[Any], target: Any) -> tuple[list[Any], list[Any]]:
    """What to run before and after, by the `setup` and `exit` methods of the objects attached under `key`.

    Each method either adds to the net that it gets, or returns nets or steps. An object is asked only once, and
    only for its `_setup_target` if it names one.
    """
    shared = {"setup": core.Net(f"{key}/init"), "exit": core.Net(f"{key}/exit")}
    returned: dict[str, list[Any]] = {"setup": [], "exit": []}
    for attached in _attributes(key, steps_or_nets):
        if getattr(attached, "_setup_used", False) or getattr(attached, "_setup_target", target) not in (None, target):
            continue
        attached._setup_used = True
        for method, net in shared.items():
            parts = getattr(attached, method)(net) if hasattr(attached, method) else None
            returned[method] += parts if isinstance(parts, list | tuple) else [] if parts is None else [parts]
    before, after = ([net] * bool(net.Proto().op) + returned[method] for method, net in shared.items())
    return before, after


def add_setup_steps(
    step: core.ExecutionStep, init_nets: Sequence[Any], exit_nets: Sequence[Any], name: str
) -> core.ExecutionStep:
    if not (init_nets or exit_nets):
        return step
    before, after = core.execution_step(f"{name}:init", [*init_nets]), core.execution_step(f"{name}:exit", [*exit_nets])
    return core.execution_step(name, [before, step, after])


class TaskOutput:
    """A blob, a list of blobs or a record, whose values can be fetched once the task has run."""

    def __init__(self, names: Any) -> None:
        self._schema = names if isinstance(names, schema.Field) else None
        self._is_single = not isinstance(names, schema.Field | list | tuple)
        self.names = names.field_blobs() if self._schema is not None else [names] if self._is_single else names
        self._values: Sequence[Any] | None = None
        self._fetch: Callable[[Any], Any] | None = None

    def set(self, values: Sequence[Any], _fetch_func: Callable[[Any], Any] | None = None) -> None:
        assert len(values) == len(self.names), f"the output has {len(self.names)} blobs, but got {len(values)}"
        self._values, self._fetch = values, _fetch_func

    def _shaped(self, values: Sequence[Any]) -> Any:
        if self._schema is not None:
            return schema.from_blob_list(self._schema, values)
        return values[0] if self._is_single else values

    def get(self) -> Any:
        """The session's handles to the values."""
        assert self._values is not None, "the task has not run yet"
        return self._shaped(self._values)

    def fetch(self) -> Any:
        assert self._values is not None and self._fetch is not None, "the task has not run yet"
        return self._shaped(list(map(self._fetch, self._values)))

    def __repr__(self) -> str:
        return f"TaskOutput(names={self.names}, values={self._values})"


def final_output(blob_or_record: Any) -> TaskOutput | None:
    """Makes it an output of the current task, if there is one."""
    task = Task.current(required=False)
    return task.add_output(blob_or_record) if task else None


class TaskOutputList:
    """Several outputs, as one flat list of blobs."""

    def __init__(self, outputs: list[TaskOutput] | None = None) -> None:
        self.outputs = outputs or []

    def names(self) -> list[Any]:
        return [name for output in self.outputs for name in output.names]

    def set_values(self, values: Sequence[Any], _fetch_func: Callable[[Any], Any] | None = None) -> None:
        assert len(values) == len(self.names()), f"the outputs have {len(self.names())} blobs, but got {len(values)}"
        remaining = iter(values)
        for output in self.outputs:
            output.set([next(remaining) for _ in output.names], _fetch_func)

    def __repr__(self) -> str:
        return f"TaskOutputList(outputs={self.outputs})"


class Task(context.Managed):
    """A step to run on one node, in `num_instances` threads. Give the step, or write it in a `with` block."""

    TASK_SETUP = "task_setup"
    TASK_INSTANCE_SETUP = "task_instance_setup"
    REPORT_STEP = "report_step"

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
        wanted = name or (step.Name() if isinstance(step, core.ExecutionStep) else "") or "task"
        self.name = (self.group._task_names if self.group else Task._global_names_used).claim(f"{self.node}/{wanted}")
        self._workspace_type, self._num_instances = workspace_type, num_instances
        self._step = None if step is None else core.to_execution_step(step)
        self._whole_step: core.ExecutionStep | None = None
        self._outputs: list[TaskOutput] = []
        self._already_used = False
        if outputs is not None:
            self.add_outputs(outputs)
        if self.group:
            self.group.add(self)

    def __enter__(self) -> Self:
        from caffe2.python.net_builder import NetBuilder

        assert self._step is None, f'the task "{self.name}" has its step already'
        self._require_unused()
        self._builder = NetBuilder(_fullname=self.name).__enter__()
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._builder.__exit__(*exception)
        if exception[0] is None:
            self.set_step(self._builder)

    def _require_unused(self) -> None:
        assert not self._already_used, f'the task "{self.name}" cannot be changed, since its step has been built'

    def workspace_type(self) -> str | None:
        return self._workspace_type

    def set_step(self, step: Any) -> None:
        self._require_unused()
        self._step = core.to_execution_step(step)

    def add_output(self, output: Any) -> TaskOutput:
        self._require_unused()
        self._outputs.append(output if isinstance(output, TaskOutput) else TaskOutput(output))
        return self._outputs[-1]

    def add_outputs(self, outputs: Any) -> Any:
        return list(map(self.add_output, outputs)) if isinstance(outputs, list | tuple) else self.add_output(outputs)

    def outputs(self) -> list[TaskOutput]:
        return self._outputs

    def output_list(self) -> TaskOutputList:
        return TaskOutputList(self._outputs)

    def get_step(self) -> core.ExecutionStep:
        """The step with all its setup and reporting. The task cannot be changed afterwards."""
        if self._whole_step is None:
            self._whole_step = core.execution_step(self.name, []) if self._step is None else self._build(self._step)
            self._already_used = True
        return self._whole_step

    def _build(self, body: core.ExecutionStep) -> core.ExecutionStep:
        reporters = [step for step in body.get_all_attributes(Task.REPORT_STEP) if not step._is_used]
        for reporter in reporters:
            reporter.RunEveryMillis(reporter.Proto().run_every_ms or 1000)
        task_init, task_exit = get_setup_nets(Task.TASK_SETUP, [body, *reporters], self)
        instance_init, instance_exit = get_setup_nets(Task.TASK_INSTANCE_SETUP, [body, *reporters], self)
        if not self._outputs:
            # A remote session learns that a task has ended by waiting for its outputs.
            marker = core.Net(f"{self.name}:output")
            self.add_output(marker.ConstantFill([], 1, dtype=core.DataType.INT32, value=0))
            task_exit.append(marker)

        step = core.execution_step(f"{self.name}:body", [*reporters, body]) if reporters else body
        step = add_setup_steps(step, instance_init, instance_exit, f"{self.name}:instance")
        if (self._num_instances or 1) > 1:
            instance = core.execution_step(f"{self.name}:isolated", step, create_workspace=True)
            step = core.execution_step(f"{self.name}:parallel", instance, num_concurrent_instances=self._num_instances)
        return add_setup_steps(step, task_init, task_exit, self.name)

    def __repr__(self) -> str:
        return f"Task(name={self.name}, node={self.node}, outputs={self._outputs})"


def _in_its_workspace(task: Task) -> core.ExecutionStep:
    is_private = task.workspace_type() != WorkspaceType.GLOBAL
    return core.execution_step(f"{task.name}:workspace", task.get_step(), create_workspace=is_private)


class TaskGroup(context.Managed):
    """Tasks that run at the same time. Those made inside its `with` block join it."""

    LOCAL_SETUP = "local_setup"

    def __init__(self, workspace_type: str | None = None) -> None:
        self._workspace_type = workspace_type
        self._tasks: list[Task] = []
        self._task_names = UniqueNames()
        self._reporters: list[tuple[str, core.ExecutionStep]] = []
        self._report_nets: dict[str, core.Net] = {}
        self._remote_nets: list[core.Net] = []
        self._merged: tuple[dict[str, str], TaskGroup] | None = None
        self._already_used = False

    def add(self, task: Task) -> None:
        assert not self._already_used, "no task can join a group whose tasks have been asked for"
        types = {self._workspace_type, task._workspace_type} - {None}
        assert len(types) <= 1, f'the task "{task.name}" wants another workspace type than its group'
        task._workspace_type = task._workspace_type or self._workspace_type
        self._workspace_type = task._workspace_type
        if all(task is not member for member in self._tasks):
            self._tasks.append(task)

    def tasks(self) -> list[Task]:
        self._already_used = True
        return self._tasks

    def num_registered_tasks(self) -> int:
        return len(self._tasks)

    def used_nodes(self) -> list[str]:
        return list(dict.fromkeys(task.node for task in self._tasks))

    def workspace_type(self) -> str | None:
        return self._workspace_type

    def add_remote_net(self, net: core.Net) -> None:
        self._remote_nets.append(net)

    def remote_nets(self) -> list[core.Net]:
        return self._remote_nets

    def report_step(self, step: Any = None, node: Any = None, interval_ms: int = 1000) -> None:
        """Runs a step periodically while the node's tasks run, and once at their end."""
        step = core.to_execution_step(step)
        step.RunEveryMillis(interval_ms)
        self._reporters.append((_node_name(node), step))

    def report_net(self, net: core.Net | None = None, node: Any = None, report_interval: int = 5) -> core.Net:
        """The node's one report net, which runs every `report_interval` seconds."""
        name = _node_name(node)
        assert net is None or name not in self._report_nets, f'the node "{name}" has a report net already'
        if name not in self._report_nets:
            self._report_nets[name] = net or core.Net(f"{name}/reporter")
            self.report_step(self._report_nets[name], name, report_interval * 1000)
        return self._report_nets[name]

    def tasks_by_node(self, node_remap: Callable[[str], str] | None = None) -> "TaskGroup":
        """A group with one task for each node, after renaming the nodes with `node_remap`."""
        nodes = {node: node_remap(node) if node_remap else node for node in self.used_nodes()}
        if self._merged is None:
            merged = TaskGroup()
            for node in dict.fromkeys(nodes.values()):
                tasks = [task for task in self.tasks() if nodes[task.node] == node]
                reporters = [step for place, step in self._reporters if nodes.get(place) == node]
                steps = [*reporters, *map(_in_its_workspace, tasks)]
                before, after = get_setup_nets(TaskGroup.LOCAL_SETUP, steps, self)
                body = core.execution_step(f"{node}:body", steps, concurrent_substeps=True)
                outputs = [output for task in tasks for output in task.outputs()]
                is_global = any(task.workspace_type() == WorkspaceType.GLOBAL for task in tasks)
                kind = WorkspaceType.GLOBAL if is_global else WorkspaceType.PRIVATE
                Task(add_setup_steps(body, before, after, node), outputs, kind, merged, node, "grouped_by_node")
            self._merged = nodes, merged
        assert self._merged[0] == nodes, "the group was merged already, with other names for its nodes"
        return self._merged[1]

    def to_task(self, node: Any = None) -> Task:
        """All tasks as one, on one node."""
        name = _node_name(node)
        tasks = self.tasks_by_node(lambda _: name).tasks()
        return tasks[0] if tasks else Task(group=TaskGroup())

    def __repr__(self) -> str:
        return f"TaskGroup(tasks={self._tasks}, workspace_type={self._workspace_type}, remote_nets={self._remote_nets})"
