"""Memory that crosses to and from NumPy, PyTorch, JAX and PyArrow."""

import collections
import gc
import re
import weakref

import numpy as np
import pytest
import sharing_cases
import torch

import demitasse as flow
from caffe2.python import core

NUMBERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)] + ["float16", "float32", "float64"]
has_versioned_numpy = pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="needs DLPack 1")


@pytest.mark.parametrize(
    ("route", "make", "wanted"),
    [
        pytest.param(route, make, wanted, id=f"{title}, {source}, {name}")
        for title, (routes, sources) in sharing_cases.TABLES.items()
        for source, (make, outcomes) in sources.items()
        for (name, route), wanted in zip(routes.items(), outcomes, strict=True)
    ],
)
def test_route_shares_copies_or_refuses(route, make, wanted):
    assert sharing_cases.observe(route, make()) == wanted


def test_manual_shows_the_cases():
    assert sharing_cases.PAGE.read_text() == sharing_cases.page_with_tables(), "run tests/sharing/sharing_cases.py"


@pytest.mark.parametrize("shape", [(0,), (2, 0, 3)])
def test_empty_arrays_take_every_route(shape):
    for route in sharing_cases.ARRAY_ROUTES.values():
        assert tuple(route(np.zeros(shape, np.float32)).shape) == shape
    for route in sharing_cases.TORCH_ROUTES.values():
        assert tuple(route(torch.zeros(shape)).shape) == shape


@pytest.mark.parametrize("name", [*NUMBERS, "bool"])
def test_numpy_types(name):
    array = np.arange(6).astype(name).reshape(2, 3).T
    tensor = flow.from_dlpack(array)
    assert tensor.dtype is getattr(flow, name)
    for back in tensor.numpy(), np.asarray(tensor), np.asarray(memoryview(tensor)), flow.asarray(tensor):
        assert (back.dtype, back.ctypes.data, back.tolist()) == (array.dtype, array.ctypes.data, array.tolist())


@pytest.mark.parametrize("version", [None, (1, 0)])
def test_both_capsules_are_consumed_once(version):
    tensor = flow.arange(6).view(2, 3)[:, ::-1]
    capsule = tensor.__dlpack__(max_version=version)
    assert ("versioned" in repr(capsule)) == bool(version)
    flow.from_dlpack(capsule)[0, 0] = 9
    assert np.from_dlpack(tensor).tolist() == [[9, 1, 0], [5, 4, 3]]
    with pytest.raises(TypeError, match="has not been used"):
        flow.from_dlpack(capsule)


@pytest.mark.parametrize("name", [name for name in [*NUMBERS, "bool", "bfloat16"] if hasattr(torch, name)])
def test_torch_types(name):
    theirs = torch.arange(4).to(getattr(torch, name))
    ours = flow.from_dlpack(theirs)
    back = torch.from_dlpack(ours)
    assert ours.dtype is getattr(flow, name) and ours.tolist() == theirs.tolist()
    assert (back.dtype, back.data_ptr()) == (theirs.dtype, theirs.data_ptr())


@pytest.mark.parametrize("name", [*NUMBERS, "bool", "bfloat16"])
def test_jax_types(name):
    jax = pytest.importorskip("jax")
    jax.config.update("jax_enable_x64", True)
    ours = flow.arange(4).to(getattr(flow, name))
    theirs = jax.dlpack.from_dlpack(ours)
    back = flow.from_dlpack(theirs)
    assert (theirs.dtype.name, theirs.tolist()) == (name, ours.tolist())
    assert (back.dtype, back.data_ptr()) == (ours.dtype, ours.data_ptr())
    with pytest.raises(RuntimeError, match="read-only"):
        back.zero_()


@pytest.mark.parametrize("name", NUMBERS)
def test_arrow_types(name):
    arrow = pytest.importorskip("pyarrow")
    ours = flow.arange(4).to(getattr(flow, name))
    theirs = arrow.Array.from_buffers(arrow.from_numpy_dtype(np.dtype(name)), 4, [None, arrow.py_buffer(ours)])
    back = flow.from_dlpack(theirs[1:])
    assert (back.dtype, back.data_ptr(), back.tolist()) == (ours.dtype, ours[1:].data_ptr(), [1, 2, 3])
    with pytest.raises(RuntimeError, match="read-only"):
        back.zero_()


