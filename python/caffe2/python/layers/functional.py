"""A layer without parameters, made of any function that adds operators."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from caffe2.python import core, schema, scope, workspace
from caffe2.python.layers.layers import ModelLayer

# Shapes are inferred for a batch of this size, by which the batch axis of a result is then known.
_BATCH = 7919


class Functional(ModelLayer):
    """Calls `function(net, input_record, output_record, **kwargs)`.

    The outputs have the types `output_dtypes`, or else those that inference finds. One unnamed output is a `Scalar`.
    """

    def __init__(
        self,
        model: Any,
        input_record: Any,
        output_names_or_num: int | str | Sequence[str],
        function: Callable[..., Any],
        name: str = "functional",
        output_dtypes: Any = None,
        tags: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, name, schema.as_record(input_record), tags=tags, **kwargs)
        self._function = function
        if isinstance(output_names_or_num, int):
            outputs = schema.RawTuple(output_names_or_num)
        else:
            names = [output_names_or_num] if isinstance(output_names_or_num, str) else output_names_or_num
            outputs = schema.Struct(*((name, np.void) for name in names))
        with scope.NameScope(self.name, reset=True):
            record = schema.NewRecord(model.net, outputs)
        is_single = output_names_or_num == 1 or isinstance(output_names_or_num, str)
        self.output_schema = record[0] if is_single else record

        columns = self.output_schema.all_scalars()
        if output_dtypes is None:
            self._infer_types(columns)
            return
        dtypes = output_dtypes if isinstance(output_dtypes, list) else [output_dtypes] * len(columns)
        self._require(len(dtypes) == len(columns), f"there are {len(dtypes)} output_dtypes for {len(columns)} outputs")
        for column, dtype in zip(columns, dtypes, strict=True):
            column.set_type(dtype)

    def _infer_types(self, columns: Sequence[schema.Scalar]) -> None:
        net = core.Net("functional_types")
        self.add_ops(net)
        inputs = [column for column in self.input_record.all_scalars() if column.dtype.base != np.void]
        given_shapes = {column(): [_BATCH, *column.dtype.shape] for column in inputs}
        given_types = {column(): schema.data_type_for_dtype(column.dtype) for column in inputs}
        try:
            shapes, types = workspace.InferShapesAndTypes([net], given_shapes, blob_types=given_types)
        except RuntimeError:
            # A schema may leave out the shape of its rows, so only a run can tell whether the inputs are wrong.
            return
        for column in columns:
            if (shape := shapes.get(str(column()))) is not None:
                dtype = schema.dtype_for_core_type(types[str(column())])
                column.set_type((dtype, tuple(shape[1:])) if shape[:1] == [_BATCH] and shape[1:] else dtype)

    def add_ops(self, net: core.Net) -> None:
        self._function(net, self.input_record, self.output_schema, **self.kwargs)
