"""Serves turns of one engine on one model folder, and reports its load time, peak memory and error."""

import itertools
import resource
import sys
import time
from pathlib import Path

import numpy as np
from turns import serve


def caffe2(folder, threads):
    from caffe2.python import workspace

    start = time.perf_counter()
    predictor = workspace.Predictor((folder / "init_net.pb").read_bytes(), (folder / "predict_net.pb").read_bytes())
    return start, lambda x: predictor.run({"data": x})[0]


def caffe2_net(folder, threads):
    from caffe2.proto import caffe2_pb2
    from caffe2.python import workspace

    start = time.perf_counter()
    net = caffe2_pb2.NetDef.FromString((folder / "predict_net.pb").read_bytes())
    workspace.RunNetOnce((folder / "init_net.pb").read_bytes())
    workspace.CreateNet(net)

    def run(x):
        workspace.FeedBlob("data", x)
        workspace.RunNet(net.name)
        return workspace.FetchBlob("out")

    return start, run


def onnxruntime(folder, threads):
    import onnxruntime as ort

    start = time.perf_counter()
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = ort.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])
    return start, lambda x: session.run(None, {"data": x})[0]


def openvino(folder, threads):
    # Only the runtime is wanted: the package's converter sends usage statistics when it is imported.
    sys.modules["openvino.tools.ovc"] = None
    import openvino as ov

    start = time.perf_counter()
    config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = ov.Core().compile_model(folder / "model.onnx", "CPU", config).create_infer_request()
    return start, lambda x: request.infer({"data": x})[0]


def main(engine, folder, threads):
    data, expected = np.load(folder / "input.npy"), np.load(folder / "output.npy")
    start, run = engine(folder, threads)
    run(data)
    load = time.perf_counter() - start
    # Inputs alternate, so a result that was merely remembered is caught.
    inputs = itertools.cycle([data[..., ::-1].copy(), data])
    other, output = (np.array(run(next(inputs))) for _ in range(2))
    error = (
        float("inf")
        if np.array_equal(other, output)
        else float(np.abs(output - expected).max() / np.abs(expected).max())
    )

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    serve(lambda: {"load": load, "megabytes": peak(), "error": error}, [lambda: run(next(inputs))])


if __name__ == "__main__":
    main(globals()[sys.argv[1]], Path(sys.argv[2]), int(sys.argv[3]))
