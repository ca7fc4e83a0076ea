"""Joins the updates of many parameters into one node, which becomes a few of PyTorch's `_foreach` calls."""

from collections import defaultdict
from typing import Any

from .graph import Node

# For each kind of update, how many of its first inputs belong to the parameter. The rest, such as the rate, are shared.
OWN_INPUTS = {"AdagradStep": 3, "AdamStep": 4, "MomentumStep": 3, "RmsPropStep": 3, "WeightedPair": 2}

_IN_PLACE = {"AddRows", "PutRows"}


def _joined(nodes: list[Node]) -> Node:
    """The inputs and outputs are listed by role: all the weights, then all the moments, and so on."""
    first = nodes[0]
    own = OWN_INPUTS[first.kind]
    inputs = [node.inputs[role] for role in range(own) for node in nodes] + first.inputs[own:]
    outputs = [node.outputs[role] for role in range(len(first.outputs)) for node in nodes]
    return Node(first.kind, inputs, outputs, {**first.attributes, "count": len(nodes)})


def batch_updates(nodes: list[Node]) -> list[Node]:
    """Puts off each update until all that does not depend on one has run, and then joins those that are alike."""
    if not any(node.kind in OWN_INPUTS for node in nodes) or any(node.branches for node in nodes):
        return nodes
    # A node's level is the length of the longest chain of updates that it waits for.
    ready_at: dict[int | None, int] = {}
    plain: dict[int, list[Node]] = defaultdict(list)
    updates: dict[int, dict[Any, list[Node]]] = defaultdict(lambda: defaultdict(list))
    highest = 0
    for node in nodes:
        level = max((ready_at.get(wire, 0) for wire in node.inputs), default=0)
        if node.kind in _IN_PLACE:
            # The nodes before it must still read the old values.
            level = highest
        highest = max(highest, level)
        if node.kind in OWN_INPUTS:
            likeness = node.kind, repr(node.attributes), *node.inputs[OWN_INPUTS[node.kind] :]
            updates[level][likeness].append(node)
            level += 1
        else:
            plain[level].append(node)
        ready_at.update(dict.fromkeys(node.outputs, level))
    return [node for level in range(highest + 1) for node in (*plain[level], *map(_joined, updates[level].values()))]
