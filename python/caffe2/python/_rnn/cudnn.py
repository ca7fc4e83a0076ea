"""Stacked LSTM layers as one operator, which is one call of cuDNN."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from caffe2.python import core
from caffe2.python.modeling.parameter_info import ParameterTags

_SIDES = ("input", "recurrent")


def GetLSTMParamNames() -> dict[str, list[str]]:
    """The parts of an LSTM's weights and biases, in the order in which they lie."""
    gates = ["input_gate", "forget_gate", "output_gate", "cell"]
    return {"weights": [f"{gate}_w" for gate in gates], "biases": [f"{gate}_b" for gate in gates]}


def _parts(dim_in: int, dim_out: int, num_layers: int) -> Iterator[tuple[str, str, int, int]]:
    """The side, the name, the layer and the size of each gate's matrix and bias."""
    names = GetLSTMParamNames()
    for side, name, layer in itertools.product(_SIDES, names["weights"] + names["biases"], range(num_layers)):
        depth = dim_in if (side, layer) == ("input", 0) else dim_out
        yield side, name, layer, dim_out * depth if name in names["weights"] else dim_out


def build_cudnn_lstm(
    model: Any,
    input_blob: Any,
    initial_states: Sequence[Any],
    dim_in: int,
    dim_out: int,
    scope: str,
    recurrent_params: Mapping[str, Any] | None = None,
    input_params: Mapping[str, Any] | None = None,
    num_layers: int = 1,
    return_params: bool = False,
) -> tuple[Any, ...]:
    """LSTM layers for a GPU. Gives the last layer's results, and each layer's last hidden state and cell.

    The input must exist when `param_init_net` runs. The two mappings give blobs to start each layer's gates from, by
    the names of `GetLSTMParamNames`. `return_params` adds a net that copies each part of the weights to a blob, and
    those blobs by side, name and layer.
    """
    layers = {"hidden_size": dim_out, "rnn_mode": "lstm", "bidirectional": 0, "dropout": 1.0, "input_mode": "linear"}
    layers |= {"num_layers": num_layers, "engine": "CUDNN"}
    given = dict(zip(_SIDES, (input_params or {}, recurrent_params or {}), strict=True))
    parts = list(_parts(dim_in, dim_out, num_layers))
    init, extract = model.param_init_net, core.Net("lstm_param_extractor") if return_params else None
    copies: dict[str, dict[str, dict[int, Any]]] = {side: {} for side in _SIDES}
    with core.NameScope(scope):
        weights = init.UniformFill([], "lstm_weight", shape=[sum(size for *_, size in parts)])
        model.AddParameter(weights, ParameterTags.WEIGHT)
        for side, name, layer, size in parts:
            place = {"layer": layer, "input_type": side, "param_type": name, **layers}
            start = given[side].get(name) or init.UniformFill([], f"lstm_init_{side}_{name}_{layer}", shape=[size])
            init.RecurrentParamSet([input_blob, weights, start], weights, **place)
            if extract:
                copy = extract.RecurrentParamGet([input_blob, weights], f"lstm_{side}_{name}_{layer}", **place)
                copies[side].setdefault(name, {})[layer] = copy
        outputs = [
            f"lstm_{name}" for name in ("output", "hidden_output", "cell_output", "rnn_scratch", "dropout_states")
        ]
        results = model.net.Recurrent([input_blob, *initial_states, weights], outputs, **layers)[:3]
    model.net.AddExternalOutputs(*results[1:])
    return (*results, (extract, copies)) if return_params else tuple(results)
