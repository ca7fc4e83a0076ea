"""Operators as functions of arrays: `y, = Functional.Relu(x)`."""

from collections import namedtuple
from collections.abc import Callable, Sequence
from typing import Any

from caffe2.python import core, scope, workspace
from caffe2.python._core.registry import require_operator


def namedtupledict(typename: str, field_names: Sequence[str], *args: Any, **kwargs: Any) -> Any:
    """A named tuple class that can also be indexed by field name, even by one that is no identifier."""
    positions = {name: position for position, name in enumerate(field_names)}

    def item(self: tuple[Any, ...], key: Any) -> Any:
        return tuple.__getitem__(self, positions[key] if isinstance(key, str) else key)

    plain = namedtuple(typename, field_names, *args, **{"rename": True, **kwargs})  # type: ignore[misc]
    return type(typename, (plain,), {"__getitem__": item, "__slots__": ()})


class _Functional:
    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        require_operator(op_type)
        schema = workspace.C.OpSchema.get(op_type)
        assert schema is not None

        def call(*inputs: Any, num_output: int | None = None, device_option: Any = None, **arguments: Any) -> Any:
            count = schema.max_output if num_output is None else num_output
            if count == schema.inf:
                raise ValueError(f"{op_type} can have any number of outputs, so give num_output")
            if not (schema.num_inputs_allowed(len(inputs)) and schema.num_outputs_allowed(count)):
                raise ValueError(f"{op_type} cannot have {len(inputs)} inputs and {count} outputs")
            scratch = workspace.C.Workspace()
            values = {f"input_{position}": value for position, value in enumerate(inputs)}
            outputs = [f"output_{position}" for position in range(count)]
            for name, value in values.items():
                scratch.feed_blob(name, value, device_option)
            with scope.EmptyNameScope():
                scratch.run(core.CreateOperator(op_type, [*values], outputs, device_option=device_option, **arguments))
            return namedtupledict("output", outputs)(*map(scratch.fetch_blob, outputs))

        return call


Functional = _Functional()
