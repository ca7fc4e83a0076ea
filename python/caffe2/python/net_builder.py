"""Writes nets and steps as if they were ordinary code.

with NetBuilder() as builder:
    total = ops.Const(0)
    with ops.loop(10) as loop:
        ops.Add([total, loop.iter()], total)
workspace.RunPlan(core.to_execution_step(builder))
"""

from typing import Any, Self, TypeVar

from caffe2.python import core
from caffe2.python._core.net import NetNameScope
from caffe2.python._core.subnets import written
from caffe2.python.control_ops_util import add_if_op, add_while_op
from caffe2.python.task import Task, TaskGroup

_Child = TypeVar("_Child")


class NetBuilder(NetNameScope):
    """Collects the nets, steps and inner builders of a `with` block, in order. It becomes one step."""

    # Whether a block that can be stopped ends after one pass, where the plain one repeats until it is stopped.
    _runs_once = False

    def __init__(
        self,
        name: str | None = None,
        initial_scope: Any = None,
        _stop_blob_required: bool = False,
        _stop_blob: core.BlobReference | None = None,
        _fullname: str | None = None,
        _use_control_ops: bool = False,
    ) -> None:
        assert not (name and _fullname), "give either name or _fullname"
        self.name = _fullname or "/".join(filter(None, [core.Net.current_prefix(), name]))
        self._children: list[Any] = []
        self._open_net: core.Net | None = None
        self._is_frozen = False
        self._stop_blob = _stop_blob
        self._stop_blob_required = _stop_blob_required
        # Whether the block becomes a single net, in which `If` and `While` operators do what steps would.
        self._use_control_ops = _use_control_ops
        parent = NetBuilder.current(required=False)
        self._outer_blobs = {*map(str, initial_scope or []), *(parent._visible_blobs() if parent else [])}

    def _visible_blobs(self) -> set[str]:
        """The blobs that the body of an `IfNet` or a `WhileNet` would share with this block."""
        nets = (child._children if isinstance(child, _Inline) else [child] for child in self._children)
        used = (net.UsedBlobNames() for each in nets for net in each if isinstance(net, core.Net))
        return self._outer_blobs.union(*used)

    def _merged(self) -> core.Net:
        """All that the block holds, as one net."""
        merged = core.Net("merged")
        for child in self._children:
            is_net = isinstance(child, core.Net) or (isinstance(child, NetBuilder) and child._use_control_ops)
            assert is_net, f'"{self}" becomes one net, so it can hold only operators, IfNet and WhileNet'
            for net in child.get() if isinstance(child, NetBuilder) else [child]:
                merged.AppendNet(net)
        return merged

    def __str__(self) -> str:
        return self.name or "Un-named NetBuilder"

    def _require_open(self) -> None:
        assert not self._is_frozen, f'nothing can be added to "{self}" after its `with` block'

    def add(self, child: _Child) -> _Child:
        """Appends a net, a step or a builder. Further operators go into the net, or else into a new one."""
        self._require_open()
        self._children.append(child)
        self._open_net = child if isinstance(child, core.Net) else None
        return child

    def current_net(self, name: str | None = None) -> core.Net:
        """The net that operators go into. A name starts a new one."""
        self._require_open()
        return self.add(core.Net(name or "")) if self._open_net is None or name is not None else self._open_net

    def stop_blob(self) -> core.BlobReference:
        """The blob that ends this block when it is true. It is false at the start of each pass."""
        assert not self._use_control_ops, f'"{self}" becomes one net, which cannot be stopped'
        if self._stop_blob is None:
            if self.current_net() is not self._children[0]:
                self._children.insert(0, core.Net("stop_blob_init"))
            first = self._children[0]
            self._stop_blob = first.Const(False, core.BlobReference(first.NextName("stop_blob")))
        return self._stop_blob

    def stop_if(self, blob: Any) -> None:
        stop = self.stop_blob()
        self.current_net().Or([stop, blob], stop)
        # The stop blob is looked at between nets.
        self._open_net = None

    def freeze(self) -> None:
        self._is_frozen = True
        for child in self._children:
            if isinstance(child, NetBuilder):
                child.freeze()

    def get(self) -> list[Any]:
        """The finished nets, steps and inner builders."""
        self.freeze()
        return self._children

    def _finish(self) -> None:
        """Adds what belongs at the end of the block."""
        if self._use_control_ops and [type(child) for child in self._children] not in ([], [core.Net]):
            self._children = [self._merged()]

    def __exit__(self, *exception: Any) -> None:
        try:
            if exception[0] is None:
                self._finish()
                assert self._stop_blob or not self._stop_blob_required, f'the loop "{self}" has nothing to stop it'
        finally:
            self.freeze()
            super().__exit__(*exception)

    def _to_step(self, name: str) -> core.ExecutionStep:
        only_once = (self._runs_once and self._stop_blob is not None) or None
        parts = [part.to_task().get_step() if isinstance(part, TaskGroup) else part for part in self.get()]
        return core.execution_step(name, parts, should_stop_blob=self._stop_blob, only_once=only_once)


