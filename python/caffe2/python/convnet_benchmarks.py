"""Classic nets to time. Each function gives a model from "data" and "label" to "loss", and the side of its input."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from caffe2.python import brew, optimizer, workspace
from caffe2.python.model_helper import ModelHelper

_CLASSES = 1000

# GoogLeNet's modules, between its poolings. The widths are of: 1x1; reduction and 3x3; reduction and 5x5; projection.
_INCEPTION_STAGES = [
    [(64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)],
    [
        (192, 96, 208, 16, 48, 64),
        (160, 112, 224, 24, 64, 64),
        (128, 128, 256, 24, 64, 64),
        (112, 144, 288, 32, 64, 64),
        (256, 160, 320, 32, 128, 128),
    ],
    [(256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)],
]


class _Stack:
    """A model under construction, with its latest blob and that blob's number of channels."""

    def __init__(self, name: str, order: str) -> None:
        self.model = ModelHelper(name, arg_scope={"order": order})
        self.blob: Any = "data"
        self.channels = 3

    def convolve(self, name: str, channels: int, kernel: int, **geometry: int) -> Any:
        convolved = brew.conv(self.model, self.blob, name, self.channels, channels, kernel, **geometry)
        self.blob, self.channels = brew.relu(self.model, convolved, name), channels
        return self.blob

    def pool(self, name: str, kernel: int, stride: int = 2, **geometry: int) -> None:
        self.blob = brew.max_pool(self.model, self.blob, name, kernel=kernel, stride=stride, **geometry)

    def inception(self, name: str, widths: tuple[int, ...]) -> None:
        source, branches = (self.blob, self.channels), [self.convolve(f"{name}:conv1", widths[0], 1)]
        for kernel, reduced, channels in (3, *widths[1:3]), (5, *widths[3:5]):
            self.blob, self.channels = source
            self.convolve(f"{name}:conv{kernel}_reduce", reduced, 1)
            branches.append(self.convolve(f"{name}:conv{kernel}", channels, kernel, pad=kernel // 2))
        self.blob, self.channels = source
        self.pool(f"{name}:pool", 3, stride=1, pad=1)
        branches.append(self.convolve(f"{name}:pool_proj", widths[5], 1))
        self.blob, self.channels = brew.concat(self.model, branches, name), sum(widths[:5:2]) + widths[5]

    def classify(self, side: int, hidden: dict[str, int], last: str) -> ModelHelper:
        """Ends a map of this side with fully connected layers and the loss."""
        model, blob, width = self.model, self.blob, self.channels * side * side
        for name, size in hidden.items():
            blob, width = brew.relu(model, brew.fc(model, blob, name, width, size), name), size
        return _with_loss(model, brew.softmax(model, brew.fc(model, blob, last, width, _CLASSES), "pred"))


def _with_loss(model: ModelHelper, prediction: Any) -> ModelHelper:
    model.net.LabelCrossEntropy([prediction, "label"], "xent").AveragedLoss([], "loss")
    return model


def MLP(order: str, cudnn_ws: int | None = None) -> tuple[ModelHelper, int]:
    """Three towers of twenty linear layers."""
    model, width = ModelHelper("MLP"), 256

    def linear(blob: Any, name: str, size: int) -> Any:
        return brew.fc(model, blob, name, width, size, bias_init=("XavierFill", {}))

    towers: list[Any] = ["data"] * 3
    for depth in range(1, 21):
        towers = [linear(blob, f"fc_{depth}_{index}", width) for index, blob in enumerate(towers)]
    return _with_loss(model, linear(brew.sum(model, towers, "sum"), "last", _CLASSES)), width


def AlexNet(order: str, cudnn_ws: int | None = None) -> tuple[ModelHelper, int]:
    stack = _Stack("alexnet", order)
    stack.convolve("conv1", 64, 11, stride=4, pad=2)
    stack.pool("pool1", 3)
    stack.convolve("conv2", 192, 5, pad=2)
    stack.pool("pool2", 3)
    for number, channels in enumerate([384, 256, 256], 3):
        stack.convolve(f"conv{number}", channels, 3, pad=1)
    stack.pool("pool5", 3)
    return stack.classify(6, {"fc6": 4096, "fc7": 4096}, "fc8"), 224


def OverFeat(order: str, cudnn_ws: int | None = None) -> tuple[ModelHelper, int]:
    stack = _Stack("overfeat", order)
    stack.convolve("conv1", 96, 11, stride=4)
    stack.pool("pool1", 2)
    stack.convolve("conv2", 256, 5)
    stack.pool("pool2", 2)
    for number, channels in enumerate([512, 1024, 1024], 3):
        stack.convolve(f"conv{number}", channels, 3, pad=1)
    stack.pool("pool5", 2)
    return stack.classify(6, {"fc6": 3072, "fc7": 4096}, "fc8"), 231


def VGGA(order: str, cudnn_ws: int | None = None) -> tuple[ModelHelper, int]:
    stack = _Stack("vgga", order)
    for number, channels in enumerate([64, 128, 256, 256, 512, 512, 512, 512], 1):
        stack.convolve(f"conv{number}", channels, 3, pad=1)
        if number in (1, 2, 4, 6, 8):
            stack.pool(f"pool{number}", 2)
    return stack.classify(7, {"fcix": 4096, "fcx": 4096}, "fcxi"), 231


def Inception(order: str, cudnn_ws: int | None = None) -> tuple[ModelHelper, int]:
    stack, number = _Stack("inception", order), 2
    stack.convolve("conv1", 64, 7, stride=2, pad=3)
    stack.pool("pool1", 3, pad=1)
    stack.convolve("conv2a", 64, 1)
    stack.convolve("conv2", 192, 3, pad=1)
    for pooling, stage in zip(["pool2", "pool5", "pool9"], _INCEPTION_STAGES, strict=True):
        stack.pool(pooling, 3, pad=1)
        for widths in stage:
            number += 1
            stack.inception(f"inc{number}", widths)
    stack.blob = brew.average_pool(stack.model, stack.blob, "pool11", kernel=7, stride=1)
    return stack.classify(1, {}, "fc"), 224


_MODELS = {build.__name__: build for build in (AlexNet, Inception, MLP, OverFeat, VGGA)}


def AddParameterUpdate(model: ModelHelper) -> None:
    """Adds plain SGD at a rate too small to matter, so that a timed step costs what a real one does."""
    optimizer.build_sgd(model, 1e-8, policy="step", stepsize=10000, gamma=0.999)


def Benchmark(model_gen: Callable[..., tuple[ModelHelper, int]], arg: argparse.Namespace) -> None:
    """Times a model on random data, with the options of `GetArgumentParser`."""
    model, side = model_gen(arg.order, arg.cudnn_ws)
    image = [3, side, side] if arg.order == "NCHW" else [side, side, 3]
    sample = [side] if model_gen is MLP else image
    model.param_init_net.GaussianFill([], "data", shape=[arg.batch_size, *sample])
    model.param_init_net.UniformIntFill([], "label", shape=[arg.batch_size], min=0, max=_CLASSES - 1)
    if not arg.forward_only:
        model.AddGradientOperators(["loss"])
        AddParameterUpdate(model)
    if not arg.cpu:
        model.RunAllOnGPU()
    proto = model.Proto()
    proto.type = arg.net_type
    proto.num_workers = arg.num_workers
    if arg.engine:
        for op in proto.op:
            op.engine = arg.engine
    if arg.dump_model:
        Path(f"{model_gen.__name__}_init_batch_{arg.batch_size}.pbtxt").write_text(
            str(model.InitProto()), encoding="utf-8"
        )
        Path(f"{model_gen.__name__}.pbtxt").write_text(str(proto), encoding="utf-8")
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    workspace.BenchmarkNet(proto.name, arg.warmup_iterations, arg.iterations, arg.layer_wise_benchmark)


def GetArgumentParser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Times a classic net on random data.")
    parser.add_argument("--model", choices=_MODELS)
    parser.add_argument("--batch_size", type=int, default=128)
    parser.add_argument("--order", default="NCHW", choices=["NCHW", "NHWC"])
    parser.add_argument("--iterations", type=int, default=10, help="timed runs")
    parser.add_argument("--warmup_iterations", type=int, default=10, help="runs before those")
    parser.add_argument("--forward_only", action="store_true", help="leave out gradients and updates")
    parser.add_argument("--layer_wise_benchmark", action="store_true", help="also time each operator")
    parser.add_argument("--cpu", action="store_true", help="run on the CPU instead of the first GPU")
    parser.add_argument("--dump_model", action="store_true", help="write both nets as text to the current folder")
    parser.add_argument("--net_type", default="dag")
    parser.add_argument("--num_workers", type=int, default=2)
    parser.add_argument("--engine", default="", help="noted on each operator")
    parser.add_argument("--cudnn_ws", type=int, help="has no effect")
    return parser


if __name__ == "__main__":
    command_line = GetArgumentParser()
    options = command_line.parse_args()
    if options.model is None:
        command_line.error("choose a net with --model")
    Benchmark(_MODELS[options.model], options)
