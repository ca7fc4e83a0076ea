"""Turns an exporter's failure, or the refusal of its file, into a short error that names the layer."""

import ast
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

import onnx
import torch

from .call import Call

# The name of the user's module inside the one that is exported, with which every layer's name starts.
_ROOT = "model"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _described(call: Call, layer: str | None, reason: str) -> RuntimeError:
    modules = dict(call.model.named_modules(prefix=_ROOT, remove_duplicate=False))
    if layer is None or layer == _ROOT or layer not in modules:
        return RuntimeError(f"{type(call.model).__name__} cannot be converted: {reason}")
    name = layer.removeprefix(f"{_ROOT}.")
    return RuntimeError(f'the layer "{name}" ({type(modules[layer]).__name__}) cannot be converted: {reason}')


def _layer_of_scope(scope: str) -> str:
    """The tracer writes a scope as `Type::name/Type::name`. A name may repeat those of the containers before it."""
    layer = ""
    for name in filter(None, (part.partition("::")[2] for part in scope.split("/"))):
        container = name.rpartition(".")[0]
        layer = f"{layer.removesuffix(container).rstrip('.')}.{name}".lstrip(".")
    return layer


def _layer_at_fault(call: Call, error: BaseException) -> str | None:
    """The innermost layer that was running, or whose node was being translated, when the error was raised."""
    names = {id(module): name for name, module in call.model.named_modules(prefix=_ROOT)}
    layer = None
    for cause in _causes(error):
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            node = frame.f_locals.get("node")
            if isinstance(node, torch.fx.Node) and node.meta.get("nn_module_stack"):
                layer = list(node.meta["nn_module_stack"].values())[-1][0]
            elif isinstance(node, torch.Node):
                layer = _layer_of_scope(node.scopeName()) or layer
            else:
                layer = names.get(id(frame.f_locals.get("self")), layer)
    return layer


def of_export(call: Call, error: Exception) -> RuntimeError:
    *_, root = _causes(error)
    # What follows the first line is advice on debugging the exporter, and often a graph.
    first_line = str(root).strip().partition("\n")[0]
    reason = re.split(r" +\[Caused by| Failure message", first_line)[0] or type(root).__name__
    return _described(call, _layer_at_fault(call, error), reason)


def _layer_of_node(node: onnx.NodeProto) -> str:
    notes = {entry.key: entry.value for entry in getattr(node, "metadata_props", ())}
    if "pkg.torch.onnx.name_scopes" in notes:
        # The last scope is the node's own.
        scopes: list[str] = ast.literal_eval(notes["pkg.torch.onnx.name_scopes"])
        return ["", *scopes][-2]
    return _layer_of_scope("/".join(f"::{name}" for name in node.name.split("/")[:-1]))


def of_loading(call: Call, path: Path, error: Exception) -> RuntimeError:
    reason = str(error).replace(f"{path}: ", "")
    nodes = onnx.load(path, load_external_data=False).graph.node
    writers = (node for node in nodes if any(f'writes "{name}"' in reason for name in node.output))
    unknown = (node for node in nodes if f'{node.op_type}"' in reason)
    node = next(writers, None) or next(unknown, None)
    return _described(call, None if node is None else _layer_of_node(node), reason)
