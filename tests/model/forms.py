"""Holds each operator's ONNX form against its kernel, on the operator's examples."""

import numpy as np
from nets import assert_close, fill, write_model

import demitasse
from caffe2.proto import caffe2_pb2
from caffe2.python import workspace
from demitasse import _native

# Quantised blobs cannot be fed, so those operators have tests of their own.
WITH_FORMS = [name for name in _native.operator_names(with_private=True) if _native.operator_examples(name)[0]]
WITH_FORMS = [name for name in WITH_FORMS if not name.startswith("Int8")]


def check_forms(name, folder, run):
    """`run` converts a model of one output, and runs that on the inputs."""
    exported = 0
    for number, (definition, arrays) in enumerate(_native.operator_examples(name)[1]):
        operator, blobs = caffe2_pb2.OperatorDef.FromString(definition), workspace.C.Workspace()
        arrays = dict(zip(operator.input, arrays, strict=True))
        for blob, array in arrays.items():
            blobs.create_blob(blob).feed(array)
        blobs.run(operator)
        # The first input varies, and so do other floats. Integers after it are sizes or axes, as a net would hold.
        inputs = {blob: array for blob, array in arrays.items() if blob == "x0" or array.dtype.kind not in "ib"}
        fills = [fill(blob, array) for blob, array in arrays.items() if blob not in inputs]
        model = write_model(folder / str(number), [operator], init=fills)
        # An operator without inputs is folded, so its form is never used.
        for output in operator.output if inputs else ():
            try:
                found = run(demitasse.load(model, outputs=output), inputs)
            except RuntimeError as error:
                assert "ONNX" in str(error) or "training" in str(error), error
                assert "PyTorch" not in str(error), error
                continue
            assert_close(found, blobs.fetch_blob(output), 1e-3 if found.dtype == np.float16 else 2e-5)
            exported += 1
    assert exported or not any(arrays for _, arrays in _native.operator_examples(name)[1])
