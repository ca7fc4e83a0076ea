"""Branches and loops whose bodies are models. `external_blobs` lists the blobs that a body shares with `model`."""

from collections.abc import Iterable
from typing import Any

from caffe2.python.control_ops_util import add_if_op, add_while_op


def cond(model: Any, cond_blob: Any, external_blobs: Iterable[Any], then_model: Any, else_model: Any = None) -> None:
    add_if_op(model.net, cond_blob, external_blobs, then_model.net, else_model and else_model.net)


def loop(model: Any, cond_blob: Any, external_blobs: Iterable[Any], loop_model: Any, cond_model: Any = None) -> None:
    """Repeats `loop_model` while `cond_blob` holds, which `cond_model` computes before each pass."""
    add_while_op(model.net, cond_blob, external_blobs, loop_model.net, cond_model and cond_model.net)
