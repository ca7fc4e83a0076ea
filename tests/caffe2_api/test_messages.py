import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
from google.protobuf import text_format

from caffe2.proto import caffe2_pb2
from caffe2.python import core, utils


def test_both_names_of_the_gpu_number_are_field_two():
    ways = [
        caffe2_pb2.DeviceOption(device_id=3),
        caffe2_pb2.DeviceOption(cuda_gpu_id=3),
        text_format.Parse("device_id: 3", caffe2_pb2.DeviceOption()),
        text_format.Parse("device_option { device_id: 3 }", caffe2_pb2.OperatorDef()).device_option,
    ]
    for option in ways:
        assert option.SerializeToString() == b"\x10\x03"
        assert (option.device_id, option.cuda_gpu_id, option.HasField("device_id")) == (3, 3, True)
        assert str(option).strip() == "cuda_gpu_id: 3"
    ways[0].ClearField("device_id")
    assert ways[0].SerializeToString() == b""


def test_messages_can_be_pickled_and_copied():
    operator = core.CreateOperator("Relu", "x", "y", device_option=core.DeviceOption(caffe2_pb2.CUDA, 2))
    assert pickle.loads(pickle.dumps(operator)) == copy.deepcopy(operator) == operator


@pytest.mark.parametrize(
    ("value", "field", "stored"),
    [
        (True, "i", 1),
        (np.int8(-3), "i", -3),
        (np.float32(0.5), "f", 0.5),
        ("é", "s", "é".encode()),
        ([True, 2], "ints", [1, 2]),
        ((1, 2.5), "floats", [1.0, 2.5]),
        (np.eye(2, dtype=">f8"), "floats", [1.0, 0.0, 0.0, 1.0]),
        (np.array(["a", "bc"]), "strings", [b"a", b"bc"]),
    ],
)
def test_arguments_take_python_and_numpy_values(value, field, stored):
    assert utils.MakeArgument("key", value) == caffe2_pb2.Argument(name="key", **{field: stored})


@pytest.mark.parametrize("value", [None, [1, "a"], object()])
def test_other_values_are_refused_by_name(value):
    with pytest.raises(ValueError, match='"key"'):
        utils.MakeArgument("key", value)


def test_tensor_messages_use_the_fields_that_caffe2_does():
    half = utils.NumpyArrayToCaffe2Tensor(np.array([1.0], np.float16))
    assert (half.data_type, list(half.int32_data)) == (caffe2_pb2.TensorProto.FLOAT16, [0x3C00])
    array = utils.Caffe2TensorToNumpyArray(caffe2_pb2.TensorProto(dims=[2, 1], data_type="INT8", int32_data=[-1, 2]))
    assert (array.dtype, array.tolist()) == (np.int8, [[-1], [2]])
    with pytest.raises(RuntimeError, match="needs 1000000000000"):
        utils.Caffe2TensorToNumpyArray(caffe2_pb2.TensorProto(dims=[10**12], float_data=[1]))


def test_tensor_messages_of_older_editions_say_how_they_are_stored():
    typed = text_format.Parse("dims: 1 storage_type: TYPED float_data: 2", caffe2_pb2.TensorProto())
    assert utils.Caffe2TensorToNumpyArray(typed).tolist() == [2.0]
    outside = text_format.Parse("storage_type: EXTERNAL external_data { record_id: 'w' }", caffe2_pb2.TensorProto())
    with pytest.raises(RuntimeError, match="outside its message"):
        utils.Caffe2TensorToNumpyArray(outside)


def test_importing_core_imports_no_other_framework():
    program = "import sys; from caffe2.python import core, workspace; print({'torch', 'hypothesis'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