def test_read_only_mapping_is_never_written(tmp_path):
    np.save(tmp_path / "ones.npy", np.ones(4))
    mapped = np.load(tmp_path / "ones.npy", mmap_mode="r")
    tensor = flow.from_numpy(mapped)
    assert not tensor.numpy().flags.writeable and memoryview(tensor[1:]).readonly
    for write in tensor.zero_, lambda: tensor[1:].add_(1), lambda: tensor.__setitem__([0], 1):
        with pytest.raises(RuntimeError, match="read-only"):
            write()
    torch.from_dlpack(tensor).zero_()
    torch.from_dlpack(tensor.__dlpack__()).zero_()
    assert tensor.tolist() == mapped.tolist() == [1] * 4


@has_versioned_numpy
def test_read_only_flag():
    array = sharing_cases.read_only()
    tensor = flow.from_dlpack(array.__dlpack__(max_version=(1, 0)))
    back = np.from_dlpack(tensor, copy=False)
    assert np.shares_memory(back, array) and not back.flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        torch.from_dlpack(tensor, copy=False)


def test_overlapping_elements_are_not_written():
    with pytest.raises(RuntimeError, match="one address"):
        flow.ones(3).expand(2, 3).add_(1)
    shifted = flow.arange(5)
    shifted[1:] = shifted[:-1]
    assert shifted.tolist() == [0, 0, 1, 2, 3]


@pytest.mark.parametrize("share", [flow.asarray, flow.from_dlpack])
def test_resize_cannot_free_what_is_shared(share):
    tensor = torch.ones(4)
    view = share(tensor)
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(1 << 20)
    assert view.tolist() == [1] * 4
    if tensor.numel() > 4:
        with pytest.raises(RuntimeError, match="failed resize_"):
            share(tensor)


def test_torch_notices_our_writes():
    weight, data = torch.ones(2, requires_grad=True), torch.ones(2)
    loss = (weight * data).sum()
    flow.from_dlpack(data)[0] = 5
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_more_than_two_billion_elements():
    count = 2**31 + 8
    array = np.zeros(count, np.uint8)
    tensor = flow.from_numpy(array)
    tensor[-1] = 7
    assert (tensor.numel(), tensor[-2:].storage_offset(), array[-1]) == (count, count - 2, 7)
    assert tensor[:: 2**31 + 7].sum().item() == 7
    assert flow.from_dlpack(torch.from_dlpack(tensor))[count - 1].item() == 7
    assert tensor.view(2, -1).T.numpy()[-1, 1] == 7


def test_manuals_examples_run():
    examples = re.findall(r"```python\n(.*?)```", sharing_cases.PAGE.read_text(), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})


def test_collate_keeps_the_structure():
    Pair = collections.namedtuple("Pair", "left right")
    batch = flow.collate_to_array([{"x": Pair(torch.ones(2) * i, flow.tensor(i)), "y": [i, "a"]} for i in range(3)])
    assert batch["x"].left.tolist() == [[0, 0], [1, 1], [2, 2]] and batch["x"].right.tolist() == [0, 1, 2]
    assert isinstance(batch["y"][0], np.ndarray) and batch["y"][1] == ["a"] * 3
    with pytest.raises(ValueError, match="masked"):
        flow.collate_to_array([np.ma.masked_greater([1, 2], 1)])


@pytest.fixture
def model(tmp_path):
    init, net = core.Net("init"), core.Net("predict")
    init.ConstantFill([], "w", shape=[1], value=2.0)
    net.Proto().external_input.extend(["x", "w"])
    net.AddExternalOutput(net.Mul([net.Relu("x", "x"), "w"], "y"))
    for part, name in (init, "init_net.pb"), (net, "predict_net.pb"):
        (tmp_path / name).write_bytes(part.Proto().SerializeToString())
    return flow.load(tmp_path)


@pytest.mark.parametrize(
    "convert",
    [np.asarray, flow.from_numpy, torch.from_numpy, lambda array: pytest.importorskip("jax").numpy.asarray(array)],
)
def test_model_neither_writes_nor_keeps_its_input(model, convert):
    array = np.float32([-1, 3])
    result, alive = model.run({"x": convert(array)})["y"], weakref.ref(array)
    assert (result.tolist(), array.tolist()) == ([0, 6], [-1, 3])
    del array
    gc.collect()
    assert alive() is None


def test_model_leaves_a_torch_tensor_as_it_was(model):
    tensor = torch.ones(2, 3).T
    assert model.run({"x": tensor})["y"].tolist() == [[2, 2]] * 3
    assert tensor.stride() == (1, 3) and tensor.resize_(1000).shape == (1000,)


def test_torch_is_not_imported(run_python):
    assert run_python("""
        import sys, numpy, demitasse
        from caffe2.python import core, workspace
        workspace.FeedBlob("x", b"text")
        demitasse.ops.Relu(demitasse.asarray(demitasse.tensor([1.0])))
        print("torch" in sys.modules)
    """) == ["False"]
