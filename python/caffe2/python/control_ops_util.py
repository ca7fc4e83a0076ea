"""Adds `If` and `While` operators to a net.

Each body runs in a workspace of its own, and shares with the net only the blobs that `lexical_scope` names.
"""

from collections.abc import Iterable
from typing import Any

from caffe2.proto import caffe2_pb2
from caffe2.python import core
from caffe2.python._core.blob import references
from caffe2.python._core.subnets import operator, read_first, written


def get_external_blob_names(net: core.Net, lexical_scope: Iterable[Any]) -> tuple[set[str], set[str]]:
    """The blobs of the scope that a net reads, and those that it writes."""
    visible, reads = set(map(str, lexical_scope)), set(read_first(net.Proto().op))
    assert reads <= visible, f'net "{net}" reads {sorted(reads - visible)}, which the enclosing scope does not have'
    return reads, visible.intersection(written(net.Proto().op))


def _enclose(outer: core.Net, body: core.Net, visible: Iterable[Any], role: str) -> caffe2_pb2.OperatorDef:
    """A `Do` that runs `body`, with a new scope in `outer`. A loop keeps each pass's values for its gradient."""
    reads, writes = map(sorted, get_external_blob_names(body, visible))
    scope = outer.CreateScope([], outer.NextScopedBlob(f"{outer}/{role}_scope"))
    places = {name: place for place, name in enumerate(reads + writes)}
    bindings = {"inner_blobs": list(places), "outer_blobs_idx": list(places.values())}
    return operator(
        "Do", [*reads, scope], [*writes, scope], net=body.Proto(), copy_external_blobs=role == "loop", **bindings
    )


def _add(net: core.Net, kind: str, condition: Any, kept: Iterable[str], bodies: dict[str, Any]) -> None:
    """`kept` are the outputs that may keep their old value, which makes them inputs too."""
    inputs = dict.fromkeys([*read_first(bodies.values()), *kept])
    outputs = [core.BlobReference(name) for name in written(bodies.values())]
    nets = {name: caffe2_pb2.NetDef(name=f"{net}/{name}", op=[body]) for name, body in bodies.items()}
    getattr(net, kind)([condition, *map(core.BlobReference, inputs)], outputs, **nets)
    net.AddExternalOutput(*(blob for blob in outputs if blob not in net.external_outputs))


def add_if_op(
    if_net: core.Net, cond_blob: Any, lexical_scope: Iterable[Any], then_net: core.Net, else_net: core.Net | None = None
) -> None:
    """Runs `then_net` if the condition holds, and otherwise `else_net`."""
    visible = list(lexical_scope)
    bodies = {"then_net": _enclose(if_net, then_net, visible, "then")}
    if else_net is not None:
        bodies["else_net"] = _enclose(if_net, else_net, visible, "else")
    one_sided = set(bodies["then_net"].output) ^ set(bodies["else_net"].output if else_net is not None else [])
    _add(if_net, "If", cond_blob, filter(if_net.BlobIsDefined, sorted(one_sided)), bodies)


def add_while_op(
    while_net: core.Net,
    cond_blob: Any,
    lexical_scope: Iterable[Any],
    loop_body_net: core.Net,
    condition_body_net: core.Net | None = None,
) -> None:
    """Repeats `loop_body_net` while the condition holds. `condition_body_net` computes it before each pass."""
    visible, (condition,) = list(map(str, lexical_scope)), references(cond_blob)
    bodies = {"loop_net": _enclose(while_net, loop_body_net, visible, "loop")}
    if condition_body_net is not None:
        is_written = condition in written(condition_body_net.Proto().op)
        assert is_written, f'net "{condition_body_net}" does not write the condition "{condition}"'
        bodies["cond_net"] = _enclose(while_net, condition_body_net, [*visible, condition], "condition")
        if condition not in visible:
            while_net.Const(False, condition)
    _add(while_net, "While", condition, bodies["loop_net"].output, bodies)
