"""Recurrent layers over sequences `[steps, batch, size]`, and the cells that they are made of."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from caffe2.python import workspace
from caffe2.python._rnn.cells import (
    BasicRNNCell,
    GatedCell,
    LayerNormLSTMCell,
    LayerNormMILSTMCell,
    LSTMCell,
    LSTMInitializer,
    MILSTMCell,
    RNNCell,
)
from caffe2.python._rnn.composites import (
    AttentionCell,
    DropoutCell,
    LSTMWithAttentionCell,
    MILSTMWithAttentionCell,
    MultiRNNCell,
    MultiRNNCellInitializer,
    UnrolledCell,
)
from caffe2.python._rnn.cudnn import GetLSTMParamNames, build_cudnn_lstm
from caffe2.python.attention import AttentionType

__all__ = [
    "LSTM",
    "MILSTM",
    "AttentionCell",
    "AttentionType",
    "BasicRNN",
    "BasicRNNCell",
    "DropoutCell",
    "GetLSTMParamNames",
    "InitFromLSTMParams",
    "LSTMCell",
    "LSTMInitializer",
    "LSTMWithAttention",
    "LSTMWithAttentionCell",
    "LayerNormLSTM",
    "LayerNormLSTMCell",
    "LayerNormMILSTM",
    "LayerNormMILSTMCell",
    "MILSTMCell",
    "MILSTMWithAttentionCell",
    "MultiRNNCell",
    "MultiRNNCellInitializer",
    "RNNCell",
    "UnrolledCell",
    "cudnn_LSTM",
    "layered_LSTM",
]


def _LSTM(
    cell_class: type[GatedCell],
    model: Any,
    input_blob: Any,
    seq_lengths: Any,
    initial_states: Sequence[Any] | None,
    dim_in: int,
    dim_out: int | Sequence[int],
    scope: str | None = None,
    outputs_with_grads: Sequence[int] = (0,),
    return_params: bool = False,
    memory_optimization: bool = False,
    forget_bias: float = 0.0,
    forward_only: bool = False,
    drop_states: bool = False,
    return_last_layer_only: bool = True,
    static_rnn_unroll_size: int | None = None,
    **cell_kwargs: Any,
) -> tuple[Any, ...]:
    """A layer for each size in `dim_out`. Gives each state at all steps and at the last.

    For an LSTM that is `(hidden_all, hidden_last, cell_all, cell_last)`, and `outputs_with_grads` counts within these
    results of the last layer. A sequence that has ended keeps its states, or with `drop_states` gets zeros.
    """
    sizes = list(dim_out) if isinstance(dim_out, Sequence) else [dim_out]
    options = {"name": scope if len(sizes) == 1 else None, "forward_only": forward_only, **cell_kwargs}
    layers = [
        cell_class(below, size, forget_bias, memory_optimization, drop_states=drop_states, **options)
        for below, size in itertools.pairwise([dim_in, *sizes])
    ]
    cell: RNNCell = layers[0] if len(layers) == 1 else MultiRNNCell(layers, name=scope, forward_only=forward_only)
    last = 2 * (len(cell.get_state_names()) - len(layers[-1].get_state_names()))
    if static_rnn_unroll_size is not None:
        cell = UnrolledCell(cell, static_rnn_unroll_size)
    trained = [last + output for output in outputs_with_grads]
    states = cell.apply_over_sequence(model, input_blob, seq_lengths, initial_states, trained)[1]
    states = states[last:] if return_last_layer_only else states
    if not return_params:
        return states
    assert len(layers) == 1, "return_params is for a single layer"
    return *states, {"input": layers[0].get_input_params(), "recurrent": layers[0].get_recurrent_params()}


BasicRNN = functools.partial(_LSTM, BasicRNNCell)
LSTM = functools.partial(_LSTM, LSTMCell)
MILSTM = functools.partial(_LSTM, MILSTMCell)
LayerNormLSTM = functools.partial(_LSTM, LayerNormLSTMCell)
LayerNormMILSTM = functools.partial(_LSTM, LayerNormMILSTMCell)


def layered_LSTM(
    model: Any,
    input_blob: Any,
    seq_lengths: Any,
    initial_states: Sequence[Any] | None,
    dim_in: int,
    dim_out: int | Sequence[int],
    scope: str,
    *args: Any,
    create_lstm: Any = LSTM,
    **kwargs: Any,
) -> Any:
    """Separate LSTMs, each of which starts from the second and fourth results, the last states, of the one below."""
    name, result = scope, None
    for layer, size in enumerate(dim_out if isinstance(dim_out, Sequence) else [dim_out], 1):
        result = create_lstm(model, input_blob, seq_lengths, initial_states, dim_in, size, name, *args, **kwargs)
        input_blob, initial_states, dim_in, name = result[0], result[1:4:2], size, f"{scope}_layer_{layer}"
    return result


def LSTMWithAttention(
    model: Any,
    decoder_inputs: Any,
    decoder_input_lengths: Any,
    initial_decoder_hidden_state: Any,
    initial_decoder_cell_state: Any,
    initial_attention_weighted_encoder_context: Any,
    encoder_output_dim: int,
    encoder_outputs: Any,
    encoder_lengths: Any,
    decoder_input_dim: int,
    decoder_state_dim: int,
    scope: str,
    attention_type: int = AttentionType.Regular,
    outputs_with_grads: Sequence[int] = (0, 4),
    weighted_encoder_outputs: Any = None,
    lstm_memory_optimization: bool = False,
    attention_memory_optimization: bool = False,
    forget_bias: float = 0.0,
    forward_only: bool = False,
) -> tuple[Any, ...]:
    """An LSTM that attends to an encoder. Gives its hidden state, cell and context, each at all steps and the last."""
    encoder, sizes = (encoder_output_dim, encoder_outputs, encoder_lengths), (decoder_input_dim, decoder_state_dim)
    savings = lstm_memory_optimization, attention_memory_optimization, forward_only
    cell = LSTMWithAttentionCell(
        *encoder, *sizes, scope, attention_type, weighted_encoder_outputs, forget_bias, *savings
    )
    firsts = [initial_decoder_hidden_state, initial_decoder_cell_state, initial_attention_weighted_encoder_context]
    firsts += [cell.build_initial_coverage(model)] if attention_type == AttentionType.SoftCoverage else []
    return cell.apply_over_sequence(model, decoder_inputs, decoder_input_lengths, firsts, outputs_with_grads)[1]


def cudnn_LSTM(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """LSTM layers for a GPU. It keeps the open signature that it was released with.

    The arguments are `model, input_blob, initial_states, dim_in, dim_out, scope`, and optionally
    `recurrent_params, input_params, num_layers, return_params`.
    """
    return build_cudnn_lstm(*args, **kwargs)


def InitFromLSTMParams(lstm_pblobs: Mapping[str, Any], param_values: Mapping[str, Any]) -> None:
    """Feeds the blobs that `return_params` names with arrays for each gate, named as in `GetLSTMParamNames`."""
    for side, values in param_values.items():
        for kind, parts in GetLSTMParamNames().items():
            blob, joined = lstm_pblobs[side][kind], np.concatenate([np.ravel(values[part]) for part in parts])
            workspace.FeedBlob(blob, joined.astype(np.float32).reshape(workspace.FetchBlob(blob).shape))