class _Loop(NetBuilder):
    def __init__(self, iterations: Any, name: str | None) -> None:
        super().__init__(name, _stop_blob_required=True)
        self._limit: core.BlobReference | None = None
        if iterations is not None:
            self._one, self._counter = ops.Const(1), ops.Const(0)
            self._limit = iterations if isinstance(iterations, core.BlobReference) else ops.Const(iterations)

    def iter(self) -> Any:
        """The blob that counts the passes, from zero."""
        assert self._limit is not None, "only a loop with a number of iterations counts them"
        return self._counter

    def __enter__(self) -> Self:
        super().__enter__()
        if self._limit is not None:
            self.stop_if(ops.GE([self._counter, self._limit]))
        return self

    def _finish(self) -> None:
        if self._limit is not None:
            ops.Add([self._counter, self._one], self._counter)


class _StopGuard(NetBuilder):
    _runs_once = True

    def __init__(self, has_stopped_blob: Any, name: str | None) -> None:
        super().__init__(name)
        self._has_stopped = has_stopped_blob

    def __enter__(self) -> Self:
        super().__enter__()
        self._has_stopped = ops.Const(True, self._has_stopped)
        return self

    def _finish(self) -> None:
        ops.Const(False, self._has_stopped)

    def has_stopped(self) -> Any:
        """The blob that says whether the block was left early."""
        assert self._is_frozen, "has_stopped() is known only after the `with` block"
        return self._has_stopped


class _Branch(NetBuilder):
    """One branch of an if, elif and else."""

    _runs_once = True

    def __init__(self, condition: Any, name: str | None, earlier_taken: Any = None) -> None:
        super().__init__(name)
        # Both are worked out before the body runs, since it may change the condition.
        self._skipped = earlier_taken if condition is None else ops.Not(condition)
        self._taken = None if condition is None else ops.Copy(condition)
        if condition is not None and earlier_taken is not None:
            ops.Or([self._skipped, earlier_taken], self._skipped)
            ops.Or([self._taken, earlier_taken], self._taken)

    def __enter__(self) -> Self:
        super().__enter__()
        self.stop_if(self._skipped)
        return self

    def Elif(self, cond: Any, name: str | None = None) -> "_Branch":
        assert self._taken is not None, "no branch can follow Else"
        return NetBuilder.current().add(_Branch(cond, name, self._taken))

    def Else(self, name: str | None = None) -> "_Branch":
        return self.Elif(None, name)


class _Inline(NetBuilder):
    """A block that becomes the body of an operator. The blobs that it is the first to name stay inside it."""

    def __init__(self, name: str | None) -> None:
        super().__init__(name, _use_control_ops=True)


class _IfNet(_Inline):
    def __init__(self, condition: Any, name: str | None) -> None:
        super().__init__(name)
        self._condition = condition

    def _finish(self) -> None:
        self._then = self._merged()
        self._build(None)

    def _build(self, otherwise: core.Net | None) -> None:
        net = core.Net("if_net")
        outputs = written([*self._then.Proto().op, *(otherwise.Proto().op if otherwise else [])])
        net.Proto().external_input.extend(name for name in outputs if name in self._outer_blobs)
        add_if_op(net, self._condition, self._outer_blobs, self._then, otherwise)
        self._children = [net]


class _ElseNet(_Inline):
    def __init__(self, name: str | None) -> None:
        super().__init__(name)
        before = NetBuilder.current()._children[-1:]
        assert before and isinstance(before[0], _IfNet), "Else must come right after an IfNet"
        self._if = before[0]

    def _finish(self) -> None:
        self._if._build(self._merged())


class _WhileNet(_Inline):
    _condition: core.Net | None = None

    def _finish(self) -> None:
        assert self._condition is not None, "a WhileNet must start with a Condition"
        net, result = core.Net("while_net"), core.BlobReference(self._condition.Proto().op[-1].output[0])
        add_while_op(net, result, self._outer_blobs, self._merged(), self._condition)
        self._children = [net]


class _Condition(_Inline):
    def __init__(self, name: str | None) -> None:
        super().__init__(name)
        loop = NetBuilder.current()
        is_first = isinstance(loop, _WhileNet) and not loop._children and loop._condition is None
        assert is_first and isinstance(loop, _WhileNet), "a Condition must be the first thing in a WhileNet"
        self._loop = loop

    def _finish(self) -> None:
        self._loop._condition = net = self._merged()
        assert [len(last.output) for last in net.Proto().op[-1:]] == [1], "a Condition must end by writing one blob"


