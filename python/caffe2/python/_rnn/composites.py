"""Cells that are made of other cells."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from caffe2.proto import caffe2_pb2
from caffe2.python import attention, brew, core
from caffe2.python._rnn.cells import Extras, LSTMCell, MILSTMCell, RNNCell, dense, pinned
from caffe2.python.attention import AttentionType
from caffe2.python.modeling.parameter_sharing import ParameterSharing


class DropoutCell(RNNCell):
    """Applies dropout to the output of a cell, and leaves its states alone."""

    def __init__(
        self,
        internal_cell: RNNCell,
        dropout_ratio: float | None = None,
        use_cudnn: bool = False,
        *,
        is_test: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.internal_cell, self.dropout_ratio = internal_cell, dropout_ratio
        self.use_cudnn, self.is_test = use_cudnn, is_test
        self._uses = itertools.count()
        for method in "_apply", "prepare_input", "get_state_names", "get_output_state_index", "get_output_dim":
            setattr(self, method, getattr(internal_cell, method))

    def _drop(self, model: Any, output: Any) -> Any:
        if self.forward_only or not self.dropout_ratio:
            return output
        name = self.scope(f"{output}_with_dropout_mask{next(self._uses)}")
        return brew.dropout(model, output, name, self.use_cudnn, ratio=float(self.dropout_ratio), is_test=self.is_test)

    def _prepare_output(self, model: Any, states: Sequence[Any]) -> Any:
        return self._drop(model, self.internal_cell._prepare_output(model, states))

    def _prepare_output_sequence(self, model: Any, state_outputs: Sequence[Any]) -> Any:
        return self._drop(model, self.internal_cell._prepare_output_sequence(model, state_outputs))


class MultiRNNCellInitializer:
    """The initial states of each layer's own initializer."""

    def __init__(self, cells: Sequence[RNNCell]) -> None:
        self.cells = cells

    def create_states(self, model: Any) -> list[Any]:
        states = []
        for layer, cell in enumerate(self.cells):
            with core.NameScope(f"layer_{layer}"):
                states += cell._initial_states(model)
        return states


