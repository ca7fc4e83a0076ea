"""Plans, which run nets in loops, in sequence and side by side."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Literal, Self

from caffe2.proto import caffe2_pb2
from caffe2.python._core.blob import BlobReference, ScopedName
from caffe2.python._core.names import UniqueNames
from caffe2.python._core.net import Net, get_net_name


class _NetsByName(dict[str, Net]):
    """The nets of a step or a plan. Protos refer to a net by its name, so no two may share one."""

    def add_all(self, nets: Iterable[Net]) -> list[Net]:
        """Returns those that were not here yet."""
        added = []
        for net in nets:
            if net.Name() not in self:
                self[net.Name()] = net
                added.append(net)
            assert self[net.Name()] is net, f'two different nets are both named "{net}"'
        return added

    def attributes(self, name: str) -> list[Any]:
        return [attribute for net in self.values() for attribute in net.get_attributes(name)]


class ExecutionStep:
    """A loop over either nets or further steps. It cannot be changed once a step or plan holds it."""

    _step_names_used: ClassVar[UniqueNames] = UniqueNames()

    def __init__(self, name: str, nets: Any = None, num_iter: int | None = None) -> None:
        self._step = caffe2_pb2.ExecutionStep(name=name or ExecutionStep._step_names_used.claim("step"))
        self._nets = _NetsByName()
        self._substeps: list[Any] = []
        self._is_used = False
        for net in self._nets.add_all([nets] if isinstance(nets, Net) else nets or []):
            self._step.network.append(net.Name())
        if num_iter is not None:
            self.SetIter(num_iter)

    def Name(self) -> str:
        return str(self._step.name)

    def __str__(self) -> str:
        return self.Name()

    def Proto(self) -> caffe2_pb2.ExecutionStep:
        return self._step

    def HasNets(self) -> bool:
        return bool(self._step.network)

    def HasSubsteps(self) -> bool:
        return bool(self._step.substep)

    def Nets(self) -> list[Net]:
        """The nets of this step and of all steps within it."""
        return list(self._nets.values())

    def Substeps(self) -> list[Any]:
        return self._substeps

    def get_net(self, name: str) -> Net:
        return self._nets[name]

    def get_all_attributes(self, name: str) -> list[Any]:
        return self._nets.attributes(name)

    def _editable(self) -> caffe2_pb2.ExecutionStep:
        assert not self._is_used, f'step "{self}" cannot be changed, since a step or a plan holds a copy of it'
        return self._step

    def SetIter(self, num_iter: int) -> None:
        self._editable().num_iter = int(num_iter)

    def SetCreateWorkspace(self, create_workspace: bool) -> None:
        """Runs the step in a child workspace of its own, made anew each time that the step starts."""
        self._editable().create_workspace = create_workspace

    def SetNumConcurrentInstances(self, num_concurrent_instances: int) -> None:
        self._editable().num_concurrent_instances = num_concurrent_instances

    def SetOnlyOnce(self, only_once: bool) -> None:
        self._editable().only_once = only_once

    def SetShouldStopBlob(self, should_stop_blob: BlobReference) -> None:
        """Loops until this blob is true, which is checked after each net or substep."""
        assert isinstance(should_stop_blob, BlobReference), f"wanted a BlobReference, but got {should_stop_blob!r}"
        self._editable().should_stop_blob = str(should_stop_blob)

    def RunEveryMillis(self, interval: int) -> None:
        """Runs this step periodically beside its siblings, and once more when they have finished."""
        self._step.run_every_ms = interval

    def SetReportNet(self, report_net: Net, report_interval: int) -> None:
        """Runs a net every `report_interval` seconds while this step runs."""
        self._editable().MergeFrom(
            caffe2_pb2.ExecutionStep(report_net=get_net_name(report_net), report_interval=report_interval)
        )
        self._nets.add_all([report_net])

    def SetConcurrentSubsteps(self, concurrent_substeps: bool) -> None:
        assert not self.HasNets(), f'step "{self}" has nets, and only substeps can run concurrently'
        self._editable().concurrent_substeps = concurrent_substeps

    def _children(self, field: Literal["network", "substep"]) -> Any:
        """The proto's list of nets or of substeps, to add to. A step can fill only one of the two."""
        step = self._editable()
        other = step.substep if field == "network" else step.network
        assert not other, f'step "{self}" cannot have both nets and substeps'
        return getattr(step, field)

    def _copy_into(self, steps: Any) -> bool:
        """Appends the proto to a parent's or a plan's steps, unless there is nothing to run. Returns whether it did.

        Later changes would not reach the copy, so none is allowed from now on.
        """
        self._is_used = True
        has_work = self.HasNets() or self.HasSubsteps()
        if has_work:
            steps.append(self._step)
        return has_work

    def AddSubstep(self, substep: Any) -> Self:
        """Adds an `ExecutionStep`, or a bare proto whose nets the plan or the workspace has already."""
        children = self._children("substep")
        if not isinstance(substep, ExecutionStep):
            children.append(substep)
        elif substep._copy_into(children):
            self._substeps.append(substep)
            self._nets.add_all(substep.Nets())
        return self

    def AddNet(self, net: Net) -> Self:
        assert isinstance(net, Net), f"wanted a Net, but got {type(net).__name__}"
        children = self._children("network")
        self._nets.add_all([net])
        children.append(net.Name())
        return self

    @classmethod
    def create_from_proto(
        cls,
        step_proto: caffe2_pb2.ExecutionStep,
        net_obj_dict: dict[str, Net],
        net_proto_dict: dict[str, caffe2_pb2.NetDef],
    ) -> "ExecutionStep":
        """Rebuilds a step. Each of its nets is made once from `net_proto_dict`, and kept in `net_obj_dict`."""

        def net_named(name: str) -> Net:
            if name not in net_obj_dict:
                net_obj_dict[name] = Net(net_proto_dict[name])
            return net_obj_dict[name]

        step = cls(step_proto.name)
        step._step.CopyFrom(step_proto)
        del step._step.network[:], step._step.substep[:]
        for name in step_proto.network:
            step.AddNet(net_named(name))
        for substep in step_proto.substep:
            step.AddSubstep(cls.create_from_proto(substep, net_obj_dict, net_proto_dict))
        if step_proto.HasField("report_net"):
            step.SetReportNet(net_named(step_proto.report_net), step_proto.report_interval)
        return step


