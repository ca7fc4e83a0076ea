"""Saving memory in nets that run in a workspace, by letting blobs share a name or by freeing them.

A net's inputs, its declared outputs, results that nothing reads, and aliased blobs always keep their names.
A model from `demitasse.load` needs none of this, since it plans its own memory.
"""

import enum
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from caffe2.proto import caffe2_pb2
from caffe2.python import core, workspace
from demitasse import _native


class LiveRange(NamedTuple):
    """The positions of the operators that first write a blob and last read it, where there are any, and its size."""

    defined: Any
    used: Any
    size: Any


_Entry: TypeAlias = tuple[str, LiveRange]
_Assignments: TypeAlias = list[list[_Entry]]


class Optimization(NamedTuple):
    net: caffe2_pb2.NetDef
    assignments: _Assignments
    blob_assignments: dict[str, str]


class Statistics(NamedTuple):
    baseline_nbytes: int
    optimized_nbytes: int


class AssignmentAlgorithm(enum.Enum):
    """`GREEDY` places blobs in their order. The other also tries the largest first, and keeps the better result."""

    GREEDY = 0
    DYNAMIC_PROGRAMMING = 1


def _outputs(operators: Iterable[caffe2_pb2.OperatorDef]) -> set[str]:
    return {name for operator in operators for name in operator.output}


def _blobs(operators: Iterable[caffe2_pb2.OperatorDef]) -> set[str]:
    return {name for operator in operators for name in (*operator.input, *operator.output)}


def _names(blobs: Iterable[Any] | None) -> set[str]:
    parts = (blob if isinstance(blob, core.GradientSlice) else [blob] for blob in blobs or [])
    return {str(name) for part in parts for name in part}


def _within(names: Iterable[str], namescope: str) -> set[str]:
    prefix = namescope.rstrip("/") + "/" if namescope else ""
    return {name for name in names if name.removeprefix("_").startswith(prefix)}


def _share(
    net: caffe2_pb2.NetDef, allowed: set[str], sizes: Mapping[str, int], largest_first: bool = False
) -> Optimization:
    encoded, groups = _native.share_blobs(net.SerializeToString(), allowed, dict(sizes), largest_first)
    shared = caffe2_pb2.NetDef.FromString(encoded)
    pairs = (zip(old.output, new.output, strict=True) for old, new in zip(net.op, shared.op, strict=True))
    renames = {old: new for outputs in pairs for old, new in outputs if old != new}
    return Optimization(shared, [[(name, LiveRange(*span)) for name, span in group] for group in groups], renames)


def share_grad_blobs(
    net: core.Net,
    losses: Iterable[Any],
    param_grads: Iterable[Any],
    namescope: str,
    dont_share_blobs: Iterable[Any] | None = None,
    share_activations: bool = False,
    blob_shapes: Mapping[str, Sequence[int]] | None = None,
) -> caffe2_pb2.NetDef:
    """A copy of a training net in which the gradients of activations share blobs.

    With `share_activations`, so do the outputs of the layers that have a weight named `<output>_w`, but the last two.
    """
    proto = net.Proto()
    allowed = {name for name in _outputs(proto.op) if "_grad" in name}
    if share_activations:
        layers = [name for operator in proto.op for name in operator.output if f"{name}_w" in operator.input]
        allowed.update(layers[:-2])
    allowed = _within(allowed, namescope) - _names(losses) - _names(param_grads) - _names(dont_share_blobs)
    return _share(proto, allowed, {str(name): math.prod(shape) for name, shape in (blob_shapes or {}).items()}).net


def optimize_inference_for_dag(net: core.Net, input_blobs: Iterable[Any], namescope: str = "") -> caffe2_pb2.NetDef:
    """A copy of a net with no gradient operators in which the activations within `namescope` share blobs."""
    proto = net.Proto()
    assert not any(operator.is_gradient_op for operator in proto.op), "use share_grad_blobs for a net with gradients"
    return _share(proto, _within(_outputs(proto.op), namescope) - _names(input_blobs), {}).net


def optimize_inference_fast(net: caffe2_pb2.NetDef, static_blobs: Iterable[Any]) -> caffe2_pb2.NetDef:
    """A copy of a net in which all but `static_blobs` share blobs."""
    return _share(net, _outputs(net.op) - _names(static_blobs), {}).net


def release_blobs_when_used(
    netproto: caffe2_pb2.NetDef, dont_free_blobs: Iterable[Any], selector_fun: Callable[[str], bool] | None = None
) -> caffe2_pb2.NetDef:
    """A copy of a net that frees each blob after its last use. It then allocates again in every run."""
    allowed = set(filter(selector_fun, _outputs(netproto.op) - _names(dont_free_blobs)))
    return caffe2_pb2.NetDef.FromString(_native.release_blobs(netproto.SerializeToString(), allowed))


