"""ShuffleNet V2 (Ma et al., 2018), with the blob names of Caffe2's checkpoints."""

from dataclasses import InitVar, dataclass
from typing import Any

from caffe2.python import brew

# The channels of the stem, of the three stages, and of the last convolution.
OUTPUT_CHANNELS = {
    "0.5x": [24, 48, 96, 192, 1024],
    "1.0x": [24, 116, 232, 464, 1024],
    "1.5x": [24, 176, 352, 704, 1024],
    "2.0x": [24, 244, 488, 976, 2048],
}


@dataclass(eq=False)
class ShuffleNetV2Builder:
    """Adds units to a model, each after `prev_blob`. With `detection`, each branch starts with one more 3 x 3 layer."""

    model: Any
    data: InitVar[Any]
    num_input_channels: int
    num_labels: int
    num_groups: int = 2
    width: str = "1.0x"
    is_test: bool = False
    detection: bool = False
    bn_epsilon: float = 1e-5

    def __post_init__(self, data: Any) -> None:
        if self.width not in OUTPUT_CHANNELS:
            raise ValueError(f"width is {self.width!r}, but one of {list(OUTPUT_CHANNELS)} is wanted")
        self.prev_blob = data
        self.output_channels = OUTPUT_CHANNELS[self.width]
        self.stage_repeats = [3, 7, 3]

    def _convolve(self, blob: Any, name: str, *channels: int, **window: int) -> Any:
        return brew.conv(self.model, blob, name, *channels, weight_init=("MSRAFill", {}), **window)

    def _normalize(self, blob: Any, name: str, channels: int) -> Any:
        return brew.spatial_bn(self.model, blob, name, channels, epsilon=self.bn_epsilon, is_test=self.is_test)

    def add_conv1x1_bn(self, prev_blob: Any, blob: str, in_channels: int, out_channels: int) -> Any:
        mixed = self._convolve(prev_blob, blob, in_channels, out_channels, kernel=1)
        normalized = self._normalize(mixed, f"{blob}_bn", out_channels)
        return brew.relu(self.model, normalized, normalized)

    def add_dwconv3x3_bn(self, prev_blob: Any, blob: str, channels: int, stride: int) -> Any:
        filtered = self._convolve(prev_blob, blob, channels, channels, kernel=3, stride=stride, pad=1, group=channels)
        return self._normalize(filtered, f"{blob}_bn", channels)

    def add_detection_unit(
        self, prev_blob: Any, prefix: str, in_channels: int, out_channels: int, kernel: int = 3, pad: int = 1
    ) -> Any:
        window = {"kernel": kernel, "pad": pad, "group": in_channels}
        filtered = self._convolve(prev_blob, f"{prefix}_conv", in_channels, out_channels, **window)
        return self._normalize(filtered, f"{prefix}_bn", out_channels)

    def _branch_input(self, blob: Any, branch: str, channels: int) -> Any:
        return self.add_detection_unit(blob, f"{branch}_detection", channels, channels) if self.detection else blob

    def _add_right_and_join(self, prefix: str, left: Any, right: Any, channels: tuple[int, int], stride: int) -> None:
        """Adds the branch that every unit has, and shuffles its result into `left`."""
        before, after = channels
        right = self._branch_input(right, f"{prefix}_right", before)
        right = self.add_conv1x1_bn(right, f"{prefix}_right_conv1", before, after)
        right = self.add_dwconv3x3_bn(right, f"{prefix}_right_dwconv", after, stride)
        right = self.add_conv1x1_bn(right, f"{prefix}_right_conv2", after, after)
        joined = brew.concat(self.model, [right, left], f"{prefix}_concat")
        self.prev_blob = self.model.net.ChannelShuffle(joined, f"{prefix}_ch_shuffle", group=self.num_groups, kernel=1)

    def add_spatial_ds_unit(self, prefix: str, in_channels: int, out_channels: int, stride: int = 2) -> None:
        """A unit that downsamples, in which both branches see all channels."""
        half = out_channels // 2
        left = self._branch_input(self.prev_blob, f"{prefix}_left", in_channels)
        # Caffe2's name for this layer has no underscore before "left".
        left = self.add_dwconv3x3_bn(left, f"{prefix}left_dwconv", in_channels, stride)
        left = self.add_conv1x1_bn(left, f"{prefix}_left_conv1", in_channels, half)
        self._add_right_and_join(prefix, left, self.prev_blob, (in_channels, half), stride)

    def add_basic_unit(self, prefix: str, in_channels: int, stride: int = 1) -> None:
        """A unit that passes half of the channels on unchanged."""
        half = in_channels // 2
        left, right = self.model.net.Split(self.prev_blob, [f"{prefix}_left", f"{prefix}_right"])
        self._add_right_and_join(prefix, left, right, (half, half), stride)

    def create(self) -> None:
        """Adds the whole network, whose scores are `last_out`."""
        stem, *_, last_stage, head = self.output_channels
        features = self._convolve(self.prev_blob, "stage1_conv", self.num_input_channels, stem, kernel=3, stride=2)
        self.prev_blob = brew.max_pool(self.model, features, "stage1_pool", kernel=3, stride=2)
        for stage, repeats in enumerate(self.stage_repeats, 2):
            before, after = self.output_channels[stage - 2 : stage]
            self.add_spatial_ds_unit(f"stage{stage}_stride2", before, after)
            for repeat in range(1, repeats + 1):
                self.add_basic_unit(f"stage{stage}_stride1_repeat{repeat}", after)
        self.last_conv = brew.conv(self.model, self.prev_blob, "conv5", last_stage, head, kernel=1)
        self.avg_pool = brew.average_pool(self.model, self.last_conv, "avg_pool", kernel=7)
        self.last_out = brew.fc(self.model, self.avg_pool, f"last_out_L{self.num_labels}", head, self.num_labels)


def create_shufflenet(
    model: Any,
    data: Any,
    num_input_channels: int,
    num_labels: int,
    label: Any = None,
    is_test: bool = False,
    no_loss: bool = False,
) -> Any:
    """Returns the scores with `no_loss`, the softmax and the loss with a `label`, and otherwise nothing."""
    builder = ShuffleNetV2Builder(model, data, num_input_channels, num_labels, is_test=is_test)
    builder.create()
    if no_loss:
        return builder.last_out
    return None if label is None else model.SoftmaxWithLoss([builder.last_out, label], ["softmax", "loss"])
