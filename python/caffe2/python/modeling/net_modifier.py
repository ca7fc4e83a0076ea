"""The base of objects that add operators to a finished net."""

import abc
from collections.abc import Mapping
from typing import Any

from caffe2.python import core


class NetModifier(abc.ABC):
    """Call an instance with a net to change it. A subclass defines `modify_net`."""

    @abc.abstractmethod
    def modify_net(
        self,
        net: core.Net,
        init_net: core.Net | None = None,
        grad_map: Mapping[Any, Any] | None = None,
        blob_to_device: Mapping[str, Any] | None = None,
        modify_output_record: bool = False,
    ) -> None: ...

    def __call__(
        self,
        net: core.Net,
        init_net: core.Net | None = None,
        grad_map: Mapping[Any, Any] | None = None,
        blob_to_device: Mapping[str, Any] | None = None,
        modify_output_record: bool = False,
    ) -> None:
        self.modify_net(
            net,
            init_net=init_net,
            grad_map=grad_map,
            blob_to_device=blob_to_device,
            modify_output_record=modify_output_record,
        )
