"""The decoder: a stack of LSTMs, attention and a projection. Checkpoints depend on the names of its parameters."""

from collections.abc import Mapping, Sequence
from typing import Any

from caffe2.python import brew, rnn_cell
from caffe2.python._rnn.cells import dense
from caffe2.python.attention import AttentionType
from caffe2.python.modeling.initializers import Initializer
from caffe2.python.models.seq2seq._encoder import embed, get_layer_scope, scoped, with_dropout

_ATTENTION_TYPES = {"none": None, "regular": AttentionType.Regular, "recurrent": AttentionType.Recurrent}


class LSTMWithAttentionDecoder:
    """A stack of cells that attends to the encoder's outputs. `attention_type` is "none", "regular" or "recurrent"."""

    def __init__(
        self,
        encoder_outputs: Any,
        encoder_output_dim: int,
        encoder_lengths: Any,
        vocab_size: int,
        attention_type: str,
        embedding_size: int,
        decoder_num_units: int,
        decoder_cells: Sequence[rnn_cell.RNNCell],
        residual_output_layers: Sequence[int] | None = None,
        name: str | None = None,
        weighted_encoder_outputs: Any = None,
    ) -> None:
        if attention_type not in _ATTENTION_TYPES:
            raise ValueError(f"the attention must be one of {list(_ATTENTION_TYPES)}, not {attention_type!r}")
        attention = _ATTENTION_TYPES[attention_type]
        forward_only = all(cell.forward_only for cell in decoder_cells)
        stack = rnn_cell.MultiRNNCell(
            decoder_cells, residual_output_layers, name=scoped(name, "decoder"), forward_only=forward_only
        )
        self.name = name
        self.use_attention = attention is not None
        self.cell: Any = stack
        # Each state has two results: its value at all steps, and at the last.
        self._outputs_with_grads = [2 * state for state in stack.output_indices]
        if attention is not None:
            self.cell = rnn_cell.AttentionCell(
                encoder_output_dim,
                encoder_outputs,
                encoder_lengths,
                stack,
                decoder_num_units,
                attention,
                weighted_encoder_outputs,
                attention_memory_optimization=True,
                name=self.scope("attention_decoder"),
                forward_only=forward_only,
            )
            self._outputs_with_grads.append(2 * len(stack.get_state_names()))

    def scope(self, name: str) -> str:
        return scoped(self.name, name)

    def get_state_names(self) -> Sequence[str]:
        return list(self.cell.get_state_names())

    def get_outputs_with_grads(self) -> list[int]:
        return self._outputs_with_grads

    def get_output_dim(self) -> int:
        return int(self.cell.get_output_dim())

    def get_attention_weights(self) -> Any:
        """The last step's weights, `[batch, encoder steps, 1]`."""
        assert self.use_attention, "this decoder has no attention"
        return self.cell.get_attention_weights()

    def apply(self, model: Any, input_t: Any, seq_lengths: Any, states: Any, timestep: Any) -> Any:
        """Adds one step, and gives its output and the new states."""
        return self.cell.apply(model, input_t, seq_lengths, states, timestep)

    def apply_over_sequence(self, model: Any, inputs: Any, seq_lengths: Any, initial_states: Any) -> Any:
        return self.cell.apply_over_sequence(model, inputs, seq_lengths, initial_states, self._outputs_with_grads)


