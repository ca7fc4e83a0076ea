"""`from_torch`, by today's exporter and by the tracer."""

import onnx
import pytest
import torch
import torchvision
from torch import nn

import demitasse
from demitasse._from_torch import exporters


@pytest.fixture(params=["exporter", "tracer"])
def route(request, monkeypatch):
    if request.param == "tracer":
        monkeypatch.setattr(exporters, "has_todays_exporter", lambda: False)
    else:
        pytest.importorskip("onnxscript")
    torch.manual_seed(0)
    return request.param


only_exporter = pytest.mark.parametrize("route", ["exporter"], indirect=True)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def assert_agrees(model, module, *inputs):
    found, wanted = model(*inputs), module.eval()(*inputs)
    found, wanted = (found, wanted) if isinstance(wanted, tuple) else ([found], [wanted])
    for ours, theirs in zip(found, wanted, strict=True):
        torch.testing.assert_close(torch.from_dlpack(ours), theirs.detach(), atol=1e-4, rtol=1e-4)


def kinds(model, inputs, folder):
    model.to_onnx(folder / "m.onnx", inputs, opset=23)
    return {node.op_type for node in onnx.load(folder / "m.onnx").graph.node}


def test_a_transformer_layer_exported_on_one_sequence_takes_any(route):
    module = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = demitasse.from_torch(module, torch.randn(1, 6, 16))
    assert module.training and torch.backends.mha.get_fastpath_enabled()
    assert_agrees(model, module, torch.randn(1, 6, 16))
    if route == "exporter":
        assert model.inputs[0].shape == (None, None, 16)
        assert_agrees(model, module, torch.randn(3, 9, 16))


@only_exporter
def test_attention_with_three_inputs(route):
    module = nn.MultiheadAttention(8, 2)
    model = demitasse.from_torch(module, (torch.randn(3, 2, 8), torch.randn(4, 2, 8), torch.randn(4, 2, 8)))
    assert [port.name for port in model.inputs] == ["query", "key", "value"]
    assert {port.shape for port in model.inputs} == {(None, None, 8)}
    assert_agrees(model, module, torch.randn(5, 3, 8), torch.randn(2, 3, 8), torch.randn(2, 3, 8))


@only_exporter
def test_attention_and_norms_arrive_whole(route, tmp_path):
    attend = Function(lambda x: nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True))
    module, x = nn.Sequential(nn.RMSNorm(8), attend), torch.randn(2, 2, 5, 8)
    model = demitasse.from_torch(module, x)
    assert_agrees(model, module, torch.randn(3, 2, 7, 8))
    assert {"Attention", "RMSNormalization"} <= kinds(model, {"input": x}, tmp_path)


@only_exporter
def test_a_vision_transformer(route):
    module = torchvision.models.VisionTransformer(32, 16, 1, 2, 8, 8)
    nn.init.normal_(module.heads.head.weight)
    model = demitasse.from_torch(module, torch.randn(1, 3, 32, 32))
    assert model.inputs[0].shape == (None, 3, 32, 32)
    assert_agrees(model, module, torch.randn(5, 3, 32, 32))


@pytest.mark.parametrize("batch", [1, 2])
def test_a_size_that_becomes_a_number_is_fixed(batch, route):
    module = Function(lambda x: x.sum(0) / len(x))
    model = demitasse.from_torch(module, torch.zeros(batch, 3))
    assert model.inputs[0].shape == (batch, None)
    assert_agrees(model, module, torch.randn(batch, 7))
    with pytest.raises(RuntimeError, match="the model declares"):
        model(torch.randn(5, 3))


@only_exporter
@pytest.mark.parametrize("condition", [lambda size: size > 100, lambda size: size % 7 == 0])
def test_a_size_on_which_a_branch_depends_is_fixed(condition, route):
    model = demitasse.from_torch(Function(lambda x: 2 * x if condition(x.shape[1]) else -x), torch.randn(2, 4))
    assert model.inputs[0].shape == (None, 4)


def test_a_squeeze_of_all_axes_is_right_for_a_batch_of_one(route):
    module = Function(lambda x: x.sum(1, keepdim=True).squeeze())
    model = demitasse.from_torch(module, torch.randn(2, 4))
    for batch in (1, 3):
        assert_agrees(model, module, torch.randn(batch, 4))


def test_sizes_that_only_change_together_stay_free(route):
    class Joined(nn.Module):
        def forward(self, past, new, mask):
            return torch.cat([past, new], 1) * mask

    model = demitasse.from_torch(Joined(), (torch.randn(2, 4), torch.randn(2, 3), torch.randn(2, 7)))
    assert_agrees(model, Joined(), torch.randn(3, 5), torch.randn(3, 1), torch.randn(3, 6))


def test_the_tracer_takes_over_where_the_exporter_fails(route, capfd):
    module = Function(lambda x: x + 1 if x.sum() > 0 else x - 1)
    assert_agrees(demitasse.from_torch(module, torch.ones(2, 3)), module, torch.rand(4, 5))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("function", [torch.linalg.eigvalsh, lambda x: x.to(torch.float8_e5m2).float()])
def test_an_error_names_the_layer_and_prints_nothing(function, route, capfd):
    module = nn.Sequential(nn.ReLU(), nn.Sequential(nn.Tanh(), Function(function)))
    with pytest.raises(RuntimeError, match=r'^the layer "1.1" \(Function\) cannot be converted') as caught:
        demitasse.from_torch(module, torch.randn(3, 3))
    assert len(str(caught.value)) < 400
    assert capfd.readouterr() == ("", "")
