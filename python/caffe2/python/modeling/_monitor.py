"""The base of the modifiers that measure blobs while a net runs."""

import abc
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from caffe2.python import core, schema
from caffe2.python.modeling.net_modifier import NetModifier


class Monitor(NetModifier):
    """Measures each of `blobs`, and prints the result every `logging_frequency` runs if that is positive."""

    def __init__(self, blobs: Iterable[Any], logging_frequency: int, suffix: str, size: int = 1) -> None:
        self._blobs, self._logging_frequency, self._suffix, self._size = list(blobs), logging_frequency, suffix, size

    def field_name_suffix(self) -> str:
        """What follows a blob's name in the name of its measurement."""
        return self._suffix

    @abc.abstractmethod
    def _measure(self, net: core.Net, blob: core.BlobReference) -> Any:
        """Adds the operators, and returns the blob with their result."""

    def _result(self, net: core.Net, blob: Any) -> core.BlobReference:
        return net.NextScopedBlob(f"{blob}{self._suffix}")

    def modify_net(
        self,
        net: core.Net,
        init_net: core.Net | None = None,
        grad_map: Mapping[Any, Any] | None = None,
        blob_to_device: Mapping[str, Any] | None = None,
        modify_output_record: bool = False,
    ) -> None:
        for name in map(str, self._blobs):
            assert net.BlobIsDefined(name), f'the net "{net.Name()}" has no blob "{name}" to measure'
            with core.DeviceScope((blob_to_device or {}).get(name) or core.DeviceOption(0)):
                result = self._measure(net, core.BlobReference(name))
                if self._logging_frequency >= 1:
                    net.Print(result, [], every_n=self._logging_frequency)
            if modify_output_record:
                field = schema.Scalar((np.float32, (self._size,)), result)
                if net.output_record() is None:
                    net.set_output_record(schema.Struct((name + self._suffix, field)))
                else:
                    net.AppendOutputRecordField(name + self._suffix, field)


def as_float(net: core.Net, blob: Any, suffix: str = "_float") -> Any:
    return net.Cast(blob, net.NextScopedBlob(f"{blob}{suffix}"), to=core.DataType.FLOAT)
