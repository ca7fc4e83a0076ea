import copy
import pickle

import numpy as np
import pytest
import torch
from forms import WITH_FORMS, check_forms
from nets import WEIGHTS, assert_close, classify_in_torch, op, random, write_model

import demitasse
from demitasse import _native

DATA = random(2, 3, 16, 16)

# The examples, by number, that have an ONNX form and no PyTorch code.
NOT_WRITTEN = {
    "onnx::DFT": {0, 1, 2},
    "onnx::Multinomial": {0},
    # Peepholes, boxes given by their centres, pooling by the maximum, and slices along an axis.
    **{f"onnx::{kind}": {1} for kind in ("LSTM", "NonMaxSuppression", "RoiAlign", "Unique")},
}


@pytest.mark.parametrize("name", WITH_FORMS)
def test_each_form_agrees_with_its_kernel(name, tmp_path):
    if any(array.dtype.kind == "O" for _, arrays in _native.operator_examples(name)[1] for array in arrays):
        pytest.skip("PyTorch has no strings")
    check_forms(
        name,
        tmp_path,
        lambda model, inputs: model.to_torch(inputs)(*map(torch.tensor, inputs.values())).detach().numpy(),
        NOT_WRITTEN.get(name, ()),
    )


def test_the_module_has_the_weights_by_name_and_runs_at_other_sizes(folder):
    module = demitasse.load(folder).to_torch({"data": DATA})
    assert {name: value.shape for name, value in module.named_parameters()} == {n: w.shape for n, w in WEIGHTS.items()}
    data = random(3, 3, 23, 13)
    assert_close(module(torch.tensor(data)).detach(), classify_in_torch(data))
    assert module.double()(torch.tensor(data).double()).dtype == torch.float64
    assert module.to("meta")(torch.empty(5, 3, 9, 9, device="meta", dtype=torch.float64)).shape == (5, 7)


@pytest.mark.parametrize(("kernel", "stride"), [(1, 2), (1, 3), (2, 5), (3, 2)])
@pytest.mark.parametrize("kind", ["Conv", "MaxPool"])
def test_same_padding_follows_the_size(kind, kernel, stride, tmp_path):
    weights = {"w": random(2, 2, kernel, kernel)} if kind == "Conv" else {}
    operator = op(kind, ["x", *weights], "y", kernel=kernel, stride=stride, legacy_pad=2)
    model = demitasse.load(write_model(tmp_path, [operator], weights))
    module = model.to_torch({"x": random(1, 2, 4, 4)})
    for size in range(3, 12):
        x = random(1, 2, size, size + 1)
        assert_close(module(torch.tensor(x)).detach(), model(x).numpy())


def test_training_changes_the_module_and_not_the_model(folder):
    model = demitasse.load(folder)
    module = model.to_torch({"data": DATA}).train()
    optimizer, losses = torch.optim.SGD(module.parameters(), lr=0.01), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(module(torch.tensor(DATA)), torch.tensor([1, 1])))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    assert_close(model(DATA), classify_in_torch(DATA))
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_close(twin(torch.tensor(DATA)).detach(), module(torch.tensor(DATA)).detach())


def test_batch_norm_statistics_are_buffers_that_training_updates(tmp_path):
    weights = {"scale": random(3), "bias": random(3, seed=1), "mean": random(3, seed=2), "var": random(3, seed=3) ** 2}
    folder = write_model(tmp_path, [op("SpatialBN", ["data", *weights], "y", is_test=True)], weights)
    module, wanted = demitasse.load(folder).to_torch({"data": DATA}), torch.nn.BatchNorm2d(3).eval()
    wanted.load_state_dict(dict(zip(wanted.state_dict(), map(torch.tensor, [*weights.values(), 0]), strict=True)))
    assert sorted(dict(module.named_buffers())) == ["mean", "var"]
    for is_training in (False, True):
        assert_close(*(each.train(is_training)(torch.tensor(DATA)).detach() for each in (module, wanted)))
    assert_close(module.mean, wanted.running_mean)


@pytest.mark.parametrize("name", ["forward", "lambda", "0", "F", "a\nimport os", '"', "__class__", "é", "padded"])
def test_any_blob_name_stays_a_name(name, tmp_path):
    operators = [op("Mul", [f"{name} ", name], f"{name}  "), op("Add", [f"{name}  ", f"{name} "], f"{name}  ")]
    module = demitasse.load(write_model(tmp_path, operators, {name: DATA})).to_torch({f"{name} ": DATA})
    assert_close(module(torch.ones(DATA.shape)).detach(), DATA + np.float32(1))


@pytest.mark.parametrize("name", ["list", "range"])
def test_a_blob_hides_no_builtin_that_the_module_calls(name, tmp_path):
    operators = [op("Relu", ["data"], name), op("MaxPool", [name], "y", global_pooling=1)]
    module = demitasse.load(write_model(tmp_path, operators, {})).to_torch({"data": DATA})
    assert_close(module(torch.tensor(DATA)), DATA.clip(0).max((2, 3), keepdims=True))