def build_initial_rnn_decoder_states(
    model: Any,
    encoder_units_per_layer: Sequence[int],
    decoder_units_per_layer: Sequence[int],
    final_encoder_hidden_states: Sequence[Any],
    final_encoder_cell_states: Sequence[Any],
    use_attention: bool,
) -> list[Any]:
    """The hidden and cell state of each decoder layer, and then the attention's context.

    The layers start from the last states of the encoder's top layers, projected where the sizes differ. Layers beyond
    the encoder's depth, and the context, start from parameters.
    """
    zeros = Initializer("ConstantFill", value=0.0)
    unused_layers = max(len(encoder_units_per_layer) - len(decoder_units_per_layer), 0)
    states = []
    for layer, size in enumerate(decoder_units_per_layer):
        source = unused_layers + layer
        for kind, finals in ("hidden", final_encoder_hidden_states), ("cell", final_encoder_cell_states):
            name = f"decoder_initial_{kind}_state_{layer}"
            if source >= len(finals):
                states.append(model.create_param(name, [size], zeros))
            elif encoder_units_per_layer[source] == size:
                states.append(finals[source])
            else:
                states.append(dense(model, finals[source], name, encoder_units_per_layer[source], size))
    if use_attention:
        context_size = encoder_units_per_layer[-1]
        states.append(model.create_param("initial_attention_weighted_encoder_context", [context_size], zeros))
    return states


def lstm_stack(
    configs: Sequence[Mapping[str, Any]], input_size: int, forward_only: bool, scope: str | None = None
) -> list[rnn_cell.RNNCell]:
    cells = []
    for layer, config in enumerate(configs):
        lstm = rnn_cell.LSTMCell(input_size, config["num_units"], 0.0, False, forward_only=forward_only)
        dropout_name = get_layer_scope(scope, "decoder_dropout", layer)
        cells.append(with_dropout(lstm, config.get("dropout_keep_prob"), dropout_name))
        input_size = config["num_units"]
    return cells


def as_rows(model: Any, outputs: Any, size: int) -> Any:
    """The decoder's outputs with a row for each token."""
    return model.net.Reshape(outputs, ["decoder_outputs_flattened", "decoder_outputs_shape"], shape=[-1, size])[0]


def build_embedding_decoder(
    model: Any,
    decoder_layer_configs: Sequence[Mapping[str, Any]],
    inputs: Any,
    input_lengths: Any,
    encoder_lengths: Any,
    encoder_outputs: Any,
    weighted_encoder_outputs: Any,
    final_encoder_hidden_states: Sequence[Any],
    final_encoder_cell_states: Sequence[Any],
    encoder_units_per_layer: Sequence[int],
    vocab_size: int,
    embeddings: Any,
    embedding_size: int,
    attention_type: str,
    forward_only: bool,
    num_gpus: int = 0,
    scope: str | None = None,
) -> tuple[Any, int]:
    """Runs the decoder over known tokens `[steps, batch]`. Gives its outputs `[steps * batch, size]` and that size."""
    sizes = [config["num_units"] for config in decoder_layer_configs]
    decoder = LSTMWithAttentionDecoder(
        encoder_outputs,
        encoder_units_per_layer[-1],
        encoder_lengths,
        vocab_size,
        attention_type,
        embedding_size,
        sizes[-1],
        lstm_stack(decoder_layer_configs, embedding_size, forward_only, scope),
        name=scope,
        weighted_encoder_outputs=weighted_encoder_outputs,
    )
    embedded = embed(model, embeddings, inputs, "embedded_decoder_inputs", num_gpus)
    finals = final_encoder_hidden_states, final_encoder_cell_states
    states = build_initial_rnn_decoder_states(model, encoder_units_per_layer, sizes, *finals, decoder.use_attention)
    outputs, _ = decoder.apply_over_sequence(model, embedded, input_lengths, states)
    return as_rows(model, outputs, decoder.get_output_dim()), decoder.get_output_dim()


def output_projection(
    model: Any, decoder_outputs: Any, decoder_output_size: int, target_vocab_size: int, decoder_softmax_size: int | None
) -> Any:
    """The logits of the target words. With `decoder_softmax_size`, the outputs are first projected to that size."""
    size = decoder_output_size
    if decoder_softmax_size is not None:
        decoder_outputs = brew.fc(model, decoder_outputs, "decoder_outputs_scaled", size, decoder_softmax_size)
        size = decoder_softmax_size
    weights = model.create_param("output_projection_w", [target_vocab_size, size], Initializer("XavierFill"))
    bias = model.create_param("output_projection_b", [target_vocab_size], Initializer("XavierFill"))
    return model.net.FC([decoder_outputs, weights, bias], "output_logits")