def compute_interference_graph(ops: Sequence[caffe2_pb2.OperatorDef]) -> Any:
    """A `networkx.DiGraph` of the operators' positions, with an edge wherever one must run before another."""
    import networkx  # type: ignore[import-untyped, import-not-found, unused-ignore]

    graph = networkx.DiGraph()
    graph.add_nodes_from((position, {"op": operator}) for position, operator in enumerate(ops))
    for before, after in _native.dependencies(caffe2_pb2.NetDef(op=ops).SerializeToString()):
        graph.add_edge(before, after, deps=set(ops[before].output) & set(ops[after].input))
    return graph


def topological_sort_traversal(g: Any) -> list[int]:
    """The order of the net itself, since every edge leads to a later operator."""
    return sorted(g)


def topological_sort_traversal_longest_path(g: Any) -> list[int]:
    """An order that finishes the longest chain towards each operator before it starts a shorter one."""
    depth: dict[int, int] = {}
    for node in sorted(g):
        depth[node] = 1 + max((depth[before] for before in g.predecessors(node)), default=0)

    def shallowest_first(nodes: Iterable[int]) -> list[int]:
        return sorted(nodes, key=lambda node: (depth[node], -node))

    order: dict[int, None] = {}
    stack = shallowest_first(node for node in g if not g.out_degree(node))
    while stack:
        if waiting := [before for before in g.predecessors(stack[-1]) if before not in order]:
            stack += shallowest_first(waiting)
        else:
            order[stack.pop()] = None
    return list(order)


def optimize_interference(
    net: caffe2_pb2.NetDef,
    static_blobs: Iterable[Any],
    ordering_function: Callable[[Any], Iterable[int]] = topological_sort_traversal,
    blob_sizes: Mapping[str, int] | None = None,
    algo: AssignmentAlgorithm = AssignmentAlgorithm.GREEDY,
) -> Optimization:
    """Puts the operators of a copy of `net` in order, and lets all but `static_blobs` share blobs."""
    if ordering_function is not topological_sort_traversal:
        operators = [net.op[position] for position in ordering_function(compute_interference_graph(net.op))]
        net = caffe2_pb2.NetDef.FromString(net.SerializeToString())
        del net.op[:]
        net.op.extend(operators)
    allowed = _outputs(net.op) - _names(static_blobs)
    results = (_share(net, allowed, blob_sizes or {}, largest_first) for largest_first in _attempts(algo))
    return min(results, key=lambda result: get_memory_usage(result.assignments))


def _attempts(algo: AssignmentAlgorithm) -> list[bool]:
    return [False] if algo is AssignmentAlgorithm.GREEDY else [False, True]


def compute_ranges(
    linearized_ops: Sequence[caffe2_pb2.OperatorDef], blob_sizes: Mapping[str, int] | None = None
) -> dict[str, LiveRange]:
    positioned = list(enumerate(linearized_ops))
    used = {name: position for position, operator in positioned for name in operator.input}
    defined = {name: position for position, operator in reversed(positioned) for name in operator.output}
    return {name: LiveRange(defined.get(name), used.get(name), (blob_sizes or {}).get(name)) for name in used | defined}


def get_updated_ranges(ranges: Sequence[_Entry], max_live: int | None = None) -> list[_Entry]:
    """Fills the gaps: an input lives from -1, a result until `max_live`, and an unknown size is 1."""
    if max_live is None:
        max_live = 1 + max((end for _, span in ranges for end in span[:2] if end is not None), default=0)
    defaults = -1, max_live, 1
    return [
        (name, LiveRange(*(default if value is None else value for value, default in zip(span, defaults, strict=True))))
        for name, span in ranges
    ]


def _assign(ranges: Sequence[_Entry], start: _Assignments | None, algo: AssignmentAlgorithm) -> _Assignments:
    entries = list({name: (name, span) for group in [*(start or []), ranges] for name, span in group}.values())
    places = {name: place for place, (name, _) in enumerate(entries)}
    given = [[places[name] for name, _ in group] for group in start or []]
    spans = [span for _, span in get_updated_ranges(entries)]
    results = (_native.group_lifetimes(spans, given, largest_first) for largest_first in _attempts(algo))
    return min(([[entries[place] for place in group] for group in groups] for groups in results), key=get_memory_usage)


def compute_assignments_greedy(
    ranges_sorted: Sequence[_Entry], init_assignments: _Assignments | None = None
) -> _Assignments:
    return _assign(ranges_sorted, init_assignments, AssignmentAlgorithm.GREEDY)


