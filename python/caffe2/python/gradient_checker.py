"""Holds the gradients of operators and nets against finite differences."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe2.proto import caffe2_pb2
from caffe2.python import core, workspace


def getGradientForOp(op: caffe2_pb2.OperatorDef) -> tuple[list[caffe2_pb2.OperatorDef], list[Any]]:
    """The gradient of an operator, where that of each output `y` is in `y_grad`."""
    return core.GradientRegistry.GetGradientForOp(op, [f"{name}_grad" for name in op.output])


def _fetch_dense(gradient: Any, like: NDArray[Any]) -> Any:
    if not isinstance(gradient, core.GradientSlice):
        return workspace.FetchBlob(gradient)
    indices, values = workspace.FetchBlobs(gradient)
    dense = np.zeros(like.shape, values.dtype)
    np.add.at(dense, indices.ravel(), values.reshape(indices.size, *like.shape[1:]))
    return dense


def _finite_differences(loss: Callable[[NDArray[Any]], float], point: NDArray[Any], step: float) -> NDArray[Any]:
    def moved(index: tuple[int, ...], distance: float) -> float:
        neighbour = point.copy()
        neighbour[index] += distance
        return loss(neighbour)

    slopes = [(moved(index, step) - moved(index, -step)) / (2 * step) for index in np.ndindex(point.shape)]
    return np.array(slopes, point.dtype).reshape(point.shape)


class NetGradientChecker:
    """Checks whole nets. The loss is the sum of all elements of the outputs that have gradients."""

    @staticmethod
    def _run(net: core.Net, losses: Iterable[Any], values: Mapping[Any, Any]) -> dict[Any, Any]:
        differentiated = net.Clone(f"{net}_copy")
        gradients = differentiated.AddGradientOperators(list(losses))
        for name, value in values.items():
            workspace.FeedBlob(name, value)
        workspace.RunNetOnce(differentiated)
        return gradients

    @staticmethod
    def CompareNets(
        nets: Sequence[core.Net],
        outputs: Sequence[Sequence[Any]],
        outputs_with_grad_ids: Sequence[int],
        inputs_with_grads: Sequence[Any],
        input_values: Mapping[Any, Any] | None = None,
        threshold: float = 1e-7,
        print_net_images: bool = False,
    ) -> None:
        """Asserts that all nets give the same `outputs` (listed per net) and the same gradients."""
        results = []
        for position, (net, names) in enumerate(zip(nets, outputs, strict=True)):
            if print_net_images:
                from caffe2.python import net_drawer

                net_drawer.GetPydotGraph(net).write_png(f"caffe2_net_forward_{position}{net}.png")
            gradients = NetGradientChecker._run(net, [names[i] for i in outputs_with_grad_ids], input_values or {})
            dense = [_fetch_dense(gradients[name], workspace.FetchBlob(name)) for name in inputs_with_grads]
            results.append([*workspace.FetchBlobs(names), *dense])
        labels = [*outputs[0], *(f"the gradient of {name}" for name in inputs_with_grads)]
        for net, result in zip(nets[1:], results[1:], strict=True):
            for label, found, wanted in zip(labels, result, results[0], strict=True):
                np.testing.assert_allclose(found, wanted, threshold, threshold, err_msg=f'{label}, in net "{net}"')

    @staticmethod
    def Check(
        net: core.Net,
        outputs_with_grad: Sequence[Any],
        input_values: Mapping[Any, Any],
        input_to_check: Any,
        step_size: float = 1e-4,
        threshold: float = 0.05,
        print_net: bool = True,
    ) -> tuple[float, float]:
        """Asserts that the gradient of one input agrees with finite differences. Returns the mean and largest error."""

        def loss(value: NDArray[Any]) -> float:
            for name, fed in {**input_values, input_to_check: value}.items():
                workspace.FeedBlob(name, fed)
            workspace.RunNetOnce(net)
            return sum(float(output.sum(dtype=np.float64)) for output in workspace.FetchBlobs(outputs_with_grad))

        point = input_values[input_to_check]
        found = _fetch_dense(NetGradientChecker._run(net, outputs_with_grad, input_values)[input_to_check], point)
        message = f'the gradient of "{input_to_check}"' + (f", in the net\n{net.Proto()}" if print_net else "")
        estimated = _finite_differences(loss, point, step_size)
        np.testing.assert_allclose(found, estimated, rtol=threshold, atol=threshold, err_msg=message)
        errors = np.abs(found - estimated)
        return (float(errors.mean()), float(errors.max())) if errors.size else (0.0, 0.0)


class GradientChecker:
    """Checks one operator, in a workspace of its own. The loss is half the sum of the squares of its outputs."""

    def __init__(
        self,
        stepsize: float,
        threshold: float,
        device_option: caffe2_pb2.DeviceOption | None = None,
        workspace_name: str = "gradient_check",
        input_device_options: Mapping[str, caffe2_pb2.DeviceOption] | None = None,
    ) -> None:
        self._stepsize, self._threshold = stepsize, threshold
        self._device_option = device_option or caffe2_pb2.DeviceOption()
        self._workspace_name = workspace_name
        self._input_device_options = dict(input_device_options or {})

    def _loss(self, op: caffe2_pb2.OperatorDef, inputs: Mapping[str, Any], outputs: Sequence[int]) -> float:
        for name, value in inputs.items():
            workspace.FeedBlob(name, value, self._input_device_options.get(name, self._device_option))
        workspace.RunOperatorOnce(op)
        return sum(float(np.square(workspace.FetchBlob(op.output[i]), dtype=np.float64).sum()) for i in outputs) / 2

    def GetLossAndGrad(
        self,
        op: caffe2_pb2.OperatorDef,
        grad_ops: Iterable[caffe2_pb2.OperatorDef],
        inputs: Sequence[Any],
        input_names: Sequence[str],
        input_to_check: int,
        grad_name: Any,
        outputs_with_grads: Sequence[int],
    ) -> tuple[float, Any]:
        loss = self._loss(op, dict(zip(input_names, inputs, strict=False)), outputs_with_grads)
        for name in (op.output[position] for position in outputs_with_grads):
            workspace.FeedBlob(f"{name}_grad", workspace.FetchBlob(name), self._device_option)
        workspace.RunOperatorsOnce(grad_ops)
        return loss, _fetch_dense(grad_name, inputs[input_to_check])

    def CheckSimple(
        self,
        op: caffe2_pb2.OperatorDef,
        inputs: Sequence[Any],
        input_to_check: int,
        outputs_with_grads: Sequence[int],
        grad_ops: Sequence[caffe2_pb2.OperatorDef] | None = None,
        input_device_options: Mapping[str, caffe2_pb2.DeviceOption] | None = None,
        ensure_outputs_are_inferred: bool = False,
    ) -> tuple[bool, Any, Any]:
        """Whether the gradient of one input agrees with finite differences, and those two arrays."""
        op = caffe2_pb2.OperatorDef.FromString(op.SerializeToString())
        op.device_option.CopyFrom(self._device_option)
        self._input_device_options.update(input_device_options or {})
        name, point = op.input[input_to_check], inputs[input_to_check]
        gradient: Any = f"{name}_grad"
        if grad_ops is None:
            grad_ops, gradients = getGradientForOp(op)
            gradient = gradients[input_to_check]
            assert gradient is not None, f'{op.type} has no gradient for its input "{name}"'

        with workspace.WorkspaceGuard(self._workspace_name):
            _, found = self.GetLossAndGrad(op, grad_ops, inputs, op.input, input_to_check, gradient, outputs_with_grads)
            assert found.shape == point.shape, f'"{name}" has the shape {point.shape}, but its gradient {found.shape}'
            if ensure_outputs_are_inferred:
                shapes, _ = workspace.InferShapesAndTypes([caffe2_pb2.NetDef(op=grad_ops)])
                for written in (output for operator in grad_ops for output in operator.output):
                    real = list(workspace.FetchBlob(written).shape)
                    assert shapes.get(written) == real, f'"{written}" is {real}, not {shapes.get(written)} as inferred'
            values = dict(zip(op.input, inputs, strict=False))
            estimate = _finite_differences(
                lambda moved: self._loss(op, {**values, name: moved}, outputs_with_grads), point, self._stepsize
            )
            workspace.ResetWorkspace()
        return bool(np.allclose(found, estimate, self._threshold, self._threshold)), found, estimate
