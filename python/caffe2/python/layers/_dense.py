"""Layers on dense features: products, convolution, normalisation and dropout."""

import math
from collections.abc import Sequence
from typing import Any

from caffe2.python import core, schema
from caffe2.python.layers._sampling import SamplingTrainableMixin
from caffe2.python.layers.layers import Initializer, ModelLayer, constant, uniform

_Bounds = tuple[float | None, float | None]


class _Linear(ModelLayer):
    """What the fully connected layers share: rows from `axis` on are one vector, and parameters may be clipped."""

    def _read_shape(self, output_dims: int, axis: int, clip_param: _Bounds | None, numerator: float = 1.0) -> None:
        shape = self._row_shape(self.input_record)
        self._require(1 <= axis <= len(shape), f"axis is {axis}, but its input has rows of the shape {shape}")
        self._require(output_dims > 0, f"output_dims is {output_dims}, but must be positive")
        self.axis = axis
        self._width = math.prod(shape[axis - 1 :])
        self._output_shape = (*shape[: axis - 1], output_dims)
        self._default_init = uniform(math.sqrt(numerator / self._width))
        low, high = clip_param or (None, None)
        self._require(low is None or high is None or low <= high, f"clip_param is {clip_param}, which is no range")
        self._bounds = {name: float(bound) for name, bound in [("min", low), ("max", high)] if bound is not None}

    def _weight(self, name: str, shape: Sequence[int], init: Initializer | None, optim: Any, reg: Any = None) -> Any:
        return self.create_param(name, shape, init or self._default_init, optim, regularizer=reg)

    def _apply(self, net: core.Net, kind: str, x: Any, params: Sequence[Any], output: Any) -> Any:
        clipped = [net.Clip(param, **self._bounds) if self._bounds else param for param in params]
        return getattr(net, kind)([x, *clipped], output, axis=self.axis, **self.kwargs)


class FC(SamplingTrainableMixin, _Linear):
    """A fully connected layer. With `max_fc_size`, its weights are split into parts of at most so many elements."""

    def __init__(
        self,
        model: Any,
        input_record: Any,
        output_dims: int,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        weight_optim: Any = None,
        bias_optim: Any = None,
        name: str = "fc",
        weight_reg: Any = None,
        bias_reg: Any = None,
        clip_param: _Bounds | None = None,
        max_fc_size: int | None = None,
        axis: int = 1,
        transposed: bool = False,
        uniform_weight_init_scale_numerator: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, name, input_record, **kwargs)
        self._read_shape(output_dims, axis, clip_param, uniform_weight_init_scale_numerator)
        self.transposed = transposed
        sizes = self.calculate_fc_output_dims(max_fc_size, self._width, output_dims)
        self._parts = []
        for index, size in enumerate(sizes or [output_dims]):
            suffix = f"_sub_{index}" if sizes else ""
            shape = [self._width, size] if transposed else [size, self._width]
            weights = self._weight(f"w{suffix}", shape, weight_init, weight_optim, weight_reg)
            self._parts.append([weights, self._weight(f"b{suffix}", [size], bias_init, bias_optim, bias_reg)])
        if not sizes:
            self.w, self.b = self._parts[0]
        self.output_schema = self._floats(self._output_shape)

    def calculate_fc_output_dims(self, max_fc_size: int | None, input_dim: int, output_dim: int) -> list[int] | None:
        """The outputs of each part, or `None` if there is no limit."""
        if not max_fc_size or max_fc_size < 0:
            return None
        self._require(max_fc_size >= input_dim, f"max_fc_size is {max_fc_size}, but one output needs {input_dim}")
        step = max_fc_size // input_dim
        return [min(step, output_dim - start) for start in range(0, output_dim, step)]

    @property
    def param_blobs(self) -> list[Any]:
        return [blob for part in self._parts for blob in part]

    def get_fp16_compatible_parameters(self) -> list[Any]:
        return self.param_blobs[::2]

    def _add_ops(self, net: core.Net, params: Sequence[Any]) -> None:
        kind = "FCTransposed" if self.transposed else "FC"
        output = self.output_schema()
        if len(params) == 2:
            self._apply(net, kind, self.input_record(), params, output)
            return
        parts = [self._apply(net, kind, self.input_record(), params[at : at + 2], 1) for at in range(0, len(params), 2)]
        net.Concat(parts, [output, output + "_concat_dims"], axis=self.axis)


