"""The backward pass, and gradients that are defined in Python."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, TypeVar

from caffe2.proto import caffe2_pb2
from caffe2.python import scope
from caffe2.python._core.blob import BlobReference, GradientSlice, blob_name
from demitasse import _native

_Maker = Callable[[caffe2_pb2.OperatorDef, list[Any]], tuple[Any, Sequence[Any]]]
_SameMaker = TypeVar("_SameMaker", bound=_Maker)


def _convert(gradient: Any, blob: Callable[[Any], Any]) -> Any:
    """Converts the names in a gradient, which is absent, one blob, or indices and values."""
    if isinstance(gradient, tuple):
        return GradientSlice(*map(blob, gradient))
    return None if gradient is None else blob(gradient)


def _names(gradients: Iterable[Any]) -> list[Any]:
    return [_convert(gradient, blob_name) for gradient in gradients]


def _call_maker(maker: _Maker, operator: bytes, output_gradients: list[Any]) -> tuple[list[bytes], list[Any]]:
    made, input_gradients = maker(caffe2_pb2.OperatorDef.FromString(operator), _names(output_gradients))
    operators = [made] if isinstance(made, caffe2_pb2.OperatorDef) else made or []
    return [operator.SerializeToString() for operator in operators], _names(input_gradients)


class IR:
    """Operators that are to be differentiated, and the marks that the backward pass reads and writes."""

    AUTOGEN_GRAD_SUFFIX = "_autogen_grad"
    IS_AUTO_GEN_SUM_OPS_TAG = "is_auto_gen_sum_ops"
    ONLY_KEEP_IS_AUTO_GEN_SUM_OPS_TAG = "only_keep_is_auto_gen_sum_ops_tag"

    def __init__(self, operators: Iterable[caffe2_pb2.OperatorDef]) -> None:
        self._operators = list(operators)

    def GetBackwardPass(self, ys: Any) -> tuple[list[caffe2_pb2.OperatorDef], dict[BlobReference, Any]]:
        return GradientRegistry.GetBackwardPass(self._operators, ys)


class GradientRegistry:
    """Gradients for operators that have none built in."""

    gradient_registry_: ClassVar[dict[str, _Maker]] = {}

    @classmethod
    def RegisterGradient(cls, op_type: str) -> Callable[[_SameMaker], _SameMaker]:
        """Decorates a function from `(op, output_gradients)` to `(gradient_ops, input_gradients)`."""

        def register(maker: _SameMaker) -> _SameMaker:
            cls.gradient_registry_[op_type] = maker
            return maker

        return register

    @classmethod
    def _makers(cls) -> dict[str, Callable[..., Any]]:
        return {kind: functools.partial(_call_maker, maker) for kind, maker in cls.gradient_registry_.items()}

    @classmethod
    def GetGradientForOp(
        cls, op: caffe2_pb2.OperatorDef, g_output: Sequence[Any]
    ) -> tuple[list[caffe2_pb2.OperatorDef], list[Any]]:
        """The operators that turn the gradients of `op`'s outputs into those of its inputs, and the latter's names."""
        return operator_gradient(op, g_output, is_built_in=False)

    @classmethod
    def GetBackwardPass(
        cls, operators: Iterable[caffe2_pb2.OperatorDef], ys: Any, ys_generate_gradient: bool = False
    ) -> tuple[list[caffe2_pb2.OperatorDef], dict[BlobReference, Any]]:
        """The operators that compute all gradients, and where each blob's gradient ends up.

        `ys` lists the blobs to differentiate, or maps each to the blob that holds its gradient. Where none is
        given, that gradient is all ones.
        """
        if not isinstance(ys, list | dict):
            raise TypeError(f"ys must be a list of blobs or a dict from blob to gradient, not {type(ys).__name__}")
        given = ys if isinstance(ys, dict) else dict.fromkeys(ys)
        device = scope.CurrentDeviceScope()
        backward, gradients = _native.backward_pass(
            [operator.SerializeToString() for operator in operators],
            list(zip(map(blob_name, given), _names(given.values()), strict=True)),
            None if device is None else device.SerializeToString(),
            cls._makers(),
        )
        located = {BlobReference(blob): _convert(gradient, BlobReference) for blob, gradient in gradients}
        return list(map(caffe2_pb2.OperatorDef.FromString, backward)), located


def operator_gradient(
    op: caffe2_pb2.OperatorDef, g_output: Sequence[Any], *, is_built_in: bool
) -> tuple[list[caffe2_pb2.OperatorDef], list[Any]]:
    """With `is_built_in`, `op` is a `Do`, `If` or `While`, and a gradient that is registered for it is passed over."""
    makers = GradientRegistry._makers()
    operators, gradients = _native.operator_gradient(op.SerializeToString(), _names(g_output), makers, is_built_in)
    return list(map(caffe2_pb2.OperatorDef.FromString, operators)), _names(gradients)


def GetIndexFromGradientList(g_list: Sequence[Any], name: str) -> int | None:
    """The position of the gradient that `name` is, or is a part of."""
    parts = (gradient if isinstance(gradient, GradientSlice) else [gradient] for gradient in g_list)
    return next((index for index, blobs in enumerate(parts) if name in blobs), None)
