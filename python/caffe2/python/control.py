"""Loops and branches as execution steps.

A condition is a blob that holds one bool, or a net whose last external output is such a blob. A body is a net, a
step or a list of them.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from caffe2.python import core


def _listed(items: Any) -> list[Any]:
    """One item, several, or one list of them, as a list."""
    if not isinstance(items, list | tuple):
        return [items]
    return list(items[0] if len(items) == 1 and isinstance(items[0], list) else items)


def _step(kind: str, name: str, parts: Iterable[Any], **settings: Any) -> core.ExecutionStep:
    unique = core.ExecutionStep._step_names_used.claim(f"{name}/{kind}")
    return core.scoped_execution_step(unique, list(parts), **settings)


def GetConditionBlobFromNet(condition_net: core.Net) -> core.BlobReference:
    assert condition_net.external_outputs, f'the condition net "{condition_net}" needs an external output'
    return condition_net.external_outputs[-1]


def _split(condition: Any) -> tuple[list[core.Net], core.BlobReference]:
    """The nets that compute a condition, and its blob."""
    if isinstance(condition, core.Net):
        return [condition], GetConditionBlobFromNet(condition)
    return [], core.BlobReference(condition)


def _derived(kind: str, condition: Any) -> tuple[core.Net, core.BlobReference]:
    net = core.Net(f"{kind.lower()}_net")
    result = getattr(net, kind)(_split(condition)[1])
    net.AddExternalOutput(result)
    return net, result


def BoolNet(*blobs_with_bool_value: Any) -> core.Net:
    """A net that sets blobs, given as `(blob, value)` pairs."""
    net = core.Net("bool_net")
    for blob, value in _listed(blobs_with_bool_value):
        net.AddExternalOutput(net.ConstantFill([], [blob], shape=[], value=value, dtype=core.DataType.BOOL))
    return net


def NotNet(condition_blob_or_net: Any) -> tuple[core.Net, core.BlobReference]:
    """A net that negates the condition's blob, and its result."""
    return _derived("Not", condition_blob_or_net)


def _combine(net: core.Net, condition_nets: Sequence[core.Net], relation: str) -> core.Net:
    result, *others = map(GetConditionBlobFromNet, condition_nets)
    for other in others:
        result = getattr(net, relation)([result, other])
    if not net.BlobIsDefined(result):
        net.AddExternalInput(result)
    net.AddExternalOutput(result)
    return net


def CombineConditions(name: str, condition_nets: Sequence[core.Net], relation: str) -> core.Net | None:
    """A net that joins the results of condition nets with "And" or "Or". Those nets must run before it."""
    return _combine(core.Net(name), condition_nets, relation) if condition_nets else None


def MergeConditionNets(name: str, condition_nets: Any, relation: str) -> Any:
    """`CombineConditions`, with the condition nets' own operators included."""
    if not isinstance(condition_nets, list):
        return condition_nets
    if len(condition_nets) < 2:
        return next(iter(condition_nets), None)
    merged = core.Net(name)
    for net in condition_nets:
        merged.AppendNet(net)
        for key, attached in net._attributes.items():
            merged._attributes[key] += attached
    del merged.Proto().external_output[:]
    return _combine(merged, condition_nets, relation)


def Do(name: str, *nets_or_steps: Any) -> core.ExecutionStep:
    """Runs each once, in order."""
    parts = _listed(nets_or_steps)
    return parts[0] if len(parts) == 1 and isinstance(parts[0], core.ExecutionStep) else _step("Do", name, parts)


def DoParallel(name: str, *nets_or_steps: Any) -> core.ExecutionStep:
    """Runs each once, all at the same time."""
    return _step("DoParallel", name, map(core.to_execution_step, _listed(nets_or_steps)), concurrent_substeps=True)


def For(name: str, nets_or_steps: Any, iter_num: int) -> core.ExecutionStep:
    return _step("For", name, _listed(nets_or_steps), num_iter=iter_num)


def _test(condition: Any, stop_when: bool) -> tuple[list[core.Net], core.BlobReference]:
    """Nets that evaluate a condition into a stop blob of its own, which no body can change."""
    stopper, stop = _derived("Copy" if stop_when else "Not", condition)
    return [*_split(condition)[0], stopper], stop


def _until(kind: str, name: str, parts: list[Any], stop: core.BlobReference, **settings: Any) -> core.ExecutionStep:
    # The stop blob is looked at after every part, and may still be true from the last time that this step ran.
    return _step(kind, name, [BoolNet((stop, False)), *parts], should_stop_blob=stop, **settings)


def _test_first(kind: str, name: str, condition: Any, body: Any, stop_when: bool, **settings: Any) -> Any:
    test, stop = _test(condition, stop_when)
    return _until(kind, name, [*test, *_listed(body)], stop, **settings)


def _test_last(kind: str, name: str, condition: Any, body: Any, stop_when: bool) -> core.ExecutionStep:
    test, stop = _test(condition, stop_when)
    return _until(kind, name, [*_listed(body), *test], stop)


def While(name: str, condition_blob_or_net: Any, nets_or_steps: Any) -> Any:
    return _test_first("While", name, condition_blob_or_net, nets_or_steps, stop_when=False)


def Until(name: str, condition_blob_or_net: Any, nets_or_steps: Any) -> Any:
    return _test_first("Until", name, condition_blob_or_net, nets_or_steps, stop_when=True)


def DoWhile(name: str, condition_blob_or_net: Any, nets_or_steps: Any) -> core.ExecutionStep:
    """Like `While`, but the body runs before the first test."""
    return _test_last("DoWhile", name, condition_blob_or_net, nets_or_steps, stop_when=False)


def DoUntil(name: str, condition_blob_or_net: Any, nets_or_steps: Any) -> core.ExecutionStep:
    return _test_last("DoUntil", name, condition_blob_or_net, nets_or_steps, stop_when=True)


def _branch(kind: str, name: str, condition: Any, body: Any, otherwise: Any, skip_when: bool) -> core.ExecutionStep:
    test, skipped = _test(condition, skip_when)
    taken = _until(kind, name, [*test, *_listed(body)], skipped, only_once=True)
    if not otherwise:
        return taken
    return Do(name, taken, _test_first("Else", name, skipped, otherwise, stop_when=False, only_once=True))


def If(name: str, condition_blob_or_net: Any, true_nets_or_steps: Any, false_nets_or_steps: Any = None) -> Any:
    return _branch("If", name, condition_blob_or_net, true_nets_or_steps, false_nets_or_steps, skip_when=False)


def IfNot(name: str, condition_blob_or_net: Any, true_nets_or_steps: Any, false_nets_or_steps: Any = None) -> Any:
    return _branch("IfNot", name, condition_blob_or_net, true_nets_or_steps, false_nets_or_steps, skip_when=True)


def Switch(name: str, *conditions: Any) -> core.ExecutionStep:
    """For each `(condition, body)` in turn, runs the body if the condition is true."""
    return _step("Switch", name, (If(name, condition, body) for condition, body in _listed(conditions)))


def SwitchNot(name: str, *conditions: Any) -> core.ExecutionStep:
    return _step("SwitchNot", name, (IfNot(name, condition, body) for condition, body in _listed(conditions)))