class FCWithoutBias(SamplingTrainableMixin, _Linear):
    def __init__(
        self,
        model: Any,
        input_record: Any,
        output_dims: int,
        weight_init: Initializer | None = None,
        weight_optim: Any = None,
        name: str = "fc_without_bias",
        uniform_weight_init_scale_numerator: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, name, input_record, **kwargs)
        self._read_shape(output_dims, 1, None, uniform_weight_init_scale_numerator)
        self.w = self._weight("w", [output_dims, self._width], weight_init, weight_optim)
        self.output_schema = self._floats(self._output_shape)

    @property
    def param_blobs(self) -> list[Any]:
        return [self.w]

    def _add_ops(self, net: core.Net, params: Sequence[Any]) -> None:
        net.MatMul([self.input_record(), *params], self.output_schema(), trans_b=1, **self.kwargs)


class FCWithBootstrap(_Linear):
    """Several fully connected layers, each trained on its own resampling of the batch, and each run on all of it.

    The output has the chosen rows and the result of each in turn.
    """

    def __init__(
        self,
        model: Any,
        input_record: Any,
        output_dims: int,
        num_bootstrap: int,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        weight_optim: Any = None,
        bias_optim: Any = None,
        name: str = "fc_with_bootstrap",
        weight_reg: Any = None,
        bias_reg: Any = None,
        clip_param: _Bounds | None = None,
        axis: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, name, input_record, **kwargs)
        self._read_shape(output_dims, axis, clip_param)
        self.param_blobs: list[Any] = []
        fields = []
        for stem in (f"bootstrap_iteration_{index}" for index in range(num_bootstrap)):
            self.param_blobs += [
                self._weight(f"{stem}/w", [output_dims, self._width], weight_init, weight_optim, weight_reg),
                self._weight(f"{stem}/b", [output_dims], bias_init, bias_optim, bias_reg),
            ]
            fields.append((f"{stem}/indices", self.get_next_blob_reference(f"{stem}/indices")))
            fields.append((f"{stem}/preds", self._floats(self._output_shape, f"{stem}/preds")))
        self.output_schema = schema.Struct(*fields)

    def _add(self, net: core.Net, resamples: bool) -> None:
        x = self.input_record()
        count = net.Gather([net.Shape(x), net.Const([0], dtype="int64")])
        first, one = net.Const([0], dtype="int32"), net.Const([1], dtype="int32")
        last = net.Sub([net.Cast(count, to="int32"), one])
        outputs = self.output_schema.field_blobs()
        for at in range(0, len(outputs), 2):
            rows = net.UniformIntFill([count, first, last], outputs[at], input_as_shape=1)
            sample = net.Gather([x, rows]) if resamples else x
            self._apply(net, "FC", sample, self.param_blobs[at : at + 2], outputs[at + 1])

    def add_ops(self, net: core.Net) -> None:
        self._add(net, resamples=False)

    def add_train_ops(self, net: core.Net) -> None:
        self._add(net, resamples=True)


class AddBias(ModelLayer):
    def __init__(
        self,
        model: Any,
        input_record: Any,
        bias_init: Initializer | None = None,
        bias_optim: Any = None,
        name: str = "add_bias",
    ) -> None:
        super().__init__(model, name, input_record)
        (width,) = self._row_shape(input_record, 1)
        self.b = self.create_param("b", [width], bias_init or uniform(width**-0.5), bias_optim)
        self.output_schema = self._floats([width])

    def add_ops(self, net: core.Net) -> None:
        net.Add([self.input_record(), self.b], self.output_schema())


