"""Attention, rotary embedding and RMS normalisation from ONNX, at sizes past one block and on two threads."""

import numpy as np
import onnx
import pytest
import torch
from nets import assert_close, random
from onnx import helper
from test_command import command
from torch.nn import functional

import demitasse


def one_node(path, kind, inputs, **attributes):
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    node = helper.make_node(kind, list(inputs), ["y"], **attributes)
    graph = helper.make_graph([node], "node", ports, [onnx.ValueInfoProto(name="y")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)]), path)
    return demitasse.load(path, threads=2)


def joined(x):
    return np.ascontiguousarray(x.transpose(0, 2, 1, 3)).reshape(x.shape[0], x.shape[2], -1)


@pytest.mark.parametrize("is_joined", [False, True])
@pytest.mark.parametrize("masking", ["none", "causal", "padding", "bias"])
def test_attention_agrees_with_torch(tmp_path, masking, is_joined):
    q, k, v = random(2, 4, 301, 16), random(2, 2, 410, 16), random(2, 2, 410, 24)
    masks = {"padding": np.arange(410) < np.array([410, 77])[:, None, None, None], "bias": random(4, 301, 410)}
    mask = {"mask": masks[masking]} if masking in masks else {}
    tensors = [torch.tensor(x) for x in (q, k, v, *mask.values())]
    wanted = functional.scaled_dot_product_attention(*tensors, is_causal=masking == "causal", enable_gqa=True).numpy()
    heads = {"q_num_heads": 4, "kv_num_heads": 2} if is_joined else {}
    if is_joined:
        q, k, v, wanted = map(joined, (q, k, v, wanted))
    inputs = {"q": q, "k": k, "v": v, **mask}
    model = one_node(tmp_path / "m.onnx", "Attention", inputs, is_causal=int(masking == "causal"), **heads)
    assert_close(model.run(inputs)["y"], wanted)
    assert_close(model.to_torch(inputs)(*map(torch.tensor, inputs.values())), wanted)


def test_rotary_embedding_is_a_complex_product(tmp_path):
    x, angles = random(2, 3, 200, 32), random(500, 16)
    positions = np.random.default_rng(0).integers(500, size=(2, 200))
    inputs = {"x": joined(x), "cos": np.cos(angles), "sin": np.sin(angles), "positions": positions}
    wanted = x.view(np.complex64) * np.exp(1j * angles[positions][:, None]).astype(np.complex64)
    model = one_node(tmp_path / "m.onnx", "RotaryEmbedding", inputs, num_heads=3, interleaved=1)
    assert_close(model.run(inputs)["y"], joined(wanted.view(np.float32)))
    with pytest.raises(RuntimeError, match="a position is 500, but the tables have 500 rows"):
        model.run(inputs | {"positions": positions * 0 + 500})


def test_rms_normalization_agrees_with_torch_and_converts_to_caffe2(tmp_path):
    inputs = {"x": random(3, 100, 257), "scale": random(257)}
    wanted = functional.rms_norm(torch.tensor(inputs["x"]), [257], torch.tensor(inputs["scale"]), 1e-5)
    assert_close(one_node(tmp_path / "m.onnx", "RMSNormalization", inputs).run(inputs)["y"], wanted)
    command("convert", tmp_path / "m.onnx", "-o", tmp_path / "nets")
    assert_close(demitasse.load(tmp_path / "nets").run(inputs)["y"], wanted)


def test_causal_attention_is_one_step(tmp_path):
    one_node(tmp_path / "m.onnx", "Attention", dict.fromkeys("qkv", random(1, 2, 5, 4)), is_causal=1)
    (region,) = command("inspect", tmp_path / "m.onnx", "--plan", "--json")["plan"]
    assert [step["operators"] for step in region["steps"]] == ["onnx::Attention"]
