"""Runs, stores and times Caffe2's nets, for programs that compare them with their ONNX or PyTorch originals."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from caffe2.proto import caffe2_pb2
from caffe2.python.functional import namedtupledict
from caffe2.python.onnx.workspace import Workspace

Inputs = Mapping[str, Any] | Sequence[Any]


def _feed(scratch: Workspace, names: Sequence[str], inputs: Inputs, device_option: caffe2_pb2.DeviceOption) -> None:
    if not isinstance(inputs, Mapping):
        if len(inputs) != len(names):
            raise ValueError(f"the inputs are {list(names)}, but {len(inputs)} were given")
        inputs = dict(zip(names, inputs, strict=True))
    for name, value in inputs.items():
        scratch.FeedBlob(name, value, device_option)


def _fetch(scratch: Workspace, names: Sequence[str]) -> Any:
    return namedtupledict("Outputs", list(names))(*scratch.FetchBlobs(names))


def c2_native_run_op(op_def: caffe2_pb2.OperatorDef, inputs: Inputs) -> tuple[Workspace, Any]:
    """Runs an operator in a new workspace, and returns that workspace and the outputs."""
    scratch = Workspace()
    _feed(scratch, op_def.input, inputs, op_def.device_option)
    scratch.RunOperatorOnce(op_def)
    return scratch, _fetch(scratch, op_def.output)


def c2_native_run_net(
    init_net: caffe2_pb2.NetDef | None, predict_net: caffe2_pb2.NetDef, inputs: Inputs, debug_arg: Any = None
) -> tuple[Workspace, Any]:
    """Runs both nets in a new workspace, and returns that workspace and the outputs.

    A list of inputs is for the blobs that the init net leaves out or, if it fills all, for the first ones.
    """
    scratch = Workspace()
    if init_net is not None:
        scratch.RunNetOnce(init_net)
    unfilled = [name for name in predict_net.external_input if not scratch.HasBlob(name)]
    _feed(scratch, unfilled or predict_net.external_input[: len(inputs)], inputs, predict_net.device_option)
    scratch.RunNetOnce(predict_net)
    return scratch, _fetch(scratch, predict_net.external_output)


def load_caffe2_net(file: str | Path) -> caffe2_pb2.NetDef:
    return caffe2_pb2.NetDef.FromString(Path(file).read_bytes())


def save_caffe2_net(net: caffe2_pb2.NetDef, file: str | Path, output_txt: bool = False) -> None:
    """With `output_txt`, the text format goes beside the file, with `txt` added to its name."""
    Path(file).write_bytes(net.SerializeToString())
    if output_txt:
        Path(f"{file}txt").write_text(str(net), encoding="utf-8")


def benchmark_caffe2_model(
    init_net: caffe2_pb2.NetDef | None,
    predict_net: caffe2_pb2.NetDef,
    warmup_iters: int = 3,
    main_iters: int = 10,
    layer_details: bool = True,
) -> float:
    """The milliseconds of one run. The init net must fill the inputs too."""
    scratch = Workspace()
    if init_net is not None:
        scratch.RunNetOnce(init_net)
    scratch.CreateNet(predict_net)
    return float(scratch.BenchmarkNet(predict_net.name, warmup_iters, main_iters, layer_details)[0])


def benchmark_pytorch_model(
    model: Any,
    inputs: Sequence[Any],
    training: bool = False,
    warmup_iters: int = 3,
    main_iters: int = 10,
    verbose: bool = False,
) -> float:
    """The milliseconds of one call. As in Caffe2, the model stays in the mode that it is in."""
    for _ in range(warmup_iters):
        model(*inputs)
    start = time.perf_counter()
    for _ in range(main_iters):
        model(*inputs)
    return (time.perf_counter() - start) * 1000 / main_iters
