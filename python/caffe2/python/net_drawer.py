"""Draws nets and plans as Graphviz graphs. It needs the `pydot` package."""

import argparse
import importlib
import json
import logging
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from caffe2.proto import caffe2_pb2

OP_STYLE = {"shape": "box", "color": "#0F9D58", "style": "filled", "fontcolor": "#FFFFFF"}
BLOB_STYLE = {"shape": "octagon"}
_STEP_STYLE = {"shape": "box", "style": "rounded"}


def _pydot() -> Any:
    try:
        return importlib.import_module("pydot")
    except ImportError as error:
        raise ImportError("drawing a net needs pydot: pip install pydot") from error


def _quoted(text: str) -> str:
    """Graphviz gives colons and other marks a meaning except within quotes, and reads HTML's entities even there."""
    return json.dumps(text.replace("&", "&amp;"), ensure_ascii=False)


def _operators_and_name(operators_or_net: Any, name: str | None) -> tuple[list[caffe2_pb2.OperatorDef], str]:
    source = operators_or_net.Proto() if hasattr(type(operators_or_net), "Proto") else operators_or_net
    if isinstance(source, caffe2_pb2.NetDef):
        return list(source.op), name or source.name or "unnamed"
    return list(source), name or "unnamed"


def GetOpNodeProducer(append_output: bool, **kwargs: Any) -> Callable[[caffe2_pb2.OperatorDef, int], Any]:
    """A function that makes an operator's node, with these Graphviz attributes."""

    def node(operator: caffe2_pb2.OperatorDef, position: int) -> Any:
        title = f"{'/'.join(filter(None, [operator.name, operator.type]))} (op#{position})"
        return _pydot().Node(_quoted("\n".join([title, *(operator.output if append_output else [])])), **kwargs)

    return node


def GetBlobNodeProducer(**kwargs: Any) -> Callable[..., Any]:
    """A function that makes a blob's node, with these Graphviz attributes."""
    return lambda node_name, label: _pydot().Node(node_name, label=label, **kwargs)


def GetPydotGraph(
    operators_or_net: Any,
    name: str | None = None,
    rankdir: str = "LR",
    op_node_producer: Callable[..., Any] | None = None,
    blob_node_producer: Callable[..., Any] | None = None,
) -> Any:
    """A graph with a node for each operator, and one for each value that a blob takes."""
    operators, name = _operators_and_name(operators_or_net, name)
    operator_node = op_node_producer or GetOpNodeProducer(False, **OP_STYLE)
    blob_node = blob_node_producer or GetBlobNodeProducer(**BLOB_STYLE)
    graph = _pydot().Dot(_quoted(name), rankdir=rankdir)
    values: dict[str, list[Any]] = {}

    def new_value(blob: str) -> Any:
        versions = values.setdefault(blob, [])
        versions.append(blob_node(_quoted(f"{blob}#{len(versions)}"), label=_quoted(blob)))
        graph.add_node(versions[-1])
        return versions[-1]

    for position, operator in enumerate(operators):
        graph.add_node(node := operator_node(operator, position))
        for blob in operator.input:
            graph.add_edge(_pydot().Edge(values[blob][-1] if blob in values else new_value(blob), node))
        for blob in operator.output:
            graph.add_edge(_pydot().Edge(node, new_value(blob)))
    return graph


def GetPydotGraphMinimal(
    operators_or_net: Any,
    name: str | None = None,
    rankdir: str = "LR",
    minimal_dependency: bool = False,
    op_node_producer: Callable[..., Any] | None = None,
) -> Any:
    """A graph of the operators alone. `minimal_dependency` leaves out the edges that follow from others."""
    operators, name = _operators_and_name(operators_or_net, name)
    operator_node = op_node_producer or GetOpNodeProducer(False, **OP_STYLE)
    graph = _pydot().Dot(_quoted(name), rankdir=rankdir)
    nodes = [operator_node(operator, position) for position, operator in enumerate(operators)]
    writers: dict[str, int] = {}
    ancestors: list[int] = []  # one bit for each operator
    for position, operator in enumerate(operators):
        graph.add_node(nodes[position])
        reached = 0
        for parent in sorted({writers[blob] for blob in operator.input if blob in writers}, reverse=True):
            if not (minimal_dependency and reached >> parent & 1):
                graph.add_edge(_pydot().Edge(nodes[parent], nodes[position]))
            reached |= ancestors[parent] | 1 << parent
        ancestors.append(reached)
        writers.update(dict.fromkeys(operator.output, position))
    return graph


