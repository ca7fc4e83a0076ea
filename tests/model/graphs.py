"""Small ONNX models for the tests, and ONNX Runtime's results for them."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper, parser

import demitasse

onnxruntime.set_default_logger_severity(4)


def parse(text, opset=17, ir_version=10):
    """A model from ONNX's text format. Its functions may be in the domain `my`."""
    return parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["" : {opset}, "my" : 1]> {text}')


def one_node(kind, inputs, output_count=1, *, weights=(), opset=21, domain="com.microsoft", **attributes):
    """A model of one node, and its feeds.

    `inputs` lists arrays, with `None` for one that is left out. Those at the positions `weights` are initializers.
    """
    names = ["" if array is None else f"x{position}" for position, array in enumerate(inputs)]
    feeds = {name: inputs[position] for position, name in enumerate(names) if name and position not in weights}
    outputs = [f"y{position}" for position in range(output_count)] if isinstance(output_count, int) else output_count
    graph = helper.make_graph(
        [helper.make_node(kind, names, outputs, domain=domain, **attributes)],
        "one_node",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs if name],
        [numpy_helper.from_array(inputs[position], names[position]) for position in weights if names[position]],
    )
    sets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=sets, ir_version=10), feeds


def load(model, folder):
    onnx.save(model, folder / "model.onnx")
    return demitasse.load(folder / "model.onnx")


def run(model, feeds):
    return [result.numpy() for result in model.run(feeds).values()]


def run_in_onnx_runtime(model, feeds):
    """`model` is a message or a path."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options).run(None, feeds)


def assert_same(found, wanted, tolerance=2e-5):
    """Compares two lists of arrays, with their types and shapes."""
    for number, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
        assert (number, ours.dtype, ours.shape) == (number, theirs.dtype, theirs.shape)
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, err_msg=f"output {number}")
