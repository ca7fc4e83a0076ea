"""Tasks and groups as execution steps. Each feature is one layer around the step within it.

node hooks                      once for a node
  the group's reporters         beside the node's tasks, which run side by side
  a workspace                   for each task that is not global
    task hooks                  once for a task
      instances                 side by side, each in a workspace of its own
        instance hooks
          the task's reporters  beside its body
          the body
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from caffe2.python import core
from caffe2.python._tasks import hooks

if TYPE_CHECKING:
    from caffe2.python.task import Task

REPORTER = "report_step"
PRIVATE = "private"
GLOBAL = "global"

_DEFAULT_REPORT_MILLISECONDS = 1000


def lower_task(task: "Task", body: core.ExecutionStep, instances: int) -> core.ExecutionStep:
    reporters = _claim_reporters(body)
    per_task = hooks.claim(hooks.TASK, [body, *reporters], task)
    per_instance = hooks.claim(hooks.INSTANCE, [body, *reporters], task)
    if not task.outputs():
        per_task.after.append(_signal_end(task))

    step = body
    if reporters:
        step = core.execution_step(f"{task.name}:body", [*reporters, step])
    step = per_instance.around(step, f"{task.name}:instance")
    if instances > 1:
        step = core.execution_step(f"{task.name}:isolated", step, create_workspace=True)
        step = core.execution_step(f"{task.name}:parallel", step, num_concurrent_instances=instances)
    return per_task.around(step, task.name)


def _claim_reporters(body: core.ExecutionStep) -> list[core.ExecutionStep]:
    """The report steps attached to the body's nets, except those that another task already runs."""
    reporters = [step for step in body.get_all_attributes(REPORTER) if not step._is_used]
    for reporter in reporters:
        if not reporter.Proto().run_every_ms:
            reporter.RunEveryMillis(_DEFAULT_REPORT_MILLISECONDS)
    return reporters


def _signal_end(task: "Task") -> core.Net:
    """A net that gives the task an output. A remote session learns that a task has ended by waiting for its outputs."""
    net = core.Net(f"{task.name}:output")
    task.add_output(net.ConstantFill([], 1, dtype=core.DataType.INT32, value=0))
    return net


@dataclass
class Workload:
    """All that a group runs on one node."""

    node: str
    tasks: list["Task"] = field(default_factory=list)
    reporters: list[core.ExecutionStep] = field(default_factory=list)

    def lower(self, group: Any) -> core.ExecutionStep:
        parts = list(self.reporters)
        for task in self.tasks:
            is_private = task.workspace_type() != GLOBAL
            parts.append(core.execution_step(f"{task.name}:workspace", task.get_step(), create_workspace=is_private))
        per_node = hooks.claim(hooks.NODE, parts, group)
        return per_node.around(core.execution_step(f"{self.node}:body", parts, concurrent_substeps=True), self.node)

    def outputs(self) -> list[Any]:
        """The tasks' outputs. Lowering may add some."""
        return [output for task in self.tasks for output in task.outputs()]

    def workspace_type(self) -> str:
        """One global task makes the whole global. The private ones have workspaces of their own within it."""
        return GLOBAL if any(task.workspace_type() == GLOBAL for task in self.tasks) else PRIVATE