class _Setup(NetBuilder):
    """A block that runs before or after a task, and not where it stands."""

    def __init__(self, is_exit: bool, name: str | None = None) -> None:
        super().__init__(name)
        self._is_exit = is_exit

    def setup(self, net: core.Net) -> core.ExecutionStep | None:
        return None if self._is_exit else core.to_execution_step(self)

    def exit(self, net: core.Net) -> core.ExecutionStep | None:
        return core.to_execution_step(self) if self._is_exit else None


class _Reporter(NetBuilder):
    """A block that runs periodically, beside the task that has `net` or else beside the whole group."""

    def __init__(self, interval_ms: int, net: core.Net | None, name: str | None) -> None:
        super().__init__(name)
        self._interval_ms, self._net = interval_ms, net

    def _finish(self) -> None:
        step = core.to_execution_step(self)
        step.RunEveryMillis(self._interval_ms)
        if self._net is None:
            TaskGroup.current().report_step(step, interval_ms=self._interval_ms)
        else:
            self._net.add_attribute(Task.REPORT_STEP, step)


class Operations:
    """Adds to the current `NetBuilder`. Any operator or method of `Net` is available, as in `ops.Add`."""

    def net(self, net: core.Net | None = None, name: str | None = None) -> core.Net:
        """Appends `net` if one is given, and returns the net that operators go into."""
        builder = NetBuilder.current()
        return builder.current_net(name) if net is None else builder.add(net)

    def __getattr__(self, op_type: str) -> Any:
        if op_type.startswith("_") or NetBuilder.current(required=False) is None:
            raise AttributeError(f"ops.{op_type} can only be used inside a NetBuilder or a Task")
        return getattr(self.net(), op_type)

    def task_group(self) -> TaskGroup:
        """A group of tasks that run side by side, as one step of the current block."""
        return NetBuilder.current().add(TaskGroup())

    def stop(self) -> None:
        """Leaves the innermost block."""
        self.stop_if(self.Const(True))

    def stop_if(self, blob: Any) -> None:
        NetBuilder.current().stop_if(blob)

    def loop(self, iters: Any = None, name: str | None = None) -> _Loop:
        """A block that runs `iters` times (a number or a blob), or until it is stopped."""
        return NetBuilder.current().add(_Loop(iters, name))

    def stop_guard(self, has_stopped_blob: Any = None, name: str | None = None) -> _StopGuard:
        """A block that runs once, so that a `stop` within it leaves only this block."""
        return NetBuilder.current().add(_StopGuard(has_stopped_blob, name))

    def If(self, cond: Any, name: str | None = None) -> _Branch:
        """A block that runs if the blob is true. Its `Elif` and `Else` give further blocks."""
        return NetBuilder.current().add(_Branch(cond, name))

    def IfNet(self, cond: Any, name: str | None = None) -> _IfNet:
        """Like `If`, but as an operator, which can be differentiated. `ops.Else()` may follow."""
        return NetBuilder.current().add(_IfNet(cond, name))

    def Else(self, name: str | None = None) -> _ElseNet:
        return _ElseNet(name)

    def WhileNet(self, name: str | None = None) -> _WhileNet:
        """A loop as an operator. Its block starts with `ops.Condition()`."""
        return NetBuilder.current().add(_WhileNet(name))

    def Condition(self, name: str | None = None) -> _Condition:
        """A block that runs before each pass, and whose last operator says whether to go on."""
        return _Condition(name)

    def _attach(self, key: str, block: _Setup) -> _Setup:
        self.net().add_attribute(key, block)
        return block

    def task_init(self) -> _Setup:
        """A block that runs once before the task."""
        return self._attach(Task.TASK_SETUP, _Setup(is_exit=False))

    def task_exit(self) -> _Setup:
        return self._attach(Task.TASK_SETUP, _Setup(is_exit=True))

    def task_instance_init(self) -> _Setup:
        """A block that runs before each instance of the task, in that instance's workspace."""
        return self._attach(Task.TASK_INSTANCE_SETUP, _Setup(is_exit=False))

    def task_instance_exit(self) -> _Setup:
        return self._attach(Task.TASK_INSTANCE_SETUP, _Setup(is_exit=True))

    def local_init(self) -> _Setup:
        """A block that runs before any task of the group starts on this node."""
        return self._attach(TaskGroup.LOCAL_SETUP, _Setup(is_exit=False))

    def local_exit(self, name: str | None = None) -> _Setup:
        return self._attach(TaskGroup.LOCAL_SETUP, _Setup(is_exit=True, name=name))

    def task_reporter(self, interval_ms: int = 1000, name: str | None = None) -> _Reporter:
        """A block that runs periodically while the task does, and once at its end."""
        return _Reporter(interval_ms, self.net(), name)

    def local_reporter(self, interval_ms: int = 1000, name: str | None = None) -> _Reporter:
        """A block that runs periodically while any task of the group runs on this node."""
        return _Reporter(interval_ms, None, name)


ops = Operations()