def GetOperatorMapForPlan(plan_def: caffe2_pb2.PlanDef) -> dict[str, Any]:
    """The operators of each of a plan's nets."""
    return {f"{plan_def.name}_{net.name or f'network_{index}'}": net.op for index, net in enumerate(plan_def.network)}


def GetPlanGraph(plan_def: caffe2_pb2.PlanDef, name: str | None = None, rankdir: str = "TB") -> Any:
    """A tree of the steps and nets. Edges are numbered in running order, and dashed where that is concurrent."""
    graph = _pydot().Dot(_quoted(name or plan_def.name), rankdir=rankdir)

    def draw(path: str, label: str, nets: Iterable[str], steps: Iterable[Any], concurrent: bool) -> None:
        graph.add_node(_pydot().Node(path, label=_quoted(label), **_STEP_STYLE))
        for order, part in enumerate([*nets, *steps]):
            child = f"{path}_{order}"
            if isinstance(part, str):
                graph.add_node(_pydot().Node(child, label=_quoted(part), **OP_STYLE))
            else:
                draw(child, part.name, part.network, part.substep, part.concurrent_substeps)
            graph.add_edge(_pydot().Edge(path, child, label=str(order), style="dashed" if concurrent else "solid"))

    draw("plan", plan_def.name, [], plan_def.execution_step, False)
    return graph


def GetGraphInJson(operators_or_net: Any, output_filepath: str) -> None:
    """Writes the nodes and edges of `GetPydotGraph` to a file. It does not need pydot."""
    nodes: list[dict[str, Any]] = []
    edges = []
    latest: dict[str, int] = {}

    def add(label: str, kind: str, **more: int) -> int:
        nodes.append({"id": len(nodes), "label": label, "type": kind, **more})
        return len(nodes) - 1

    for position, operator in enumerate(_operators_and_name(operators_or_net, None)[0]):
        node = add("/".join(filter(None, [operator.name, operator.type])), "op", op_id=position)
        for blob in operator.input:
            latest[blob] = latest[blob] if blob in latest else add(blob, "blob")
            edges.append({"source": latest[blob], "target": node})
        for blob in operator.output:
            latest[blob] = add(blob, "blob")
            edges.append({"source": node, "target": latest[blob]})
    Path(output_filepath).write_text(json.dumps({"nodes": nodes, "edges": edges}))


def GetGraphPngSafe(func: Callable[..., Any], *args: Any, **kwargs: Any) -> bytes:
    """The graph that `func` makes, as a PNG file. If it cannot be drawn, that is logged and the result is empty."""
    try:
        return bytes(func(*args, **kwargs).create_png())
    except Exception:
        logging.getLogger(__name__).exception("the graph could not be drawn")
        return b""


def _nets_in(path: Path) -> dict[str, Any]:
    """The operators of each net in a plan or a net, which is in the text format."""
    text = path.read_text(encoding="utf-8-sig")
    try:
        return GetOperatorMapForPlan(text_format.Parse(text, caffe2_pb2.PlanDef()))
    except text_format.ParseError:
        net = text_format.Parse(text, caffe2_pb2.NetDef())
        return {net.name or path.stem: net.op}


def main() -> None:
    """Writes a `.dot` file for each net and, where Graphviz is installed, a `.pdf`."""
    parser = argparse.ArgumentParser(prog="python -m caffe2.python.net_drawer", description=main.__doc__)
    parser.add_argument("--input", type=Path, required=True, help="a net or a plan, in the text format")
    parser.add_argument("--output_prefix", default="", help="the start of the files' names")
    parser.add_argument("--minimal", action="store_true", help="draw no blobs")
    parser.add_argument("--minimal_dependency", action="store_true", help="draw no edge that follows from others")
    parser.add_argument("--append_output", action="store_true", help="label each operator with its outputs too")
    parser.add_argument("--rankdir", default="LR", help="the direction of the drawing")
    args = parser.parse_args()
    try:
        nets = _nets_in(args.input)
    except (OSError, UnicodeDecodeError, text_format.ParseError) as error:
        parser.error(f"{args.input} is no net or plan in the text format: {error}")
    options = {"rankdir": args.rankdir, "op_node_producer": GetOpNodeProducer(args.append_output, **OP_STYLE)}
    for name, operators in nets.items():
        if args.minimal:
            graph = GetPydotGraphMinimal(operators, name, minimal_dependency=args.minimal_dependency, **options)
        else:
            graph = GetPydotGraph(operators, name, **options)
        stem = args.output_prefix + name.replace("/", "_")
        graph.write(f"{stem}.dot", encoding="utf-8")
        if shutil.which("dot"):
            graph.write(f"{stem}.pdf", format="pdf", encoding="utf-8")


if __name__ == "__main__":
    main()
