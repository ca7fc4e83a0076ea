"""Strategies and assertions for testing operators with `hypothesis`, which must be installed."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import hypothesis
import hypothesis.extra.numpy
import hypothesis.strategies as st
import numpy as np

from caffe2.proto import caffe2_pb2
from caffe2.python import core, device_checker, gradient_checker, test_util, workspace

_Strategy = st.SearchStrategy[Any]
_Device = caffe2_pb2.DeviceOption
_Operator = caffe2_pb2.OperatorDef
_InputDevices = Mapping[str, _Device] | None


def is_sandcastle() -> bool:
    return os.environ.get("SANDCASTLE") == "1"


def is_travis() -> bool:
    return "TRAVIS" in os.environ


def to_float32(x: float) -> float:
    return float(np.float32(x))


def settings(*args: Any, **kwargs: Any) -> hypothesis.settings:
    """`hypothesis.settings`, without the keywords that it no longer has."""
    return hypothesis.settings(
        *args, **{key: kwargs[key] for key in kwargs.keys() - {"min_satisfying_examples", "timeout"}}
    )


# Operators are slow for `hypothesis`, and their tests have few branches for more examples to find.
hypothesis.settings.register_profile(
    "caffe2", max_examples=10, deadline=None, database=None, suppress_health_check=[hypothesis.HealthCheck.too_slow]
)
hypothesis.settings.load_profile("caffe2")


def floats(min_value: float | None = None, max_value: float | None = None, **kwargs: Any) -> _Strategy:
    """Values that a float32 holds exactly, or a float of the given `width`. The bounds are rounded to match."""
    width = kwargs.setdefault("width", 32)
    low, high = (None if bound is None else float(np.array(bound, f"float{width}")) for bound in (min_value, max_value))
    return st.floats(low, high, **kwargs)


def dims(min_value: int = 1, max_value: int = 5) -> _Strategy:
    return st.integers(min_value, max_value)


def elements_of_type(dtype: Any = np.float32, filter_: Callable[[Any], bool] | None = None) -> _Strategy:
    """Floats between -1 and 1, integers that are not negative, or bools."""
    dtype = np.dtype(dtype)
    if dtype.kind not in "fiub":
        raise ValueError(f"there are no default elements for {dtype}; pass a strategy as `elements`")
    elements: _Strategy = st.booleans()
    if dtype.kind != "b":
        elements = floats(-1, 1, width=8 * dtype.itemsize) if dtype.kind == "f" else dims(0, np.iinfo(dtype).max)
    return elements.filter(filter_) if filter_ else elements


def arrays(dims: Any, dtype: Any = np.float32, elements: _Strategy | None = None, unique: bool = False) -> _Strategy:
    chosen = elements_of_type(dtype) if elements is None else elements
    return hypothesis.extra.numpy.arrays(
        dtype, tuple(dims) if np.iterable(dims) else dims, elements=chosen, unique=unique
    )


def _shapes(min_dim: int, max_dim: int, **sizes: int) -> _Strategy:
    return st.lists(dims(**sizes), min_size=min_dim, max_size=max_dim)


def tensor(
    min_dim: int = 1,
    max_dim: int = 4,
    dtype: Any = np.float32,
    elements: _Strategy | None = None,
    unique: bool = False,
    **kwargs: int,
) -> _Strategy:
    """An array of any rank in the range. `min_value` and `max_value` bound its sizes."""
    return _shapes(min_dim, max_dim, **kwargs).flatmap(lambda shape: arrays(shape, dtype, elements, unique))


def tensor1d(min_len: int = 1, max_len: int = 64, dtype: Any = np.float32, elements: Any = None) -> _Strategy:
    return tensor(1, 1, dtype, elements, min_value=min_len, max_value=max_len)


def tensors(
    n: int, min_dim: int = 1, max_dim: int = 4, dtype: Any = np.float32, elements: Any = None, **kwargs: int
) -> _Strategy:
    """A list of `n` arrays of one shape."""
    shapes = _shapes(min_dim, max_dim, **kwargs)
    return shapes.flatmap(lambda shape: st.lists(arrays(shape, dtype, elements), min_size=n, max_size=n))


def tensors1d(n: int, min_len: int = 1, max_len: int = 64, dtype: Any = np.float32, elements: Any = None) -> _Strategy:
    return tensors(n, 1, 1, dtype, elements, min_value=min_len, max_value=max_len)


def segment_ids(size: int, is_sorted: bool) -> _Strategy:
    """A segment number for each of `size` rows. Sorted ones start at zero and have no gaps."""
    if not is_sorted:
        return arrays([size], np.int32, st.integers(0, 2 * size))
    return arrays([size], np.int32, st.integers(0, 1)).map(lambda steps: (steps.cumsum() - steps[:1]).astype(np.int32))


def lengths(size: int, min_segments: int | None = None, max_segments: int | None = None, **kwargs: Any) -> _Strategy:
    """Lengths, some of them zero, that add up to `size`."""
    most = size if max_segments is None else max_segments
    if size == 0 and most == 0:
        return st.just(np.zeros(0, np.int32))
    cuts = st.lists(st.integers(0, size), min_size=max((min_segments or 0) - 1, 0), max_size=max(most - 1, 0))
    return cuts.map(lambda inner: np.diff([0, *sorted(inner), size]).astype(np.int32))


def segmented_tensor(
    min_dim: int = 1,
    max_dim: int = 4,
    dtype: Any = np.float32,
    is_sorted: bool = True,
    elements: Any = None,
    segment_generator: Callable[..., _Strategy] = segment_ids,
    allow_empty: bool = False,
    **kwargs: int,
) -> _Strategy:
    """Data, and the segments of its rows."""
    shapes = _shapes(min_dim, max_dim, **kwargs)
    if allow_empty:
        shapes |= shapes.map(lambda shape: [0, *shape])
    return shapes.flatmap(
        lambda shape: st.tuples(arrays(shape, dtype, elements), segment_generator(shape[0], is_sorted=is_sorted))
    )


def lengths_tensor(min_segments: int | None = None, max_segments: int | None = None, *args: Any, **kwargs: Any) -> Any:
    kwargs["segment_generator"] = lambda size, is_sorted: lengths(size, min_segments, max_segments)
    return segmented_tensor(*args, **kwargs)


def sparse_segmented_tensor(
    min_dim: int = 1,
    max_dim: int = 4,
    dtype: Any = np.float32,
    is_sorted: bool = True,
    elements: Any = None,
    allow_empty: bool = False,
    segment_generator: Callable[..., _Strategy] = segment_ids,
    itype: Any = np.int64,
    **kwargs: int,
) -> _Strategy:
    """Data, indices of its rows, and the segments of those indices."""

    def with_indices(data: Any, count: int) -> _Strategy:
        indices = arrays([count], itype, st.integers(0, len(data) - 1))
        return st.tuples(st.just(data), indices, segment_generator(count, is_sorted=is_sorted))

    counts = st.integers(0 if allow_empty else 1, 10)
    return st.tuples(tensor(min_dim, max_dim, dtype, elements, False, **kwargs), counts).flatmap(
        lambda x: with_indices(*x)
    )


def sparse_lengths_tensor(**kwargs: Any) -> _Strategy:
    return sparse_segmented_tensor(segment_generator=lengths, **kwargs)


cpu_do = caffe2_pb2.DeviceOption()
cuda_do = caffe2_pb2.DeviceOption(device_type=caffe2_pb2.CUDA)
hip_do = caffe2_pb2.DeviceOption(device_type=caffe2_pb2.HIP)
gpu_do = caffe2_pb2.DeviceOption(device_type=workspace.GpuDeviceType)
_gpus = [core.DeviceOption(workspace.GpuDeviceType, index) for index in range(workspace.NumGpuDevices())]
device_options = [cpu_do, *_gpus[:1]]
expanded_device_options = [cpu_do, *_gpus]


def device_checker_device_options() -> _Strategy:
    return st.just(device_options)


def gradient_checker_device_option() -> _Strategy:
    return st.sampled_from(device_options)


def _device_strategies(devices: list[_Device]) -> dict[str, _Strategy]:
    """`gc` is one device to check gradients on, and `dc` all devices to compare."""
    return {"gc": st.sampled_from(devices) if devices else st.nothing(), "dc": st.just(devices)}


gcs = gcs_no_hip = _device_strategies(device_options)
gcs_cpu_only = _device_strategies([cpu_do])
gcs_gpu_only = gcs_cuda_only = _device_strategies(_gpus[:1])


@contextmanager
def temp_workspace(name: str | bytes = b"temp_ws") -> Iterator[None]:
    """Works in another workspace, which is emptied afterwards."""
    with workspace.WorkspaceGuard(os.fsdecode(name)):
        try:
            yield
        finally:
            workspace.ResetWorkspace()


@contextmanager
def _fed(device: _Device, op: _Operator, inputs: Sequence[Any], input_devices: _InputDevices) -> Iterator[_Operator]:
    """Gives a copy of `op` on the device, in a temporary workspace that holds its inputs."""
    if len(inputs) < len(op.input):
        raise ValueError(f"{op.type} reads {list(op.input)}, but only {len(inputs)} values were given")
    placed = caffe2_pb2.OperatorDef.FromString(op.SerializeToString())
    placed.device_option.CopyFrom(device)
    devices = {**core.InferOpBlobDevicesAsDict(placed)[0], **(input_devices or {})}
    with temp_workspace():
        for name, value in zip(op.input, inputs, strict=False):
            workspace.FeedBlob(name, value, devices[name])
        yield placed


def runOpOnInput(
    device_option: _Device, op: _Operator, inputs: Sequence[Any], input_device_options: _InputDevices = None
) -> list[Any]:
    with _fed(device_option, op, inputs, input_device_options) as placed:
        workspace.RunOperatorOnce(placed)
        return workspace.FetchBlobs(op.output)


def runOpBenchmark(
    device_option: _Device,
    op: _Operator,
    inputs: Sequence[Any],
    input_device_options: _InputDevices = None,
    iterations: int = 10,
) -> list[float]:
    with _fed(device_option, op, inputs, input_device_options) as placed:
        workspace.CreateNet(caffe2_pb2.NetDef(name=op.name or "test", op=[placed]))
        return workspace.BenchmarkNet(op.name or "test", 1, iterations, True)


def _assert_matches(label: str, found: Any, wanted: Any, relative: float, absolute: float) -> None:
    if np.asarray(found).dtype.kind in "SUO":
        np.testing.assert_array_equal(found, wanted, err_msg=label)
    else:
        np.testing.assert_allclose(found, wanted, relative, absolute, err_msg=label)


class HypothesisTestCase(test_util.TestCase):
    """Assertions on one operator, which is run in a workspace of its own."""

    def assertDeviceChecks(
        self,
        device_options: Sequence[_Device],
        op: _Operator,
        inputs: Sequence[Any],
        outputs_to_check: Sequence[int],
        input_device_options: _InputDevices = None,
        threshold: float = 0.01,
    ) -> None:
        """The operator gives the same results on all the devices."""
        checker = device_checker.DeviceChecker(threshold, device_options)
        self.assertTrue(checker.CheckSimple(op, inputs, outputs_to_check, input_device_options))

    def assertGradientChecks(
        self,
        device_option: _Device,
        op: _Operator,
        inputs: Sequence[Any],
        outputs_to_check: int,
        outputs_with_grads: Sequence[int],
        grad_ops: Sequence[_Operator] | None = None,
        threshold: float = 0.005,
        stepsize: float = 0.05,
        input_device_options: _InputDevices = None,
        ensure_outputs_are_inferred: bool = False,
    ) -> None:
        """The gradient of the *input* at position `outputs_to_check` agrees with finite differences."""
        agrees, found, estimate = gradient_checker.GradientChecker(stepsize, threshold, device_option).CheckSimple(
            op,
            inputs,
            outputs_to_check,
            outputs_with_grads,
            grad_ops,
            input_device_options,
            ensure_outputs_are_inferred,
        )
        self.assertTrue(
            agrees, f'the gradient of "{op.input[outputs_to_check]}" is\n{found}\nbut should be\n{estimate}'
        )

    def assertReferenceChecks(
        self,
        device_option: _Device,
        op: _Operator,
        inputs: Sequence[Any],
        reference: Callable[..., Sequence[Any]],
        input_device_options: _InputDevices = None,
        threshold: float = 1e-4,
        output_to_grad: str | None = None,
        grad_reference: Callable[..., Sequence[Any]] | None = None,
        atol: float | None = None,
        outputs_to_check: Sequence[int] | None = None,
        ensure_outputs_are_inferred: bool = False,
    ) -> list[Any]:
        """The outputs, which are returned, are those of `reference(*inputs)`, and have the inferred shapes.

        `grad_reference(output_gradient, outputs, inputs)` gives the gradients to expect for the inputs, when that of
        `output_to_grad` equals its value.
        """
        with _fed(device_option, op, inputs, input_device_options) as placed:
            shapes, _ = workspace.InferShapesAndTypes([caffe2_pb2.NetDef(op=[placed])])
            workspace.RunOperatorOnce(placed)
            expected = reference(*inputs)
            self.assertIsInstance(expected, list | tuple, "the reference must return a list or tuple of outputs")
            if not outputs_to_check:
                self.assertEqual(len(expected), len(op.output), "the reference must return every output")
            names = [op.output[position] for position in outputs_to_check or range(len(op.output))]
            outputs = workspace.FetchBlobs(names)
            for name, found, wanted in zip(names, outputs, expected, strict=False):
                _assert_matches(f'the output "{name}"', found, wanted, threshold, threshold if atol is None else atol)
                if ensure_outputs_are_inferred or name in shapes:
                    self.assertEqual(shapes.get(name), list(np.shape(found)), f'the inferred shape of "{name}"')
            if grad_reference is not None:
                assert output_to_grad is not None, "grad_reference needs output_to_grad"
                seed = workspace.FetchBlob(output_to_grad)
                self._assert_gradients(placed, output_to_grad, seed, grad_reference(seed, expected, inputs), threshold)
            return outputs

    def _assert_gradients(
        self, op: _Operator, output: str, seed: Any, expected: Sequence[Any], threshold: float
    ) -> None:
        backward, gradients = core.GradientRegistry.GetBackwardPass([op], {output: f"{output}_grad"})
        workspace.FeedBlob(f"{output}_grad", seed, op.device_option)
        workspace.RunOperatorsOnce(backward)
        for name, wanted in zip(op.input, expected, strict=True):
            gradient = gradients.get(name)
            self.assertEqual(gradient is None, wanted is None, f'only one side has a gradient for "{name}"')
            if isinstance(gradient, core.GradientSlice):
                # The reference gives the values first.
                _assert_matches(f'the rows for "{name}"', workspace.FetchBlob(gradient.indices), wanted[1], 0, 0)
                gradient, wanted = gradient.values, wanted[0]
            if gradient is not None:
                _assert_matches(
                    f'the gradient of "{name}"', workspace.FetchBlob(gradient), wanted, threshold, threshold
                )

    def assertValidationChecks(
        self,
        device_option: _Device,
        op: _Operator,
        inputs: Sequence[Any],
        validator: Callable[..., object],
        input_device_options: _InputDevices = None,
        as_kwargs: bool = True,
        init_net: core.Net | None = None,
    ) -> None:
        """Calls `validator` with the inputs and outputs: each by its blob's name, or as `inputs` and `outputs`."""
        with _fed(device_option, op, inputs, input_device_options) as placed:
            if init_net is not None:
                workspace.RunNetOnce(init_net)
            workspace.RunOperatorOnce(placed)
            outputs = workspace.FetchBlobs(op.output)
            by_name = dict(zip([*op.input, *op.output], [*inputs[: len(op.input)], *outputs], strict=True))
            assert not as_kwargs or len(by_name) == len(op.input) + len(op.output), "in place, use as_kwargs=False"
            validator(**by_name if as_kwargs else {"inputs": inputs, "outputs": outputs})

    def assertRunOpRaises(
        self,
        device_option: _Device,
        op: _Operator,
        inputs: Sequence[Any],
        input_device_options: _InputDevices = None,
        exception: Any = (Exception,),
        regexp: str | None = None,
    ) -> None:
        with _fed(device_option, op, inputs, input_device_options) as placed:
            self.assertRaisesRegex(exception, regexp or "", workspace.RunOperatorOnce, placed)
