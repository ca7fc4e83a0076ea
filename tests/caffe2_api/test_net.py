import threading

import numpy as np
import pytest

from caffe2.proto import caffe2_pb2
from caffe2.python import core, scope, workspace
from caffe2.python._core.blob_index import BlobIndex

GPU = core.DeviceOption(caffe2_pb2.CUDA, 1)


def listing(net):
    return [f"{','.join(op.output)}={op.type}({','.join(op.input)})" for op in net.Proto().op]


def test_scopes_apply_to_strings_on_their_own_thread():
    seen = []
    with core.NameScope("a"), core.NameScope("b"), core.DeviceScope(GPU):
        operator = core.CreateOperator("Add", ["x", core.BlobReference("y")], "z")
        other = threading.Thread(target=lambda: seen.append((scope.CurrentNameScope(), scope.CurrentDeviceScope())))
        other.start()
        other.join()
    assert (operator.input, operator.output, operator.device_option) == (["a/b/x", "y"], ["a/b/z"], GPU)
    assert seen == [("", None)]


def test_none_is_left_out_only_where_there_is_a_default():
    assert not core.CreateOperator("Elu", "x", "y", alpha=None).arg
    with pytest.raises(ValueError, match="alpha"):
        core.CreateOperator("Unheard", "x", "y", alpha=None)


def test_a_misspelt_operator_gets_a_suggestion():
    with pytest.raises(AttributeError, match="did you mean Softmax"):
        core.Net("n").Sofmtax("x")


def test_made_up_names_never_repeat():
    net = core.Net("names")
    names = []
    for prefix in ["", "a", "", "a"]:
        with core.NameScope(prefix):
            names += [net.Relu("x"), *net.Split("x", 2), net.NextScopedBlob("b"), net.NextName()]
    assert len(set(map(str, names))) == len(names)


def test_edits_through_proto_are_seen():
    net = core.Net("edited")
    net.Relu("x", "y")
    proto = net.Proto()
    proto.op[0].output[0] = "renamed"
    assert (net.BlobIsDefined("y"), net.BlobIsDefined("renamed")) == (False, True)
    proto.op.append(core.CreateOperator("Relu", "x", "late"))
    net.Add(["renamed", "late"], "z")
    assert net.external_inputs == ["x"]


def test_building_never_walks_the_net_again(monkeypatch):
    net, walks = core.Net("long"), []
    monkeypatch.setattr(BlobIndex, "_rebuild", walks.append)
    blob = net.Relu("x")
    for layer in range(50):
        blob = net.Add([blob, f"w{layer}"])
    for layer in range(50):
        assert net.Proto().name
        blob = net.Relu(blob, f"y{layer}")
    assert not walks


def test_a_partial_clone_shares_weights_and_renames_the_rest():
    net = core.Net("whole")
    net.Relu("x", "a").Mul("w", "b").Relu([], "b").Sqr([], "c")
    part, outputs = net.ClonePartial("part", {"a": "fed"}, ["b"])
    assert listing(part) == ["part/b=Mul(fed,w)", "part/b=Relu(part/b)"]
    assert (part.external_inputs, outputs) == (["fed", "w"], ["part/b"])
    with pytest.raises(AssertionError, match="no blob"):
        net.ClonePartial("part", [], ["d"])


def test_a_clone_renames_within_nested_nets_unless_told_how():
    inner = core.Net("inner")
    inner.Relu("x", "y")
    net = core.Net("outer")
    net.extend_ops([core.CreateOperator("If", "condition", [], then_net=inner.Proto())])
    assert net.Clone("a", {"x": "z"}).Proto().op[0].arg[0].n.op[0].input == ["z"]
    untouched = net.Clone("b", {"x": "z"}, remap_funcs={"If": lambda operator, prefix, renames: None})
    assert untouched.Proto().op[0].arg[0].n.op[0].input == ["x"]


def test_a_copy_between_devices_serves_until_its_source_is_written():
    net = core.Net("mixed")
    net.Relu("x", "a", device_option=GPU)
    net.Sqr("x", "b", device_option=GPU)
    net.Negative("x", "x")
    net.Add(["x", "a"], "c", device_option=GPU)
    net.Relu("c", "d")
    placed, devices = core.InjectCrossDeviceCopies(net)
    assert listing(placed) == [
        "x_cuda_1=CopyCPUToGPU(x)",
        "a=Relu(x_cuda_1)",
        "b=Sqr(x_cuda_1)",
        "x=Negative(x)",
        "x_cuda_1=CopyCPUToGPU(x)",
        "c=Add(x_cuda_1,a)",
        "c_cpu=CopyGPUToCPU(c)",
        "d=Relu(c_cpu)",
    ]
    assert (devices["c"], devices["d"].device_type) == (GPU, caffe2_pb2.CPU)


def test_a_later_net_reuses_the_copy_of_an_earlier_one():
    first, second = core.Net("first"), core.Net("second")
    first.Relu("w", "a", device_option=GPU)
    second.Sqr("w", "b", device_option=GPU)
    _, placed = core.InjectDeviceCopiesAmongNetsWithoutB2D([first, second])
    assert (listing(placed), placed.external_inputs) == (["b=Sqr(w_cuda_1)"], ["w", "w_cuda_1"])


def test_a_blob_cannot_move_to_another_device():
    net = core.Net("moving")
    net.Relu("x", "y")
    net.Relu("x", "y", device_option=GPU)
    with pytest.raises(RuntimeError, match='writes "y" on cuda_1, but that blob lives on cpu'):
        core.InjectCrossDeviceCopies(net)


@pytest.mark.parametrize(
    ("value", "dtype"), [(3, "i8"), ([0.5], "f4"), (True, "?"), (np.int32([[1]]), "i4"), ([b"a"], object)]
)
def test_constants_keep_their_kind(value, dtype):
    net = core.Net("constant")
    net.Const(value, "c")
    workspace.RunNetOnce(net)
    assert (workspace.blobs["c"].dtype, workspace.blobs["c"].tolist()) == (dtype, np.array(value).tolist())
