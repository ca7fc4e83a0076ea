import onnx
import onnxruntime
import pytest
from forms import WITH_FORMS, check_forms
from nets import WEIGHTS, assert_close, classify_in_torch, op, random, write_model

import demitasse


def export(model, inputs, folder):
    model.to_onnx(folder / "model.onnx", inputs)
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    return onnxruntime.InferenceSession(folder / "model.onnx")


@pytest.mark.parametrize("name", WITH_FORMS)
def test_each_form_agrees_with_its_kernel(name, tmp_path):
    def run(model, inputs):
        session = export(model, inputs, tmp_path)
        return session.run(None, {port.name: inputs[port.name] for port in session.get_inputs()})[0]

    check_forms(name, tmp_path, run)


def test_batch_and_image_sizes_stay_free(folder):
    session = export(demitasse.load(folder), {"data": random(1, 3, 16, 16)}, folder)
    assert [isinstance(size, str) for size in session.get_inputs()[0].shape] == [True, False, True, True]
    assert session.get_outputs()[0].shape == ["N", 7]
    data = random(3, 3, 23, 13)
    assert_close(session.run(["scores"], {"data": data})[0], classify_in_torch(data))


def test_sizes_that_the_net_needs_are_fixed(tmp_path):
    folder = write_model(tmp_path, [op("FC", ["x", "w", "b"], "y")], {"w": random(4, 12), "b": random(4)})
    assert export(demitasse.load(folder), {"x": random(2, 3, 2, 2)}, folder).get_inputs()[0].shape == ["N", 3, 2, 2]


def test_a_weight_among_the_examples_becomes_an_input(folder):
    inputs = {"data": random(1, 3, 9, 9), "fc_b": WEIGHTS["fc_b"] + 1}
    (scores,) = export(demitasse.load(folder), inputs, folder).run(None, inputs)
    assert_close(scores, classify_in_torch(inputs["data"], fc_b=inputs["fc_b"]))


def test_an_example_that_no_output_needs_is_still_an_input(tmp_path):
    folder, inputs = (
        write_model(tmp_path, [op("Relu", "a", "y"), op("Relu", "b", "z")]),
        {"a": random(2), "b": random(2)},
    )
    assert_close(export(demitasse.load(folder, outputs="y"), inputs, folder).run(None, inputs)[0], inputs["a"].clip(0))


def test_state_is_refused_and_not_frozen(tmp_path):
    folder = write_model(tmp_path, [op("Add", ["total", "x"], "total")], {"total": random(2)})
    with pytest.raises(RuntimeError, match="ONNX keeps no state"):
        demitasse.load(folder).to_onnx(folder / "model.onnx", {"x": random(2)})
