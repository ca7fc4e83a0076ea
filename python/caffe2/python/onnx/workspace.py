"""A workspace of its own for each prepared ONNX model."""

import uuid
import weakref
from collections.abc import Callable
from typing import Any

from caffe2.python import workspace
from caffe2.python._workspace_object import named


class Workspace:
    """Has the functions of `caffe2.python.workspace` as methods, which act on a private workspace."""

    def __init__(self) -> None:
        self.workspace_id = str(uuid.uuid4())
        weakref.finalize(self, named.by_name.pop, self.workspace_id, None)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(workspace, name)

        def in_workspace(*args: Any, **kwargs: Any) -> Any:
            with workspace.WorkspaceGuard(self.workspace_id):
                return function(*args, **kwargs)

        return in_workspace
