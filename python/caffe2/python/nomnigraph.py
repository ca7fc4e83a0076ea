"""Editing a net as a graph of operators and tensors.

An `NNModule` is a view of the net's single-assignment form, `core.get_ssa`. It holds any `OperatorDef`, known or not,
in any state of repair, and `convertToCaffe2Proto` writes it back.
"""

import itertools
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from heapq import heappop, heappush
from typing import Any, NamedTuple

from caffe2.proto import caffe2_pb2
from caffe2.python import core


class _Named:
    def __init__(self, name: str) -> None:
        self._name = name

    def getName(self) -> str:
        return self._name


class NeuralNetOperator(_Named):
    """An operator, by its type."""


class NeuralNetData(_Named):
    """A tensor, by the name of its blob."""


Operator = NeuralNetOperator
Data = NeuralNetData


def _accessors(name: str) -> tuple[Any, Any]:
    return lambda self: getattr(self, name), lambda self, value: setattr(self, name, value)


class Annotation:
    """A node's `OperatorDef` without its blobs, and notes that a program keeps for itself."""

    def __init__(self) -> None:
        self.operator_def = caffe2_pb2.OperatorDef()
        self._device = ""
        self._device_type = caffe2_pb2.CPU
        self._key_node: NodeRef | None = None
        self._length_node: NodeRef | None = None
        self._component_levels: list[str] = []

    getDevice, setDevice = _accessors("_device")
    getDeviceType, setDeviceType = _accessors("_device_type")
    getKeyNode, setKeyNode = _accessors("_key_node")
    getLengthNode, setLengthNode = _accessors("_length_node")
    getComponentLevels, setComponentLevels = _accessors("_component_levels")

    @property
    def device_option(self) -> Any:
        return self.operator_def.device_option

    @device_option.setter
    def device_option(self, option: caffe2_pb2.DeviceOption) -> None:
        self.operator_def.device_option.CopyFrom(option)

    def hasDeviceOption(self) -> bool:
        return bool(self.operator_def.HasField("device_option"))


