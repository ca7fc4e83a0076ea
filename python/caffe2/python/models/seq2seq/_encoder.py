"""The encoder: embeddings and a stack of LSTMs. Checkpoints depend on the names of its parameters."""

from collections.abc import Mapping
from typing import Any

from caffe2.python import brew, core, rnn_cell
from caffe2.python.modeling.initializers import Initializer


def scoped(scope: str | None, name: str) -> str:
    return f"{scope}/{name}" if scope else name


def get_layer_scope(scope: str | None, layer_type: str, i: int) -> str:
    return scoped(scope, f"{layer_type}/layer{i}")


def with_dropout(cell: rnn_cell.RNNCell, keep_probability: float | None, name: str) -> rnn_cell.RNNCell:
    if keep_probability is None:
        return cell
    return rnn_cell.DropoutCell(cell, 1 - keep_probability, is_test=False, name=name, forward_only=cell.forward_only)


def build_embeddings(model: Any, vocab_size: int, embedding_size: int, name: str, freeze_embeddings: bool) -> Any:
    shape = [vocab_size, embedding_size]
    if freeze_embeddings:
        return model.param_init_net.GaussianFill([], name, shape=shape, std=0.1)
    return model.create_param(name, shape, Initializer("GaussianFill", std=0.1))


def embed(model: Any, embeddings: Any, tokens: Any, name: str, num_gpus: int) -> Any:
    """Looks tokens up. The table stays on the CPU, and with GPUs only its chosen rows are copied."""
    if num_gpus == 0:
        return model.net.Gather([embeddings, tokens], name)
    rows = model.net.Gather([embeddings, tokens], f"{name}_cpu", device_option=core.DeviceOption(0))
    return model.net.CopyCPUToGPU(rows, name)


def rnn_unidirectional_layer(
    model: Any,
    inputs: Any,
    input_lengths: Any,
    input_size: int,
    num_units: int,
    dropout_keep_prob: float | None,
    forward_only: bool,
    return_sequence_output: bool,
    return_final_state: bool,
    scope: str | None = None,
) -> tuple[Any, Any, Any]:
    """An LSTM that starts from zeros. Gives its outputs, last hidden state and last cell state.

    The two `return_` flags say through which of these results gradients flow back.
    """
    zeros = [
        model.param_init_net.ConstantFill([], scoped(scope, f"initial_{kind}_state"), shape=[num_units], value=0.0)
        for kind in ("hidden", "cell")
    ]
    lstm = rnn_cell.LSTMCell(input_size, num_units, 0.0, False, name=scoped(scope, "lstm"), forward_only=forward_only)
    cell = with_dropout(lstm, dropout_keep_prob, scoped(scope, "dropout"))
    outputs_with_grads = [0] if return_sequence_output else []
    if return_final_state:
        outputs_with_grads += [1, 3]
    outputs, states = cell.apply_over_sequence(model, inputs, input_lengths, zeros, outputs_with_grads)
    return outputs, states[1], states[3]


def rnn_bidirectional_layer(
    model: Any,
    inputs: Any,
    input_lengths: Any,
    input_size: int,
    num_units: int,
    dropout_keep_prob: float | None,
    forward_only: bool,
    return_sequence_output: bool,
    return_final_state: bool,
    scope: str | None = None,
) -> tuple[Any, Any, Any]:
    """An LSTM in each direction, with their results side by side. A result that is not asked for is `None`."""
    settings = input_size, num_units, dropout_keep_prob, forward_only, return_sequence_output, return_final_state
    mirrored = model.net.ReversePackedSegs([inputs, input_lengths], scoped(scope, "reversed_inputs"))
    forward = rnn_unidirectional_layer(model, inputs, input_lengths, *settings, scoped(scope, "fw"))
    backward = rnn_unidirectional_layer(model, mirrored, input_lengths, *settings, scoped(scope, "bw"))

    outputs = hidden = cell = None
    if return_sequence_output:
        aligned = model.net.ReversePackedSegs([backward[0], input_lengths], scoped(scope, "outputs_bw"))
        outputs = brew.concat(model, [forward[0], aligned], scoped(scope, "outputs"), axis=2)
    if return_final_state:
        hidden = brew.concat(model, [forward[1], backward[1]], scoped(scope, "final_hidden_state"), axis=2)
        cell = brew.concat(model, [forward[2], backward[2]], scoped(scope, "final_cell_state"), axis=2)
    return outputs, hidden, cell


def build_embedding_encoder(
    model: Any,
    encoder_params: Mapping[str, Any],
    num_decoder_layers: int,
    inputs: Any,
    input_lengths: Any,
    vocab_size: int,
    embeddings: Any,
    embedding_size: int,
    use_attention: bool,
    num_gpus: int = 0,
    forward_only: bool = False,
    scope: str | None = None,
) -> tuple[Any, None, list[Any], list[Any], list[int]]:
    """Encodes tokens `[steps, batch]`. Only the first layer can be bidirectional.

    Gives the top layer's outputs, `None` for their projection (which the attention makes itself), and for each layer
    its last hidden state, last cell state and size.
    """
    configs = encoder_params["encoder_layer_configs"]
    sequence = embed(model, embeddings, inputs, "embedded_encoder_inputs", num_gpus)
    size = embedding_size
    hiddens, cells, sizes = [], [], []
    for layer, config in enumerate(configs):
        is_bidirectional = layer == 0 and encoder_params.get("use_bidirectional_encoder", False)
        add_layer = rnn_bidirectional_layer if is_bidirectional else rnn_unidirectional_layer
        layers_above = len(configs) - 1 - layer
        sequence, hidden, cell = add_layer(
            model,
            sequence,
            input_lengths,
            size,
            config["num_units"],
            config.get("dropout_keep_prob"),
            forward_only,
            return_sequence_output=use_attention or layers_above > 0,
            return_final_state=layers_above < num_decoder_layers,
            scope=get_layer_scope(scope, "encoder", layer),
        )
        size = config["num_units"] * (2 if is_bidirectional else 1)
        hiddens.append(hidden)
        cells.append(cell)
        sizes.append(size)
    return sequence, None, hiddens, cells, sizes
