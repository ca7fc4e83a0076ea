"""Times the element-wise and data-moving operators against a copy that reads and writes as many bytes.

Each is an ONNX model of one node, on tensors of about 25 MB. A share of 100% is the speed of memory. It needs onnx.

    python benchmarks/bandwidth.py --below 50
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import demitasse

SHAPE = (4, 96, 128, 128)
X = np.random.default_rng(0).uniform(0.1, 0.9, SHAPE).astype("f")
MASK = X > 0.5
UNARY = """
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish IsInf IsNaN
    LeakyRelu Log LogSoftmax Mish Neg Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softmax Softplus Softsign Sqrt
    Tan Tanh ThresholdedRelu
"""
BINARY = "Add Div Equal Greater Max Mean Min Mul Pow Sub Sum"


def ints(*values):
    return np.array(values, np.int64)


def cases():
    """Each case is a name, a type of node, its inputs and its attributes. Small inputs become constants."""
    for kind in UNARY.split():
        yield kind, kind, [X + 1 if kind == "Acosh" else X], {}
    for kind in BINARY.split():
        yield kind, kind, [X, X[::-1].copy()], {}
    yield "Add by channel", "Add", [X, X[0, :, :1, :1]], {}
    yield "Add by column", "Add", [X, X[0, 0, 0]], {}
    yield "Add to pixels", "Add", [X.reshape(-1, 3), X[0, 0, 0, :3]], {}
    yield "Pow of a number", "Pow", [X, np.float32(2.2)], {}
    yield "PRelu", "PRelu", [X, X[0, :, :1, :1]], {}
    yield "Clip", "Clip", [X, np.float32(0.2), np.float32(0.7)], {}
    yield "Where", "Where", [MASK, X, np.float32(0)], {}
    yield "And", "And", [MASK, ~MASK], {}
    yield "Not", "Not", [MASK], {}
    for dtype in ["float16", "float64", "int32", "int64", "uint8", "bool"]:
        yield f"Cast to {dtype}", "Cast", [X], {"to": helper.np_dtype_to_tensor_dtype(np.dtype(dtype))}
        yield f"Cast from {dtype}", "Cast", [X.astype(dtype)], {"to": TensorProto.FLOAT}
    for axis in [1, 3]:
        yield f"Concat on {axis}", "Concat", [X, X[::-1].copy()], {"axis": axis}
        yield f"Slice on {axis}", "Slice", [X, ints(8), ints(-8), ints(axis)], {}
        yield f"Gather on {axis}", "Gather", [X, ints(*range(95, -1, -1))], {"axis": axis}
        yield f"Softmax on {axis}", "Softmax", [X], {"axis": axis}
        yield f"CumSum on {axis}", "CumSum", [X, np.int64(axis)], {}
        yield f"ArgMax on {axis}", "ArgMax", [X], {"axis": axis}
        for kind in ["ReduceSum", "ReduceMean", "ReduceMax"]:
            yield f"{kind} on {axis}", kind, [X, ints(axis)], {}
    for order in [(0, 2, 1, 3), (0, 2, 3, 1), (0, 1, 3, 2), (2, 0, 3, 1)]:
        yield f"Transpose {order}", "Transpose", [X], {"perm": order}
    yield "Slice in steps", "Slice", [X, ints(0, 0), ints(128, 128), ints(2, 3), ints(2, 2)], {}
    yield "Expand", "Expand", [X[:, :1].copy(), ints(*SHAPE)], {}
    yield "Tile", "Tile", [X[:1].copy(), ints(1, 1, 2, 2)], {}
    yield "Trilu", "Trilu", [X], {}
    yield "DepthToSpace", "DepthToSpace", [X], {"blocksize": 2, "mode": "CRD"}
    yield "SpaceToDepth", "SpaceToDepth", [X], {"blocksize": 2}
    for mode in ["constant", "reflect"]:
        yield f"Pad {mode}", "Pad", [X, ints(0, 0, 1, 1, 0, 0, 1, 1)], {"mode": mode}
    for mode in ["nearest", "linear"]:
        yield f"Resize {mode}", "Resize", [X[:1].copy(), None, np.float32([1, 1, 2, 2])], {"mode": mode}


def one_node(kind, inputs, attributes, threads):
    """A function that runs the node, and the bytes that it reads and writes."""
    names = ["" if value is None else f"x{position}" for position, value in enumerate(inputs)]
    given = {name: np.asarray(value) for name, value in zip(names, inputs, strict=True) if name}
    feeds = {name: value for name, value in given.items() if value.size > 1000}
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for name, value in feeds.items()
    ]
    constants = [numpy_helper.from_array(value, name) for name, value in given.items() if name not in feeds]
    node = helper.make_node(kind, names, ["y"], **attributes)
    graph = helper.make_graph([node], kind, ports, [helper.make_empty_tensor_value_info("y")], constants)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]), path)
        model = demitasse.load(path, threads=threads)
    result = np.asarray(model.run(feeds)["y"])
    return partial(model.run, feeds), result.nbytes + sum(value.nbytes for value in feeds.values())


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--below", type=float, default=float("inf"), help="print only shares below this percentage")
    args = parser.parse_args()
    # Multiplying by two is a copy that no engine can leave out.
    copy, copied = one_node("Mul", [X, np.float32(2)], {}, args.threads)
    shares = {}
    for name, *case in cases():
        run, moved = one_node(*case, args.threads)
        shares[name] = 100 * moved / copied * statistics.median(seconds(copy) / seconds(run) for _ in range(5))
    for name, share in sorted(shares.items(), key=lambda item: item[1]):
        if share < args.below:
            print(f"{name:26}{share:5.0f}%")
    print(f"{len(shares)} operators, at {statistics.median(shares.values()):.0f}% of a copy's speed in the median")


if __name__ == "__main__":
    main()
