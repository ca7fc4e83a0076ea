import numpy as np
import onnx
import onnxruntime
import pytest
from nets import assert_close, random, write_model

import demitasse
from caffe2.python import gru_cell, model_helper, rnn_cell, workspace


def saved(folder, layer, lengths, states, sizes, **options):
    model = model_helper.ModelHelper()
    outputs = layer(model, "x", lengths, states, 3, sizes, "s", forward_only=True, **options)
    blobs = workspace.C.Workspace()
    blobs.run(model.param_init_net)
    shapes = {str(name): blobs.fetch_blob(str(name)).shape for name in model.params} | dict.fromkeys(states or [], (4,))
    weights = {name: random(*shape, seed=seed) / 2 for seed, (name, shape) in enumerate(shapes.items())}
    return write_model(folder, model.net.Proto().op, weights), list(map(str, outputs))


@pytest.mark.parametrize("lengths", [None, "lengths"])
@pytest.mark.parametrize(
    ("layer", "states", "sizes", "options"),
    [
        (rnn_cell.LSTM, None, 4, {"forget_bias": 0.7}),
        (rnn_cell.LSTM, None, [5, 4], {"drop_states": True}),
        (gru_cell.GRU, ["first", "second"], [4, 4], {}),
        (gru_cell.GRU, ["first"], 4, {"linear_before_reset": True, "drop_states": True}),
    ],
)
def test_plain_cells_become_onnx_cells(tmp_path, layer, lengths, states, sizes, options):
    def inputs(steps, *given):
        return {"x": random(steps, len(given), 3)} | ({"lengths": np.int32(given)} if lengths else {})

    folder, outputs = saved(tmp_path, layer, lengths, states, sizes, **options)
    model = demitasse.load(folder, outputs=outputs[:2] + outputs[3:])
    model.to_onnx(folder / "model.onnx", inputs(5, 5, 2, 4, 1))
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    kinds = [node.op_type for node in onnx.load(folder / "model.onnx").graph.node]
    assert kinds.count("LSTM") + kinds.count("GRU") == np.size(sizes) and "MatMul" not in kinds
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    for given in inputs(5, 5, 2, 4, 1), inputs(3, 0, 3, 1, 7):
        for found, wanted in zip(session.run(None, given), model.run(given).values(), strict=True):
            assert_close(found, wanted)


def test_other_cells_are_refused(tmp_path):
    folder, outputs = saved(tmp_path, rnn_cell.MILSTM, None, None, 4)
    with pytest.raises(RuntimeError, match="plain LSTM or GRU"):
        demitasse.load(folder, outputs=outputs[0]).to_onnx(folder / "model.onnx", {"x": random(2, 2, 3)})
