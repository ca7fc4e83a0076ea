"""Builds the trees that `HSoftmax` and `HSoftmaxSearch` take."""

from collections.abc import Iterable
from typing import Any

from caffe2.proto import hsm_pb2


def create_node_with_words(words: Iterable[int], name: str = "node") -> Any:
    return hsm_pb2.NodeProto(name=name, word_ids=words)


def create_node_with_nodes(nodes: Iterable[Any], name: str = "node") -> Any:
    return hsm_pb2.NodeProto(name=name, children=nodes)


def create_hierarchy(tree_proto: Any) -> Any:
    """The path to each class. Each node of the tree gets its `offset`, its first row among the weights."""
    hierarchy = hsm_pb2.HierarchyProto(size=0)

    def visit(node: Any, path: list[Any]) -> None:
        node.offset, count = hierarchy.size, len(node.children) + len(node.word_ids)
        hierarchy.size += count
        for target, branch in enumerate([*node.children, *node.word_ids]):
            longer = [*path, hsm_pb2.PathNodeProto(index=node.offset, length=count, target=target)]
            if isinstance(branch, int):
                hierarchy.paths.add(word_id=branch, path_nodes=longer)
            else:
                visit(branch, longer)

    visit(tree_proto.root_node, [])
    return hierarchy