class NodeRef:
    """A node, with the nodes before and after it in the order of their edges."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self._before: list[NodeRef] = []
        self._after: list[NodeRef] = []
        self.annotation = Annotation()

    getAnnotation, setAnnotation = _accessors("annotation")

    def isOperator(self) -> bool:
        return isinstance(self._value, Operator)

    def isTensor(self) -> bool:
        return isinstance(self._value, Data)

    def getType(self) -> str:
        return "Operator" if self.isOperator() else "Tensor"

    def getName(self) -> str:
        return self._value.getName() if isinstance(self._value, _Named) else str(self._value)

    def _as(self, kind: str) -> "NodeRef":
        if self.getType() != kind:
            raise RuntimeError(f'the node "{self.getName()}" is of the type {self.getType()}, but {kind} is wanted')
        return self

    def getOperator(self) -> Any:
        return self._as("Operator")._value

    def getTensor(self) -> Any:
        return self._as("Tensor")._value

    def getInputs(self) -> list["NodeRef"]:
        return list(self._as("Operator")._before)

    def getOutputs(self) -> list["NodeRef"]:
        return list(self._as("Operator")._after)

    def getConsumers(self) -> list["NodeRef"]:
        return list(self._as("Tensor")._after)

    def hasProducer(self) -> bool:
        return bool(self._as("Tensor")._before)

    def getProducer(self) -> "NodeRef":
        if not self.hasProducer():
            raise RuntimeError(f'no operator writes "{self.getName()}"')
        return self._before[0]

    def getOperatorPredecessors(self) -> list["NodeRef"]:
        return [producer for tensor in self.getInputs() for producer in tensor._before]

    def getOperatorSuccessors(self) -> list["NodeRef"]:
        return [consumer for tensor in self.getOutputs() for consumer in tensor._after]

    name = property(getName)
    type = property(getType)
    operator = property(getOperator)
    tensor = property(getTensor)
    inputs = property(getInputs)
    outputs = property(getOutputs)
    consumers = property(getConsumers)
    producer = property(getProducer)


class Edge(NamedTuple):
    tail: NodeRef
    head: NodeRef


class NNSubgraph:
    """Some nodes, with the edges between them. As a string, it is DOT."""

    def __init__(self, nodes: Iterable[NodeRef] = ()) -> None:
        self._nodes = dict.fromkeys(nodes)

    @property
    def nodes(self) -> list[NodeRef]:
        return list(self._nodes)

    def addNode(self, node: NodeRef) -> None:
        self._nodes[node] = None

    def hasNode(self, node: NodeRef) -> bool:
        return node in self._nodes

    def induceEdges(self) -> None:
        """Has no effect, since the edges between the nodes always belong to the subgraph."""

    def __len__(self) -> int:
        return len(self._nodes)

    def __str__(self) -> str:
        numbers = {node: number for number, node in enumerate(self._nodes)}
        lines = []
        for node, number in numbers.items():
            label = node.name.replace("\\", "\\\\").replace('"', '\\"')
            lines.append(f'  {number} [label="{label}", shape={"box" if node.isOperator() else "ellipse"}];')
            lines += [f"  {number} -> {numbers[head]};" for head in node._after if head in numbers]
        return "\n".join(["digraph G {", *lines, "}\n"])


class Graph(NNSubgraph):
    """Nodes that hold any values."""

    def createNode(self, value: Any) -> NodeRef:
        node = NodeRef(value)
        self.addNode(node)
        return node

    def createEdge(self, a: NodeRef, b: NodeRef) -> Edge:
        a._after.append(b)
        b._before.append(a)
        return Edge(a, b)

    def getMutableNodes(self) -> list[NodeRef]:
        return self.nodes

    def deleteEdge(self, a: Any, b: NodeRef | None = None) -> None:
        tail, head = a if b is None else (a, b)
        if head in tail._after:
            tail._after.remove(head)
            head._before.remove(tail)

    def deleteNode(self, node: NodeRef) -> None:
        for edge in [*(Edge(tail, node) for tail in node._before), *(Edge(node, head) for head in node._after)]:
            self.deleteEdge(edge)
        del self._nodes[node]

    def replaceNode(self, old_node: NodeRef, new_node: NodeRef) -> None:
        """Moves all edges to the new node. The old one stays, without any."""
        _move_edges(old_node, new_node, "_before", "_after")
        _move_edges(old_node, new_node, "_after", "_before")


def _move_edges(old: NodeRef, new: NodeRef, side: str, other_side: str) -> None:
    """Moves the edges on one side of a node. Each keeps its position at its other end."""
    neighbours = getattr(old, side)
    setattr(old, side, [])
    getattr(new, side).extend(neighbours)
    for neighbour in neighbours:
        ends = getattr(neighbour, other_side)
        ends[:] = [new if end is old else end for end in ends]


class NNGraph(Graph):
    """A graph whose edges join an operator and a tensor."""

    def createNode(self, value: Any) -> NodeRef:
        if isinstance(value, caffe2_pb2.OperatorDef):
            node = super().createNode(Operator(value.type))
            node.annotation.operator_def.CopyFrom(value)
            return node
        if not isinstance(value, _Named):
            raise TypeError(f"a node is an Operator, a Data or an OperatorDef, not {type(value).__name__}")
        return super().createNode(value)

    def createEdge(self, a: NodeRef, b: NodeRef) -> Edge:
        if a.type == b.type:
            raise RuntimeError(f'an edge joins an operator and a tensor, but "{a.name}" and "{b.name}" are of one type')
        return super().createEdge(a, b)

    @property
    def operators(self) -> list[NodeRef]:
        return [node for node in self._nodes if node.isOperator()]

    @property
    def tensors(self) -> list[NodeRef]:
        return [node for node in self._nodes if node.isTensor()]


class NNMatchGraph(Graph):
    """A pattern: a tree of nodes that leads to one root. An operator matches by type, and a tensor matches any.

    A `strict` node has no other successor than the pattern's. A node whose inputs are given must have just those.
    """

    def __init__(self) -> None:
        super().__init__()
        self._strict: set[NodeRef] = set()

    def createNode(self, value: Any, strict: bool = False) -> NodeRef:
        node = super().createNode(value)
        if strict:
            self._strict.add(node)
        return node

    def _binds(self, wanted: NodeRef, node: NodeRef, bound: dict[NodeRef, NodeRef]) -> bool:
        if wanted in bound:
            return bound[wanted] is node
        bound[wanted] = node
        if wanted.type != node.type or (wanted.isOperator() and wanted.name != node.name):
            return False
        if wanted in self._strict and len(node._after) != len(wanted._after):
            return False
        if wanted._before and len(wanted._before) != len(node._before):
            return False
        return all(self._binds(*pair, bound) for pair in zip(wanted._before, node._before, strict=False))

    def _match_at(self, node: NodeRef) -> NNSubgraph | None:
        roots = [wanted for wanted in self._nodes if not wanted._after]
        if len(roots) != 1:
            raise ValueError(f"a pattern has one node that nothing follows, but this one has {len(roots)}")
        bound: dict[NodeRef, NodeRef] = {}
        return NNSubgraph(bound.values()) if self._binds(roots[0], node, bound) else None


class NNModule:
    """A net as a graph. `device_map` gives some of its inputs a `DeviceOption`, in their annotations."""

    def __init__(self, net: Any = None, device_map: Mapping[str, caffe2_pb2.DeviceOption] | None = None) -> None:
        proto = net.Proto() if isinstance(net, core.Net) else caffe2_pb2.NetDef() if net is None else net
        if not isinstance(proto, caffe2_pb2.NetDef):
            raise TypeError(f"an NNModule is made from a Net or a NetDef, not from {type(net).__name__}")
        self.dataFlow = NNGraph()
        self._header = caffe2_pb2.NetDef()
        self._header.CopyFrom(proto)
        del self._header.op[:]

        tensors: dict[tuple[str, int], NodeRef] = {}

        def tensor(versioned: tuple[str, int]) -> NodeRef:
            if versioned not in tensors:
                tensors[versioned] = self.createNode(Data(versioned[0]))
            return tensors[versioned]

        ssa, versions = core.get_ssa(caffe2_pb2.NetDef(op=proto.op))
        for definition, (inputs, outputs) in zip(proto.op, ssa, strict=True):
            node = self.createNode(definition)
            for versioned in inputs:
                self.createEdge(tensor(versioned), node)
            for versioned in outputs:
                self.createEdge(node, tensor(versioned))
        self._results = {tensors[last] for last in versions.items() if last[0] in proto.external_output}
        for name, option in (device_map or {}).items():
            if (name, 0) not in tensors:
                raise RuntimeError(f'device_map names "{name}", which is no input of the net')
            tensors[name, 0].annotation.device_option = option

    @property
    def nodes(self) -> list[NodeRef]:
        return self.dataFlow.nodes

    @property
    def operators(self) -> list[NodeRef]:
        return self.dataFlow.operators

    @property
    def tensors(self) -> list[NodeRef]:
        return self.dataFlow.tensors

    @property
    def controlFlow(self) -> list[NodeRef]:
        """The operators in an order in which they can run, and otherwise in that of their creation."""
        operators = self.operators
        numbers = {node: number for number, node in enumerate(operators)}
        sorter = TopologicalSorter(
            {numbers[node]: map(numbers.__getitem__, node.getOperatorPredecessors()) for node in operators}
        )
        try:
            sorter.prepare()
        except CycleError as error:
            raise RuntimeError(f"the operators {[operators[at].name for at in error.args[1]]} form a cycle") from None
        ready: list[int] = []
        order = []
        while sorter.is_active():
            for number in sorter.get_ready():
                heappush(ready, number)
            order.append(heappop(ready))
            sorter.done(order[-1])
        return [operators[number] for number in order]

    def createNode(self, val: Any) -> NodeRef:
        return self.dataFlow.createNode(val)

    def createUniqueDataNode(self, prefix: str = "_unique") -> NodeRef:
        return self.createNode(Data(_unused(prefix, {node.name for node in self.tensors})))

    def createEdge(self, a: NodeRef, b: NodeRef) -> Edge:
        return self.dataFlow.createEdge(a, b)

    def deleteEdge(self, a: Any, b: NodeRef | None = None) -> None:
        self.dataFlow.deleteEdge(a, b)

    def deleteNode(self, node: NodeRef) -> None:
        self.dataFlow.deleteNode(node)

    def deleteSubgraph(self, subgraph: NNSubgraph) -> None:
        for node in subgraph.nodes:
            self.deleteNode(node)

    def replaceNode(self, old_node: NodeRef, new_node: NodeRef) -> None:
        self.dataFlow.replaceNode(old_node, new_node)

    def replaceProducer(self, tensor: NodeRef, new_producer: NodeRef) -> None:
        self.deleteEdge(tensor.producer, tensor)
        self.createEdge(new_producer, tensor)

    def replaceAllUsesWith(self, old_tensor: NodeRef, new_tensor: NodeRef) -> None:
        _move_edges(old_tensor._as("Tensor"), new_tensor._as("Tensor"), "_after", "_before")

    def replaceAsConsumer(self, old_consumer: NodeRef, new_consumer: NodeRef) -> None:
        _move_edges(old_consumer._as("Operator"), new_consumer._as("Operator"), "_before", "_after")

    def replaceSubgraph(
        self, subgraph: NNSubgraph, new_node: NodeRef, inputs: Iterable[NodeRef], outputs: Iterable[NodeRef]
    ) -> None:
        """Puts an operator with these inputs and outputs in the subgraph's place."""
        edges = [*(Edge(tensor, new_node) for tensor in inputs), *(Edge(new_node, tensor) for tensor in outputs)]
        kept = {node for edge in edges for node in edge}
        self.deleteSubgraph(NNSubgraph(node for node in subgraph.nodes if node not in kept))
        for edge in edges:
            self.createEdge(*edge)

    def match(self, pattern: NNMatchGraph) -> Iterator[NNSubgraph]:
        for node in self.nodes:
            if self.dataFlow.hasNode(node) and (found := pattern._match_at(node)) is not None:
                yield found

    def convertToCaffe2Proto(self, old_proto: caffe2_pb2.NetDef | None = None) -> caffe2_pb2.NetDef:
        """The net, with the settings of `old_proto` if given. A tensor is renamed if it would overwrite one in use."""
        net = caffe2_pb2.NetDef()
        net.CopyFrom(self._header if old_proto is None else old_proto)
        del net.op[:]
        order = self.controlFlow
        last_read = {tensor: position for position, node in enumerate(order) for tensor in node.inputs}
        inputs = [tensor for tensor in last_read if not tensor.hasProducer()]
        names = {tensor: tensor.name for tensor in self.tensors}
        needed_until = {tensor.name: last_read[tensor] for tensor in inputs}
        for position, node in enumerate(order):
            for tensor in node.outputs:
                if needed_until.get(tensor.name, -1) > position:
                    names[tensor] = _unused(tensor.name, set(names.values()))
                needed_until[names[tensor]] = len(order) if tensor in self._results else last_read.get(tensor, -1)
            definition = net.op.add()
            definition.CopyFrom(node.annotation.operator_def)
            definition.type = node.name
            definition.input[:] = [names[tensor] for tensor in node.inputs]
            definition.output[:] = [names[tensor] for tensor in node.outputs]
        for tensor, name in names.items():
            if tensor in self._results and name != tensor.name:
                net.op.add(type="Copy", input=[name], output=[tensor.name])

        read = dict.fromkeys(tensor.name for tensor in inputs)
        declared = [name for name in net.external_input if name in read or name in net.external_output]
        net.external_input[:] = dict.fromkeys([*declared, *read])
        return net


def _unused(prefix: str, taken: set[str]) -> str:
    return next(name for number in itertools.count() if (name := f"{prefix}_{number}") not in taken)


def render(s: Any) -> None:
    """Prints a graph: as a drawing if the program `graph-easy` is installed, and otherwise as DOT."""
    if shutil.which("graph-easy"):
        subprocess.run(["graph-easy"], input=str(s), text=True, check=True)
    else:
        print(s)
