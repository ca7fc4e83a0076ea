"""Holds each operator's ONNX form against its kernel, on the operator's examples."""

import numpy as np
import pytest
from nets import assert_close, fill, write_model

import demitasse
from caffe2.proto import caffe2_pb2
from caffe2.python import workspace
from demitasse import _native

# Quantised blobs cannot be fed, so those operators have tests of their own.
WITH_FORMS = [name for name in _native.operator_names(with_private=True) if _native.operator_examples(name)[0]]
WITH_FORMS = [name for name in WITH_FORMS if not name.startswith("Int8")]

# The examples, by number, with the outputs that cannot be exported. docs/operators.md lists the operators that have no
# form, and another test keeps that page current.
NOT_EXPORTED = {
    # Soft suppression, and a batch of images.
    "BoxWithNMSLimit": {2: "y0 y1 y2 y3"},
    # Training mode.
    "Dropout": {1: "y0 y1"},
    "SpatialBN": {2: "y0 y1 y2 y3 y4", 3: "y0 y1 y2 y3 y4"},
    # Rotated boxes.
    "GenerateProposals": {1: "y0 y1"},
    "GenerateProposalsCPP": {1: "y0 y1"},
    # A length for each result.
    **{f"Reduce{end}{kind}": {1: "y0"} for end in ("Front", "Back") for kind in ("Max", "Mean", "Sum")},
    # Positions that only a gradient reads, and more values than the axis has.
    "RoIPool": {0: "y1"},
    "RoIPoolF": {0: "y1"},
    "TopK": {0: "y2", 2: "y0 y1"},
}

# Only the types and the shapes of their results can be compared.
RANDOM = {"onnx::Multinomial", "onnx::RandomNormalLike", "onnx::RandomUniformLike"}


def check_forms(name, folder, run, left_out=()):
    """`run` converts a model of one output, and runs that on the inputs. It is not asked for examples `left_out`."""
    examples = _native.operator_examples(name)[1]
    if name.startswith("onnx::") and not left_out:
        # The original has no such operator, so nothing else checks large results.
        examples += _native.enlarged_examples(name)
    for number, (definition, arrays) in enumerate(examples):
        if number in left_out:
            continue
        operator, blobs = caffe2_pb2.OperatorDef.FromString(definition), workspace.C.Workspace()
        arrays = dict(zip(operator.input, arrays, strict=True))
        for blob, array in arrays.items():
            blobs.create_blob(blob).feed(array)
        blobs.run(operator)
        # The first input varies, and so do other floats. Integers after it are sizes or axes, as a net would hold.
        held = ("int32", "int64", "bool")
        inputs = {blob: array for blob, array in arrays.items() if blob == "x0" or array.dtype.name not in held}
        fills = [fill(blob, array) for blob, array in arrays.items() if blob not in inputs]
        model = write_model(folder / str(number), [operator], init=fills)
        # An operator without inputs is folded, so its form is never used.
        for output in operator.output if inputs else ():
            if output in NOT_EXPORTED.get(name, {}).get(number, "").split():
                with pytest.raises(RuntimeError, match=r"ONNX|training"):
                    run(demitasse.load(model, outputs=output), inputs)
                continue
            found = run(demitasse.load(model, outputs=output), inputs)
            if name in RANDOM:
                assert (found.dtype, found.shape) == (blobs.fetch_blob(output).dtype, blobs.fetch_blob(output).shape)
                continue
            assert_close(found, blobs.fetch_blob(output), 1e-3 if found.dtype == np.float16 else 2e-5)