def _nets_in_order(step: caffe2_pb2.ExecutionStep) -> Iterator[str]:
    for substep in step.substep:
        yield from _nets_in_order(substep)
    yield from step.network
    # A report net reads what the step's other nets write, so it is created last.
    if step.report_net:
        yield step.report_net


def add_nets_in_order(step: ExecutionStep, net_list: list[str]) -> None:
    """Extends `net_list` by the names of a step's nets, in the order in which they can be created."""
    net_list[:] = dict.fromkeys([*net_list, *_nets_in_order(step.Proto())])


class Plan:
    """Steps to run one after the other, with all their nets."""

    def __init__(self, name_or_step: str | ExecutionStep) -> None:
        if not isinstance(name_or_step, str | ExecutionStep):
            raise ValueError(f"a Plan is made from a name or an ExecutionStep, not {type(name_or_step).__name__}")
        self._plan = caffe2_pb2.PlanDef(name=str(name_or_step))
        self._nets = _NetsByName()
        self._steps: list[ExecutionStep] = []
        if isinstance(name_or_step, ExecutionStep):
            self.AddStep(name_or_step)

    def __str__(self) -> str:
        return str(self._plan.name)

    def Proto(self) -> caffe2_pb2.PlanDef:
        return self._plan

    def Nets(self) -> list[Net]:
        return list(self._nets.values())

    def Steps(self) -> list[ExecutionStep]:
        return self._steps

    def get_all_attributes(self, name: str) -> list[Any]:
        return self._nets.attributes(name)

    def AddNets(self, nets: Iterable[Net]) -> None:
        self._plan.network.extend([net.Proto() for net in self._nets.add_all(nets)])

    def AddStep(self, step: ExecutionStep) -> None:
        assert isinstance(step, ExecutionStep), f"wanted an ExecutionStep, but got {type(step).__name__}"
        if step._copy_into(self._plan.execution_step):
            self._steps.append(step)
            self.AddNets(step._nets[name] for name in _nets_in_order(step.Proto()) if name in step._nets)

    @classmethod
    def create_from_proto(cls, plan_proto: caffe2_pb2.PlanDef) -> "Plan":
        plan = cls(plan_proto.name)
        definitions = {net.name: net for net in plan_proto.network}
        nets: dict[str, Net] = {}
        for step in plan_proto.execution_step:
            plan.AddStep(ExecutionStep.create_from_proto(step, nets, definitions))
        return plan


def to_execution_step(step_or_nets: Any, default_name: str | None = None) -> ExecutionStep:
    """A step as it is, or a step that runs a net, a list or what a `NetBuilder` has built."""
    from caffe2.python.net_builder import NetBuilder

    if isinstance(step_or_nets, ExecutionStep):
        return step_or_nets
    if isinstance(step_or_nets, NetBuilder):
        return step_or_nets._to_step(default_name or step_or_nets.name)
    return execution_step(default_name or "", step_or_nets)


def execution_step(
    default_name: str,
    steps_or_nets: Any,
    num_iter: int | None = None,
    report_net: Net | None = None,
    report_interval: int | None = None,
    concurrent_substeps: bool | None = None,
    should_stop_blob: BlobReference | None = None,
    only_once: bool | None = None,
    num_concurrent_instances: int | None = None,
    create_workspace: bool = False,
    run_every_ms: int | None = None,
) -> ExecutionStep:
    """Makes a step that runs nets or steps once, `num_iter` times, or until `should_stop_blob` is true."""
    assert should_stop_blob is None or num_iter is None, "give either num_iter or should_stop_blob"
    step = ExecutionStep(default_name)
    if should_stop_blob is not None:
        step.SetShouldStopBlob(should_stop_blob)
    else:
        step.SetIter(1 if num_iter is None else num_iter)
    if report_net is not None:
        assert report_interval is not None, "a report net needs a report_interval"
        step.SetReportNet(report_net, report_interval)
    settings = caffe2_pb2.ExecutionStep(
        concurrent_substeps=concurrent_substeps,
        only_once=only_once,
        num_concurrent_instances=num_concurrent_instances,
        create_workspace=create_workspace or None,
        run_every_ms=run_every_ms or None,
    )
    step.Proto().MergeFrom(settings)

    parts = [steps_or_nets] if isinstance(steps_or_nets, ExecutionStep | Net) else steps_or_nets or []
    if not isinstance(parts, list):
        raise ValueError(f"a step runs a net, a step or a list of them, not {type(parts).__name__}")
    only_nets = all(isinstance(part, Net) for part in parts)
    for part in parts:
        if only_nets:
            step.AddNet(part)
        else:
            step.AddSubstep(to_execution_step(part))
    return step


def scoped_execution_step(name: str, *args: Any, **kwargs: Any) -> ExecutionStep:
    """`execution_step`, named within the current name scope."""
    return execution_step(name and ScopedName(name), *args, **kwargs)
