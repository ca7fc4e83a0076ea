"""Residual networks (He et al., 2015) and ResNeXt (Xie et al., 2016), with the blob names of Caffe2's checkpoints."""

from typing import Any

from caffe2.python import brew

RESNEXT_BLOCK_CONFIG = {
    18: (2, 2, 2, 2),
    **dict.fromkeys([34, 50], (3, 4, 6, 3)),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}
RESNEXT_STRIDES = [1, 2, 2, 2]
_MSRA: tuple[str, dict[str, Any]] = ("MSRAFill", {})


class ResNetBuilder:
    """Adds layers and blocks to a model, each after `prev_blob`."""

    def __init__(
        self,
        model: Any,
        prev_blob: Any,
        no_bias: bool,
        is_test: bool,
        bn_epsilon: float = 1e-5,
        bn_momentum: float = 0.9,
    ) -> None:
        self.model, self.prev_blob, self.no_bias, self.is_test = model, prev_blob, int(bool(no_bias)), is_test
        self.bn_epsilon, self.bn_momentum = bn_epsilon, bn_momentum
        self.comp_count = self.comp_idx = 0

    def _name(self, layer: str) -> str:
        return f"comp_{self.comp_count}_{layer}_{self.comp_idx}"

    def _convolve(self, blob: Any, name: str, *sizes: int, **window: Any) -> Any:
        return brew.conv(self.model, blob, name, *sizes, weight_init=_MSRA, no_bias=self.no_bias, **window)

    def _normalize(self, blob: Any, name: str, channels: int, **settings: float) -> Any:
        settings = settings or {"epsilon": self.bn_epsilon, "momentum": self.bn_momentum}
        return brew.spatial_bn(self.model, blob, name, channels, is_test=self.is_test, **settings)

    def add_conv(
        self, in_filters: int, out_filters: int, kernel: int, stride: int = 1, group: int = 1, pad: int = 0
    ) -> Any:
        self.comp_idx += 1
        window = {"kernel": kernel, "stride": stride, "group": group, "pad": pad}
        self.prev_blob = self._convolve(self.prev_blob, self._name("conv"), in_filters, out_filters, **window)
        return self.prev_blob

    def add_relu(self) -> Any:
        self.prev_blob = brew.relu(self.model, self.prev_blob, self.prev_blob)
        return self.prev_blob

    def add_spatial_bn(self, num_filters: int) -> Any:
        self.prev_blob = self._normalize(self.prev_blob, self._name("spatbn"), num_filters)
        return self.prev_blob

    def _add_block(
        self, widths: list[int], kernels: list[int], stride: int, group: int, normalizes: bool, **shortcut_norm: float
    ) -> None:
        """Convolutions through `widths`, added to their input. The first 3x3 one has the stride and the groups."""
        self.comp_idx, shortcut = 0, self.prev_blob
        for layer, kernel in enumerate(kernels):
            if layer > 0:
                self.add_relu()
            spacing = (stride, group) if layer == kernels.index(3) else (1, 1)
            self.add_conv(widths[layer], widths[layer + 1], kernel, *spacing, kernel // 2)
            if normalizes:
                self.add_spatial_bn(widths[layer + 1])
        if widths[0] != widths[-1] or stride != 1:
            name = f"shortcut_projection_{self.comp_count}"
            shortcut = self._convolve(shortcut, name, widths[0], widths[-1], kernel=1, stride=stride)
            if normalizes:
                shortcut = self._normalize(shortcut, f"{name}_spatbn", widths[-1], **shortcut_norm)
        self.prev_blob = brew.sum(self.model, [shortcut, self.prev_blob], self._name("sum"))
        self.add_relu()
        self.comp_idx += 1
        self.comp_count += 1

    def add_bottleneck(
        self,
        input_filters: int,
        base_filters: int,
        output_filters: int,
        stride: int = 1,
        group: int = 1,
        spatial_batch_norm: bool = True,
    ) -> int:
        """A block that narrows to `base_filters` for its 3x3 convolution. Returns `output_filters`."""
        widths = [input_filters, base_filters, base_filters, output_filters]
        self._add_block(widths, [1, 3, 1], stride, group, spatial_batch_norm)
        return output_filters

    def add_simple_block(
        self, input_filters: int, num_filters: int, down_sampling: bool = False, spatial_batch_norm: bool = True
    ) -> None:
        """A block of two 3x3 convolutions."""
        widths = [input_filters, num_filters, num_filters]
        self._add_block(widths, [3, 3], 2 if down_sampling else 1, 1, spatial_batch_norm, epsilon=1e-3)


def create_resnet_32x32(
    model: Any, data: Any, num_input_channels: int, num_groups: int, num_labels: int, is_test: bool = False
) -> Any:
    """A network for small images, of three stages with `2 * num_groups` blocks each. Returns the probabilities."""
    stem = brew.conv(model, data, "conv1", num_input_channels, 16, kernel=3, stride=1)
    stem = brew.spatial_bn(model, stem, "conv1_spatbn", 16, epsilon=1e-3, is_test=is_test)
    builder, channels = ResNetBuilder(model, brew.relu(model, stem, "relu1"), False, is_test), 16
    for width in 16, 32, 64:
        for _ in range(2 * num_groups):
            builder.add_simple_block(channels, width, down_sampling=width != channels)
            channels = width
    pooled = brew.average_pool(model, builder.prev_blob, "final_avg", kernel=8, stride=1)
    return brew.softmax(model, brew.fc(model, pooled, "last_out", channels, num_labels), "softmax")


def create_resnext(
    model: Any,
    data: Any,
    num_input_channels: int,
    num_labels: int,
    num_layers: int,
    num_groups: int,
    num_width_per_group: int,
    label: Any = None,
    is_test: bool = False,
    no_loss: bool = False,
    no_bias: int = 1,
    conv1_kernel: int = 7,
    conv1_stride: int = 2,
    final_avg_kernel: int = 7,
    log: Any = None,
    bn_epsilon: float = 1e-5,
    bn_momentum: float = 0.9,
) -> Any:
    """Returns the logits with `no_loss`, the probabilities and the loss with a `label`, and else the probabilities."""
    if num_layers not in RESNEXT_BLOCK_CONFIG:
        raise ValueError(f"num_layers is {num_layers}, but must be one of {list(RESNEXT_BLOCK_CONFIG)}")
    builder = ResNetBuilder(model, data, bool(no_bias), is_test, bn_epsilon, bn_momentum)
    stem = builder._convolve(data, "conv1", num_input_channels, 64, kernel=conv1_kernel, stride=conv1_stride, pad=3)
    builder.prev_blob = builder._normalize(stem, "conv1_spatbn_relu", 64)
    builder.prev_blob = brew.max_pool(model, builder.add_relu(), "pool1", kernel=3, stride=2, pad=1)
    channels, first_width = 64, 64 if num_layers < 50 else 256
    for stage, blocks in enumerate(RESNEXT_BLOCK_CONFIG[num_layers]):
        inner = num_groups * num_width_per_group << stage
        for stride in [RESNEXT_STRIDES[stage]] + [1] * (blocks - 1):
            channels = builder.add_bottleneck(channels, inner, first_width << stage, stride, num_groups)
    window = {"kernel": final_avg_kernel, "stride": 1, "global_pooling": True}
    pooled = brew.average_pool(model, builder.prev_blob, "final_avg", **window)
    logits = brew.fc(model, pooled, f"last_out_L{num_labels}", channels, num_labels)
    if no_loss:
        return logits
    if label is None:
        return brew.softmax(model, logits, "softmax")
    return model.SoftmaxWithLoss([logits, label], ["softmax", "loss"])


def create_resnet50(
    model: Any,
    data: Any,
    num_input_channels: int,
    num_labels: int,
    label: Any = None,
    is_test: bool = False,
    no_loss: bool = False,
    no_bias: int = 0,
    conv1_kernel: int = 7,
    conv1_stride: int = 2,
    final_avg_kernel: int = 7,
) -> Any:
    """`create_resnext` with 50 layers and no groups."""
    options = is_test, no_loss, no_bias, conv1_kernel, conv1_stride, final_avg_kernel
    return create_resnext(model, data, num_input_channels, num_labels, 50, 1, 64, label, *options)
