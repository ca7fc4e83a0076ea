"""`demitasse.onnxruntime`, against ONNX Runtime itself."""

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import assert_same, parse

import demitasse.onnxruntime as ort

X = np.float32([[1, -2], [3, 4]])


@pytest.fixture
def path(tmp_path):
    model = parse("""scaling (float[N, 2] x, int64[?] i, float[2] w = {3, 4}) => (float[N, 2] y, int64[M] j) {
        y = Mul(x, w)
        j = Neg(i)
    }""")
    model.producer_name, model.doc_string, model.model_version = "tests", "Scales.", 3
    onnx.helper.set_model_props(model, {"classes": "cat\ndog"})
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def program(library, source):
    options = library.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = library.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = library.InferenceSession(source, sess_options=options, providers=[("CPUExecutionProvider", {})])
    ports = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    meta = session.get_modelmeta()
    facts = [[(port.name, port.type, port.shape) for port in each] for each in ports]
    facts += [meta.producer_name, meta.graph_name, meta.description, meta.version, meta.custom_metadata_map]
    feeds = {"x": X, "i": [1, 2]}
    results = session.run(None, feeds | {"w": X[0]}) + session.run(None, feeds) + session.run(["j", "y"], feeds)
    return [*facts, session.get_providers()], results


@pytest.mark.parametrize("source", [str, lambda path: path, lambda path: path.read_bytes()])
def test_the_usual_program_gives_the_same(path, source):
    (facts, results), (wanted_facts, wanted) = (program(library, source(path)) for library in (ort, onnxruntime))
    assert facts == wanted_facts and all(type(result) is np.ndarray for result in results)
    assert_same(results, wanted)


def test_what_cannot_be_done_is_said(path, folder):
    with pytest.warns(UserWarning, match="CoreMLExecutionProvider"):
        session = ort.InferenceSession(path, providers=["CoreMLExecutionProvider", "CPUExecutionProvider"])
    with pytest.raises(ValueError, match=r"\['z'\] are asked for"):
        session.run(["z"], {"x": X, "i": [1]})
    with pytest.raises(ValueError, match=r"\['z'\] are fed"):
        session.run(None, {"z": X})
    with pytest.raises(NotImplementedError, match="optimized_model_filepath"):
        ort.InferenceSession(path, ort.SessionOptions(optimized_model_filepath="out.onnx"))
    with pytest.raises(ValueError, match="not an ONNX file"):
        ort.InferenceSession(folder)