class Conv(ModelLayer):
    """A convolution of images. A pad that is not given keeps the size. The output's type has only the channels."""

    def __init__(
        self,
        model: Any,
        input_record: Any,
        output_dim: int,
        kernel_h: int,
        kernel_w: int,
        stride_h: int,
        stride_w: int,
        pad_b: int | None = None,
        pad_l: int | None = None,
        pad_r: int | None = None,
        pad_t: int | None = None,
        order: str = "NHWC",
        kernel_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        kernel_optim: Any = None,
        bias_optim: Any = None,
        name: str = "conv",
        **kwargs: Any,
    ) -> None:
        super().__init__(model, name, input_record, **kwargs)
        self._require(order in ("NHWC", "NCHW"), f'order is "{order}", but "NHWC" or "NCHW" is wanted')
        image = self._row_shape(input_record)
        self._require(image, "its input's type has no shape, so the channels are not known")
        kernel = [kernel_h, kernel_w]
        shape = [output_dim, *kernel, image[-1]] if order == "NHWC" else [output_dim, image[0], *kernel]
        self.kernel = self.create_param("conv_kernel", shape, kernel_init or ("XavierFill", {}), kernel_optim)
        self.bias = self.create_param("conv_bias", [output_dim], bias_init or constant(0.0), bias_optim)
        sides = zip([pad_t, pad_l, pad_b, pad_r], kernel * 2, strict=True)
        pads = [(size - 1) // 2 if pad is None else pad for pad, size in sides]
        self._window = {"kernels": kernel, "strides": [stride_h, stride_w], "pads": pads, "order": order}
        self.output_schema = self._floats([output_dim])

    def add_ops(self, net: core.Net) -> None:
        net.Conv([self.input_record(), self.kernel, self.bias], self.output_schema(), **self._window)


class _Normalization(ModelLayer):
    def _create_scale_and_bias(self, size: int, start: float, scale_optim: Any, bias_optim: Any) -> None:
        self.scale = self.create_param("scale", [size], constant(float(start)), scale_optim)
        self.bias = self.create_param("bias", [size], constant(0.0), bias_optim)
        self.output_schema = self._floats(self._row_shape(self.input_record))


class BatchNormalization(_Normalization):
    """Normalises vectors or images: by the batch's statistics in training, and otherwise by their running means."""

    def __init__(
        self,
        model: Any,
        input_record: Any,
        name: str = "batch_normalization",
        scale_optim: Any = None,
        bias_optim: Any = None,
        momentum: float = 0.9,
        order: str = "NCHW",
        scale_init_value: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, name, input_record, **kwargs)
        shape = self._row_shape(input_record)
        self._require(len(shape) in (1, 3), f"its input has rows of the shape {shape}, but needs vectors or images")
        self._is_vector = len(shape) == 1
        self.order = "NCHW" if self._is_vector else order
        self.momentum = momentum
        channels = shape[0] if self.order == "NCHW" else shape[-1]
        self._create_scale_and_bias(channels, scale_init_value, scale_optim, bias_optim)
        self.rm = self._state("running_mean", [channels], constant(0.0))
        self.riv = self._state("running_inv_var", [channels], constant(1.0))

    def _add(self, net: core.Net, statistics: Sequence[Any]) -> None:
        x, y = self.input_record(), self.output_schema()
        if self._is_vector:
            x = net.ExpandDims(x, dims=[2, 3])
        settings = {"momentum": self.momentum, "is_test": not statistics, "order": self.order}
        net.SpatialBN([x, self.scale, self.bias, self.rm, self.riv], [y, *statistics], **settings)
        if self._is_vector:
            net.Squeeze(y, y, dims=[2, 3])

    def add_ops(self, net: core.Net) -> None:
        self._add(net, [])

    def add_train_ops(self, net: core.Net) -> None:
        self._add(net, [self.rm, self.riv, *map(net.NextScopedBlob, ["bn_saved_mean", "bn_saved_iv"])])


class LayerNormalization(_Normalization):
    """Normalises each row from `axis` on, then scales and shifts along `axis`. `use_layer_norm_op` has no effect."""

    def __init__(
        self,
        model: Any,
        input_record: Any,
        name: str = "layer_normalization",
        scale_optim: Any = None,
        bias_optim: Any = None,
        epsilon: float = 1e-4,
        axis: int = 1,
        use_layer_norm_op: bool = True,
        scale_init_value: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, name, input_record, **kwargs)
        shape = self._row_shape(input_record)
        self._require(1 <= axis <= len(shape), f"axis is {axis}, but its input has rows of the shape {shape}")
        self.epsilon, self.axis = epsilon, axis
        self._create_scale_and_bias(shape[axis - 1], scale_init_value, scale_optim, bias_optim)

    def add_ops(self, net: core.Net) -> None:
        normal, _, _ = net.LayerNorm(self.input_record(), 3, axis=self.axis, epsilon=self.epsilon)
        scaled = net.Mul([normal, self.scale], broadcast=1, axis=self.axis)
        net.Add([scaled, self.bias], self.output_schema(), broadcast=1, axis=self.axis)


class Dropout(ModelLayer):
    """Drops values in training, and with `dropout_for_eval` in every net."""

    def __init__(
        self,
        model: Any,
        input_record: Any,
        name: str = "dropout",
        ratio: float = 0.5,
        dropout_for_eval: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, name, input_record, **kwargs)
        self._require(0 <= ratio < 1, f"ratio is {ratio}, but must be at least 0 and below 1")
        self.ratio, self.dropout_for_eval = float(ratio), dropout_for_eval
        self.output_schema = self._floats(self._row_shape(input_record))

    def _add(self, net: core.Net, drops: bool) -> None:
        outputs = [self.output_schema(), net.NextScopedBlob("mask")]
        net.Dropout(self.input_record(), outputs, ratio=self.ratio, is_test=not drops)

    def add_ops(self, net: core.Net) -> None:
        self._add(net, self.dropout_for_eval)

    def add_train_ops(self, net: core.Net) -> None:
        self._add(net, True)


class PairwiseSimilarity(ModelLayer):
    """The similarity of each of `x_embeddings` to each of `y_embeddings`, or of `all_embeddings` to each other.

    The matrix of each row is flattened. With the field `indices_to_gather`, only those entries are kept.
    """

    def __init__(
        self,
        model: Any,
        input_record: Any,
        output_dim: int,
        pairwise_similarity_func: str = "dot",
        name: str = "pairwise_similarity",
        **kwargs: Any,
    ) -> None:
        super().__init__(model, name, input_record, **kwargs)
        self._is_cosine = pairwise_similarity_func == "cosine_similarity"
        is_known = self._is_cosine or pairwise_similarity_func == "dot"
        self._require(is_known, f'the similarity is "{pairwise_similarity_func}", not "dot" or "cosine_similarity"')
        is_one_set = "all_embeddings" in input_record.field_names()
        names = ["all_embeddings"] * 2 if is_one_set else ["x_embeddings", "y_embeddings"]
        self._require_fields(*names)
        for side in names:
            self._row_shape(input_record[side])
        self._sides = [input_record[side]() for side in names]
        self.output_schema = self._floats([output_dim])

    def add_ops(self, net: core.Net) -> None:
        sides = [net.Normalize(side, axis=-1) if self._is_cosine else side for side in self._sides]
        products = net.BatchMatMul(sides, trans_b=1)
        if "indices_to_gather" in self.input_record:
            net.BatchGather([net.Flatten(products), self.input_record.indices_to_gather()], self.output_schema())
        else:
            net.Flatten(products, self.output_schema())
