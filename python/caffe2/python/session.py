"""Sessions, which run tasks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

from caffe2.python import core, workspace
from caffe2.python.task import Cluster, Task, TaskGroup, TaskOutputList, WorkspaceType


class CompiledRunnable(NamedTuple):
    """What `Session.compile` makes, for any session of one class to run."""

    obj: Any
    session_class: type


class _Compilations:
    """What each runnable was compiled to. Compiling claims a runnable's setup hooks, so it can be done only once."""

    def __init__(self, runnable: Any) -> None:
        # Holding the runnable keeps its id taken. Lists are runnable too, so the id is the only key that all have.
        self.runnable = runnable
        self.by_session_class: dict[type, CompiledRunnable] = {}


_compilations: dict[int, _Compilations] = {}


def _as_group(runnable: Any, workspace_type: str | None) -> TaskGroup:
    """Anything but a group leaves its blobs in the session's workspace, unless it is told otherwise."""
    match runnable:
        case TaskGroup():
            runnable._offer_workspace_type(workspace_type)
            return runnable
        case Task():
            task = runnable
        case core.Plan():
            task = Task(runnable.Steps(), group=TaskGroup())
        case _:
            task = Task(runnable, group=TaskGroup())
    group = TaskGroup(workspace_type or task.workspace_type() or WorkspaceType.GLOBAL)
    group.add(task)
    return group


class Session:
    """Runs task groups, tasks, plans, steps and nets.

    A subclass says where, by three methods. `_compile_task_group` turns a group into any object, `_run_compiled` runs
    that object, and `_do_close` releases what the session holds.
    """

    _is_closed = False

    @classmethod
    def compile(cls, runnable: Any, workspace_type: str | None = None, setup_net_list: Any = None) -> CompiledRunnable:
        """Prepares something to run. Later changes to it have no effect. `setup_net_list` is for remote sessions."""
        if isinstance(runnable, CompiledRunnable):
            known = {runnable.session_class: runnable}
            assert cls in known, f"this was compiled for a {runnable.session_class.__name__}"
        else:
            known = _compilations.setdefault(id(runnable), _Compilations(runnable)).by_session_class
        if cls not in known:
            group = _as_group(runnable, workspace_type)
            known[cls] = CompiledRunnable(cls._compile_task_group(group, setup_net_list), cls)
        return known[cls]

    def run(self, runnable: Any, workspace_type: str | None = None, setup_net_list: Any = None) -> None:
        """Compiles something if that has not been done, runs it, and waits for its end."""
        self._check_open()
        self._run_compiled(self.compile(runnable, workspace_type, setup_net_list).obj)

    def is_open(self) -> bool:
        return not self._is_closed

    def close(self) -> None:
        if self.is_open():
            self._is_closed = True
            self._do_close()

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()

    def _check_open(self) -> None:
        assert self.is_open(), "the session is closed"

    @classmethod
    def _compile_task_group(cls, task_group: TaskGroup, setup_net_list: Any = None) -> Any:
        return task_group

    def _run_compiled(self, compiled: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} does not say where to run; use LocalSession")

    def _do_close(self) -> None:
        pass


@contextmanager
def _made_current(inner: workspace.Workspace) -> Iterator[None]:
    outer = workspace.Workspace.current
    workspace.SwitchWorkspace(inner)
    try:
        yield
    finally:
        workspace.SwitchWorkspace(outer)


class _LocalJob(NamedTuple):
    """All tasks of a group as one plan, which any workspace can run."""

    plan: core.Plan
    outputs: TaskOutputList
    is_private: bool

    @classmethod
    def of(cls, group: TaskGroup) -> Self:
        # A cluster of its own keeps the node that is named here out of the caller's.
        with Cluster():
            task = group.to_task()
        step = task.get_step()
        return cls(core.Plan(step), task.output_list(), task.workspace_type() == WorkspaceType.PRIVATE)

    def run_in(self, home: workspace.Workspace) -> None:
        # A child writes the blobs that its parent already has, so outputs that are made now outlive every private one.
        blobs = [core.BlobReference(name) for name in self.outputs.names()]
        for blob in blobs:
            home.create_blob(blob)
        self.outputs.set_values(blobs, home.fetch_blob)

        scratch = workspace.Workspace(home) if self.is_private else home
        # Python operators may use the functions of `workspace`.
        with _made_current(scratch):
            scratch.run(self.plan)


class LocalSession(Session):
    """Runs all nodes' tasks in this process, in `ws` or in the workspace that is current now."""

    def __init__(self, ws: workspace.Workspace | None = None) -> None:
        self._workspace = ws or workspace.Workspace.current

    @classmethod
    def _compile_task_group(cls, task_group: TaskGroup, setup_net_list: Any = None) -> _LocalJob:
        return _LocalJob.of(task_group)

    def _run_compiled(self, compiled: _LocalJob) -> None:
        compiled.run_in(self._workspace)
