"""Every registered operator as a function: `ops.Conv(x, w, b, kernel=3)`.

Inputs are given by position, and the operator's arguments by keyword. The result is a tensor, or a tuple if there are
several outputs; `num_outputs` asks for optional ones. No input is overwritten. An argument that the operator does not
have is ignored with a warning.
"""

from collections.abc import Callable as _Callable
from typing import Any as _Any

from caffe2.proto import caffe2_pb2 as _caffe2_pb2
from caffe2.python import utils as _utils
from demitasse import _exchange, _native
from demitasse._global import tensor as _global


def __getattr__(name: str) -> _Callable[..., _Any]:
    schema = _native.OpSchema.get(name)
    if schema is None:
        raise AttributeError(f"there is no operator {name!r}", name=name)

    def call(*inputs: _Any, num_outputs: int | None = None, random_seed: int | None = None, **arguments: _Any) -> _Any:
        if any(isinstance(value, _global.GlobalTensor) for value in inputs):
            if not _native.is_elementwise(name) or "axis" in arguments:
                raise TypeError(f"{name} is not elementwise, so it takes no global tensor\nhelp: give it to_local()")
            return _global.apply(lambda *pieces: call(*pieces, num_outputs=num_outputs, **arguments), *inputs)
        given = [_utils.MakeArgument(key, value) for key, value in arguments.items() if value is not None]
        definition = _caffe2_pb2.OperatorDef(type=name, arg=given)
        if random_seed is not None:
            definition.device_option.random_seed = random_seed
        operands = [value if isinstance(value, _native.Blob) else _exchange.as_tensor(value) for value in inputs]
        outputs = _native.call_operator(definition.SerializeToString(), operands, num_outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    call.__name__ = call.__qualname__ = name
    call.__doc__ = schema.doc
    globals()[name] = call
    return call


def __dir__() -> list[str]:
    return _native.operator_names()
