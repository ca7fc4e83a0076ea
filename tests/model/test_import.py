import numpy as np
import onnx
import pytest
import torch
import torchvision
from nets import assert_close, classify_in_torch, random
from onnx import TensorProto, helper, parser
from test_command import command
from torch import nn

import demitasse
from caffe2.proto import caffe2_pb2
from caffe2.python.onnx import backend, frontend

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.qkv = nn.Embedding(20, 16), nn.LayerNorm(16), nn.Linear(16, 48)
        self.feed = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16), nn.SiLU())
        nn.init.normal_(self.norm.weight), nn.init.normal_(self.norm.bias)

    def forward(self, tokens, mask):
        x = self.norm(self.embed(tokens))
        q, k, v = self.qkv(x).reshape(*tokens.shape, 3, 2, 8).permute(2, 0, 3, 1, 4)
        seen = nn.functional.scaled_dot_product_attention(q, k, v, mask[:, None, None].bool())
        return {"states": self.feed(x + seen.transpose(1, 2).flatten(2)), "first": x[:, 0]}


def sentences(batch, length):
    return {"tokens": torch.randint(20, (batch, length)), "mask": torch.arange(length) <= torch.arange(batch)[:, None]}


def save(text, tmp_path, opset=13):
    onnx.save(parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> {text}'), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


@pytest.mark.parametrize("name", ["mobilenet_v3_small", "shufflenet_v2_x0_5", "squeezenet1_1"])
def test_an_image_model_runs_at_other_sizes(name):
    torch.manual_seed(0)
    module = torchvision.models.get_model(name, num_classes=10)
    model, x = demitasse.from_torch(module, torch.randn(1, 3, 64, 64)), torch.randn(2, 3, 71, 50)
    assert module.training
    wanted = module.eval()(x).detach()
    assert (torch.from_dlpack(model(x)) - wanted).abs().max() < 1e-4 * wanted.abs().max()


def test_an_encoder_keeps_its_names_and_goes_back_to_torch():
    module, other = Encoder(), sentences(3, 7)
    model = demitasse.from_torch(module, sentences(2, 5))
    back = model.to_torch(other)(*other.values())
    for (name, wanted), again in zip(module(**other).items(), back, strict=True):
        assert_close(model.run(other)[name], wanted.detach())
        assert_close(again.detach(), wanted.detach())


@pytest.mark.parametrize("opset", [14, 17, 20])
def test_spelled_out_layers_become_single_operators(opset, tmp_path):
    module, inputs = Encoder().eval(), sentences(2, 5)
    torch.onnx.export(module, tuple(inputs.values()), tmp_path / "m.onnx", opset_version=opset, dynamo=False)
    assert_close(demitasse.load(tmp_path / "m.onnx")(*inputs.values())[0], module(**inputs)["states"].detach())
    run = {
        kind
        for step in command("bench", tmp_path / "m.onnx", "--seconds", 0, "--json")["steps"]
        for kind in step["operators"].split("+")
    }
    assert {"LayerNorm", "Gelu", "Swish"} <= run and not {"Erf", "Sigmoid", "ReduceMean"} & run


def test_all_unknown_operators_are_listed(tmp_path):
    with pytest.raises(RuntimeError, match=r'"RegexFullMatch", "acme\.Relu"'):
        demitasse.load(save("g (float[2,2] x) => (float y) { a = acme.Relu(x) y = RegexFullMatch(a) }", tmp_path))


def test_an_unknown_attribute_is_an_error(tmp_path):
    with pytest.raises(RuntimeError, match=r'node 0 \(Add, writes "y"\).*"broadcast"'):
        demitasse.load(save("g (float[2] x) => (float[2] y) { y = Add<broadcast=1>(x, x) }", tmp_path, opset=6))


def test_inputs_must_be_as_declared(tmp_path):
    model = demitasse.load(save("g (float[N,2] x) => (float[N,2] y) { y = Relu(x) }", tmp_path))
    assert model.inputs == (demitasse.Port("x", "float32", (None, 2)),)
    with pytest.raises(RuntimeError, match="the model declares"):
        model(random(2, 3))


def test_an_initializer_is_overridden_everywhere(tmp_path):
    body = "a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, c) e = Mul(d, w) y = Add(e, w)"
    weights = "float w = {0.5}, float one = {1}, float root = {1.4142135}"
    model = demitasse.load(save(f"g (float[5] x, float w) => (float[5] y) <{weights}> {{ {body} }}", tmp_path))
    x = random(5)
    gelu = nn.functional.gelu(torch.tensor(x)).numpy()
    assert_close(model(x), gelu + 0.5)
    assert_close(model.run({"x": x, "w": np.float32(3)})["y"], 6 * gelu + 3)


def test_a_rank_may_stay_unknown_until_the_run(tmp_path):
    body = "s = Squeeze(x) p = Softmax(s) q = Mul(p, p) y = ArgMax<axis=-1, keepdims=0>(q)"
    model = demitasse.load(save(f"g (float[n,m,4,1] x) => (float[?] q, int64[?] y) {{ {body} }}", tmp_path))
    for x in (random(2, 3, 4, 1), random(1, 3, 4, 1), random(1, 1, 4, 1)):
        squares, largest = model(x)
        assert_close(squares, torch.tensor(x).squeeze().softmax(-1) ** 2)
        assert_close(largest, x.squeeze().argmax(-1))
    model.to_onnx(tmp_path / "again.onnx", {"x": x})
    assert_close(demitasse.load(tmp_path / "again.onnx")(x)[0], squares)


def test_named_sizes_survive_a_conversion(tmp_path):
    body = "c = Concat<axis=1>(x, x) y = MaxPool<kernel_shape=[3], strides=[2]>(c)"
    model = demitasse.load(save(f"g (float[batch,bands,time] x) => (float[?,?,?] y) {{ {body} }}", tmp_path))
    model.to_onnx(tmp_path / "again.onnx", {"x": random(2, 3, 9)})
    graph = onnx.load(tmp_path / "again.onnx").graph
    sizes = [[size.dim_param for size in port.type.tensor_type.shape.dim] for port in (*graph.input, *graph.output)]
    assert sizes == [["batch", "bands", "time"], ["batch", "2*bands", "floor((time + 1)/2) - 1"]]


def test_a_branch_is_taken_at_run_time(tmp_path):
    sides = "then_branch = a () => (float[2] t) { t = Neg(x) }, else_branch = b () => (float[2] t) { t = Add(x, x) }"
    model, x = (
        demitasse.load(save(f"g (bool c, float[2] x) => (float[2] y) {{ y = If<{sides}>(c) }}", tmp_path)),
        random(2),
    )
    assert_close(model(np.array(True), x), -x)
    assert_close(model(np.array(False), x), 2 * x)


def test_the_old_frontend_and_backend(folder):
    init, predict = (caffe2_pb2.NetDef.FromString((folder / f"{n}_net.pb").read_bytes()) for n in ("init", "predict"))
    data = random(2, 3, 16, 16)
    model = frontend.caffe2_net_to_onnx_model(predict, init, {"data": (TensorProto.FLOAT, data.shape)})
    onnx.checker.check_model(model, full_check=True)
    assert_close(backend.prepare(model).run(data)["scores"], classify_in_torch(data))
    assert_close(backend.run_model(model, {"data": data})[0], classify_in_torch(data))
    assert "Conv" in [operator.type for operator in backend.Caffe2Backend.onnx_graph_to_caffe2_net(model)[1].op]
    assert_close(backend.run_node(helper.make_node("Relu", ["x"], ["y"]), [data]).y, np.maximum(data, 0))