class MultiRNNCell(RNNCell):
    """A stack of cells. A layer that `residual_output_layers` lists adds its input to its output."""

    def __init__(
        self, cells: Sequence[RNNCell], residual_output_layers: Iterable[int] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.initializer = self.initializer or MultiRNNCellInitializer(cells)
        self.cells, self.residual_output_layers = cells, list(residual_output_layers or [])
        # Where each layer's states start among all.
        self._starts = [0, *itertools.accumulate(len(cell.get_state_names()) for cell in cells)]
        # The result is the sum of the layers from the last one that is not residual.
        lowest = max(layer for layer in range(len(cells)) if layer == 0 or layer not in self.residual_output_layers)
        self.output_connected_layers = list(range(lowest, len(cells)))
        self.output_indices = [self._output_index(layer) for layer in self.output_connected_layers]

    def _output_index(self, layer: int) -> int:
        return self._starts[layer] + self.cells[layer].get_output_state_index()

    def _of_layer(self, layer: int, values: Sequence[Any], per_state: int = 1) -> Sequence[Any]:
        return values[per_state * self._starts[layer] : per_state * self._starts[layer + 1]]

    def get_state_names(self) -> Sequence[str]:
        cells = enumerate(self.cells)
        return [self.scope(f"layer_{layer}/{name}") for layer, cell in cells for name in cell.get_state_names()]

    def get_output_state_index(self) -> int:
        return self._output_index(len(self.cells) - 1)

    def get_output_dim(self) -> int:
        return self.cells[-1].get_output_dim()

    def prepare_input(self, model: Any, input_blob: Any) -> Any:
        sequence = pinned(input_blob)
        with core.NameScope(self.name):
            return self.cells[0].prepare_input(model, sequence)

    def apply_override(
        self, model: Any, input_t: Any, seq_lengths: Any, states: Any, timestep: Any, extra_inputs: Extras = None
    ) -> Sequence[Any]:
        news: list[Any] = []
        for layer, cell in enumerate(self.cells):
            with core.NameScope(f"layer_{layer}"):
                prepared, extras = (cell.prepare_input(model, input_t), None) if layer else (input_t, extra_inputs)
                own = cell._apply(model, prepared, seq_lengths, self._of_layer(layer, states), timestep, extras)
                news += own
                if layer + 1 < len(self.cells):
                    output, is_residual = cell._prepare_output(model, own), layer in self.residual_output_layers
                    input_t = model.net.Sum([output, input_t], "residual_output") if layer and is_residual else output
        return news

    def _total(self, model: Any, outputs: Sequence[Any], name: str) -> Any:
        return model.net.Sum(outputs, self.scope(name)) if len(outputs) > 1 else outputs[0]

    def _prepare_output(self, model: Any, states: Sequence[Any]) -> Any:
        layers = self.output_connected_layers
        outputs = [self.cells[layer]._prepare_output(model, self._of_layer(layer, states)) for layer in layers]
        return self._total(model, outputs, "residual_output")

    def _prepare_output_sequence(self, model: Any, state_outputs: Sequence[Any]) -> Any:
        outputs = [
            self.cells[layer]._prepare_output_sequence(model, self._of_layer(layer, state_outputs, 2))
            for layer in self.output_connected_layers
        ]
        return self._total(model, outputs, "residual_output_sequence")


class AttentionCell(RNNCell):
    """A decoder that attends to an encoder's outputs `[steps, batch, size]`.

    Its states are the decoder's, then the context that the attention gives, and with soft coverage the sum of all
    attention so far. Its output joins the decoder's and the context.
    """

    def __init__(
        self,
        encoder_output_dim: int,
        encoder_outputs: Any,
        encoder_lengths: Any,
        decoder_cell: RNNCell,
        decoder_state_dim: int,
        attention_type: int,
        weighted_encoder_outputs: Any,
        attention_memory_optimization: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.attention_type = AttentionType(attention_type)
        self.decoder_cell, self.decoder_state_dim = decoder_cell, decoder_state_dim
        self.encoder_outputs, self.encoder_output_dim = encoder_outputs, encoder_output_dim
        self.encoder_lengths, self.weighted_encoder_outputs = encoder_lengths, weighted_encoder_outputs
        self.attention_memory_optimization = attention_memory_optimization
        self.encoder_outputs_transposed: Any = None
        self._context_index = len(decoder_cell.get_state_names())

    def _project_encoder(self, model: Any, name: str) -> Any:
        return dense(model, self.encoder_outputs, self.scope(name), self.encoder_output_dim, self.encoder_output_dim)

    def prepare_input(self, model: Any, input_blob: Any) -> Any:
        self.encoder_outputs_transposed = self.encoder_outputs_transposed or model.net.Transpose(
            self.encoder_outputs, self.scope("encoder_outputs_transposed"), axes=[1, 2, 0]
        )
        if self.attention_type != AttentionType.Dot and self.weighted_encoder_outputs is None:
            self.weighted_encoder_outputs = self._project_encoder(model, "weighted_encoder_outputs")
        return self.decoder_cell.prepare_input(model, input_blob)

    def build_initial_coverage(self, model: Any) -> Any:
        """A zero for each step of the encoder: the initial value of the last state, with soft coverage."""
        assert self.attention_type == AttentionType.SoftCoverage, f"{self.attention_type!r} has no coverage"
        self.coverage_weights = self._project_encoder(model, "coverage_weights")
        steps = model.net.Shape(self.encoder_outputs, self.scope("encoder_length"), axes=[0])
        return model.net.ConstantFill(steps, self.scope("initial_coverage"), input_as_shape=1)

    def _apply(
        self, model: Any, input_t: Any, seq_lengths: Any, states: Any, timestep: Any, extra_inputs: Extras = None
    ) -> Sequence[Any]:
        assert extra_inputs is None, "an AttentionCell takes no extra inputs"
        olds, (old_context, *old_coverage) = states[: self._context_index], states[self._context_index :]
        extras = [(old_context, self.encoder_output_dim)]
        news = list(self.decoder_cell._apply(model, input_t, seq_lengths, olds, timestep, extras))
        self.hidden_t_intermediate = self.decoder_cell._prepare_output(model, news)

        encoder = [model, self.encoder_output_dim, self.encoder_outputs_transposed]
        query, weighted = [self.hidden_t_intermediate, self.decoder_state_dim], self.weighted_encoder_outputs
        place = [self.name, self.encoder_lengths]
        attend: Any
        match self.attention_type:
            case AttentionType.Regular:
                attend, given = attention.apply_regular_attention, [weighted, *query, *place]
            case AttentionType.Recurrent:
                attend, given = attention.apply_recurrent_attention, [weighted, *query, old_context, *place]
            case AttentionType.Dot:
                attend, given = attention.apply_dot_attention, [*query, *place]
            case AttentionType.SoftCoverage:
                attend = attention.apply_soft_coverage_attention
                given = [weighted, *query, *place, *old_coverage, self.coverage_weights]
        context, self.attention_weights_3d, large_blobs, *coverage = attend(*encoder, *given)
        if self.attention_memory_optimization:
            self.recompute_blobs += large_blobs

        output = self.get_output_state_index()
        news[output] = model.net.Copy(news[output], self.scope("hidden_t_external"))
        return [*news, context, *coverage]

    def get_attention_weights(self) -> Any:
        """The blob of the step net with the weights, `[batch, encoder steps, 1]`."""
        return self.attention_weights_3d

    def get_state_names(self) -> Sequence[str]:
        names = [*self.decoder_cell.get_state_names(), self.scope("attention_weighted_encoder_context_t")]
        names[self.get_output_state_index()] = self.scope("hidden_t_external")
        if self.attention_type == AttentionType.SoftCoverage:
            return [*names, self.scope("coverage_t")]
        return names

    def get_output_state_index(self) -> int:
        return self.decoder_cell.get_output_state_index()

    def get_output_dim(self) -> int:
        return self.decoder_state_dim + self.encoder_output_dim

    def _join(self, model: Any, output: Any, context: Any) -> Any:
        return brew.concat(model, [output, context], self.scope("states_and_context_combination"), axis=2)

    def _prepare_output(self, model: Any, states: Sequence[Any]) -> Any:
        return self._join(model, self.hidden_t_intermediate, states[self._context_index])

    def _prepare_output_sequence(self, model: Any, state_outputs: Sequence[Any]) -> Any:
        split = 2 * self._context_index
        output = self.decoder_cell._prepare_output_sequence(model, state_outputs[:split])
        return self._join(model, output, state_outputs[split])


class LSTMWithAttentionCell(AttentionCell):
    """An `AttentionCell` whose decoder is one LSTM."""

    _decoder: type[LSTMCell] = LSTMCell

    def __init__(
        self,
        encoder_output_dim: int,
        encoder_outputs: Any,
        encoder_lengths: Any,
        decoder_input_dim: int,
        decoder_state_dim: int,
        name: str,
        attention_type: int,
        weighted_encoder_outputs: Any,
        forget_bias: float,
        lstm_memory_optimization: bool,
        attention_memory_optimization: bool,
        forward_only: bool = False,
    ) -> None:
        sizes = decoder_input_dim, decoder_state_dim
        decoder = self._decoder(*sizes, forget_bias, lstm_memory_optimization, name=f"{name}/decoder")
        encoder = encoder_output_dim, encoder_outputs, encoder_lengths
        style = attention_type, weighted_encoder_outputs, attention_memory_optimization
        super().__init__(*encoder, decoder, decoder_state_dim, *style, name=name, forward_only=forward_only)


class MILSTMWithAttentionCell(LSTMWithAttentionCell):
    """The same with a `MILSTMCell`, and without `encoder_lengths`."""

    _decoder = MILSTMCell

    def __init__(self, encoder_output_dim: int, encoder_outputs: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(encoder_output_dim, encoder_outputs, None, *args, **kwargs)


class UnrolledCell(RNNCell):
    """Writes out `T` steps of a cell as ordinary operators that share their parameters."""

    def __init__(self, cell: RNNCell, T: int) -> None:
        super().__init__(cell.name, cell.forward_only, cell.initializer)
        self.cell, self.T = cell, T

    def apply_over_sequence(
        self,
        model: Any,
        inputs: Any,
        seq_lengths: Any = None,
        initial_states: Sequence[Any] | None = None,
        outputs_with_grads: Sequence[int] | None = None,
    ) -> tuple[Any, tuple[Any, ...]]:
        """As for any cell, but gradients flow back from all results."""
        states = list(map(pinned, self._initial_states(model) if initial_states is None else initial_states))
        sequence, lengths, history = pinned(self.cell.prepare_input(model, inputs)), pinned(seq_lengths), []
        steps = model.net.Split(sequence, [sequence + f"_timestep_{step}" for step in range(self.T)], axis=0)
        for step, input_t in enumerate(core.output_to_list(steps)):
            with ParameterSharing({f"timestep_{step}": ""}), core.NameScope(f"timestep_{step}"):
                with core.DeviceScope(core.DeviceOption(caffe2_pb2.CPU)):
                    timestep = model.param_init_net.Const([step], "timestep", dtype="int32")
                states = list(self.cell._apply(model, input_t, lengths, states, timestep, None))
            history.append(states)
        outputs: list[Any] = []
        for values in zip(*history, strict=True):
            name = core.BlobReference(str(values[0]).replace("timestep_0/", "", 1) + "_concat")
            outputs += [brew.concat(model, list(values), name, axis=0), values[-1]]
            # A unit's gradient needs one for each of its states, and no step follows the last.
            model.net.ZeroGradient(values[-1], [])
        return self.cell._prepare_output_sequence(model, outputs), tuple(outputs)
