"""Sessions, which run tasks."""

from typing import Any, ClassVar, NamedTuple, Self

from caffe2.python import core, workspace
from caffe2.python.task import Cluster, Task, TaskGroup, TaskOutputList, WorkspaceType


class CompiledRunnable(NamedTuple):
    """What `Session.compile` makes, for any session of one class to run."""

    obj: Any
    session_class: type


class Session:
    """Runs task groups, tasks, plans, steps and nets. A subclass says where."""

    # A group can be merged only once. Each entry holds the runnable too, so that its id stays taken.
    _compiled_cache: ClassVar[dict[tuple[type, int], tuple[Any, CompiledRunnable]]] = {}

    def __init__(self) -> None:
        self._open = True

    def is_open(self) -> bool:
        return self._open

    @classmethod
    def compile(cls, runnable: Any, workspace_type: str | None = None, setup_net_list: Any = None) -> CompiledRunnable:
        if isinstance(runnable, CompiledRunnable):
            assert runnable.session_class is cls, f"this was compiled for a {runnable.session_class.__name__}"
            return runnable
        key = cls, id(runnable)
        if key not in cls._compiled_cache:
            compiled = cls._compile_task_group(_as_group(runnable, workspace_type), setup_net_list)
            cls._compiled_cache[key] = runnable, CompiledRunnable(compiled, cls)
        return cls._compiled_cache[key][1]

    def run(self, runnable: Any, workspace_type: str | None = None, setup_net_list: Any = None) -> None:
        assert self._open, "the session is closed"
        self._run_compiled(self.compile(runnable, workspace_type, setup_net_list).obj)

    def close(self) -> None:
        if self._open:
            self._open = False
            self._do_close()

    def __enter__(self) -> Self:
        assert self._open, "the session is closed"
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()

    @classmethod
    def _compile_task_group(cls, task_group: TaskGroup, setup_net_list: Any = None) -> Any:
        return task_group

    def _run_compiled(self, compiled: Any) -> None:
        raise NotImplementedError

    def _do_close(self) -> None:
        """Releases what the session holds."""


def _as_group(runnable: Any, workspace_type: str | None) -> TaskGroup:
    if isinstance(runnable, TaskGroup):
        wanted = {workspace_type, runnable.workspace_type()} - {None}
        assert len(wanted) <= 1, f"the group has a {runnable.workspace_type()} workspace, not a {workspace_type} one"
        for task in runnable.tasks():
            task._workspace_type = task.workspace_type() or workspace_type
        return runnable
    if isinstance(runnable, Task):
        group = TaskGroup(workspace_type or runnable.workspace_type() or WorkspaceType.GLOBAL)
        group.add(runnable)
    else:
        group = TaskGroup(workspace_type or WorkspaceType.GLOBAL)
        Task(runnable.Steps() if isinstance(runnable, core.Plan) else runnable, group=group)
    return group


class LocalSession(Session):
    """Runs all nodes' tasks in this process, in `ws` or in the workspace that is current now."""

    def __init__(self, ws: workspace.Workspace | None = None) -> None:
        super().__init__()
        self._workspace = ws or workspace.Workspace.current

    @classmethod
    def _compile_task_group(cls, task_group: TaskGroup, setup_net_list: Any = None) -> Any:
        with Cluster():
            task = task_group.to_task()
        plan = core.Plan("task_group_plan")
        plan.AddStep(task.get_step())
        return plan, task.output_list(), task.workspace_type()

    def _run_compiled(self, compiled: tuple[core.Plan, TaskOutputList, str]) -> None:
        plan, outputs, workspace_type = compiled
        # Outputs are made in the session's workspace first, so that they outlive a private one.
        for name in outputs.names():
            self._workspace.create_blob(name)
        outputs.set_values([core.BlobReference(name) for name in outputs.names()], self._workspace.fetch_blob)
        is_private = workspace_type == WorkspaceType.PRIVATE
        outer = workspace.Workspace.current
        inner = workspace.Workspace(self._workspace) if is_private else self._workspace
        # Python operators may use the functions of `workspace`.
        workspace.SwitchWorkspace(inner)
        try:
            inner.run(plan)
        finally:
            workspace.SwitchWorkspace(outer)
