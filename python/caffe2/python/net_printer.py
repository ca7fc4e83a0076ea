"""Nets, steps and tasks as text that reads like a program, and a check of the blobs that they use."""

import posixpath
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from caffe2.proto import caffe2_pb2
from caffe2.python import core, utils
from caffe2.python.checkpoint import Job
from caffe2.python.task import Task, TaskGroup, WorkspaceType

# Blobs whose names start like this are made outside any net.
_MADE_ELSEWHERE = "distributed_ctx_init"


def _indented(header: str, lines: Sequence[str]) -> list[str]:
    return [f"with {header}:", *(textwrap.indent(line, "    ") for line in lines)]


def _common_scope(names: Sequence[str]) -> str:
    scope = posixpath.commonpath([posixpath.dirname(name).lstrip("/") for name in names]) + "/"
    return scope if all(name.startswith(scope) for name in names) else ""


def _readable(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return [_readable(item) for item in value] if isinstance(value, Sequence) else value


def _nested_nets(operator: caffe2_pb2.OperatorDef) -> Iterator[tuple[str, caffe2_pb2.NetDef]]:
    for argument in operator.arg:
        for net in [argument.n] if argument.HasField("n") else argument.nets:
            yield argument.name, net


def _keywords(operator: caffe2_pb2.OperatorDef) -> list[str]:
    plain = [argument for argument in operator.arg if not (argument.HasField("n") or argument.nets)]
    keywords = [f"{name}={_readable(value)!r}" for name, value in utils.ArgsToDict(plain).items()]
    option = operator.device_option
    if option.device_type or option.cuda_gpu_id or option.node_name:
        place = f"{option.device_type}, {option.cuda_gpu_id}, {option.node_name!r}"
        keywords.append(f"device_option=DeviceOption({place})")
    return keywords


def _lowered_tasks(group: TaskGroup) -> list[Task]:
    """One task for each node, with all that the group's tasks set up."""
    return group.tasks_by_node().tasks()


def _groups(job: Job) -> list[tuple[str, TaskGroup]]:
    return [(name, getattr(job, name)) for name in Job._GROUPS]


@dataclass
class _Printer:
    factor_prefixes: bool = False
    c2_syntax: bool = True

    def lines(self, part: Any) -> list[str]:
        match part:
            case _ if isinstance(part, caffe2_pb2.OperatorDef):
                return self.operator(part, None)
            case _ if isinstance(part, caffe2_pb2.NetDef):
                heading = f"{part.name} = core.Net({part.name!r})" if self.c2_syntax else f"# net: {part.name}"
                owner = part.name if self.c2_syntax else None
                return [heading, *(line for operator in part.op for line in self.operator(operator, owner))]
            case core.Net():
                return self.lines(part.Proto())
            case core.ExecutionStep():
                return self.step(part.Proto(), part)
            case Task():
                outputs = ", ".join(str(name) for name in part.output_list().names())
                header = f"Task(node={part.node}, name={part.name}, outputs=Output[{outputs}])"
                return _indented(header, self.lines(part.get_step()))
            case TaskGroup():
                return _indented("TaskGroup()", [line for task in _lowered_tasks(part) for line in self.lines(task)])
            case Job():
                lines = [line for name, group in _groups(part) for line in _indented(name, self.lines(group))]
                stops = [f"stop_if({', '.join(map(str, output.names))})" for output in part.stop_conditions]
                return _indented("Job()", lines + stops)
        raise TypeError(f"wanted an operator, a net, a step, a task, a group or a job, but got {type(part).__name__}")

    def blobs(self, names: Sequence[str]) -> str:
        prefix = _common_scope(names) if self.factor_prefixes and len(names) > 1 else ""
        listed = ", ".join(name.removeprefix(prefix) for name in names)
        return f"{prefix}[{listed}]" if prefix else listed

    def operator(self, operator: caffe2_pb2.OperatorDef, net_name: str | None) -> list[str]:
        if net_name is None:
            operands = filter(None, [self.blobs(operator.input), *_keywords(operator)])
            assignment = f"{self.blobs(operator.output)} = " if operator.output else ""
            lines = [f"{assignment}{operator.type}({', '.join(operands)})"]
        else:
            listed = ", ".join([str(list(operator.input)), str(list(operator.output)), *_keywords(operator)])
            lines = [f"{net_name}.{operator.type}({listed})"]
        for name, net in _nested_nets(operator):
            lines += _indented(f"arg: {name}", self.lines(net))
        return lines

    def step(self, step: caffe2_pb2.ExecutionStep, root: core.ExecutionStep) -> list[str]:
        children = [self.lines(root.get_net(name)) for name in step.network]
        for substep in step.substep:
            child = self.step(substep, root)
            if substep.HasField("run_every_ms"):
                child = _indented(f"reporter(interval_ms={substep.run_every_ms})", child)
            elif step.concurrent_substeps:
                child = _indented(f"step({substep.name})", child)
            children.append(child)
        stop = [f"yield stop_if({step.should_stop_blob})"] if step.should_stop_blob else []
        lines = [line for child in children for line in child + stop]
        if step.report_net:
            lines = _indented(f"report_net({step.report_interval})", self.lines(root.get_net(step.report_net))) + lines

        # From the innermost block to the outermost.
        blocks = {
            "parallel()": step.concurrent_substeps and len(step.substep) > 1,
            f"loop({step.num_iter})": step.num_iter not in (0, 1),
            "loop()": step.should_stop_blob and not step.only_once,
            f"parallel(num_instances={step.num_concurrent_instances})": step.num_concurrent_instances > 1,
        }
        for header in filter(blocks.get, blocks):
            lines = _indented(header, lines)
        return lines


def to_string(obj: Any, **kwargs: bool) -> str:
    """Describes an operator, a net, a step, a task, a group or a job.

    With `c2_syntax=False`, operators are assignments, and `factor_prefixes=True` then shortens their lists of blobs.
    """
    return "\n".join(_Printer(**kwargs).lines(obj))


def _written_by_net(net: caffe2_pb2.NetDef, known: set[str]) -> set[str]:
    written: set[str] = set()
    for operator in net.op:
        for name in operator.input:
            if name not in known and name not in written and not name.startswith(_MADE_ELSEWHERE):
                raise AssertionError(f"Blob undefined: {name}")
        written.update(operator.output)
    return written


def _disjoint_union(parts: Sequence[set[str]], subject: str) -> set[str]:
    union: set[str] = set()
    for part in parts:
        if shared := union & part:
            raise AssertionError(f"the blobs {sorted(shared)} are created by several concurrent parts of {subject}")
        union |= part
    return union


def _created_by_step(step: caffe2_pb2.ExecutionStep, root: core.ExecutionStep, known: set[str]) -> set[str]:
    """The new blobs that outlast a step."""
    created: set[str] = set()
    for name in step.network:
        created |= _written_by_net(root.get_net(name).Proto(), known | created) - known
    if step.concurrent_substeps:
        created |= _disjoint_union([_created_by_step(substep, root, known) for substep in step.substep], step.name)
    else:
        for substep in step.substep:
            created |= _created_by_step(substep, root, known | created)
    if step.should_stop_blob and step.should_stop_blob not in known | created:
        raise AssertionError(f"Blob undefined: {step.should_stop_blob}")
    return set() if step.create_workspace else created


def analyze(obj: Any) -> None:
    """Asserts that no blob is read before it is written, and that no two concurrent steps create the same blob."""
    match obj:
        case _ if isinstance(obj, caffe2_pb2.OperatorDef):
            _written_by_net(caffe2_pb2.NetDef(op=[obj]), set())
        case _ if isinstance(obj, caffe2_pb2.NetDef):
            _written_by_net(obj, set())
        case core.Net():
            analyze(obj.Proto())
        case core.ExecutionStep():
            _created_by_step(obj.Proto(), obj, set())
        case Task():
            analyze(obj.get_step())
        case TaskGroup():
            for task in _lowered_tasks(obj):
                analyze(task)
        case Job():
            by_node: dict[str, set[str]] = {}
            for _, group in _groups(obj):
                for task in _lowered_tasks(group):
                    known = by_node.setdefault(task.node, set())
                    created = _created_by_step(task.get_step().Proto(), task.get_step(), known)
                    if task.workspace_type() == WorkspaceType.GLOBAL:
                        known |= created
        case _:
            raise TypeError(
                f"wanted an operator, a net, a step, a task, a group or a job, but got {type(obj).__name__}"
            )


def debug_net(net: core.Net) -> core.Net:
    """A copy of a net that logs each operator before it runs."""
    logged: core.Net = net.Clone(f"{net}_debug")
    del logged.Proto().op[:]
    for operator in net.Proto().op:
        logged.LogInfo(to_string(operator))
        logged.Proto().op.append(operator)
    return logged
