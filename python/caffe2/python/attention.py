"""One step of attention from a decoder's state `[1, batch, size]` to an encoder's outputs.

`encoder_outputs_transposed` is `[batch, size, steps]`, and `weighted_encoder_outputs` is a projection of the outputs as
`[steps, batch, size]`. Each function gives the context `[1, batch, size]`, the weights `[batch, steps, 1]`, and the
large blobs that are worth recomputing in the backward pass.
"""

import enum
from dataclasses import dataclass
from typing import Any

from caffe2.python import brew


class AttentionType(enum.IntEnum):
    Regular = 0
    Recurrent = 1
    Dot = 2
    SoftCoverage = 3


def s(scope: Any, name: Any) -> str:
    return f"{scope}/{name}"


@dataclass
class _Attention:
    model: Any
    size: int
    outputs: Any
    scope: Any
    lengths: Any

    def add(self, kind: str, inputs: Any, name: str, **arguments: Any) -> Any:
        return getattr(self.model.net, kind)(inputs, s(self.scope, name), **arguments)

    def project(self, blob: Any, size: int, name: str = "weighted_decoder_hidden_state") -> Any:
        return brew.fc(self.model, blob, s(self.scope, name), size, self.size, axis=2)

    def weigh(self, logits: Any) -> tuple[Any, Any]:
        """The context and the weights, from logits `[batch, steps, 1]`."""
        if self.lengths is not None:
            logits = self.add("SequenceMask", [logits, self.lengths], "masked_attention_logits", mode="sequence")
        weights = self.add("Softmax", logits, "attention_weights_3d", axis=1)
        columns = self.add("BatchMatMul", [self.outputs, weights], "context_columns")
        return self.add("Transpose", columns, "attention_weighted_encoder_context", axes=[2, 0, 1]), weights

    def additive(self, keys: Any, query: Any) -> tuple[Any, Any, list[Any]]:
        """Attention whose logits are `v · tanh(keys + query)`."""
        match = self.add("Add", [keys, query], "decoder_hidden_encoder_outputs_sum")
        self.model.net.Tanh(match, match)
        logits = brew.fc(self.model, match, s(self.scope, "attention_logits"), self.size, 1, axis=2, freeze_bias=True)
        return *self.weigh(self.add("Transpose", logits, "attention_logits_transposed", axes=[1, 0, 2])), [match]


def apply_regular_attention(
    model: Any,
    encoder_output_dim: int,
    encoder_outputs_transposed: Any,
    weighted_encoder_outputs: Any,
    decoder_hidden_state_t: Any,
    decoder_hidden_state_dim: int,
    scope: Any,
    encoder_lengths: Any = None,
) -> tuple[Any, Any, list[Any]]:
    """Additive attention."""
    step = _Attention(model, encoder_output_dim, encoder_outputs_transposed, scope, encoder_lengths)
    return step.additive(weighted_encoder_outputs, step.project(decoder_hidden_state_t, decoder_hidden_state_dim))


def apply_recurrent_attention(
    model: Any,
    encoder_output_dim: int,
    encoder_outputs_transposed: Any,
    weighted_encoder_outputs: Any,
    decoder_hidden_state_t: Any,
    decoder_hidden_state_dim: int,
    attention_weighted_encoder_context_t_prev: Any,
    scope: Any,
    encoder_lengths: Any = None,
) -> tuple[Any, Any, list[Any]]:
    """Additive attention whose query includes the last step's context."""
    step = _Attention(model, encoder_output_dim, encoder_outputs_transposed, scope, encoder_lengths)
    context = step.project(attention_weighted_encoder_context_t_prev, step.size, "weighted_prev_attention_context")
    query = step.add("Add", [context, step.project(decoder_hidden_state_t, decoder_hidden_state_dim)], "query")
    return step.additive(weighted_encoder_outputs, query)


def apply_dot_attention(
    model: Any,
    encoder_output_dim: int,
    encoder_outputs_transposed: Any,
    decoder_hidden_state_t: Any,
    decoder_hidden_state_dim: int,
    scope: Any,
    encoder_lengths: Any = None,
) -> tuple[Any, Any, list[Any]]:
    """The logits are dot products with the state, which is projected first if its size is another."""
    step = _Attention(model, encoder_output_dim, encoder_outputs_transposed, scope, encoder_lengths)
    fits = decoder_hidden_state_dim == encoder_output_dim
    query = decoder_hidden_state_t if fits else step.project(decoder_hidden_state_t, decoder_hidden_state_dim)
    columns = step.add("Transpose", query, "query_columns", axes=[1, 2, 0])
    return *step.weigh(step.add("BatchMatMul", [step.outputs, columns], "attention_logits", trans_a=1)), []


def apply_soft_coverage_attention(
    model: Any,
    encoder_output_dim: int,
    encoder_outputs_transposed: Any,
    weighted_encoder_outputs: Any,
    decoder_hidden_state_t: Any,
    decoder_hidden_state_dim: int,
    scope: Any,
    encoder_lengths: Any,
    coverage_t_prev: Any,
    coverage_weights: Any,
) -> tuple[Any, Any, list[Any], Any]:
    """Additive attention that sees the sum `[1, batch, steps]` of its earlier weights. Also gives the new sum."""
    step = _Attention(model, encoder_output_dim, encoder_outputs_transposed, scope, encoder_lengths)
    query = step.project(decoder_hidden_state_t, decoder_hidden_state_dim)
    uncovered = step.add("Add", [weighted_encoder_outputs, query], "uncovered_match")
    covered = step.add("Transpose", coverage_t_prev, "coverage_by_step", axes=[2, 1, 0])
    context, weights, large = step.additive(uncovered, step.add("Mul", [coverage_weights, covered], "coverage_match"))
    added = step.add("Transpose", weights, "added_coverage", axes=[2, 0, 1])
    return context, weights, large, step.add("Add", [coverage_t_prev, added], "coverage_t")
