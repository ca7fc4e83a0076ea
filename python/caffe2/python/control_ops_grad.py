"""The gradients of `Do`, `If` and `While`. Importing `core` registers them."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from caffe2.proto import caffe2_pb2
from caffe2.python._core import cloning
from caffe2.python._core.blob import GradientSlice
from caffe2.python._core.gradients import GradientRegistry
from caffe2.python._core.subnets import differentiate, operator, read_first, written

_Operators: TypeAlias = list[caffe2_pb2.OperatorDef]
_Made: TypeAlias = tuple[_Operators, list[str | None]]


def getNetArgument(op: caffe2_pb2.OperatorDef, net_name: str) -> caffe2_pb2.NetDef | None:
    return next((argument.n for argument in op.arg if argument.name == net_name), None)


def _body(op: caffe2_pb2.OperatorDef, name: str) -> _Operators:
    net = getNetArgument(op, name)
    return [] if net is None else list(net.op)


def _renamed(operators: _Operators, renames: dict[str, str]) -> _Operators:
    return list(cloning.clone(caffe2_pb2.NetDef(op=operators), "", renames, None, {}, False).op)


def _seeds(op: caffe2_pb2.OperatorDef, g_output: Sequence[Any]) -> tuple[_Operators, dict[str, str]]:
    """The dense gradient of each output that has one, and the operators that make sparse ones so."""
    operators, seeds = [], {}
    for name, gradient in zip(op.output, g_output, strict=True):
        if isinstance(gradient, GradientSlice):
            seeds[name] = f"{name}_dense_grad"
            operators.append(operator("SparseToDense", [*gradient, name], [seeds[name]]))
        elif gradient:
            seeds[name] = str(gradient)
    return operators, seeds


def _inline_backward(
    body: _Operators, seeds: Mapping[str, str], inputs: Sequence[str], prefix: str
) -> tuple[_Operators, dict[str, str]]:
    """The backward pass of a net that shares the outer workspace, where it must overwrite no other gradient."""
    backward, gradients = differentiate(body, seeds, inputs)
    outer = set(read_first(backward))
    renames = {name: prefix + name for name in written(backward) if name not in outer}
    return _renamed(backward, renames), {name: renames.get(blob, blob) for name, blob in gradients.items()}


def _assign(target: str, source: str | None, like: str) -> caffe2_pb2.OperatorDef:
    """Copies a gradient, or writes zeros if there is none."""
    return operator("Copy", [source], [target]) if source else operator("ConstantFill", [like], [target])


def _publish(op: caffe2_pb2.OperatorDef, operators: _Operators, results: Mapping[str, str]) -> _Made:
    """Gives results their usual names. The backward pass may change those, which it could not do inside a net."""
    operators += [operator("Copy", [blob], [f"{name}_grad"]) for name, blob in results.items()]
    for each in operators:
        each.is_gradient_op = True
    unserved = dict(results)
    return operators, [unserved.pop(name, None) and f"{name}_grad" for name in op.input]


@GradientRegistry.RegisterGradient("Do")
def gen_do_gradient(op: caffe2_pb2.OperatorDef, g_output: Sequence[Any]) -> _Made:
    """A `Do` that runs the backward pass on the blobs that the forward one left in the scope."""
    arguments = {argument.name: argument for argument in op.arg}
    inputs, outputs, scope = op.input[:-1], op.output[:-1], op.output[-1]
    places = zip(arguments["outer_blobs_idx"].ints, arguments["inner_blobs"].strings, strict=True)
    inner = {[*inputs, *outputs][place]: name.decode() for place, name in places}
    operators, given = _seeds(op, g_output)
    seeds = {inner[name]: f"{inner[name]}_given_grad" for name in given}
    backward, gradients = differentiate(_body(op, "net"), seeds, [inner[name] for name in inputs])

    # By inner name, the outer blobs.
    reads = {seeds[inner[name]]: gradient for name, gradient in given.items()}
    if "copy_external_blobs" not in arguments or not arguments["copy_external_blobs"].i:
        needed = set(read_first(backward))
        reads |= {name: blob for blob, name in inner.items() if name in needed}
    results = {name: f"{scope}/{name}_grad" for name in inputs if inner[name] in gradients}
    writes = {gradients[inner[name]]: blob for name, blob in results.items()}
    operators.append(
        operator(
            "Do",
            [*reads.values(), scope],
            [*writes.values(), scope],
            net=caffe2_pb2.NetDef(op=backward),
            inner_blobs=[*reads, *writes],
            outer_blobs_idx=list(range(len(reads) + len(writes))),
        )
    )
    return _publish(op, operators, results)


@GradientRegistry.RegisterGradient("If")
def gen_if_gradient(op: caffe2_pb2.OperatorDef, g_output: Sequence[Any]) -> _Made:
    """An `If` on the same condition. An input that only the other branch reaches gets zeros."""
    condition, *inputs = op.input
    if condition in op.output:
        raise RuntimeError(f'the gradient of an If needs its condition "{condition}", which a branch overwrites')
    (operators, seeds), prefix = _seeds(op, g_output), f"{condition}/if/"
    branches = {name: _inline_backward(_body(op, name), seeds, inputs, prefix) for name in ("then_net", "else_net")}
    results = {name: f"{prefix}{name}_result" for _, gradients in branches.values() for name in gradients}
    nets = {
        branch: caffe2_pb2.NetDef(
            op=backward + [_assign(blob, found.get(name), name) for name, blob in results.items()]
        )
        for branch, (backward, found) in branches.items()
    }
    reads = dict.fromkeys(name for net in nets.values() for name in read_first(net.op))
    operators.append(operator("If", [condition, *reads], results.values(), **nets))
    return _publish(op, operators, results)


@GradientRegistry.RegisterGradient("While")
def gen_while_gradient(op: caffe2_pb2.OperatorDef, g_output: Sequence[Any]) -> _Made:
    """A `While` that takes the passes back out of the body's scope, and adds up the gradients of what they all read."""
    body = _body(op, "loop_net")
    keeps_copies = body and any(argument.name == "copy_external_blobs" and argument.i for argument in body[0].arg)
    if [each.type for each in body] != ["Do"] or not keeps_copies:
        raise RuntimeError("a While has a gradient only if its body is one Do with copy_external_blobs, as brew.loop's")
    (operators, seeds), scope, carried = _seeds(op, g_output), body[0].output[-1], set(body[0].output)
    prefix = f"{scope}/while/"

    # A gradient that reaches a carried blob goes on into the pass before.
    reached = list(seeds)
    while True:
        totals = {name: f"{prefix}{name}_total" for name in reached}
        flowing = {name: total for name, total in totals.items() if name in carried}
        backward, gradients = _inline_backward(body, flowing, body[0].input[:-1], prefix)
        if gradients.keys() <= totals.keys():
            break
        reached += [name for name in gradients if name not in totals]
    if lost := sorted(totals.keys() & set(written(_body(op, "cond_net")))):
        raise RuntimeError(f"a gradient reaches {lost}, which the condition of a While writes; move that to the body")

    for name, total in totals.items():
        operators.append(_assign(total, seeds.get(name), name))
        if name in carried:
            backward.append(_assign(total, gradients.get(name), total))
        elif name in gradients:
            backward.append(operator("Sum", [total, gradients[name]], [total]))
    check = operator("HasScope", [scope], [f"{prefix}has_passes"])
    nets = {"cond_net": caffe2_pb2.NetDef(op=[check]), "loop_net": caffe2_pb2.NetDef(op=backward)}
    operators += [check, operator("While", [*check.output, *read_first(backward)], totals.values(), **nets)]
    return _publish(op, operators, {name: total for name, total in totals.items() if name in op.input})


def disambiguate_grad_if_op_output(grad_op: caffe2_pb2.OperatorDef, idx: int, new_grad_output: str) -> None:
    """Renames an output of an `If`, in its branches too."""
    cloning.control_op_remap(grad_op, "", {grad_op.output[idx]: new_grad_output})
    grad_op.output[idx] = new_grad_output