def compute_assignments_dp(
    ranges_sorted: Sequence[_Entry], init_assignment: _Assignments | None, counter: Any = None
) -> _Assignments:
    return _assign(ranges_sorted, init_assignment, AssignmentAlgorithm.DYNAMIC_PROGRAMMING)


def compute_assignments(
    ranges: Mapping[str, LiveRange], static_blobs: Iterable[Any], algo: AssignmentAlgorithm
) -> _Assignments:
    """Groups of blobs that can be one. Each of `static_blobs` is a group by itself."""
    static, entries = _names(static_blobs), sorted(get_updated_ranges(list(ranges.items())), key=lambda entry: entry[1])
    shared = _assign([entry for entry in entries if entry[0] not in static], None, algo)
    return shared + [[entry] for entry in entries if entry[0] in static]


def is_compatible(candidate_range: LiveRange, assignment: Sequence[_Entry], static_blobs: Iterable[Any]) -> bool:
    """Whether a blob can follow the last one of a group."""
    name, span = assignment[-1]
    is_known = span.defined is not None and span.used is not None and candidate_range.defined is not None
    return is_known and name not in _names(static_blobs) and bool(span.used < candidate_range.defined)


def verify_assignments(assignments: _Assignments) -> None:
    for group in assignments:
        for count, (name, span) in enumerate(group[1:], 1):
            assert is_compatible(span, group[:count], []), (
                f'"{name}" is written while "{group[count - 1][0]}" is in use'
            )


def compute_blob_assignments(assignments: _Assignments) -> dict[str, str]:
    """Maps each blob of a group with several to the name of its last one."""
    return {name: group[-1][0] for group in assignments if len(group) > 1 for name, _ in group}


def apply_assignments(net: caffe2_pb2.NetDef, blob_assignments: Mapping[str, str]) -> None:
    """Renames blobs in `net` itself."""
    net.op.extend(core.Net(net).Clone(net.name, dict(blob_assignments)).Proto().op)
    del net.op[: len(net.op) // 2]


def get_memory_usage(assignments: _Assignments) -> int:
    return sum(max(1 if span.size is None else span.size for _, span in group) for group in assignments)


def verify_graph_equality(net_a: caffe2_pb2.NetDef, net_b: caffe2_pb2.NetDef) -> bool:
    """Whether two nets have the same operators wired in the same way, whatever their blobs are called."""
    return _native.same_wiring(net_a.SerializeToString(), net_b.SerializeToString())


def verify_inplace_blobs(net_a: caffe2_pb2.NetDef, net_b: caffe2_pb2.NetDef) -> bool:
    """Whether the operators of two nets overwrite the same of their inputs."""

    def pattern(net: caffe2_pb2.NetDef) -> list[Any]:
        return [(each.type, [[read == written for read in each.input] for written in each.output]) for each in net.op]

    return pattern(net_a) == pattern(net_b)


def blob_nbytes(blob: Any) -> int:
    """The size of a tensor in the current workspace, or 0 if it holds none of that name."""
    return int(getattr(workspace.FetchBlob(blob), "nbytes", 0)) if workspace.HasBlob(blob) else 0


def collect_blob_sizes(net: caffe2_pb2.NetDef) -> dict[str, int]:
    return {name: blob_nbytes(name) for name in _blobs(net.op)}


def compute_statistics(assignments: _Assignments) -> Statistics:
    """The bytes that the blobs take in the current workspace, and would take if each group were one blob."""
    sizes = [[blob_nbytes(name) for name, _ in group] for group in assignments]
    return Statistics(sum(map(sum, sizes)), sum(map(max, sizes)))


def estimate_memory_usage(
    protos: Iterable[caffe2_pb2.NetDef], shapes: Mapping[str, Sequence[int]], types: Mapping[str, int], devicescope: Any
) -> tuple[int, int, Counter[str]]:
    """The bytes that running the nets on one device leaves allocated, the peak, and the bytes by operator type."""
    kinds = core.DataType
    widths = {kinds.DOUBLE: 8, kinds.INT64: 8, kinds.FLOAT: 4, kinds.INT32: 4}
    widths |= dict.fromkeys([kinds.FLOAT16, kinds.INT16, kinds.UINT16], 2)
    live: dict[str, int] = {}
    by_type: Counter[str] = Counter()
    peak = 0
    for operator in (operator for net in protos for operator in net.op if operator.device_option == devicescope):
        for name in operator.output:
            if operator.type in ("Free", "Alias"):
                live.pop(name, None)
            elif name not in live and name in shapes and name in types:
                live[name] = math.prod(shapes[name]) * widths.get(types[name], 1)
                by_type[operator.type] += live[name]
        peak = max(peak, sum(live.values()))
    return sum(live.values()), peak, by_type
