import copy
import json

import hypothesis
import numpy as np
import pytest

from caffe2.python import brew, cnn, convnet_benchmarks, core, net_drawer, workspace
from caffe2.python import hypothesis_test_util as hu
from caffe2.python.model_helper import ExtractPredictorNet, ModelHelper
from caffe2.python.modeling.parameter_sharing import ParameterSharing


def test_a_trained_model_gives_a_predictor_with_its_weights():
    model = ModelHelper("regression")
    prediction = brew.fc(model, "x", "y", dim_in=3, dim_out=1)
    model.AddGradientOperators([model.SquaredL2Distance([prediction, "target"])])
    one, step = (model.param_init_net.Const([value]) for value in (1.0, -0.02))
    for param, gradient in model.param_to_grad.items():
        model.WeightedSum([param, one, gradient, step], param)
    x = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
    workspace.FeedBlob("x", x)
    workspace.FeedBlob("target", x @ np.float32([[1], [-2], [3]]) + np.float32(4))
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    workspace.RunNet(model.net, 200)

    predictor, parameters = ExtractPredictorNet(model.Proto(), ["x"], ["y"], renames={"x": "input"})
    assert ([operator.type for operator in predictor.Proto().op], parameters) == (["FC"], ["y_w", "y_b"])
    workspace.FeedBlob("input", np.eye(3, dtype=np.float32))
    workspace.RunNetOnce(predictor)
    np.testing.assert_allclose(workspace.FetchBlob("y").ravel(), [5, 2, 7], atol=1e-3)


def test_a_predictor_is_not_taken_from_a_training_net():
    model = ModelHelper()
    brew.dropout(model, "x", "y", is_test=False)
    with pytest.raises(RuntimeError, match="is_test=0"):
        ExtractPredictorNet(model.Proto(), ["x"], ["y"])


def test_keywords_come_from_the_call_then_the_scope_then_the_model():
    model = cnn.CNNModelHelper(order="NHWC")
    with brew.arg_scope(brew.conv, stride=2, pad=1):
        model.SpatialBN(model.Conv("x", "a", 3, 4, kernel=[3, 1], pad=0), "b", 4, is_test=True)
    shapes, _ = workspace.InferShapesAndTypes([model.param_init_net, model.net], {"x": [1, 9, 9, 3]})
    assert (shapes["a_w"], shapes["b"]) == ([4, 3, 1, 3], [1, 4, 5, 4])
    assert (model.GetParams(), model.GetComputedParams()) == (["a_w", "a_b", "b_s", "b_b"], ["b_rm", "b_riv"])


def test_scopes_can_share_parameters():
    model = ModelHelper()
    with ParameterSharing({"right": "left"}):
        for tower in "left", "right":
            with core.NameScope(tower):
                brew.fc(model, "x", "y", 2, 2)
    assert model.Proto().op[1].input == ["right/x", "left/y_w", "left/y_b"]
    assert len(model.params) == len(model.InitProto().op) == 2


def test_a_drawing_has_a_node_for_each_value(tmp_path):
    net = core.Net("drawn")
    net.Relu("x", "x")
    net_drawer.GetGraphInJson(net, tmp_path / "net.json")
    graph = json.loads((tmp_path / "net.json").read_text())
    assert [node["label"] for node in graph["nodes"]] == ["Relu", "x", "x"]
    assert graph["edges"] == [{"source": 1, "target": 0}, {"source": 0, "target": 2}]


class TestOperatorAssertions(hu.HypothesisTestCase):
    @hypothesis.given(inputs=hu.tensors(2, min_dim=2, max_dim=2), **hu.gcs)
    def test_they_accept_a_right_reference(self, inputs, gc, dc):
        operator = core.CreateOperator("DotProduct", ["x", "y"], "z")
        self.assertReferenceChecks(
            gc,
            operator,
            inputs,
            lambda x, y: [(x * y).sum(1)],
            output_to_grad="z",
            grad_reference=lambda seed, _, pair: [seed[:, None] * pair[1], seed[:, None] * pair[0]],
        )
        self.assertGradientChecks(gc, operator, inputs, 0, [0], ensure_outputs_are_inferred=True)
        self.assertDeviceChecks([*dc, hu.cpu_do], operator, inputs, [0])

    def test_they_reject_a_wrong_one(self):
        with self.assertRaisesRegex(AssertionError, 'the output "y"'):
            self.assertReferenceChecks(
                hu.cpu_do, core.CreateOperator("Relu", "x", "y"), [np.float32([-1])], lambda x: [x]
            )

    @hypothesis.given(hu.lengths_tensor(), hu.sparse_segmented_tensor())
    def test_segments_fit_their_data(self, by_lengths, sparse):
        self.assertEqual(by_lengths[1].sum(), len(by_lengths[0]))
        data, indices, segments = sparse
        self.assertLess(indices.max(), len(data))
        self.assertEqual((len(segments), segments[0]), (len(indices), 0))


@pytest.mark.parametrize(("name", "millions"), [("AlexNet", 61), ("OverFeat", 146), ("VGGA", 133), ("Inception", 7)])
def test_classic_nets_have_their_published_sizes(name, millions):
    model, side = getattr(convnet_benchmarks, name)("NCHW")
    given = {"data": [2, 3, side, side], "label": [2]}
    shapes, _ = workspace.InferShapesAndTypes([model.param_init_net, model.net], given)
    assert shapes["pred"] == [2, 1000]
    assert round(sum(np.prod(shapes[str(param)]) for param in model.params) / 1e6) == millions


def test_models_share_parameters_but_not_later_assignments():
    first = ModelHelper("first")
    second = ModelHelper("second", param_model=first)
    brew.fc(second, "x", "y", 2, 2)
    assert (first.params, first.weights, second.weights) == (["y_w", "y_b"], [], ["y_w"])
    for other in (second, copy.copy(first)):
        other.params = []
        assert (other.GetParams(), first.GetParams()) == ([], ["y_w", "y_b"])


def test_weight_decay_reaches_the_weights_that_have_gradients():
    model = ModelHelper("decaying")
    brew.fc(model, "x", "unused", 2, 2)
    loss = brew.fc(model, "x", "y", 2, 2).SumElements([], "loss")
    with pytest.raises(RuntimeError, match="AddGradientOperators"):
        brew.add_weight_decay(model, 0.5)
    model.AddGradientOperators([loss])
    brew.add_weight_decay(model, 0.5)
    parted = ModelHelper("parted")
    parted.ConstructInitTrainNetfromNet(model.GetCompleteNet())
    workspace.FeedBlob("x", np.ones((1, 2), np.float32))
    workspace.RunNetOnce(parted.param_init_net)
    workspace.FeedBlob("y_w", np.full((2, 2), 4, np.float32))
    workspace.RunNetOnce(parted.net)
    assert workspace.FetchBlob("y_w_grad").tolist() == [[3, 3], [3, 3]]
    assert workspace.FetchBlob("y_b_grad").tolist() == [1, 1]


def test_a_benchmark_trains_its_net(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = "--cpu --batch_size=2 --iterations=2 --warmup_iterations=1 --dump_model"
    convnet_benchmarks.Benchmark(
        convnet_benchmarks.MLP, convnet_benchmarks.GetArgumentParser().parse_args(flags.split())
    )
    assert workspace.FetchBlob("optimizer_iteration") == 3
    assert "FCGradient" in (tmp_path / "MLP.pbtxt").read_text()
